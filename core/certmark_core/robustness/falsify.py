"""Look for counterexamples, and accept only those that replay."""

from functools import partial

import torch
from torch import Tensor

from certmark_core.bounds.linear.ball import Ball, length
from certmark_core.graph.graph import Graph
from certmark_core.graph.interpreter import logits
from certmark_core.robustness.attacks import fgsm, lost_margin, pgd

# Relative to the largest logit. Two runtimes commonly differ by a tenth of this.
_CLEAR_LEAD = 1e-5


@torch.no_grad()
def refutes(graph: Graph, points: Tensor, x: Tensor, labels: Tensor, ball: Ball) -> Tensor:
    """Whether each float32 point lies in the ball and another class clearly wins there, as (N,).

    It must win in float64 as well, so that no counterexample is an accident of one kernel.
    """
    precise = points.double()
    distance = length((precise - x.double()).reshape(len(x), -1), ball.norm)
    found = (distance <= ball.radii(precise)) & ball.in_range(points)
    for scores in (logits(graph, points), logits(graph.to(x.device, torch.float64), precise)):
        found &= lost_margin(scores, labels) > _CLEAR_LEAD * scores.abs().amax(1)
    return found


def falsify(
    graph: Graph,
    x: Tensor,
    labels: Tensor,
    ball: Ball,
    *,
    restarts: int,
    steps: int,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor]:
    """Which inputs have a counterexample, as (N,), and a point for each input.

    FGSM goes first. PGD then starts at the input itself against whichever class is nearest, and
    afterwards at random points against each other class in turn, likeliest first.
    """
    points = fgsm(graph, x, labels, ball)
    found = refutes(graph, points, x, labels, ball)
    with torch.no_grad():
        ranked = (
            logits(graph, x).scatter(1, labels[:, None], -torch.inf).argsort(dim=1, descending=True)
        )
    for restart in range(restarts):
        if not len(left := (~found).nonzero()[:, 0]):
            break
        targets = ranked[left, (restart - 1) % (graph.classes - 1)] if restart else None
        problem = x[left], labels[left], ball.of(left)
        points[left] = pgd(
            graph,
            *problem,
            steps=steps,
            generator=generator if restart else None,
            loss=partial(lost_margin, targets=targets),
        )
        found[left] = refutes(graph, points[left], *problem)
    return found, points
