"""Bound subproblems that are smaller boxes of a few inputs, and halve them. All is in float64."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from certmark_core.bounds.linear import cost
from certmark_core.bounds.linear.lines import RULES
from certmark_core.bounds.linear.planes import bound
from certmark_core.bounds.regions import Region
from certmark_core.search.problem import Problem, Step, Subproblems
from certmark_core.search.reduced import Reduced

_CPU_ELEMENTS, _GPU_ELEMENTS = 2**17, 2**24
_CPU_GAINS = 2**15
_MOST_BOXES = 1024
# Far more than float64 loses in a quotient.
_CLIP_SLACK = 2.0**-40
# Of a feature's first width. Float32 tells no narrower boxes apart.
_NARROWEST = 2.0**-30
# How much a feature's own slope counts, beside its part in the gaps between neurons' lines.
_SLOPE_WEIGHT = 0.3


class _Planes(NamedTuple):
    """Planes under the rows of subproblems' cases: each one's `owner`, slopes and least value."""

    owner: Tensor
    slopes: Tensor
    least: Tensor

    def best(self, count: int) -> Tensor:
        """For each of `count` subproblems, which plane is highest."""
        highest = self.least.new_full((count,), -torch.inf)
        highest.scatter_reduce_(0, self.owner, self.least, "amax")
        places = (self.least == highest[self.owner]).nonzero()[:, 0]
        return places.new_zeros(count).scatter_reduce_(0, self.owner[places], places, "amax")

    def clipped(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The boxes, cut to where each plane can be at most 0, as it is wherever a case is met."""
        room = (-self.least[:, None] / self.slopes.abs()).nan_to_num(torch.inf, torch.inf)
        room, index = room.clamp(min=0) * (1 + _CLIP_SLACK), self.owner[:, None].expand_as(room)
        far = room.new_tensor(torch.inf)
        lows = (high[self.owner] - room).nextafter(-far).where(self.slopes < 0, -far)
        highs = (low[self.owner] + room).nextafter(far).where(self.slopes > 0, far)
        return (
            low.scatter_reduce(0, index, lows, "amax"),
            high.scatter_reduce(0, index, highs, "amin"),
        )


def _checked(owner: Tensor, slopes: Tensor, least: Tensor) -> _Planes:
    """A plane that is not finite proves nothing."""
    is_finite = least.isfinite() & slopes.isfinite().all(1)
    return _Planes(owner, slopes.where(is_finite[:, None], 0), least.where(is_finite, -torch.inf))


def _split(
    problem: Problem,
    given: Subproblems,
    planes: _Planes,
    blame: Tensor,
    ends: tuple[Tensor, Tensor],
) -> Step:
    """Drop those that the planes refute. Clip the rest, and halve each where `blame` is greatest.

    The first columns of a subproblem are its features, which began between the two `ends`.
    """
    count, best = len(ends[0]), planes.best(len(given))
    before = given.upper[:, :count] - given.lower[:, :count]
    low, high = planes.clipped(given.lower[:, :count], given.upper[:, :count])
    lower, upper = given.lower.clone(), given.upper.clone()
    lower[:, :count], upper[:, :count] = low, high
    is_open = ~((planes.least[best] > 0) | (low > high).any(1))
    left = replace(given, lower=lower, upper=upper, bound=planes.least[best])[is_open]
    low, high, whole = low[is_open], high[is_open], ends[1] - ends[0]
    middle, shares = (low + high) / 2, (high - low) / whole
    corners = low.where(planes.slopes[best[is_open]] > 0, high)
    points = problem.points_at(2 * (torch.cat([middle, corners]) - ends[0]) / whole - 1)
    if not (len(left) and count):
        return Step(left[:0], points, stuck=bool(len(left)))
    can_split = (shares > _NARROWEST) & (low < middle) & (middle < high)
    scores = (blame[is_open] * (high - low) / before[is_open]).nan_to_num(0) + 1e-12 * shares
    feature = scores.where(can_split, -1).argmax(1, keepdim=True)
    able = can_split.gather(1, feature)[:, 0]
    children = left[able].halved(feature[able, 0], middle.gather(1, feature)[able, 0])
    return Step(children, points, not able.all(), float(shares.mean()) / 2)


def _one_for_each_case(problem: Problem, lower: Tensor, upper: Tensor) -> Subproblems:
    count = len(problem.members)
    case, blank = torch.arange(count, device=lower.device), lower.new_zeros(count, 0)
    return Subproblems(case, lower.repeat(count, 1), upper.repeat(count, 1), blank, blank.sum(1))


@dataclass(frozen=True)
class BoxSplits:
    """For any operator: each box gets a pass of its own over the whole network."""

    problem: Problem

    @property
    def batch_size(self) -> int:
        return min(_MOST_BOXES, cost.batch_size(self.problem.network))

    @property
    def _ends(self) -> tuple[Tensor, Tensor]:
        problem = self.problem
        return problem.lower.flatten()[problem.free], problem.upper.flatten()[problem.free]

    def first(self) -> Subproblems:
        return _one_for_each_case(self.problem, *self._ends)

    def step(self, given: Subproblems) -> Step:
        problem, (lower, upper) = self.problem, self._ends
        ends = (given.lower, problem.lower), (given.upper, problem.upper)
        region = Region.box(problem.filled(*ends[0]), problem.filled(*ends[1]))
        found = bound(problem.network, region, problem.C, -problem.d, "crown", problem.rounding)
        owner, row = problem.members[given.case].nonzero(as_tuple=True)
        slopes = found.slope[owner, row][:, problem.free]
        planes = _checked(owner, slopes, found.lowest()[owner, row])
        # A feature with no slope can still bend the function, so its width counts in any case.
        sway = planes.slopes[planes.best(len(given))].abs() * (upper - lower)
        weights = (sway / sway.mean(1, keepdim=True)).nan_to_num(0) + 1
        blame = weights * (given.upper - given.lower) / (upper - lower)
        return _split(problem, given, planes, blame, self._ends)


class _Lines(NamedTuple):
    """For each subproblem and neuron of a layer. The offsets allow for the neuron's slack."""

    under: Tensor
    over: Tensor
    floor: Tensor
    ceiling: Tensor


@dataclass(frozen=True)
class InputSplits:
    """A subproblem holds its ξ and then its neurons' bounds, so a stable neuron is bounded once."""

    problem: Problem
    net: Reduced

    @property
    def batch_size(self) -> int:
        most = _CPU_ELEMENTS if self.net.bias.is_cpu else _GPU_ELEMENTS
        return max(8, most // len(self.net.bias))

    @property
    def _rows_at_once(self) -> int:
        """So many that a layer's gains stay in a processor's cache."""
        widest = max(layer.stop - layer.start for layer in self.net.layers)
        return max(64, (_CPU_GAINS if self.net.bias.is_cpu else _GPU_ELEMENTS) // widest)

    @property
    def _ends(self) -> tuple[Tensor, Tensor]:
        ones = self.net.bias.new_ones(self.net.inputs.shape[1])
        return -ones, ones

    @cached_property
    def _spans(self) -> list[slice]:
        """Of each layer, and then of the last rows."""
        return [*(layer.span for layer in self.net.layers), slice(self.net.neurons, None)]

    @cached_property
    def _blocks(self) -> list[dict[int, Tensor]]:
        """For each of `_spans`, the weights from each earlier layer that feeds it."""
        return [
            {
                at: block.contiguous()
                for at, earlier in enumerate(self._spans[:number])
                if (block := self.net.weights[own, earlier]).any()
            }
            for number, own in enumerate(self._spans)
        ]

    @cached_property
    def _direct(self) -> Tensor:
        """Each row's slopes in ξ, and then its bias."""
        return torch.cat([self.net.inputs, self.net.bias[:, None]], 1)

    def first(self) -> Subproblems:
        low, high = self._ends
        lower, upper = torch.cat([low, self.net.lower]), torch.cat([high, self.net.upper])
        return _one_for_each_case(self.problem, lower, upper)

    def _under(
        self, given: Subproblems, lines: list[_Lines], owner: Tensor, rows: Tensor, sign: Tensor
    ) -> tuple[_Planes, dict[int, Tensor]]:
        """Planes under sign·z for `rows` of the layer after `lines`, and the neurons' gains."""
        number, count = len(lines), self.net.inputs.shape[1]
        plane = self._direct[self._spans[number]][rows] * sign[:, None]
        plane[:, -1] -= self.net.slack[self._spans[number]][rows]
        gains = {at: block[rows] * sign[:, None] for at, block in self._blocks[number].items()}
        for at in reversed(range(number)):
            if at not in gains:
                continue
            under, over, floor, ceiling = (each.index_select(0, owner) for each in lines[at])
            rising, falling = gains[at].clamp(min=0), gains[at].clamp(max=0)
            mu = under.mul_(rising).addcmul_(over, falling)
            plane.addmm_(mu, self._direct[self._spans[at]])
            plane[:, -1] += floor.mul_(rising).addcmul_(ceiling, falling).sum(1)
            for source, block in self._blocks[at].items():
                gains[source] = gains[source].addmm_(mu, block) if source in gains else mu @ block
        slopes, low, high = plane[:, :-1], given.lower[owner, :count], given.upper[owner, :count]
        least = plane[:, -1] + torch.minimum(slopes * low, slopes * high).sum(1)
        return _checked(owner, slopes, least), gains

    def step(self, given: Subproblems) -> Step:
        given = replace(given, lower=given.lower.clone(), upper=given.upper.clone())
        count = self.net.inputs.shape[1]
        widths = given.upper[:, :count] - given.lower[:, :count]
        lines: list[_Lines] = []
        # For each layer: its neurons that were bounded, and each feature's share in their ranges.
        causes: list[tuple[Tensor, Tensor, Tensor]] = []
        for layer in self.net.layers:
            lower, upper = (end[:, count:][:, layer.span] for end in (given.lower, given.upper))
            is_bent = (lower < 0) & (upper > 0) if layer.op == "relu" else lower < upper
            owner, row = is_bent.nonzero(as_tuple=True)
            sign = lower.new_tensor([1, -1]).repeat_interleave(len(row))
            asked = (
                each.split(self._rows_at_once) for each in (owner.repeat(2), row.repeat(2), sign)
            )
            parts = [self._under(given, lines, *part)[0] for part in zip(*asked, strict=True)]
            planes = _Planes(*map(torch.cat, zip(*parts, strict=True)))
            least = planes.least.view(2, len(row))
            lower[owner, row] = lower[owner, row].maximum(least[0])
            upper[owner, row] = upper[owner, row].minimum(-least[1])
            sway = planes.slopes.abs().view(2, len(row), count).sum(0) * widths[owner]
            causes.append((owner, row, (sway / sway.sum(1, keepdim=True)).nan_to_num(0)))
            below, above = RULES[layer.op]("adaptive", lower, upper, **layer.attrs)
            slack = self.net.slack[layer.span]
            floor = below.offset - below.slope.abs() * slack
            ceiling = above.offset + above.slope.abs() * slack
            lines.append(_Lines(below.slope, above.slope, floor, ceiling))
        owner, row = self.problem.members[given.case].nonzero(as_tuple=True)
        planes, gains = self._under(given, lines, owner, row, widths.new_ones(len(row)))
        best = planes.best(len(given))
        blame = _SLOPE_WEIGHT * planes.slopes[best].abs() * widths / 2
        for at, gain in gains.items():
            owner, row, shares = causes[at]
            lost = gain[best].abs() * (lines[at].ceiling - lines[at].floor)
            blame.index_add_(0, owner, lost[owner, row, None] * shares)
        return _split(self.problem, given, planes, blame, self._ends)
