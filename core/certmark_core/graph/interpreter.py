"""Evaluate a graph with one table of rules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from certmark_core.data.tokens import PADDING
from certmark_core.graph.graph import INPUT, Graph
from certmark_core.graph.operators import RULES, TRAINING_RULES
from certmark_core.schemas.errors import InputError

T = TypeVar("T")
Rules = Mapping[str, Callable[..., Any]]

_TOKENS_AT_ONCE = 2048
# Each pass makes a gradient for every weight, which costs about as much as this many tokens do.
_TOKENS_PER_PASS = 128
_WIDE_LAYER = 1 << 18


def require_rules(graph: Graph, rules: Rules, purpose: str, remedy: str) -> None:
    """Refuse a graph with operators that `rules` lacks, and name them all."""
    if missing := sorted({node.op for node in graph.nodes} - rules.keys()):
        raise InputError(
            "unsupported_operator", f"{purpose} has no rule for: {', '.join(missing)}.", remedy
        )


def interpret(graph: Graph, rules: Rules, x: Any, tensors: Mapping[str, Any]) -> Any:
    """The last node's value, with `tensors` standing in for the graph's own of the same name."""
    values: dict[str | None, Any] = {None: None}
    values.update({**graph.tensors, **tensors, INPUT: x})
    for node, spent in zip(graph.nodes, graph.last_uses, strict=True):
        values[node.name] = rules[node.op](*[values[name] for name in node.inputs], **node.attrs)
        for name in spent:
            del values[name]
    return values[graph.nodes[-1].name]


def logits(
    graph: Graph, x: Tensor, tensors: Mapping[str, Tensor] | None = None, *, training: bool = False
) -> Tensor:
    """Logits (N, classes) for raw inputs `x`, differentiable in `x` and in `tensors`.

    Out of training, each row depends on its own input alone. In training, BatchNorm uses the
    batch's statistics and updates its running ones in place.
    """
    rules = TRAINING_RULES if training else RULES
    if graph.tokens is not None:
        return _by_length(graph, rules, x, tensors or {})
    result: Tensor = interpret(graph, rules, x, tensors or {})
    return result


def _by_length(graph: Graph, rules: Rules, x: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
    """Run each text at the least of the graph's lengths that holds it, except to train it."""
    groups: dict[int, list[int]] = {}
    for row, used in enumerate((x != PADDING).sum(1).tolist()):
        groups.setdefault(min(n for n in graph.lengths if n >= used), []).append(row)
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors.values()):
        rules = {**rules, "linear": _trained_linear}
        for short, long in pairwise(sorted(groups)):
            if (long - short) * len(groups[short]) < _TOKENS_PER_PASS:
                groups[long] += groups.pop(short)
    parts = [
        interpret(graph.at_length(length), rules, part, tensors)
        for length, rows in groups.items()
        for part in x[rows, :length].split(max(1, _TOKENS_AT_ONCE // length))
    ]
    order = torch.tensor([row for rows in groups.values() for row in rows], device=x.device)
    return torch.cat(parts)[order.argsort()]


def _trained_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Hand a wide layer on a CPU to oneDNN, which trains it up to three times as fast.

    It takes a product in bfloat16 where the processor has that, and otherwise a 1×1 convolution.
    """
    if not x.is_cpu or weight.numel() < _WIDE_LAYER:
        return F.linear(x, weight, bias)
    if torch.cpu.get_capabilities().get("avx512_bf16"):
        product = F.linear(x.bfloat16(), weight.bfloat16()).to(x.dtype)
        return product if bias is None else product + bias
    image = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    found = F.conv2d(image, weight[:, :, None, None], bias)
    return found.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


@dataclass
class ShrinkingBatches:
    """Batches of at most `size`, which halves for good whenever a GPU runs out of memory."""

    size: int

    def map(self, count: int, work: Callable[[slice], T]) -> list[T]:
        """`work` on consecutive slices of range(count). A failed call must be safe to repeat."""
        results, start = [], 0
        while length := min(self.size, count - start):
            try:
                results.append(work(slice(start, start + length)))
                start += length
            except torch.OutOfMemoryError:
                if length == 1:
                    raise
                self.size = length // 2
        return results
