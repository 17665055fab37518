"""ATen's operators that move elements, work out sizes or fill tensors.

Each has a lowering: a function that adds our own operators to a trace in its place.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from certmark_core.graph import shaping, whole_numbers
from certmark_core.graph.refusals import MAX_NODES, UnsupportedVariantError, require_within
from certmark_core.graph.trace import Operand, Trace, Value

Lowering = Callable[..., Any]
_L = TypeVar("_L", bound=Lowering)


class Lowerings(dict[str, Lowering]):
    """Lowerings by ATen operator and overload, such as `add.Tensor`.

    A lowering takes the trace, then the operator's arguments under their ATen names, with `x` for
    `self` or `input`. An argument that it does not list is refused, never ignored.
    """

    def lowers(self, *targets: str) -> Callable[[_L], _L]:
        """Register a function. A target without an overload means the default one."""

        def register(lowering: _L) -> _L:
            self.update({t if "." in t else f"{t}.default": lowering for t in targets})
            return lowering

        return register


# In PyTorch, the result of these may share memory with `x`.
VIEWS = Lowerings()
TABLE = Lowerings()

VIEWS.lowers("reshape")(shaping.reshape)
VIEWS.lowers("permute")(shaping.permute)
VIEWS.lowers("transpose.int", "swapdims")(shaping.transpose)
VIEWS.lowers("mT")(lambda trace, x: shaping.transpose(trace, x))
VIEWS.lowers("swapaxes")(lambda trace, x, axis0, axis1: shaping.transpose(trace, x, axis0, axis1))
VIEWS.lowers("t", "numpy_T")(lambda trace, x: shaping.permute(trace, x, range(x.ndim)[::-1]))
VIEWS.lowers("view", "_unsafe_view")(lambda trace, x, size: shaping.reshape(trace, x, size))
VIEWS.lowers("unsqueeze")(lambda trace, x, dim: shaping.unsqueeze(trace, x, [dim]))
VIEWS.lowers("reshape_as", "view_as")(
    lambda trace, x, other: shaping.reshape(trace, x, other.shape)
)
VIEWS.lowers("expand_as")(lambda trace, x, other: shaping.expand(trace, x, other.shape))
VIEWS.lowers("alias", "detach", "contiguous")(lambda trace, x, memory_format=None: x)
VIEWS.lowers("dropout", "feature_dropout", "alpha_dropout")(lambda trace, x, p, train: x)
TABLE.lowers("clone", "lift_fresh_copy")(lambda trace, x, memory_format=None: x)
TABLE.lowers("repeat")(shaping.tile)
TABLE.lowers("cat", "concat")(lambda trace, tensors, dim=0: shaping.cat(trace, tensors, dim))


@VIEWS.lowers("to.dtype", "to.dtype_layout", "to.device", "_to_copy")
def convert(trace: Trace, x: Operand, dtype: torch.dtype | None = None, **placement: Any) -> Any:
    """Every floating-point type is read as float32, and the device is ours to choose."""
    if dtype is None:
        return x
    if not isinstance(x, Value):
        trace.reserve(x.shape)
        return x.to(dtype)
    if dtype.is_floating_point:
        return x
    if not whole_numbers.is_whole(trace, x) or dtype not in (torch.bool, torch.int32, torch.int64):
        raise UnsupportedVariantError(f"a conversion to {dtype}")
    return whole_numbers.truth(trace, x) if dtype == torch.bool else x


@VIEWS.lowers("squeeze", "squeeze.dim", "squeeze.dims")
def _squeeze(trace: Trace, x: Operand, dim: Sequence[int] | int | None = None) -> Operand:
    return shaping.squeeze(trace, x, [dim] if isinstance(dim, int) else dim)


@VIEWS.lowers("flatten.using_ints")
def _flatten(trace: Trace, x: Operand, start_dim: int = 0, end_dim: int = -1) -> Operand:
    start, end = shaping.axis(start_dim, x.ndim), shaping.axis(end_dim, x.ndim) + 1
    merged = math.prod(x.shape[start:end])
    return shaping.reshape(trace, x, (*x.shape[:start], merged, *x.shape[end:]))


@VIEWS.lowers("unflatten.int")
def _unflatten(trace: Trace, x: Operand, dim: int, sizes: Sequence[int]) -> Operand:
    dim = shaping.axis(dim, x.ndim)
    return shaping.reshape(trace, x, (*x.shape[:dim], *sizes, *x.shape[dim + 1 :]))


@VIEWS.lowers("expand")
def _expand(trace: Trace, x: Operand, size: Sequence[int], implicit: bool = False) -> Operand:
    return shaping.expand(trace, x, [1 if each == -1 else each for each in size])


@VIEWS.lowers("slice.Tensor")
def _slice(
    trace: Trace,
    x: Operand,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Operand:
    return shaping.narrow(trace, x, dim, start, end, step)


@VIEWS.lowers("narrow")
def _narrow(trace: Trace, x: Operand, dim: int, start: int, length: int) -> Operand:
    first = start + x.shape[dim] if start < 0 else start
    if not 0 <= first <= first + length <= x.shape[dim]:
        raise IndexError(f"a part lies outside an axis of {x.shape[dim]}")
    return shaping.narrow(trace, x, dim, first, first + length)


@VIEWS.lowers("movedim.intlist", "moveaxis.intlist")
def _move_axes(
    trace: Trace, x: Operand, source: Sequence[int], destination: Sequence[int]
) -> Operand:
    pairs = zip(destination, source, strict=True)
    moved = {shaping.axis(to, x.ndim): shaping.axis(at, x.ndim) for to, at in pairs}
    others = (at for at in range(x.ndim) if at not in moved.values())
    dims = [moved[to] if to in moved else next(others) for to in range(x.ndim)]
    return shaping.permute(trace, x, dims)


@VIEWS.lowers("movedim.int", "moveaxis.int")
def _move_axis(trace: Trace, x: Operand, source: int, destination: int) -> Operand:
    return _move_axes(trace, x, [source], [destination])


@VIEWS.lowers("select.int")
def _select(trace: Trace, x: Operand, dim: int, index: int) -> Operand:
    return shaping.take(trace, x, dim, torch.tensor(index))


@VIEWS.lowers("unbind.int")
def _unbind(trace: Trace, x: Operand, dim: int = 0) -> list[Operand]:
    return [shaping.squeeze(trace, part, [dim]) for part in _split(trace, x, 1, dim)]


@VIEWS.lowers("split.Tensor")
def _split(trace: Trace, x: Operand, split_size: int, dim: int = 0) -> list[Operand]:
    whole, rest = divmod(x.shape[dim], split_size)
    require_within(whole, MAX_NODES, "parts of one tensor")
    return shaping.split(trace, x, dim, [split_size] * whole + [rest] * (rest > 0))


@VIEWS.lowers("split_with_sizes")
def _split_sizes(trace: Trace, x: Operand, split_sizes: list[int], dim: int = 0) -> list[Operand]:
    return shaping.split(trace, x, dim, split_sizes)


@VIEWS.lowers("chunk")
def _chunk(trace: Trace, x: Operand, chunks: int, dim: int = 0) -> Any:
    return _split(trace, x, -(-x.shape[dim] // chunks), dim)


@TABLE.lowers("stack")
def _stack(trace: Trace, tensors: Sequence[Operand], dim: int = 0) -> Operand:
    return shaping.cat(trace, [shaping.unsqueeze(trace, each, [dim]) for each in tensors], dim)


@TABLE.lowers("index.Tensor")
def _index(trace: Trace, x: Operand, indices: Sequence[Operand | None]) -> Operand:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) == len(indices) > 1:
        return whole_numbers.at_indices(trace, x, [index for _, index in given])
    if len(given) != 1:
        raise UnsupportedVariantError("indices for several axes that do not come first")
    return shaping.take(trace, x, *given[0])


@TABLE.lowers("index_select")
def _index_select(trace: Trace, x: Operand, dim: int, index: Operand) -> Operand:
    """Even a lone index leaves the axis in place."""
    return shaping.take(trace, x, dim, shaping.reshape(trace, index, (math.prod(index.shape),)))


@TABLE.lowers("pixel_shuffle")
def _pixel_shuffle(trace: Trace, x: Operand, upscale_factor: int) -> Operand:
    (*outer, channels, rows, columns), by = x.shape, upscale_factor
    cut = shaping.reshape(trace, x, (*outer, channels // by**2, by, by, rows, columns))
    moved = shaping.permute(trace, cut, [*range(len(outer)), -5, -2, -4, -1, -3])
    return shaping.reshape(trace, moved, (*outer, channels // by**2, rows * by, columns * by))


@TABLE.lowers("pixel_unshuffle")
def _pixel_unshuffle(trace: Trace, x: Operand, downscale_factor: int) -> Operand:
    (*outer, channels, rows, columns), by = x.shape, downscale_factor
    cut = shaping.reshape(trace, x, (*outer, channels, rows // by, by, columns // by, by))
    moved = shaping.permute(trace, cut, [*range(len(outer)), -5, -3, -1, -4, -2])
    return shaping.reshape(trace, moved, (*outer, channels * by**2, rows // by, columns // by))


@TABLE.lowers("channel_shuffle")
def _channel_shuffle(trace: Trace, x: Operand, groups: int) -> Operand:
    grouped = _unflatten(trace, x, 1, (groups, -1))
    return shaping.reshape(trace, shaping.transpose(trace, grouped, 1, 2), x.shape)


@TABLE.lowers("roll")
def _roll(trace: Trace, x: Operand, shifts: Sequence[int], dims: Sequence[int] = ()) -> Operand:
    if not dims:
        raise UnsupportedVariantError("no `dims`")
    for shift, dim in zip(shifts, dims, strict=True):
        trace.steps[-1].lengths.append(x.shape[dim])  # Even a whole turn depends on it.
        if cut := -shift % x.shape[dim]:
            parts = shaping.split(trace, x, dim, [cut, x.shape[dim] - cut])
            x = shaping.cat(trace, parts[::-1], dim)
    return x


@TABLE.lowers("flip")
def _flip(trace: Trace, x: Operand, dims: Sequence[int]) -> Operand:
    for dim in dims:
        x = shaping.narrow(trace, x, dim, None, None, -1)
    return x


@TABLE.lowers("pad", "constant_pad_nd")
def _pad(
    trace: Trace, x: Operand, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Operand:
    widths = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    return shaping.pad(trace, x, widths, mode, value or 0.0)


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
