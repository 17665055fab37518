"""ATen's operators that fill a tensor, as Swin does to make its masks."""

from functools import partial

import torch
from torch import Tensor

from certmark_core.graph import shaping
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
