"""Refuse the patterns that ONNX Runtime's optimiser computes otherwise than the standard says.

Behind a ReLU that is shut at the job's inputs, no comparison with the runtime would show them. The
optimiser moves and removes nodes first, so each pattern is matched loosely.
"""

from collections.abc import Callable, Sequence

import onnx

from certmark_core.graph.trace import Operand
from certmark_core.models.onnx.onnx_shapes import number
from certmark_core.schemas.errors import InputError

# No optimiser takes one of these out of the middle of a pattern.
_LASTING = {"Conv", "Gemm", "MatMul", "Tanh", "Erf", "Sigmoid", "Softmax"}


def require_no_wrong_fusion(
    nodes: Sequence[onnx.NodeProto], value: Callable[[str], Operand]
) -> None:
    """`value` gives each of the file's names its translated operand."""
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


def _refusal(pattern: str, remedy: str) -> InputError:
    cause = f"The model {pattern}, which ONNX Runtime may compute otherwise than ONNX defines it."
    return InputError("unsupported_operator", cause, remedy)
