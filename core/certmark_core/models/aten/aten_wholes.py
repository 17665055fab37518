"""ATen's operators on token ids, masks and positions."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from certmark_core.graph import whole_numbers
from certmark_core.graph.refusals import UnsupportedVariantError
from certmark_core.graph.trace import Operand, Trace, Value
from certmark_core.models.aten.aten_shapes import VIEWS, Lowerings, convert

TABLE = Lowerings()


def _compare(how: Callable[[Any, Any], Any], trace: Trace, x: Operand, other: Any) -> Operand:
    return whole_numbers.compare(trace, how, x, other)


for _how in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge):
    TABLE.lowers(f"{_how.__name__}.Scalar", f"{_how.__name__}.Tensor")(partial(_compare, _how))
TABLE.lowers("__and__.Tensor")(lambda trace, x, other: whole_numbers.both(trace, x, other))
TABLE.lowers("__or__.Tensor")(lambda trace, x, other: whole_numbers.either(trace, x, other))
TABLE.lowers("bitwise_not")(whole_numbers.negation)
TABLE.lowers("cumsum")(whole_numbers.running_sum)
TABLE.lowers("gather")(whole_numbers.elements)
TABLE.lowers("min.other")(lambda trace, x, other: trace.add("minimum", x, other))
TABLE.lowers("where.self", "where.Scalar", "where.ScalarOther", "where.ScalarSelf")(
    lambda trace, condition, x, other: whole_numbers.where(trace, condition, x, other)
)


@TABLE.lowers("masked_fill.Scalar")
def _masked_fill(trace: Trace, x: Operand, mask: Operand, value: float) -> Operand:
    filling = torch.tensor(value, dtype=x.dtype) if isinstance(x, Tensor) else value
    return whole_numbers.where(trace, mask, filling, x)


@TABLE.lowers("embedding")
def _embedding(trace: Trace, weight: Operand, indices: Operand, padding_idx: int = -1) -> Operand:
    """`padding_idx` only keeps one row from being trained."""
    return whole_numbers.look_up(trace, weight, 0, indices)


@VIEWS.lowers("type_as")
def _type_as(trace: Trace, x: Operand, other: Operand) -> Operand:
    if isinstance(other, Tensor):
        return convert(trace, x, other.dtype)  # type: ignore[no-any-return]
    # A value's own type is not kept, so only what every type holds alike can be converted to it.
    if whole_numbers.is_whole(trace, other):
        whole_numbers.require_whole(trace, x)
    return convert(trace, x, torch.float32)  # type: ignore[no-any-return]


@TABLE.lowers("arange", "arange.start", "arange.start_step")
def _arange(
    trace: Trace,
    end: int,
    start: int = 0,
    step: int = 1,
    dtype: torch.dtype | None = None,
    **placement: Any,
) -> Tensor:
    if not all(isinstance(each, int) for each in (start, end, step)):
        raise UnsupportedVariantError("steps that are not whole numbers")
    trace.reserve([len(range(start, end, step))])
    return torch.arange(start, end, step, dtype=dtype)


@TABLE.lowers("full_like")
def _full_like(
    trace: Trace, x: Operand, fill_value: float, dtype: torch.dtype | None = None, **placement: Any
) -> Tensor:
    trace.reserve(x.shape)
    like = torch.float32 if isinstance(x, Value) else x.dtype
    return torch.full(x.shape, fill_value, dtype=dtype or like)


def _of_constant(compute: Callable[[Tensor], Tensor], trace: Trace, x: Operand) -> Tensor:
    if isinstance(x, Value):
        raise UnsupportedVariantError("an operand that is not a constant")
    trace.reserve(x.shape)
    return compute(x)


TABLE.lowers("ceil")(partial(_of_constant, torch.ceil))
TABLE.lowers("sign")(partial(_of_constant, torch.sign))
