"""Which elements of a graph's weights have a path to its output."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certmark_core.graph.graph import INPUT, Graph
from certmark_core.graph.interpreter import Rules, interpret
from certmark_core.graph.operators import ELEMENTWISE, RULES
from certmark_core.graph.survey import downstream

_MASKED = "where, by a fixed mask"


def read_elements(graph: Graph) -> dict[str, Tensor]:
    """Which elements of each weight have a path to the output.

    Gradients trace the paths. No activation can shut, and each node's values and gradients are
    drawn afresh, so that paths neither cancel each other nor fade away. Only a zero that fixed
    numbers make, such as a pruning mask's, ends a path.
    """
    generator = torch.Generator().manual_seed(0)
    graph = _with_masks_worked_out(graph.to("cpu"), generator)

    def redrawn(rule: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *parts, **attrs: _Redraw.apply(rule(*parts, **attrs), generator)

    rules = {op: redrawn(rule) for op, rule in {**RULES, **_ALWAYS_OPEN}.items()}
    weights = {
        name: _redrawn(torch.ones_like(each), generator).requires_grad_()
        for name, each in graph.weights.items()
    }
    x = _redrawn(torch.ones(1, *graph.input_shape), generator)
    with torch.enable_grad():
        output = interpret(graph, rules, x, weights)
        if output.requires_grad:
            output.sum().backward()
    return {
        name: torch.zeros_like(each, dtype=torch.bool) if each.grad is None else each.grad != 0
        for name, each in weights.items()
    }


def _with_masks_worked_out(graph: Graph, generator: torch.Generator) -> Graph:
    """Values that follow from fixed numbers alone become constants that have their true zeros."""
    moving = downstream(graph.nodes, [INPUT, *graph.weights])
    fixed: dict[Any, Any] = {None: None, **graph.buffers, **graph.constants}
    nodes, masks = [], {}
    for node in graph.nodes:
        if node.name in moving or node is graph.nodes[-1]:
            is_masked = node.op == "where" and node.inputs[0] in fixed
            nodes.append(replace(node, op=_MASKED) if is_masked else node)
        else:
            fixed[node.name] = RULES[node.op](*map(fixed.get, node.inputs), **node.attrs)
            masks[node.name] = _redrawn(fixed[node.name], generator)
    return replace(graph, nodes=tuple(nodes), constants={**graph.constants, **masks})


def _redrawn(values: Tensor, generator: torch.Generator) -> Tensor:
    """Zeros and whole-number tensors stay, and all else becomes a random number from 1 to 2."""
    if not values.is_floating_point():
        return values
    return torch.rand(values.shape, generator=generator).add_(1).mul_(values != 0)


class _Redraw(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, generator: torch.Generator) -> Tensor:
        context.generator = generator
        return _redrawn(values, generator)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _redrawn(gradient, context.generator), None


def _window_sums(x: Tensor, *, kernel_size: list[int], **window: Any) -> Tensor:
    """A pool of a max pool's shape, which reads every element that could be the largest."""
    shape = F.max_pool2d(x, kernel_size, **window).shape
    stride, (top, left) = window.get("stride") or kernel_size, window.get("padding", (0, 0))
    # With `ceil_mode`, a last window may reach up to one stride further.
    planes = F.pad(x.reshape(-1, 1, *x.shape[-2:]), (left, left + stride[1], top, top + stride[0]))
    sums = F.conv2d(
        planes, x.new_ones(1, 1, *kernel_size), None, stride, 0, window.get("dilation", 1)
    )
    return sums[..., : shape[-2], : shape[-1]].reshape(shape)


def _each_channel(x: Tensor, *parts: Tensor | None, **_: Any) -> Tensor:
    """A BatchNorm's paths. PyTorch's own gives its statistics no gradient."""
    shape = -1, *[1] * (x.ndim - 2)
    scale, shift, mean, variance = (1 if each is None else each.reshape(shape) for each in parts)
    return (x + mean + variance) * scale + shift


def _open(op: str, *parts: Tensor, **attrs: Any) -> Tensor:
    """An activation that passes every path on. It keeps a zero if the real one does."""
    at_zero = RULES[op](*(torch.zeros(()) for _ in parts), **attrs)
    return sum(parts, (at_zero != 0).float())


_ALWAYS_OPEN: Rules = {
    **{op: partial(_open, op) for op in ELEMENTWISE - {"add", "sub", "mul", "div"}},
    _MASKED: RULES["where"],
    "amax": torch.mean,
    "embedding": lambda ids, table: ids * table.sum(0),
    "batch_norm": _each_channel,
    "max_pool2d": _window_sums,
}
