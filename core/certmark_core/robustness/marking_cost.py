"""What marking a model costs in certified inputs. Accuracy alone does not show it."""

import math
from bisect import bisect
from dataclasses import replace

import numpy as np
import torch

from certmark_core.bounds.linear import cost
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.regions import Ball
from certmark_core.data.dataset import Dataset
from certmark_core.data.layout import examples
from certmark_core.graph.graph import Graph
from certmark_core.robustness.certify import Prover
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.training import InputCost

_FEWEST_ROWS, _MOST_ROWS, _MOST_WORK = 20, 200, 10**10
_BOUNDS = "crown"
# The radius is the largest of these at which the original keeps most of what it has at the first.
_RADII = (1e-4, 2e-4, 5e-4, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
_KEPT = 0.75
_NOTABLE_LOSS = 0.1


@torch.no_grad()
def input_cost(
    original: Graph, marked: Graph, data: Dataset, device: torch.device
) -> InputCost | None:
    """None if the bounds do not take the model, would take long, or prove nothing of it."""
    if original.tokens is not None:
        return None
    try:
        before, after = (Network(graph.to(device)) for graph in (original, marked))
    except InputError:
        return None
    count = min(len(data), _MOST_ROWS, _MOST_WORK // max(1, cost.work(before, _BOUNDS)))
    if count < _FEWEST_ROWS:
        return None
    x, y = examples(data, np.arange(count) * len(data) // count, original.input_shape, device)
    ball = Ball.within("none", math.inf, 0.0)
    if is_table := data.x.ndim == 2 and data.x.dtype != np.uint8:
        ball = replace(ball, scale=tuple(x.flatten(1).std(0).tolist()))

    def certified(network: Network, epsilon: float) -> int:
        prover = Prover(network, x, y, replace(ball, epsilon=epsilon), rounding=0.0)
        return int(prover.at_epsilon([_BOUNDS]).certified.sum())

    if not (needed := _KEPT * certified(before, _RADII[0])):
        return None
    failing = bisect(_RADII, False, 1, key=lambda epsilon: certified(before, epsilon) < needed)
    epsilon = _RADII[failing - 1]
    return InputCost(
        epsilon=epsilon,
        unit="std" if is_table else None,
        inputs=count,
        certified_before=certified(before, epsilon),
        certified_after=certified(after, epsilon),
    )


def cost_warnings(found: InputCost | None) -> list[Notice]:
    if found is None or found.certified_after >= (1 - _NOTABLE_LOSS) * found.certified_before:
        return []
    message = (
        f"Marking made the model less robust. {found.sentence} If that matters, ask for a weaker "
        "mark, and certify the inputs of the model that you ship."
    )
    return [Notice(code="robustness_fell", message=message)]
