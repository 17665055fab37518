"""Carry rows from an affine operator's result back to one of its operands.

Only the linear part matters: rows act on distances from a centre, in which biases cancel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from certmark_core.bounds.linear.windowed_rows import Rows, Shape, Window
from certmark_core.graph.graph import Node
from certmark_core.graph.operators import OPERATORS

# Transposed convolutions run far below their speed on small windows, and into few channels.
_SMALL_MATRIX = 1 << 17
_FEW_CHANNELS = 4


@dataclass(frozen=True)
class Edge:
    """Operand `position` of `node`, of shape `shape` for one input.

    `operands` holds the node's fixed operands, and zeros (1, ...) for those that vary.
    """

    node: Node
    position: int
    shape: Shape
    operands: tuple[Tensor | None, ...]
    matrices: dict[object, Tensor] = field(default_factory=dict)

    def fixed(self, position: int) -> Tensor:
        operand = self.operands[position]
        assert operand is not None
        return operand


def _linear(rows: Rows, edge: Edge) -> Rows:
    return Rows(rows.dense().weights @ edge.fixed(1), edge.shape, rows.origin)


def grown(window: Window, edge: Edge) -> Window:
    """Where a window lies before a two-dimensional convolution."""
    return window.before(edge.node.attrs["stride"], edge.node.attrs["padding"])


def _transposed(
    weights: Tensor, edge: Edge, padding: Sequence[int], unread: Sequence[int]
) -> Tensor:
    """The transposed convolution, with `padding` cut from each edge and `unread` zeros added."""
    kernel, attrs = edge.fixed(1), edge.node.attrs
    stride, dilation, groups = attrs["stride"], attrs["dilation"], attrs["groups"]
    size, transposed = len(weights), True
    if kernel.is_cpu and kernel.dtype == torch.float64:
        # These kernels fill a buffer of columns for the whole batch, so keep that in the cache.
        size = max(1, _SMALL_MATRIX // (kernel[0].numel() * weights.shape[2:].numel()))
        rims = [span - 1 - pad for span, pad in zip(_spans(edge), padding, strict=True)]
        if {groups, *stride} == {1} and min(rims) >= 0:
            # The same sums as a plain convolution, which is up to twice as fast.
            kernel = kernel.transpose(0, 1).flip(list(range(2, kernel.ndim))).contiguous()
            weights, padding, transposed = weights.contiguous(), rims, False
    parts = [
        torch.convolution(part, kernel, None, stride, padding, dilation, transposed, unread, groups)
        for part in weights.split(size)
    ]
    return torch.cat(parts) if parts[1:] else parts[0]


def _spans(edge: Edge) -> list[int]:
    sides = zip(edge.node.attrs["dilation"], edge.fixed(1).shape[2:], strict=True)
    return [step * (size - 1) + 1 for step, size in sides]


def _spread_windows(windows: Tensor, edge: Edge) -> Tensor:
    """The transposed convolution of (R, C, height, width), with nothing cut from its edges."""
    spread = partial(_transposed, edge=edge, padding=(0, 0), unread=(0, 0))
    count, channels, height, width = windows.shape
    size = channels * height * width
    key = (height, width, torch.is_grad_enabled())
    if key not in edge.matrices:
        if count < size or size * spread(windows[:1]).numel() > _SMALL_MATRIX:
            return spread(windows)
        units = torch.eye(size, dtype=windows.dtype, device=windows.device)
        images = spread(units.view(size, height, width, channels).permute(0, 3, 1, 2))
        edge.matrices[key] = images.permute(0, 2, 3, 1).contiguous()
    matrix = edge.matrices[key]
    product = windows.permute(0, 2, 3, 1).reshape(count, size) @ matrix.flatten(1)
    return product.view(count, *matrix.shape[1:]).permute(0, 3, 1, 2)


def _convolution(rows: Rows, edge: Edge) -> Rows:
    kernel, attrs = edge.fixed(1), edge.node.attrs
    stride, dilation, groups = attrs["stride"], attrs["dilation"], attrs["groups"]
    if rows.window is not None:
        weights = _spread_windows(rows.trimmed(), edge)
        result = Rows(weights, edge.shape, rows.origin, grown(rows.window, edge))
        small = weights.shape[2:].numel() < edge.shape[1] * edge.shape[2]
        return result if small else result.dense()
    padding = attrs["padding"]
    if kernel.ndim == 4 and groups == 1 and kernel.shape[1] <= _FEW_CHANNELS:
        columns = kernel.flatten(1).T.expand(len(rows.weights), -1, -1) @ rows.weights.flatten(2)
        weights = F.fold(columns, edge.shape[1:], kernel.shape[2:], dilation, padding, stride)
        return Rows(weights, edge.shape, rows.origin)
    sides = zip(edge.shape[1:], padding, _spans(edge), stride, strict=True)
    unread = [(size + 2 * pad - span) % step for size, pad, span, step in sides]
    return Rows(_transposed(rows.weights, edge, padding, unread), edge.shape, rows.origin)


def _scaled(rows: Rows, edge: Edge, factor: Tensor | None) -> Rows:
    """For `factor` times the operand, either of which may have been broadcast."""
    if rows.window and rows.shape == edge.shape:
        if factor is None:
            return rows
        if factor.shape[-2:].numel() == 1:
            return rows.holding(rows.weights * factor)
    weights = rows.dense().weights if factor is None else rows.dense().weights * factor
    return Rows(weights.sum_to_size(len(weights), *edge.shape), edge.shape, rows.origin)


def _batch_norm(rows: Rows, edge: Edge) -> Rows:
    factor, gain = (edge.fixed(4) + edge.node.attrs["eps"]).rsqrt(), edge.operands[1]
    factor = factor if gain is None else factor * gain
    return _scaled(rows, edge, factor.view(-1, *(1,) * (len(edge.shape) - 1)))


def _sub(rows: Rows, edge: Edge) -> Rows:
    return _scaled(rows, edge, rows.weights.new_tensor(-1) if edge.position else None)


def _reshape(rows: Rows, edge: Edge) -> Rows:
    return Rows(rows.dense().weights.reshape(-1, *edge.shape), edge.shape, rows.origin)


def _cat(rows: Rows, edge: Edge) -> Rows:
    dim = edge.node.attrs["dim"]
    start = sum(edge.fixed(earlier).shape[dim] for earlier in range(edge.position))
    part = rows.dense().weights.narrow(dim, start, edge.shape[dim - 1])
    return Rows(part, edge.shape, rows.origin)


def _by_gradient(rows: Rows, edge: Edge) -> Rows:
    """The gradient of an affine map is its transpose, at any point."""
    weights = rows.dense().weights
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        point = weights.new_zeros(len(weights), *edge.shape, requires_grad=True)
        operands = [point if at == edge.position else each for at, each in enumerate(edge.operands)]
        result = OPERATORS[edge.node.op].rule(*operands, **edge.node.attrs)
        (moved,) = torch.autograd.grad(result, point, weights, create_graph=differentiable)
    return Rows(moved, edge.shape, rows.origin)


def _pad(rows: Rows, edge: Edge) -> Rows:
    pad = edge.node.attrs["pad"]
    if rows.window is None or any(pad[6:]) or min(pad[4:], default=0) < 0:
        return _by_gradient(rows, edge)
    left, _, top, _, front = [*pad, 0, 0, 0][:5]
    margin = rows.window.margin[0] + top, rows.window.margin[1] + left
    weights = rows.trimmed().narrow(1, front, edge.shape[0])
    return Rows(weights, edge.shape, rows.origin, Window(rows.window.stride, margin))


def _slice(rows: Rows, edge: Edge) -> Rows:
    """A window over every few places of a map is one over the whole map, with zeros between."""
    dim, step = edge.node.attrs["dim"], edge.node.attrs["step"]
    if rows.window is None or dim < 2:
        return _by_gradient(rows, edge)
    size = list(rows.weights.shape)
    size[dim] = (size[dim] - 1) * step + 1
    weights = rows.weights.new_zeros(size)
    weights[(slice(None),) * dim + (slice(None, None, step),)] = rows.trimmed()
    start = range(edge.shape[dim - 1])[edge.node.attrs["start"] :].start
    steps, starts = ((step, 1), (start, 0)) if dim == 2 else ((1, step), (0, start))
    window = rows.window.before(steps, (-starts[0], -starts[1]))
    return Rows(weights, edge.shape, rows.origin, window)


# Each element of their result is a copy of one element of the operand, or a constant.
MOVES = ("reshape", "permute", "slice", "index_select", "pad", "expand")
AVERAGES = ("avg_pool2d", "adaptive_avg_pool2d", "mean", "sum")

RULES: dict[str, Callable[[Rows, Edge], Rows]] = {
    **dict.fromkeys((*MOVES, *AVERAGES, "matmul"), _by_gradient),
    "linear": _linear,
    "convolution": _convolution,
    "batch_norm": _batch_norm,
    "add": lambda rows, edge: _scaled(rows, edge, None),
    "sub": _sub,
    "mul": lambda rows, edge: _scaled(rows, edge, edge.fixed(1 - edge.position)),
    "div": lambda rows, edge: _scaled(rows, edge, 1 / edge.fixed(1)),
    "reshape": _reshape,
    "pad": _pad,
    "slice": _slice,
    "cat": _cat,
}
