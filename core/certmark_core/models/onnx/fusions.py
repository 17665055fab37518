"""Refuse the patterns that ONNX Runtime's optimiser computes otherwise than the standard says.

Behind a ReLU that is shut at the job's inputs, no comparison with the runtime would show them. The
optimiser moves and removes nodes first, so each pattern is matched loosely.
"""

import math
from collections.abc import Callable, Sequence

import onnx

from certmark_core.data.messages import printable, shape_text
from certmark_core.graph.trace import Operand, Value
from certmark_core.models.onnx.onnx_shapes import number
from certmark_core.schemas.errors import InputError

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
# No optimiser takes one of these out of the middle of a pattern.
_LASTING = {"Conv", "Gemm", "MatMul", "Tanh", "Erf", "Sigmoid", "Softmax"}
# An optimiser drops one of these if it changes nothing.
_PASSING = {"Identity", "Dropout", "Cast", "CastLike", "Reshape", "Expand", "Slice", *_ARITHMETIC}
# A quotient's two parts. `Flipped` is a mean less the values.
_TURNED = (["Sqrt", "Sub"], ["Sqrt", "Flipped"], ["Flipped", "Sqrt"])
# It takes a constant within half of this share for the one in GELU's formula.
_NEARLY = 2e-5


def require_no_wrong_fusion(
    nodes: Sequence[onnx.NodeProto], value: Callable[[str], Operand]
) -> None:
    """`value` gives each of the file's names its translated operand."""
    _require_plain_normalisation(nodes, value)
    _require_means_in_place(nodes, value)
    _require_exact_gelu_constants(nodes, value)
    _require_forward_ranges(nodes, value)
    turned: set[str] = set()
    powered: set[str] = set()
    averaged: set[str] = set()
    for node in nodes:
        kind = node.op_type
        is_turned_product = kind == "MatMul" and turned.intersection(node.input)
        if is_turned_product and any(value(name).ndim == 1 for name in node.input):
            raise _refusal(
                "multiplies a transposed value by a vector",
                "Store the vector as a matrix with one column or row, and export it again.",
            )
        if kind == "Sqrt" and averaged.intersection(node.input):
            raise _refusal(
                "takes the root of a mean of powers other than squares, as if in a LayerNorm",
                "Write the power as a product, and export it again.",
            )
        is_odd_power = kind == "Pow" and number(value(node.input[1]), "an exponent") != 2
        is_mean = kind == "ReduceMean" and not powered.isdisjoint(node.input)
        for marked, starts in (
            (turned, kind == "Transpose"),
            (powered, is_odd_power),
            (averaged, is_mean),
        ):
            if starts or (kind not in _LASTING and marked.intersection(node.input)):
                marked.update(filter(None, node.output))


def _require_plain_normalisation(
    nodes: Sequence[onnx.NodeProto], value: Callable[[str], Operand]
) -> None:
    """The optimiser's LayerNorm pattern ignores the order of a difference and of a quotient.

    It first turns a product with a reciprocal into a quotient.
    """
    made_by: dict[str, str] = {}
    for node in nodes:
        names = [name for name in node.input if name and isinstance(value(name), Value)]
        kind, sources = node.op_type, [made_by.get(name, "") for name in names]
        is_over_number = kind == "Div" and math.prod(value(node.input[0]).shape) == 1
        quotient = [each.removeprefix("1/") for each in sources]
        if kind == "Mul" and sources[:1] != quotient[:1]:
            quotient.reverse()
        is_quotient = kind == "Div" or (kind == "Mul" and sorted(sources) != sorted(quotient))
        if is_quotient and quotient in _TURNED:
            raise _refusal(
                "has a LayerNorm's steps with a difference or a quotient turned around",
                "Write (x − mean) / deviation, and negate or invert that.",
            )
        if sources and (kind == "Reciprocal" or (is_over_number and names[-1] == node.input[1])):
            kind = f"1/{quotient[-1]}"
        elif kind in _PASSING and len(sources) == 1:
            kind = sources[0]
        elif kind == "Sub" and quotient[:1] == ["ReduceMean"]:
            kind = "Flipped"
        made_by.update(dict.fromkeys(node.output, kind))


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
                    raise _refusal(
                        "combines a mean that has lost its axis with values that still have it",
                        "Take the mean with `keepdim=True`, and export it again.",
                    )
            elif node.op_type in (*_PASSING, "Sqrt", "Reciprocal") and rank < ranks[name]:
                ranks[node.output[0]] = ranks[name]


def _require_exact_gelu_constants(
    nodes: Sequence[onnx.NodeProto], value: Callable[[str], Operand]
) -> None:
    if not any(node.op_type in ("Erf", "Tanh") for node in nodes):
        return
    for node in nodes:
        if exact := {"Mul": 0.5, "Add": 1.0}.get(node.op_type):
            for given in map(value, node.input):
                if isinstance(given, Value) or given.numel() != 1:
                    continue
                if 0 < abs(given.item() / exact - 1) < _NEARLY:
                    raise _refusal(
                        f"has the constant {given.item():.9g}, nearly the {exact:g} of a GELU",
                        f"Make it exactly {exact:g}, and export it again.",
                    )


def _require_forward_ranges(
    nodes: Sequence[onnx.NodeProto], value: Callable[[str], Operand]
) -> None:
    """The optimiser turns a Gather by a Range into a Slice, where a negative end means another."""
    negative: set[str] = set()
    for node in nodes:
        kind = node.op_type
        if kind == "Gather" and node.input[1] in negative:
            raise _refusal(
                "gathers by a Range with a negative end or step",
                "Take those elements with a Slice, and export it again.",
            )
        is_negative = kind == "Range" and any(number(value(n), "an end") < 0 for n in node.input)
        if is_negative or (kind in _PASSING and negative.intersection(node.input)):
            negative.update(node.output)


def require_true_annotations(
    graph: onnx.GraphProto,
    nodes: Sequence[onnx.NodeProto],
    value: Callable[[str], Operand],
    *,
    is_batch_open: bool,
) -> None:
    """The optimiser believes the shapes that a file notes for its values, and folds them in.

    Tools that open a batch leave its old size in them. That is harmless, since a model whose
    scores depend on that size is refused.
    """
    read = {name for node in nodes for name in node.input}
    for noted in (*graph.value_info, *graph.output):
        if noted.name in read and noted.type.tensor_type.HasField("shape"):
            sizes = [each.dim_value for each in noted.type.tensor_type.shape.dim]
            shape = (found := value(noted.name)).shape
            has_batch = is_batch_open and isinstance(found, Value) and found.varies
            pairs = list(zip(sizes, shape, strict=False))[has_batch:]
            if len(sizes) != len(shape) or any(0 < size != true for size, true in pairs):
                raise _refusal(
                    f"notes another shape for {printable(noted.name)} than its own, "
                    f"{shape_text(shape)}",
                    "Drop those notes with `del model.graph.value_info[:]`, and save it again.",
                )


def _refusal(pattern: str, remedy: str) -> InputError:
    cause = f"The model {pattern}, which ONNX Runtime may compute otherwise than ONNX defines it."
    return InputError("unsupported_operator", cause, remedy)
