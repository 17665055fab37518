"""Refuse the patterns that ONNX Runtime's optimiser computes otherwise than the standard says.

Behind a ReLU that is shut at the job's inputs, no comparison with the runtime would show them. The
optimiser moves and removes nodes first, so each pattern is matched loosely.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import TypeGuard

import numpy as np
import onnx

from certmark_core.graph.trace import Operand, Value
from certmark_core.models.onnx.onnx_shapes import number
from certmark_core.models.onnx.pieces import Translation
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
# No optimiser takes one of these out of the middle of a pattern.
_LASTING = {"Conv", "Gemm", "MatMul", "Tanh", "Erf", "Sigmoid", "Softmax"}
# An optimiser drops one of these if it changes nothing.
_PASSING = {"Identity", "Dropout", "Cast", "CastLike", "Reshape", "Expand", "Slice", *_ARITHMETIC}
# A quotient's two parts. `Flipped` is a mean less the values.
_TURNED = (["Sqrt", "Sub"], ["Sqrt", "Flipped"], ["Flipped", "Sqrt"])
_IN_NORM = {over + kind for over in ("", "1/") for kind in ("ReduceMean", "Sub", "Flipped", "Sqrt")}
# It takes a constant within half of this share for the one in GELU's formula.
_NEARLY = 2e-5
_GELU_CONSTANTS = {
    "Add": (1.0,),
    "Div": (math.sqrt(2),),
    "Pow": (3.0,),
    "Mul": (0.5, 0.044715, math.sqrt(2 / math.pi), 0.044715 * math.sqrt(2 / math.pi)),
}


def require_no_wrong_fusion(
    nodes: Sequence[onnx.NodeProto], value: Callable[[str], Operand]
) -> None:
    """`value` gives each of the file's names its translated operand."""
    _require_plain_normalisation(nodes, value)
    _require_means_in_place(nodes, value)
    _require_forward_ranges(nodes, value)
    turned: set[str] = set()
    powered: set[str] = set()
    averaged: set[str] = set()
    for node in nodes:
        kind = node.op_type
        is_turned_product = kind == "MatMul" and turned.intersection(node.input)
        if is_turned_product and any(value(name).ndim == 1 for name in node.input):
            raise misrun(
                "multiplies a transposed value by a vector",
                "Store the vector as a matrix with one column or row, and export it again.",
            )
        if kind == "Sqrt" and averaged.intersection(node.input):
            raise misrun(
                "takes the root of a mean of powers other than squares, as if in a LayerNorm",
                "Write the power as a product, and export it again.",
            )
        is_odd_power = kind == "Pow" and number(value(node.input[1]), "an exponent") != 2
        is_mean = kind == "ReduceMean" and not powered.isdisjoint(node.input)
        for marked, starts, ends in (
            (turned, kind == "Transpose", kind in _LASTING),
            (powered, is_odd_power, kind in (*_LASTING, "Pow")),
            (averaged, is_mean, kind in (*_LASTING, "Pow")),
        ):
            if starts or (not ends and marked.intersection(node.input)):
                marked.update(filter(None, node.output))


def _require_plain_normalisation(
    nodes: Sequence[onnx.NodeProto], value: Callable[[str], Operand]
) -> None:
    """The optimiser's LayerNorm pattern ignores the order of a difference and of a quotient.

    It first turns a product with a reciprocal into a quotient.
    """
    # Each kind of node that a value may seem to come from, once idle nodes are dropped.
    made_by: dict[str, set[str]] = {}
    for node in nodes:
        kinds = {node.op_type}
        if node.op_type in (*_PASSING, "Reciprocal"):
            kinds = {
                _seeming_kind(node, names, sources, value)
                for names in _computed_operands(node, value)
                for sources in product(*(made_by.get(name, {""}) for name in names))
            }
        made_by |= {name: {k if k in _IN_NORM else "" for k in kinds} for name in node.output}


def _computed_operands(node: onnx.NodeProto, value: Callable[[str], Operand]) -> list[list[str]]:
    """Those that are no constants, and again without each lone weight, which may be a 0 or a 1."""
    operands = node.input if node.op_type in _ARITHMETIC else node.input[:1]
    names = [name for name in operands if isinstance(value(name), Value)]
    lone = [name for name in names if _is_lone_weight(value(name))]
    return [names, *([name for name in names if name != left_out] for left_out in lone)]


def _is_lone_weight(operand: Operand) -> TypeGuard[Value]:
    """Whether it is one number that follows from stored tensors, and which we did not fold."""
    return isinstance(operand, Value) and not operand.varies and math.prod(operand.shape) == 1


def _seeming_kind(
    node: onnx.NodeProto, names: list[str], sources: Sequence[str], value: Callable[[str], Operand]
) -> str:
    """What the node is to the pattern, if its operands `names` come from nodes of those kinds."""
    kind = str(node.op_type)
    is_over_number = kind == "Div" and math.prod(value(node.input[0]).shape) == 1
    quotient = [each.removeprefix("1/") for each in sources]
    if kind == "Mul" and [*sources[:1]] != quotient[:1]:
        quotient.reverse()
    is_quotient = kind == "Div" or (kind == "Mul" and sorted(sources) != sorted(quotient))
    if is_quotient and quotient in _TURNED:
        raise misrun(
            "has a LayerNorm's steps with a difference or a quotient turned around",
            "Write (x − mean) / deviation, and negate or invert that.",
        )
    if sources and (kind == "Reciprocal" or (is_over_number and names[-1] == node.input[1])):
        return f"1/{quotient[-1]}"
    if len(sources) == 1:
        return sources[0]
    if kind == "Sub" and quotient[:1] == ["ReduceMean"]:
        # What a LayerNorm centres may itself be a mean, as after pooling.
        first, second = (math.prod(value(name).shape) for name in node.input)
        return "Flipped" if first <= second else kind
    return kind


def _require_means_in_place(
    nodes: Sequence[onnx.NodeProto], value: Callable[[str], Operand]
) -> None:
    """The pattern also ignores `keepdims`, and gives each mean back to the values that it is of."""
    if not {"Pow", "Sqrt"} <= {node.op_type for node in nodes}:
        return
    # The rank of the values behind each mean that has dropped an axis.
    ranks: dict[str, int] = {}
    for node in nodes:
        given, rank = [name for name in node.input if name], value(node.output[0]).ndim
        if node.op_type == "ReduceMean" and 0 < rank < value(given[0]).ndim:
            ranks[node.output[0]] = value(given[0]).ndim
        for name in ranks.keys() & given:
            if node.op_type in _ARITHMETIC and rank >= ranks[name]:
                if math.prod(value(name).shape) > 1:
                    raise misrun(
                        "combines a mean that has lost its axis with values that still have it",
                        "Take the mean with `keepdim=True`, and export it again.",
                    )
            elif node.op_type in (*_PASSING, "Sqrt", "Reciprocal") and rank < ranks[name]:
                ranks[node.output[0]] = ranks[name]


def rounded_gelu(nodes: Sequence[onnx.NodeProto], translation: Translation) -> list[Notice]:
    """People do write √2 as 1.41421, so that is a departure. A rounded ½ or 1 is refused."""
    near = list(_nearly_in_gelu(nodes, translation))
    for found, exact in near:
        if exact in (0.5, 1):
            raise misrun(
                f"has the constant {found:.9g}, nearly the {exact:g} of a GELU",
                f"Make it exactly {exact:g}, and export it again.",
            )
    message = "A constant is nearly that of a GELU, and is read as it is stored."
    return [Notice(code="nearly_gelu", message=message)] * bool(near)


def _nearly_in_gelu(
    nodes: Sequence[onnx.NodeProto], translation: Translation
) -> Iterator[tuple[float, float]]:
    """Each number that the optimiser may take for one of a GELU's constants, with that one."""
    if not any(node.op_type in ("Erf", "Tanh") for node in nodes):
        return
    uses = [
        (exact, translation.operands[name])
        for node in nodes
        for exact, name in product(_GELU_CONSTANTS.get(node.op_type, ()), node.input)
    ]
    weights = translation.trace.worked_out([each for _, each in uses if _is_lone_weight(each)])
    for exact, operand in uses:
        given = weights.get(operand.name) if isinstance(operand, Value) else operand
        if given is None or given.numel() != 1:
            continue
        is_exact = given.item() in (exact, float(np.float32(exact)))
        if not is_exact and abs(given.item() / exact - 1) < _NEARLY:
            yield given.item(), exact


def _require_forward_ranges(
    nodes: Sequence[onnx.NodeProto], value: Callable[[str], Operand]
) -> None:
    """The optimiser turns a Gather by a Range into a Slice, where a negative end means another."""
    negative: set[str] = set()
    for node in nodes:
        kind = node.op_type
        if kind == "Gather" and node.input[1] in negative:
            raise misrun(
                "gathers by a Range with a negative end or step",
                "Take those elements with a Slice, and export it again.",
            )
        is_negative = kind == "Range" and any(number(value(n), "an end") < 0 for n in node.input)
        if is_negative or (kind in _PASSING and negative.intersection(node.input)):
            negative.update(node.output)


def misrun(pattern: str, remedy: str) -> InputError:
    """The refusal of a model that the runtime may get wrong."""
    cause = f"The model {pattern}, which ONNX Runtime may compute otherwise than ONNX defines it."
    return InputError("unsupported_operator", cause, remedy)
