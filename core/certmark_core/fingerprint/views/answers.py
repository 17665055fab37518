"""φ from a suspect's scores alone: how far the original's weights must move to give them.

The weights become w₀ + a·u, where a is the root mean square of each row, and φ is the fitted u.
Every setting is fixed here, so that a claimant has nothing to choose.
"""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from certmark_core.data.dataset import Dataset
from certmark_core.graph.feeding import inputs_for
from certmark_core.graph.graph import Graph
from certmark_core.graph.hits import scores
from certmark_core.graph.operators import operations
from certmark_core.graph.survey import Survey
from certmark_core.schemas.errors import InputError
from certmark_core.training.loop import Checkpoint, Training
from certmark_core.training.recipe import Step
from certmark_core.training.schedule import Schedule

STEPS = 300

_BATCH_SIZE, _RATE, _SEED = 32, 0.01, 0


def centred_scores(graph: Graph, probes: Dataset, rows: slice, device: torch.device) -> Tensor:
    return centred(scores(graph.to(device), inputs_for(graph, probes.x[rows]).to(device)))


def centred(logits: Tensor) -> Tensor:
    """A softmax hides a shift of all logits, so none is compared."""
    found = logits.double().nan_to_num(0, 0, 0)
    return (found - found.mean(1, keepdim=True)).cpu()


def work_of(graph: Graph) -> int:
    """Roughly how many operations one input takes."""
    shapes = Survey.of(graph.to("cpu"), torch.zeros(1, *graph.input_shape)).shapes
    return sum(
        operations(node.op, node.attrs, [shapes[n] for n in node.inputs if n], shapes[node.name])
        for node in graph.nodes
    )


def scaled_like(theirs: Tensor, ours: Tensor) -> Tensor:
    """The suspect's scores at the original's size, which undoes a temperature."""
    length = theirs.norm()
    return (theirs * (ours.norm() / length) if length else theirs).float()


class _Fitting(Training):
    """A suspect chooses its answers, so a fit that diverges gives φ = 0 and fails no trace."""

    def run(self, start: Checkpoint, until: int, seconds: float = math.inf) -> Checkpoint:
        try:
            return super().run(start, until, seconds)
        except InputError:
            return replace(Checkpoint.start(self.graph), step=until)


def fitting(original: Graph, names: Collection[str], probes: Dataset, wanted: Tensor) -> Training:
    """A training whose weights are u. `wanted` has a row for each probe, on the graph's device."""
    start = {name: original.weights[name] for name in names}
    sizes = {
        name: each.flatten(1).norm(dim=1).view(-1, *[1] * (each.ndim - 1))
        / math.sqrt(each[0].numel())
        for name, each in start.items()
    }
    unit = float(wanted.square().mean()) or 1.0

    def loss(step: Step) -> Tensor:
        moved = {name: start[name] + sizes[name] * step.tensors[name] for name in names}
        found = step.parts.logits(original, step.x, moved)
        return F.mse_loss(found - found.mean(1, keepdim=True), wanted[step.y]) / unit

    # Large enough for every probe to be used.
    batch_size = max(_BATCH_SIZE, math.ceil(len(probes) / STEPS))
    return _Fitting(
        replace(
            original, weights={n: torch.zeros_like(each) for n, each in start.items()}, buffers={}
        ),
        replace(probes, y=np.arange(len(probes))),
        loss,
        Schedule(len(probes), STEPS, batch_size, _RATE, _SEED),
        clip=math.inf,
    )
