"""Lower bounds on C·f(x) + d over a region of inputs, as planes. Margins are one such question."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from certmark_core.bounds.linear.backward import batches, substitute
from certmark_core.bounds.linear.forward import FLOAT64_SLACK, ForwardPass
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.linear.windowed_rows import Origin, Rows
from certmark_core.bounds.regions import Region, dual_exponent, length, magnitude
from certmark_core.graph.graph import INPUT

Coefficients = Tensor | Sequence[float]

# The C of a margin, over the columns (label, rival).
MARGIN = (1.0, -1.0)
# More than float64 loses if a tiny C makes a coefficient underflow, since no value passes 2⁷⁰.
_UNDERFLOW = 2.0**-900


@dataclass(frozen=True)
class Planes:
    """R planes for each of N inputs. Plane j of input i is value[i, j] + slope[i, j] · (x′ − x[i]).

    x is the region's, `value` is (N, R), and `slope` is (N, R, features).
    """

    region: Region
    slope: Tensor
    value: Tensor

    @property
    def _is_level(self) -> bool:
        """Whether every slope is one and the same 0, which takes no memory until it is used."""
        return not any(self.slope.stride()) and not self.slope[:1, :1, :1].any()

    def at(self, points: Tensor) -> Tensor:
        """The planes' heights at one point for each input, as (N, R)."""
        if self._is_level:
            return self.value
        move = (points - self.region.x).reshape(len(points), -1, 1)
        return self.value + (self.slope @ move)[..., 0]

    def lowest(self) -> Tensor:
        """A lower bound (N, R) on each plane in the region. It is exact for a box and in l∞."""
        if self._is_level:
            return self.value
        x, ball = self.region.x, self.region.ball
        down, up = (side[:, :, None] for side in ball.reach(x))
        fall = (self.slope.abs() @ (down + up) + self.slope @ (down - up))[..., 0] / 2
        if ball.norm != math.inf:
            steepest = length(self.slope, dual_exponent(ball.norm))
            fall = fall.minimum(ball.radii(x)[:, None] * steepest)
        return self.value - fall

    def seen_from(self, points: Tensor) -> Self:
        """The same planes with their balls moved to `points`, where they may bound nothing."""
        return replace(self, region=replace(self.region, x=points), value=self.at(points))

    def picked(self, owner: Tensor, plane: Tensor) -> Self:
        """A batch whose input k is input owner[k], with only its plane number plane[k]."""
        slope, value = self.slope[owner, plane, None], self.value[owner, plane, None]
        return replace(self, region=self.region.of(owner), slope=slope, value=value)


def bound(
    network: Network,
    region: Region,
    C: Coefficients,
    d: Tensor | float,
    method: str,
    rounding: float = 0.0,
    columns: Tensor | None = None,
) -> Planes:
    """Planes that lie under each row of C·f(x′) + d, for every x′ of the region.

    Their `lowest()` are the lower bounds, where NaN proves nothing. For N inputs and K outputs, C
    is (N, R, K), or (R, K) if all inputs share it, and d broadcasts to (N, R). Sparse rows name
    their T outputs in `columns` (N, R, T), and C then broadcasts to that shape.

    `method` is one of METHODS, and the region has the network's type. With `rounding` 0 the planes
    hold up to the rounding of that type. Otherwise it must be float64, and they hold even if every
    operator errs by that share of float32's worst case. They are differentiable in the network's
    tensors, C and d.
    """
    return planes_of(ForwardPass(network, region, method, rounding), C, d, columns)


def planes_of(
    forward: ForwardPass, C: Coefficients, d: Tensor | float, columns: Tensor | None = None
) -> Planes:
    """`bound`, from a forward pass that any number of questions can share."""
    network, x, last = forward.network, forward.region.x, forward.network.output
    C, d = (torch.as_tensor(each, dtype=x.dtype, device=x.device) for each in (C, d))
    if columns is None and (C.ndim < 2 or C.shape[-1] != network.classes):
        raise ValueError(f"C needs rows of {network.classes} outputs, and is {tuple(C.shape)}")
    spread = C.expand(len(x), *(C.shape[-2:] if columns is None else columns.shape[1:]))
    count, per_input, width = spread.shape
    owner = torch.arange(count, device=x.device).repeat_interleave(per_input)
    row = torch.arange(per_input, device=x.device).repeat(count)
    slopes, slacks = [], []
    for part in batches(network, last, len(owner), network.classes):
        place = owner[part], row[part]
        named = None if columns is None else columns[place]
        rows = output_rows(network, owner[part], spread[place], named)
        reached, slack = substitute(network, forward.relaxations, last, rows)
        if reached is not None:
            slopes.append(reached.weights.reshape(len(slack), -1))
        slacks.append(slack + output_drift(forward, rows))
    value = _terms(C, columns, forward.centres[last]).sum(2) + d.expand(count, per_input)
    value = value - torch.cat(slacks).view_as(value)
    if forward.rounding:
        # These last sums were rounded too, the more often the wider a row is.
        share = FLOAT64_SLACK * max(1, width / 16)
        for size in (*_terms(C.abs(), columns, magnitude(forward.boxes[last])).unbind(2), d.abs()):
            value = value - (share * size + _UNDERFLOW)
    centred = replace(forward.region, x=forward.centres[INPUT])
    shape = count, per_input, network.size(INPUT)
    # Either every row reaches the input, or none does.
    slope = torch.cat(slopes).view(shape) if slopes else x.new_zeros(()).expand(shape)
    return Planes(centred, slope, value).seen_from(x)


def _terms(C: Tensor, columns: Tensor | None, outputs: Tensor) -> Tensor:
    """Parts (N, R, any) that add up to C·outputs."""
    if columns is None:
        return C @ outputs[:, :, None]
    return C * outputs.gather(1, columns.flatten(1)).view_as(columns)


def output_rows(network: Network, owner: Tensor, C: Tensor, columns: Tensor | None) -> Rows:
    """One row over the outputs for each `owner`. Sparse rows become dense only here, in batches."""
    if columns is not None:
        C = C.new_zeros(len(owner), network.classes).scatter_add_(1, columns, C)
    return Rows(C, (network.classes,), Origin(owner))


def output_drift(forward: ForwardPass, rows: Rows) -> Tensor | float:
    """The most that the outputs' drift moves each row. It partly cancels in a linear last layer."""
    network, last = forward.network, forward.network.output
    if last not in forward.drift:
        return 0.0
    both = rows.holding(rows.weights.abs())
    source, edge = network.edges[last][0]
    if network.nodes[last].op != "linear" or source not in forward.drift:
        return both.dot(forward.drift[last])
    folded = Rows((rows.weights @ edge.fixed(1)).abs(), edge.shape, rows.origin)
    return folded.dot(forward.drift[source]) + (
        both.dot(forward.errors[last]) if forward.rounding else 0
    )


def margin_columns(labels: Tensor, classes: int) -> Tensor:
    """The pairs (label, rival) for every other class in rising order, as (N, classes − 1, 2)."""
    others = torch.arange(classes - 1, device=labels.device)
    rivals = others + (others >= labels[:, None])
    return torch.stack([labels[:, None].expand_as(rivals), rivals], 2)


def margin_planes(
    network: Network, region: Region, labels: Tensor, method: str, rounding: float = 0.0
) -> Planes:
    """`bound` for the label's logit less each other one, in the order of `margin_columns`."""
    columns = margin_columns(labels, network.classes)
    return bound(network, region, MARGIN, 0.0, method, rounding, columns)
