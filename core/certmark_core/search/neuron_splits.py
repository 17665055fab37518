"""Bound subproblems in which some neurons are confined to a part of their range, and split them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from certmark_core.search import leaves
from certmark_core.search.problem import Problem, Step, Subproblems
from certmark_core.search.reduced import Reduced
from certmark_core.search.tuning import Batch, Bounds, Lines, tune

_STEPS, _FIRST_STEPS = 12, 40
_CANDIDATES, _POINTS = 3, 4
# Of the gap between a neuron's lines, the share that counts beside what its own line gives away.
_GAP_WEIGHT = 0.1
_CPU_ELEMENTS, _GPU_ELEMENTS = 2**16, 2**23


@dataclass(frozen=True)
class NeuronSplits:
    problem: Problem
    net: Reduced

    @property
    def batch_size(self) -> int:
        most = _CPU_ELEMENTS if self.net.bias.is_cpu else _GPU_ELEMENTS
        return max(32, most // len(self.net.bias))

    def first(self) -> Subproblems:
        """One for each case, with its likeliest row as the one to raise."""
        net, members = self.net, self.problem.members
        lower, upper = (end.expand(len(members.T), -1) for end in (net.lower, net.upper))
        each = torch.eye(len(members.T), device=members.device)
        batch = Batch(net.quick, lower.float(), upper.float(), each, each > 1)
        found = tune(batch, batch.first_guess(), _FIRST_STEPS, each.new_zeros(len(each)))
        row = found.value.nan_to_num(-torch.inf).where(members, -torch.inf).argmax(1)
        row = row.where(members.gather(1, row[:, None])[:, 0], members.float().argmax(1))
        return Subproblems(row, lower[row], upper[row], found.tuned[row], found.value[row])

    def _batch(self, given: Subproblems) -> Batch:
        """Here a subproblem's `case` is one row of that case."""
        rows = self._rows(given)
        top = torch.zeros_like(rows, dtype=torch.float32).scatter_(1, given.case[:, None], 1)
        held = rows & (top == 0)
        return Batch(self.net.quick, given.lower.float(), given.upper.float(), top, held)

    def step(self, given: Subproblems) -> Step:
        batch = self._batch(given)
        found = tune(batch, given.tuned, _STEPS, batch.top.new_zeros(len(given)))
        is_open = ~(found.value > 0)
        if len(closed := (~is_open).nonzero()[:, 0]):
            is_open[closed] = ~self._confirmed(given[closed], found.mu[closed])
        left = replace(given, tuned=found.tuned, bound=found.value)[is_open]
        if not len(left):
            return Step(left, batch.top[:0], stuck=False)
        return self._split(left, batch[is_open], found.values[is_open])

    def _confirmed(self, given: Subproblems, mu: Tensor) -> Tensor:
        """In a case, each row is at most 0. So no sum of them with weights ≥ 0 can be above 0."""
        weights = mu[:, self.net.neurons :].clamp(min=0) * self._rows(given)
        mu = torch.cat([mu[:, : self.net.neurons], weights], 1)
        proved = self.net.proved(mu, given.lower, given.upper)
        return (proved > 0) & proved.isfinite()

    def _rows(self, given: Subproblems) -> Tensor:
        """Which of the last rows belong to each subproblem's case."""
        return self.problem.case[given.case, None] == self.problem.case

    def _undecided(self, given: Subproblems) -> Tensor | None:
        """Of subproblems with no split: a ξ from the first that is not refuted, if there is one."""
        for at, rows in enumerate(self._rows(given)):
            found = leaves.solved(self.net, given.lower[at], given.upper[at], rows)
            if found is None:
                return self.net.inputs[:1] * 0
            if not self._confirmed(given[at : at + 1], found[0][None]):
                return found[1][None]
        return None

    def _split(self, given: Subproblems, batch: Batch, values: Tensor) -> Step:
        """Try the neurons that score best, and split each subproblem at the one that does best."""
        lines = batch.lines(given.tuned, batch.chords())
        found = batch.bounds(given.tuned, lines)
        points = self.problem.points_at(found.moves[given.bound.argsort()[:_POINTS]])
        if not self.net.neurons:
            return self._with_leaves(given[:0], points, given)
        cuts = torch.empty_like(given.lower)
        for layer in self.net.layers:
            at = layer.span
            cuts[:, at] = layer.bend.cut(given.lower[:, at], given.upper[:, at])
        can_split = (given.lower < cuts) & (cuts < given.upper)
        worst = values[:, : self.net.neurons].clamp(batch.lower, batch.upper)
        tried = cuts.new_zeros(len(given), 0, dtype=torch.int64)
        for losses in self._losses(lines, found, worst, cuts.float()):
            scores = losses.nan_to_num(0).scatter(1, tried, -1e30).where(can_split, -torch.inf)
            tried = torch.cat([tried, scores.topk(min(_CANDIDATES, self.net.neurons)).indices], 1)
        rises = torch.stack([self._rise(given, cuts, neuron) for neuron in tried.T], 1)
        rises = rises.nan_to_num(-1e30).where(can_split.gather(1, tried), -torch.inf)
        neuron = tried.gather(1, rises.argmax(1, keepdim=True))
        able = can_split.gather(1, neuron)[:, 0]
        children = given[able].halved(neuron[able, 0], cuts.gather(1, neuron)[able, 0])
        return self._with_leaves(children, points, given[~able])

    def _with_leaves(self, children: Subproblems, points: Tensor, unsplit: Subproblems) -> Step:
        if (moves := self._undecided(unsplit)) is None:
            return Step(children, points, stuck=False)
        return Step(children, torch.cat([self.problem.points_at(moves), points]), stuck=True)

    def _losses(self, lines: Lines, found: Bounds, worst: Tensor, cuts: Tensor) -> list[Tensor]:
        """What each neuron's line gives away: at the `worst` point, and where it would be split."""
        gaps = found.gain.abs() * (lines.ceiling - lines.floor + (lines.over - lines.under) * cuts)
        losses = []
        for z in (worst, cuts):
            true = torch.cat([each.bend.function(z[:, each.span]) for each in self.net.layers], 1)
            losses.append(found.gain * (true - found.slope * z - found.offset) + _GAP_WEIGHT * gaps)
        return losses

    def _rise(self, given: Subproblems, cuts: Tensor, neuron: Tensor) -> Tensor:
        """How good the two halves look before any tuning."""
        halves = given.halved(neuron, cuts.gather(1, neuron[:, None])[:, 0])
        batch = self._batch(halves)
        tuned = halves.tuned.clamp(*batch.limits())
        value = batch.bounds(tuned, batch.lines(tuned, batch.chords())).value
        return value.view(2, -1).maximum(given.bound).mean(0)
