"""A graph made ready to run the same inputs many times on a CPU, while some tensors change.

Each node runs as seldom as it can: once, or once for each set of tensors, or once for each set
and batch. Batches are small enough to stay in cache. Their size depends on shapes alone, because
kernels round differently by batch size.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from certmark_core.graph import rewriting
from certmark_core.graph.graph import INPUT, Graph, Node
from certmark_core.graph.kernels import HAS_ONEDNN, KERNELS
from certmark_core.graph.survey import Survey, downstream

Values = dict[str | None, Any]

_CACHED_VALUES = 1 << 20
_MOST_BATCH_VALUES = 1 << 23
_MOST_KEPT_VALUES = 1 << 24


def cached_batch_size(graph: Graph, survey: Survey, inputs: int) -> int:
    """Every batch reads all the weights, so a large model gets larger batches."""
    weights = sum(tensor.numel() for tensor in graph.weights.values())
    most = max(1, min(max(_CACHED_VALUES, weights // 2), _MOST_BATCH_VALUES) // survey.peak)
    return math.ceil(inputs / math.ceil(inputs / most))


def fits_one_batch(survey: Survey, inputs: int) -> bool:
    return inputs * survey.peak <= _MOST_BATCH_VALUES


class _Stage:
    """Nodes that run together. Of the values that they make, only those `wanted` are kept."""

    def __init__(
        self, nodes: Sequence[Node], rules: Mapping[str, Callable[..., Tensor]], wanted: set[Any]
    ) -> None:
        last = {name: node.name for node in nodes for name in node.inputs}
        passing = {node.name for node in nodes} - wanted
        self._steps = [
            (node, rules[node.op], [n for n in passing & {*node.inputs} if last[n] == node.name])
            for node in nodes
        ]

    def run(self, values: Values) -> Values:
        for node, rule, spent in self._steps:
            values[node.name] = rule(*[values[name] for name in node.inputs], **node.attrs)
            for name in spent:
                del values[name]
        return values


class PreparedGraph:
    """The logits of `x` as a function of the tensors named `changing`. Threads may share it.

    `rules` are for any operators of the caller's own. `working_bytes` is about what a call holds.
    """

    @torch.inference_mode()
    def __init__(
        self,
        graph: Graph,
        survey: Survey,
        x: Tensor,
        changing: Collection[str],
        batch: int,
        rules: Mapping[str, Callable[..., Tensor]],
    ) -> None:
        nodes = rewriting.fold_batch_norms(graph.nodes, survey, len(x))
        if HAS_ONEDNN:
            moving, batches = downstream(nodes, changing), math.ceil(len(x) / batch)
            nodes = list(rewriting.use_onednn(nodes, survey, moving, batch, batches))
        moving, varying = downstream(nodes, changing), downstream(nodes, [INPUT])
        # What the inputs give before any changing tensor acts is kept, unless it is too large.
        read = {name for node in nodes if node.name in moving for name in node.inputs}
        if len(x) * sum(map(survey.size, read & (varying - moving))) > _MOST_KEPT_VALUES:
            moving |= varying

        self._output, rules = nodes[-1].name, {**KERNELS, **rules}
        stages: list[list[Node]] = [[], [], [], []]
        for node in nodes:
            stages[2 * (node.name in moving) + (node.name in varying)].append(node)
        stages[3] = rewriting.work_in_place(stages[3], survey)

        def stage(at: int) -> _Stage:
            later = {name for rest in stages[at + 1 :] for node in rest for name in node.inputs}
            return _Stage(stages[at], rules, later | {self._output})

        tensors: Values = {None: None}
        tensors.update(graph.tensors.items())
        self._fixed, before = stage(0).run(tensors), stage(1)
        self._batches = [
            {name: value for name, value in values.items() if name in varying}
            for values in (before.run(self._fixed | {INPUT: part}) for part in x.split(batch))
        ]
        self._per_call, self._per_batch = stage(2), stage(3)
        copies = sum(
            survey.size(node.inputs[0]) for node in stages[2] if node.inputs[0] in survey.shapes
        )
        # The allocator holds on to about as much again as is in use.
        self.working_bytes = 4 * (copies + 2 * batch * survey.peak)

    @torch.inference_mode()
    def __call__(self, tensors: Mapping[Any, Tensor]) -> Tensor:
        shared = self._per_call.run({**self._fixed, **tensors})
        parts = [self._per_batch.run(shared | batch)[self._output] for batch in self._batches]
        return torch.cat(parts)
