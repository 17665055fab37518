"""For each class but the label, a plane that lies under its margin throughout a ball."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from certmark_core.bounds.box import magnitude
from certmark_core.bounds.linear.backward import batches, substitute
from certmark_core.bounds.linear.ball import Ball, dual_exponent, length
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.linear.rows import Origin, Rows
from certmark_core.bounds.linear.sweep import FLOAT64_SLACK, Method, Sweep
from certmark_core.graph.graph import INPUT

METHODS = {
    "ibp": Method("flat", refines=False),
    "crown_ibp": Method("adaptive", refines=False),
    "fastlin": Method("parallel", refines=True),
    "crown": Method("adaptive", refines=True),
    # One slope matrix and an interval of offsets. Its rows are found backwards, which gives the
    # same matrix and needs only the rows of unstable neurons.
    "ibp_linear": Method("parallel", refines=True, offsets="forward"),
}


@dataclass(frozen=True)
class Planes:
    """Throughout the ball around x[i], the label's logit less that of class rivals[i, j] is at
    least value[i, j] + slope[i, j] · (x′ − x[i]).

    `rivals` and `value` are (N, K − 1), and `slope` is (N, K − 1, features).
    """

    x: Tensor
    rivals: Tensor
    slope: Tensor
    value: Tensor

    def at(self, points: Tensor) -> Tensor:
        """The planes' heights at one point for each input, as (N, K − 1)."""
        move = (points - self.x).reshape(len(points), -1, 1)
        return self.value + (self.slope @ move)[..., 0]


def rivals_of(labels: Tensor, classes: int) -> Tensor:
    others = torch.arange(classes - 1, device=labels.device)
    return others + (others >= labels[:, None])


def margin_rows(network: Network, owner: Tensor, label: Tensor, rival: Tensor) -> Rows:
    """Rows over the logits, each of them one label less one rival."""
    weights = network.blank.new_zeros(len(owner), network.classes)
    weights.scatter_(1, label[:, None], 1).scatter_(1, rival[:, None], -1)
    return Rows(weights, (network.classes,), Origin(owner))


def margin_drift(sweep: Sweep, rows: Rows) -> Tensor | float:
    """The logits' drift, with the margin folded into the last layer if that is linear."""
    network, last = sweep.network, sweep.network.output
    if last not in sweep.drift:
        return 0.0
    both = rows.holding(rows.weights.abs())
    source, edge = network.edges[last][0]
    if network.nodes[last].op != "linear" or source not in sweep.drift:
        return both.dot(sweep.drift[last])
    folded = Rows((rows.weights @ edge.fixed(1)).abs(), edge.shape, rows.origin)
    return folded.dot(sweep.drift[source]) + (both.dot(sweep.errors[last]) if sweep.rounding else 0)


def margin_planes(
    network: Network, x: Tensor, labels: Tensor, ball: Ball, bounds: str, rounding: float = 0.0
) -> Planes:
    """Planes by the method named `bounds`, differentiable in the network's tensors.

    `x` must lie in the range and have the network's type. With `rounding` 0 the planes hold up to
    the rounding of that type. Otherwise it must be float64, and they hold even if every operator
    errs by that share of float32's worst case.
    """
    if rounding and x.dtype != torch.float64:
        raise ValueError("planes that clear rounding must be computed in float64")
    return planes_of(Sweep(network, x, ball, METHODS[bounds], rounding), x, labels)


def planes_of(sweep: Sweep, x: Tensor, labels: Tensor, rivals: Tensor | None = None) -> Planes:
    """Against every other class, unless `rivals` (N, R) names some."""
    network, last = sweep.network, sweep.network.output
    if rivals is None:
        rivals = rivals_of(labels, network.classes)
    owner = torch.arange(len(x), device=x.device).repeat_interleave(rivals.shape[1])
    slopes, slacks = [], []
    for part in batches(network, last, len(owner)):
        rows = margin_rows(network, owner[part], labels[owner[part]], rivals.flatten()[part])
        reached, slack = substitute(network, sweep.relaxations, last, rows)
        flat = x.new_zeros(len(slack), network.size(INPUT))
        slopes.append(flat if reached is None else reached.weights.reshape_as(flat))
        slacks.append(slack + margin_drift(sweep, rows))
    scores = sweep.centres[last]
    value = scores.gather(1, labels[:, None]) - scores.gather(1, rivals)
    value = value - torch.cat(slacks).view_as(value)
    if sweep.rounding:
        # These last sums were rounded too.
        size = FLOAT64_SLACK * magnitude(sweep.boxes[last])
        value = value - size.gather(1, labels[:, None]) - size.gather(1, rivals)
    centred = Planes(sweep.centres[INPUT], rivals, torch.cat(slopes).view(*rivals.shape, -1), value)
    return Planes(x, rivals, centred.slope, centred.at(x))


def lowest(planes: Planes, ball: Ball) -> Tensor:
    """A lower bound (N, K − 1) on each plane in the ball, and so on its margin. Exact in l∞."""
    down, up = (side[:, :, None] for side in ball.reach(planes.x))
    fall = (planes.slope.abs() @ (down + up) + planes.slope @ (down - up))[..., 0] / 2
    if ball.norm != math.inf:
        steepest = length(planes.slope, dual_exponent(ball.norm))
        fall = fall.minimum(ball.radii(planes.x)[:, None] * steepest)
    return planes.value - fall


def worst_logits(planes: Planes, ball: Ball) -> Tensor:
    """Logits (N, K) whose cross-entropy is at least that of any point in the ball."""
    floor = lowest(planes, ball)
    return floor.new_zeros(len(floor), floor.shape[1] + 1).scatter(1, planes.rivals, -floor)
