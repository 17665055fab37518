"""Add transposed convolutions, three-dimensional pooling and resizing to a trace.

Each is spelt with operators that every table of rules already knows in just that form, so none can
be taken for its plainer namesake. Only interpolation has an operator of its own, `resample`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certmark_core.graph import canonical, refusals
from certmark_core.graph.canonical import Widths, convolution, reduce
from certmark_core.graph.refusals import UnsupportedVariantError, require_within
from certmark_core.graph.shaping import pad, permute, reshape, take, transpose
from certmark_core.graph.trace import Operand, Trace

_PROBE_ELEMENTS = 2**22


def transposed_convolution(
    trace: Trace,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    crops: Widths,
    *,
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Operand:
    """`crops` come off each end of the whole output. A negative one adds places instead.

    It is a convolution of the input, spread out with zeros and mirrored, whose result is mirrored
    back. The kernel stays as it is stored, so no index decides which weight goes where.
    """
    if not x.ndim == weight.ndim == len(crops) + 2:
        raise UnsupportedVariantError("an input that is not (batch, channels, ...)")
    if min(groups, *stride, *dilation) < 1:
        raise ValueError("strides, dilations and groups must be positive")
    sizes, kernel = x.shape[2:], weight.shape[2:]
    x = pad(trace, x, [(0, 1)] * len(sizes))
    axes = zip(sizes, kernel, stride, dilation, crops, strict=True)
    for dim, (size, k, step, gap, (before, after)) in enumerate(axes, start=2):
        span = (k - 1) * gap
        length = (size - 1) * step + span + 1 - before - after
        trace.reserve([length + span])
        place = length - 1 + before - torch.arange(length + span)
        is_stored = (place % step == 0) & (place >= 0) & (place < size * step)
        x = take(trace, x, dim, torch.where(is_stored, place // step, size))
    if groups == 1:
        weight = transpose(trace, weight, 0, 1)
    else:
        grouped = reshape(trace, weight, (groups, -1, *weight.shape[1:]))
        turned = transpose(trace, grouped, 1, 2)
        weight = reshape(trace, turned, (-1, *turned.shape[2:]))
    plain = {"stride": [1] * len(sizes), "dilation": dilation, "groups": groups}
    x = convolution(trace, x, weight, bias, [(0, 0)] * len(sizes), **plain)
    for dim in range(2, x.ndim):
        trace.reserve([x.shape[dim]])
        x = take(trace, x, dim, torch.arange(x.shape[dim]).flip(0))
    return x


def pool(trace: Trace, op: str, x: Operand, **attrs: Any) -> Operand:
    """What `canonical.pool` does, over up to three axes."""
    if len(attrs["kernel_size"]) < 3:
        return canonical.pool(trace, op, x, **attrs)
    if x.ndim != 5 or len(attrs["kernel_size"]) != 3:
        raise UnsupportedVariantError("an input that is not (batch, channels, ...)")
    if op == "avg_pool2d":
        return _average_volumes(trace, x, **attrs)
    # The largest in a box is the largest of its planes' largest.
    lists = {name: attrs.pop(name) for name in ("kernel_size", "stride", "dilation", "padding")}
    batch, channels, depth, *plane = x.shape
    planes = reshape(trace, x, (batch, channels * depth, *plane))
    planes = trace.add(op, planes, **attrs, **{name: each[1:] for name, each in lists.items()})
    columns = reshape(trace, planes, (batch, channels, depth, -1))
    along = {name: [each[0], int(name != "padding")] for name, each in lists.items()}
    columns = trace.add(op, columns, **attrs, **along)
    return reshape(trace, columns, (*columns.shape[:3], *planes.shape[2:]))


def _average_volumes(
    trace: Trace,
    x: Operand,
    *,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
) -> Operand:
    """Each window is one sum, as in the runtime, so that bounds allow for all of its rounding."""
    counts = torch.ones(())
    for dim in (4, 3, 2):
        size, (k, step, width) = x.shape[dim], (w[dim - 2] for w in (kernel_size, stride, padding))
        trace.reserve([size + 2 * width, -(-k // step)])
        windows = F.avg_pool1d(torch.zeros(1, size), k, step, width, ceil_mode).shape[1]
        place = torch.arange(windows)[:, None] * step + torch.arange(k) - width
        is_inside = (place >= 0) & (place < size)
        if not is_inside.all():
            x = pad(trace, x, [(0, 1), *[(0, 0)] * (x.ndim - dim - 1)])
        x = take(trace, x, dim, torch.where(is_inside, place, size))
        counted = place < size + width if count_include_pad else is_inside
        trace.reserve([windows, *counts.shape])
        counts = counted.sum(1).reshape(-1, *[1] * counts.ndim) * counts
    x = permute(trace, x, (0, 1, 2, 4, 6, 3, 5, 7))
    x = reshape(trace, x, (*x.shape[:5], -1))
    if (counts == x.shape[-1]).all():
        return reduce(trace, "mean", x, [5], keep=False)
    return trace.add("div", reduce(trace, "sum", x, [5], keep=False), counts)


def resize(
    trace: Trace, x: Operand, kernel: Callable[[Tensor], Tensor], most: Sequence[float]
) -> Operand:
    """Resize the axes after the first two, as the runtime's own `kernel` does, to `most` at most.

    Runtimes differ in how they round a position, and one pixel's shift is another model. So the
    kernel is shown each row and column alone, and tells where that goes.
    """
    sizes = x.shape[2:]
    largest = math.prod(math.ceil(max(pair)) for pair in zip(sizes, most, strict=True))
    require_within(sum(sizes) * largest, 4 * refusals.MAX_LIVE_ELEMENTS, "steps in one resizing")
    require_within(largest, refusals.MAX_VALUE_ELEMENTS, "elements in one value")
    for at, size in enumerate(sizes):
        trace.reserve([size, math.ceil(most[at])])
        columns = []
        for lit in torch.arange(size).split(max(1, _PROBE_ELEMENTS // largest)):
            lines = F.one_hot(lit, size).float().reshape(-1, 1, size, *[1] * (len(sizes) - at - 1))
            lines = lines.reshape(len(lit), *[1] * (at + 1), *lines.shape[2:])
            shown = kernel(lines.expand(-1, 1, *sizes).contiguous())
            columns.append(shown.movedim(at + 2, 1).flatten(2)[..., 0])
        x = _resampled(trace, x, at + 2, torch.cat(columns).T)
        trace.steps[-1].lengths += [size, x.shape[at + 2]]
    return x


def _resampled(trace: Trace, x: Operand, dim: int, matrix: Tensor) -> Operand:
    """Each row of `matrix` weighs the elements along `dim` into one of the result's."""
    index = matrix.abs().topk(max(1, int((matrix != 0).sum(1).max()))).indices
    shares = matrix.gather(1, index)
    if not (shares == 1).all() or index.shape[1] > 1:
        return trace.add("resample", x, index, shares, dim=dim)
    is_same = index.flatten().tolist() == list(range(x.shape[dim]))
    return x if is_same else take(trace, x, dim, index[:, 0])
