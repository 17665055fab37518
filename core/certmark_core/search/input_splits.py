"""Bound subproblems that are smaller boxes of a few inputs, and halve them. All is in float64."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from certmark_core.search.neuron_splits import Split
from certmark_core.search.problem import Problem, Subproblems
from certmark_core.search.reduced import Layer, Reduced
from certmark_core.search.tuning import K
from certmark_core.bounds.linear import lines as rules

_CPU_ELEMENTS, _GPU_ELEMENTS = int(K("IE",1 << 17)), 1 << 24
# Float64 loses less than this share of the sizes in a plane.
_PLANE_SLACK = 2.0**-40
_NARROWEST = 2.0**-40


@dataclass(frozen=True)
class InputSplits:
    problem: Problem
    net: Reduced

    @property
    def batch_size(self) -> int:
        most = _CPU_ELEMENTS if self.net.bias.is_cpu else _GPU_ELEMENTS
        return max(8, most // len(self.net.bias))

    @property
    def _features(self) -> int:
        return self.net.inputs.shape[1]

    @cached_property
    def _blocks(self) -> list[list[tuple[int, Tensor]]]:
        """For each layer and then the last rows: the earlier layers that feed it, with their weights."""
        net = self.net
        spans = [*(layer.span for layer in net.layers), slice(net.neurons, None)]
        return [
            [(at, block.contiguous()) for at, s in enumerate(spans[:n]) if (block := net.weights[own, s]).any()]
            for n, own in enumerate(spans)
        ]

    def first(self) -> Subproblems:
        net, count = self.net, len(self.problem.members)
        ones = net.bias.new_ones(self._features)
        lower, upper = torch.cat([-ones, net.lower]), torch.cat([ones, net.upper])
        case = torch.arange(count, device=ones.device)
        blank = ones.new_zeros(count, 0)
        return Subproblems(case, lower.repeat(count, 1), upper.repeat(count, 1), blank, blank.sum(1))

    def _planes(self, number, rows, sign, owner, lines, gains=None):
        """Planes a·ξ + c under sign·z of some rows of one layer, each in its owner's subproblem."""
        net = self.net
        start = net.layers[number].start if number < len(net.layers) else net.neurons
        plane = self._own[start + rows] * sign[:, None]
        plane[:, -1] -= net.slack[start + rows]
        waiting = {at: block[rows] * sign[:, None] for at, block in self._blocks[number]}
        for at in reversed(range(number)):
            if (gain := waiting.pop(at, None)) is None:
                continue
            if gains is not None:
                gains[at] = gain
            under, over, floor, ceiling = lines[at]
            span = net.layers[at].span
            rising = gain.clamp(min=0)
            falling = gain - rising
            mu = (rising * under.index_select(0, owner)).addcmul_(falling, over.index_select(0, owner))
            plane.addmm_(mu, self._own[span])
            plane[:, -1] += (falling.mul_(ceiling.index_select(0, owner))).sum(1)
            plane[:, -1] += (rising.mul_(floor.index_select(0, owner))).sum(1)
            for source, block in self._blocks[at]:
                part = mu @ block
                waiting[source] = waiting[source] + part if source in waiting else part
        return plane

    @cached_property
    def _own(self) -> Tensor:
        return torch.cat([self.net.inputs, self.net.bias[:, None]], 1)

    def step(self, given: Subproblems) -> Split:
        net, n = self.net, self._features
        low, high = given.lower[:, :n], given.upper[:, :n]
        lower, upper = given.lower[:, n:].clone(), given.upper[:, n:].clone()
        centre, radius = (low + high) / 2, (high - low) / 2
        lines, blame = [], []
        for number, layer in enumerate(net.layers):
            at = layer.span
            l, u = lower[:, at], upper[:, at]
            wanted = (l < 0) & (u > 0) if layer.op == "relu" else torch.ones_like(l, dtype=torch.bool)
            owner, row = wanted.nonzero(as_tuple=True)
            sign = torch.cat([l.new_ones(len(row)), -l.new_ones(len(row))])
            both = owner.repeat(2)
            plane = self._planes(number, row.repeat(2), sign, both, lines)
            reach = plane[:, :-1].abs() * radius[both]
            least = plane[:, -1] + (plane[:, :-1] * centre[both]).sum(1) - reach.sum(1)
            l[owner, row] = l[owner, row].fmax(least[: len(row)])
            u[owner, row] = u[owner, row].fmin(-least[len(row) :])
            reach = reach[: len(row)] + reach[len(row) :]
            blame.append((owner, row, reach / reach.sum(1, keepdim=True).clamp(min=1e-300)))
            below, above = rules.RULES[layer.op]("adaptive", l, u, **layer.attrs)
            slack = net.slack[at]
            lines.append((below.slope, above.slope, below.offset - below.slope.abs() * slack, above.offset + above.slope.abs() * slack))
        members = self.problem.members[given.case]
        owner, row = members.nonzero(as_tuple=True)
        gains = {}
        plane = self._planes(len(net.layers), row, torch.ones_like(row, dtype=low.dtype), owner, lines, gains)
        a = plane[:, :-1]
        reach = a.abs() * radius[owner]
        least = plane[:, -1] + (a * centre[owner]).sum(1) - reach.sum(1)
        least = least.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
        bound = least.new_full((len(given),), -torch.inf).scatter_reduce(0, owner, least, "amax")
        # Each plane is at most 0 where the case is met.
        room = (-least[:, None] / a.abs()).nan_to_num(torch.inf, torch.inf) * (1 + _PLANE_SLACK) + _PLANE_SLACK
        index = owner[:, None].expand_as(a)
        new_high = high.scatter_reduce(0, index, torch.where(a > 0, low[owner] + room, torch.inf), "amin")
        new_low = low.scatter_reduce(0, index, torch.where(a < 0, high[owner] - room, -torch.inf), "amax")
        is_open = ~((bound > 0) | (new_low > new_high).any(1))
        # Blame
        is_best = (least == bound[owner]).to(low.dtype)
        score = torch.zeros_like(low).index_add_(0, owner, reach * is_best[:, None])
        loss = torch.zeros_like(low)
        for at, gain in gains.items():
            weight = gain.new_zeros(len(given), gain.shape[1]).index_add_(0, owner, gain.abs() * is_best[:, None])
            o, r, share = blame[at]
            gap = lines[at][3] - lines[at][2]
            loss.index_add_(0, o, (weight * gap)[o, r, None] * share)
        score = (K("IS",0.3) * score + K("IL",1) * loss) * (new_high - new_low) / (high - low).clamp(min=1e-300)
        score = score + 1e-12 * (new_high - new_low)
        left = Subproblems(given.case, torch.cat([new_low, lower], 1), torch.cat([new_high, upper], 1), given.tuned, bound)[is_open]
        feature = score[is_open].argmax(1)
        rows = torch.arange(len(left), device=low.device)
        middle = (left.lower[rows, feature] + left.upper[rows, feature]) / 2
        able = left.upper[rows, feature] - left.lower[rows, feature] > _NARROWEST
        worst = left.bound.argsort()[:16]
        moves = (left.lower[worst, :n] + left.upper[worst, :n]) / 2
        left, feature, middle = left[able], feature[able], middle[able]
        both, rows = Subproblems.joined([left, left]), rows[: len(left)]
        both.upper[rows, feature] = both.lower[rows + len(left), feature] = middle
        return Split(both, moves, not able.all())
