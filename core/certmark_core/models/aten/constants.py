"""ATen's operators whose results are known while translating: sizes and filled tensors."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from certmark_core.graph.trace import Operand, Trace
from certmark_core.models.aten.table import Table

TABLE = Table()
TABLE.lowers("sym_size.int")(lambda trace, x, dim: x.shape[dim])
# It checks a type or a device, and both are ours to choose.
TABLE.lowers("_assert_tensor_metadata")(lambda trace, **expected: [])


def _size_arithmetic(compute: Callable[[int, int], int], trace: Trace, a: int, b: int) -> int:
    result = compute(operator.index(a), operator.index(b))
    if abs(result) >= 2**63:
        raise OverflowError("a size does not fit 64 bits")
    return result


for _compute in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod):
    TABLE.lowers(f"operator.{_compute.__name__}")(partial(_size_arithmetic, _compute))


def _filled(
    fill: float,
    trace: Trace,
    size: Sequence[int] | None = None,
    x: Operand | None = None,
    dtype: torch.dtype | None = None,
    **placement: Any,
) -> Tensor:
    shape = x.shape if size is None and x is not None else size or ()
    trace.reserve(shape)
    like = x.dtype if isinstance(x, Tensor) else torch.float32
    return torch.full(shape, fill, dtype=dtype or like)


TABLE.lowers("zeros", "new_zeros", "zeros_like")(partial(_filled, 0))
TABLE.lowers("ones", "new_ones", "ones_like")(partial(_filled, 1))
