"""Gradient attacks inside a ball. FGSM is one step of PGD, from the input to the ball's edge."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from certmark_core.bounds.regions import Ball, length, steepest
from certmark_core.graph.graph import Graph
from certmark_core.graph.interpreter import logits

# From logits (N, K) and labels (N,) to what the attack raises, as (N,).
Loss = Callable[[Tensor, Tensor], Tensor]
_CROSS_ENTROPY = partial(F.cross_entropy, reduction="none")


def lost_margin(scores: Tensor, labels: Tensor, targets: Tensor | None = None) -> Tensor:
    """How far `targets`, or else the best other class, is ahead of the label."""
    own = scores.gather(1, labels[:, None])[:, 0]
    if targets is None:
        return scores.scatter(1, labels[:, None], -math.inf).amax(1) - own
    return scores.gather(1, targets[:, None])[:, 0] - own


def _shortened(move: Tensor, norm: float, epsilon: Tensor) -> Tensor:
    """`move`, with no feature any larger, and no longer than `epsilon`, a ball's `widths`."""
    if norm == math.inf:
        return move.clamp(-epsilon, epsilon)
    if norm == 1:
        # The nearest point of an l1 ball lowers every magnitude by one threshold.
        totals = move.abs().sort(dim=1, descending=True).values.cumsum(1)
        counts = torch.arange(1, move.shape[1] + 1, device=move.device)
        threshold = ((totals - epsilon) / counts).amax(1, keepdim=True).relu()
        return move.sign() * (move.abs() - threshold).relu()
    return move * (epsilon / length(move, norm)[:, None]).nan_to_num(1).clamp_max(1)


def confined(points: Tensor, x: Tensor, ball: Ball) -> Tensor:
    """`points` in the type of `x`, rounded towards `x` so that they lie in the ball exactly."""
    centre = x.double().reshape(len(x), -1)
    down, up = ball.room(centre)
    move = (points.double().view_as(centre) - centre).nan_to_num(0).clamp(-down, up)
    move = _shortened(move, ball.norm, ball.widths(centre) * (1 - 1e-9))
    rounded = (centre + move).to(x.dtype)
    too_far = (rounded.double() - centre).abs() > move.abs()
    return rounded.nextafter(x.reshape(len(x), -1)).where(too_far, rounded).view(x.shape)


def pgd(
    graph: Graph,
    x: Tensor,
    labels: Tensor,
    ball: Ball,
    *,
    steps: int,
    generator: torch.Generator | None = None,
    uniform: Tensor | None = None,
    start: Tensor | None = None,
    loss: Loss = _CROSS_ENTROPY,
    tensors: Mapping[str, Tensor] | None = None,
) -> Tensor:
    """For each input, the point of the ball with the highest `loss` that the ascent visited.

    It starts at `start`, or at a random point if there is a (CPU) `generator`, or else at `x`.
    `uniform` (N, features) stands in for the generator, with numbers in [0, 1) already drawn.
    Steps shrink linearly. BatchNorm uses its running statistics, and no gradient reaches `tensors`.
    """
    x = x.detach()
    fixed = {name: tensor.detach() for name, tensor in {**graph.tensors, **(tensors or {})}.items()}
    down, up = ball.room(x)
    epsilon = ball.widths(x)
    move = torch.zeros_like(down) if start is None else (start - x).reshape(len(x), -1)
    if start is None and generator is not None:
        uniform = torch.rand(move.shape, generator=generator)
    if start is None and uniform is not None:
        move = epsilon * (2 * uniform.to(move) - 1)
    best, highest = torch.zeros_like(move), x.new_full((len(x),), -math.inf)
    # Outside l∞ a projection undoes much of each step, and most of it in l1: go farther there.
    travel = epsilon * min(steps, {1: steps, math.inf: 3}.get(ball.norm, 6))
    for step in range(steps + 1):
        move = _shortened(move.clamp(-down, up), ball.norm, epsilon)
        with torch.set_grad_enabled(step < steps):
            point = (x + move.view(x.shape)).requires_grad_()
            reached = loss(logits(graph, point, fixed), labels)
            better = reached.detach() > highest
            best, highest = (
                move.where(better[:, None], best),
                reached.detach().where(better, highest),
            )
            if step == steps:
                break
            gradient = torch.autograd.grad(reached.sum(), point)[0].reshape(len(x), -1)
        if ball.norm != math.inf:
            gradient = gradient * torch.where(gradient > 0, move < up, move > -down)
        share = 2 * (steps - step) / (steps * (steps + 1))
        move = move + share * travel * steepest(gradient.nan_to_num(0), ball.norm)
    return confined(x + best.view(x.shape), x, ball)
