"""ATen's operators that fill a tensor or compare constants, as Swin does to make its masks."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from certmark_core.graph import shaping
from certmark_core.graph.refusals import UnsupportedVariantError
from certmark_core.graph.trace import Operand, Trace, Value
from certmark_core.models.aten.aten_shapes import Lowerings, convert

TABLE = Lowerings()


@TABLE.lowers("copy")
def _copy(trace: Trace, x: Operand, src: Operand, non_blocking: bool = False) -> Operand:
    src = convert(trace, src, x.dtype if isinstance(x, Tensor) else torch.float32)
    if (filled := shaping.expand(trace, src, x.shape)).shape != x.shape:
        raise ValueError("the source is larger than its target")
    return filled


@TABLE.lowers("fill.Tensor", "fill.Scalar")
def _fill(trace: Trace, x: Operand, value: Operand | float) -> Operand:
    if isinstance(value, Value | Tensor):
        return _copy(trace, x, value)
    return _copy(
        trace, x, torch.tensor(value, dtype=torch.float64 if type(value) is float else None)
    )


TABLE.lowers("zero")(partial(_fill, value=0))


def _of_constants(
    compute: Callable[..., Tensor], trace: Trace, x: Operand, **more: Operand
) -> Tensor:
    operands = (x, *more.values())
    if any(isinstance(each, Value) for each in operands):
        raise UnsupportedVariantError("an operand that depends on the input or a weight")
    trace.reserve(torch.broadcast_shapes(*(getattr(each, "shape", ()) for each in operands)))
    return compute(x, **more)


for _compute in (torch.eq, torch.ne, torch.masked_fill):
    TABLE.lowers(f"{_compute.__name__}.Scalar")(partial(_of_constants, _compute))
