"""Add reshapes, slices and padding to a trace, in the one form that every format is brought to."""

import math
from collections.abc import Sequence

import torch

from certmark_core.graph.refusals import UnsupportedVariantError
from certmark_core.graph.trace import Operand, Trace

# Exporters write an end at least this large for "to the end".
_OPEN_END = 2**31 - 1


def axis(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise IndexError(f"there is no axis {dim} among {rank}")
    return dim % rank


def reshape(trace: Trace, x: Operand, shape: Sequence[int]) -> Operand:
    return x if tuple(shape) == tuple(x.shape) else trace.add("reshape", x, shape=list(shape))


def unsqueeze(trace: Trace, x: Operand, dims: Sequence[int]) -> Operand:
    shape = list(x.shape)
    for dim in sorted(axis(dim, x.ndim + len(dims)) for dim in dims):
        shape.insert(dim, 1)
    return reshape(trace, x, shape)


def squeeze(trace: Trace, x: Operand, dims: Sequence[int] | None) -> Operand:
    chosen = range(x.ndim) if dims is None else [axis(dim, x.ndim) for dim in dims]
    kept = [size for dim, size in enumerate(x.shape) if size != 1 or dim not in chosen]
    return reshape(trace, x, kept)


def permute(trace: Trace, x: Operand, dims: Sequence[int]) -> Operand:
    order = [axis(dim, x.ndim) for dim in dims]
    if earlier := trace.producer(x, "permute"):
        x = trace.values[str(earlier.inputs[0])]
        order = [earlier.attrs["dims"][dim] for dim in order]
    return x if order == list(range(x.ndim)) else trace.add("permute", x, dims=order)


def transpose(trace: Trace, x: Operand, dim0: int = -2, dim1: int = -1) -> Operand:
    order = list(range(x.ndim))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return permute(trace, x, order)


def narrow(
    trace: Trace, x: Operand, dim: int, start: int | None, end: int | None, step: int = 1
) -> Operand:
    """`x[start:end:step]` along `dim`, by Python's rules."""
    dim = axis(dim, x.ndim)
    kept = range(x.shape[dim])[start:end:step]
    if start or step != 1 or (end is not None and end < _OPEN_END):
        trace.steps[-1].lengths.append(x.shape[dim])
    if kept == range(x.shape[dim]):
        return x
    if step < 0:
        trace.reserve([len(kept)])
        return take(trace, x, dim, torch.tensor(kept, dtype=torch.int64))
    return trace.add("slice", x, dim=dim, start=kept.start, end=kept.stop, step=step)


def split(trace: Trace, x: Operand, dim: int, sizes: Sequence[int]) -> list[Operand]:
    if sum(sizes) != x.shape[dim] or min(sizes) < 0:
        raise ValueError(f"parts of {list(sizes)} do not make {x.shape[dim]}")
    parts, start = [], 0
    for size in sizes:
        parts.append(narrow(trace, x, dim, start, start + size))
        start += size
    return parts


def take(trace: Trace, x: Operand, dim: int, index: Operand) -> Operand:
    """`x[index]` along `dim`, which gives way to the axes of `index`."""
    if not isinstance(index, torch.Tensor) or index.dtype not in (torch.int32, torch.int64):
        raise UnsupportedVariantError("indices that are not constant whole numbers")
    dim = axis(dim, x.ndim)
    size = x.shape[dim]
    trace.reserve(index.shape)
    if ((index < -size) | (index >= size)).any():
        raise IndexError(f"an index lies outside an axis of {size}")
    flat = index.flatten().long() % size
    if len(flat) == 1:
        taken = narrow(trace, x, dim, int(flat), int(flat) + 1)
    else:
        taken = trace.add("index_select", x, flat, dim=dim)
    return reshape(trace, taken, (*x.shape[:dim], *index.shape, *x.shape[dim + 1 :]))


def cat(trace: Trace, parts: Sequence[Operand], dim: int) -> Operand:
    parts = [part for part in parts if math.prod(part.shape)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    return trace.add("cat", *parts, dim=axis(dim, parts[0].ndim))


def with_part(trace: Trace, x: Operand, part: Operand, dim: int, start: int) -> Operand:
    """`x` with `part` in the place of its elements from `start` on, along `dim`."""
    end = start + part.shape[dim]
    before = [narrow(trace, x, dim, 0, start)] if start else []
    after = [narrow(trace, x, dim, end, None)] if end < x.shape[dim] else []
    return cat(trace, [*before, part, *after], dim)


def expand(trace: Trace, x: Operand, shape: Sequence[int]) -> Operand:
    """Broadcast `x` against `shape`."""
    full = tuple(torch.broadcast_shapes(x.shape, tuple(shape)))
    return x if full == tuple(x.shape) else trace.add("expand", x, shape=full)


def tile(trace: Trace, x: Operand, repeats: Sequence[int]) -> Operand:
    x = reshape(trace, x, (1,) * (len(repeats) - x.ndim) + tuple(x.shape))
    for dim, (size, count) in enumerate(zip(x.shape, repeats, strict=True)):
        if size == 1:
            x = expand(trace, x, (*x.shape[:dim], count, *x.shape[dim + 1 :]))
        elif count != 1:
            trace.reserve([size * count])
            x = take(trace, x, dim, torch.arange(size * count) % size)
    return x


def pad(
    trace: Trace,
    x: Operand,
    widths: Sequence[tuple[int, int]],
    mode: str = "constant",
    value: float = 0.0,
) -> Operand:
    """Pad the last axes, each by its pair of `widths` before and after."""
    if len(widths) > x.ndim:
        raise ValueError(f"{len(widths)} axes cannot be padded among {x.ndim}")
    if mode == "constant":
        if not math.isfinite(value):
            raise UnsupportedVariantError("an infinite value")
        for size, pair in zip(x.shape[::-1], widths[::-1], strict=False):
            if size + sum(min(width, 0) for width in pair) < 0:
                raise UnsupportedVariantError("more cropping than there are elements")
        flat = [width for pair in reversed(widths) for width in pair]
        while flat[-2:] == [0, 0]:
            del flat[-2:]
        return trace.add("pad", x, pad=flat, value=value) if flat else x
    for dim, (before, after) in enumerate(widths, start=x.ndim - len(widths)):
        if min(before, after) < 0:
            raise UnsupportedVariantError(f"negative {mode} padding")
        if before or after:
            trace.reserve([before + x.shape[dim] + after])
            index = torch.arange(-before, x.shape[dim] + after)
            x = take(trace, x, dim, _folded_back(index, x.shape[dim], mode))
    return x


def _folded_back(index: torch.Tensor, size: int, mode: str) -> torch.Tensor:
    match mode:
        case "replicate":
            return index.clamp(0, size - 1)
        case "circular":
            return index % size
        case "reflect":
            return size - 1 - (index % max(2 * size - 2, 1) - (size - 1)).abs()
    raise UnsupportedVariantError(f"{mode} padding")
