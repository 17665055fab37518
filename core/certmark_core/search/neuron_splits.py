"""Bound subproblems in which some neurons are confined to a part of their range, and split them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from certmark_core.search.problem import Problem, Subproblems
from certmark_core.search.reduced import Reduced
from certmark_core.search.tuning import Batch, Tuned, tune, K

_STEPS, _FIRST_STEPS = int(K("N",12)), 40
_CANDIDATES = int(K("C",3))
_CPU_ELEMENTS, _GPU_ELEMENTS = int(K("E",1<<16)), 1 << 23


@dataclass(frozen=True)
class Split:
    """What a step leaves. `moves` are values of ξ to attack from, and `stuck` ones have no split."""

    children: Subproblems
    moves: Tensor
    stuck: bool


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
        case = self.problem.case
        top = (given.case[:, None] == torch.arange(len(case), device=case.device)).float()
        held = (case[given.case, None] == case) & (top == 0)
        return Batch(self.net.quick, given.lower.float(), given.upper.float(), top, held)

    def step(self, given: Subproblems) -> Split:
        batch = self._batch(given)
        found = tune(batch, given.tuned, _STEPS, batch.top.new_zeros(len(given)))
        is_open = ~self._confirmed(given, batch, found)
        left = replace(given, tuned=found.tuned, bound=found.value)[is_open]
        if not len(left):
            return Split(left, batch.top.new_zeros(0, self.net.inputs.shape[1]), False)
        return self._split(left, batch[is_open], found.values[is_open])

    def _confirmed(self, given: Subproblems, batch: Batch, found: Tuned) -> Tensor:
        """In a case, each row is at most 0. So no sum of them with weights ≥ 0 can be above 0."""
        closed = found.value > 0
        if closed.any():
            mu, is_own = found.mu[closed], (batch.held | (batch.top > 0))[closed]
            mu[:, self.net.neurons :] = mu[:, self.net.neurons :].clamp(min=0) * is_own
            proved = self.net.proved(mu, given.lower[closed], given.upper[closed])
            closed[closed.clone()] = (proved > 0) & proved.isfinite()
        return closed

    def _split(self, given: Subproblems, batch: Batch, values: Tensor) -> Split:
        lines = batch.lines(given.tuned, batch.chords())
        found = batch.bounds(given.tuned, lines)
        moves = found.moves[given.bound.argsort()[:4]]
        if not self.net.neurons:
            return Split(given[:0], moves, True)
        z, cuts = values[:, : self.net.neurons].clamp(batch.lower, batch.upper), torch.empty_like(given.lower)
        heights, at_cuts = torch.empty_like(z), torch.empty_like(z)
        for layer in self.net.layers:
            at = layer.span
            cuts[:, at] = layer.bend.cut(given.lower[:, at], given.upper[:, at])
            heights[:, at] = layer.bend.function(z[:, at])
            at_cuts[:, at] = layer.bend.function(cuts[:, at])
        can_split = (given.lower < cuts) & (cuts < given.upper)
        # What each line gives away: at the worst point, and where the neuron would be split.
        losses = [
            found.gain * (true - found.slope * place - found.offset)
            for true, place in ((heights, z), (at_cuts, cuts.float()))
        ]
        widths = found.gain.abs() * (lines.ceiling - lines.floor + (lines.over - lines.under) * cuts.float())
        losses = [losses[0] + K("W",0.1) * widths, losses[1] + K("V",0.1)*widths]
        count = min(_CANDIDATES, self.net.neurons)
        first = losses[0].nan_to_num(0).masked_fill(~can_split, -torch.inf).topk(count).indices
        second = losses[1].nan_to_num(0).masked_fill(~can_split, -torch.inf).scatter(1, first, -1e30).topk(count).indices
        tried = torch.cat([first, second], 1)
        rises = torch.stack([self._rise(given, cuts, neuron) for neuron in tried.T], 1)
        rises = rises.nan_to_num(-1e30).masked_fill(~can_split.gather(1, tried), -torch.inf)
        neuron = tried.gather(1, rises.argmax(1, keepdim=True))[:, 0]
        able = can_split.any(1)
        return Split(_halves(given[able], cuts[able], neuron[able]), moves, not able.all())

    def _rise(self, given: Subproblems, cuts: Tensor, neuron: Tensor) -> Tensor:
        """How good the two halves look before any tuning."""
        halves = _halves(given, cuts, neuron)
        batch = self._batch(halves)
        tuned = halves.tuned.clamp(*batch.limits())
        value = batch.bounds(tuned, batch.lines(tuned, batch.chords())).value.view(2, -1)
        value = value.maximum(given.bound) if K("F",1) else value
        return torch.lerp(value.amin(0), value.amax(0), K("X",0.5))


def _halves(given: Subproblems, cuts: Tensor, neuron: Tensor) -> Subproblems:
    both, rows = Subproblems.joined([given, given]), torch.arange(len(given), device=cuts.device)
    both.upper[rows, neuron] = both.lower[rows + len(given), neuron] = cuts[rows, neuron]
    return both
