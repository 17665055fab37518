"""Look for counterexamples, accept only those that replay, and gather them in one file."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.lib.format import open_memmap
from torch import Tensor

from certmark_core.bounds.regions import Ball
from certmark_core.graph.graph import Graph
from certmark_core.graph.interpreter import logits
from certmark_core.robustness.input_attacks import lost_margin, pgd

# It holds `index` into the data set, `x` as the model takes it, and the labels `y`.
FILE_NAME = "counterexamples.npz"
# Relative to the largest logit. Two runtimes commonly differ by a tenth of this.
_CLEAR_LEAD = 1e-5


@torch.no_grad()
def refutes(graph: Graph, points: Tensor, x: Tensor, labels: Tensor, ball: Ball) -> Tensor:
    """Whether each float32 point lies in the ball and another class clearly wins there, as (N,).

    It must win in float64 as well, so that no counterexample is an accident of one kernel.
    """
    precise = points.double()
    found = (ball.distance(points, x) <= ball.radii(precise)) & ball.in_range(points)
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
    points = pgd(graph, x, labels, ball, steps=1)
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


def save_part(path: Path, index: Tensor, points: Tensor, labels: Tensor) -> None:
    np.savez(path, index=index.cpu().numpy(), x=points.cpu().numpy(), y=labels.cpu().numpy())


def join_parts(parts: Sequence[Path], folder: Path) -> Path:
    """One file in the data set's order, with only one part in memory at a time."""
    indices, labels = [], []
    for part in parts:
        with np.load(part) as arrays:
            indices.append(arrays["index"])
            labels.append(arrays["y"])
    with np.load(parts[0]) as arrays:
        shape = arrays["x"].shape[1:]
    index = np.concatenate(indices)
    order = index.argsort()
    scratch = folder / "points.npy"
    points = open_memmap(scratch, "w+", np.float32, (len(index), *shape))
    for part, rows in zip(parts, indices, strict=True):
        with np.load(part) as arrays:
            points[index.searchsorted(rows, sorter=order)] = arrays["x"]
    np.savez(folder / FILE_NAME, index=index[order], x=points, y=np.concatenate(labels)[order])
    del points
    scratch.unlink()
    return folder / FILE_NAME
