"""Raise many bounds at once by tuning slopes and multipliers (Xu et al.; Wang et al.).

It runs in float32 and proves nothing: it only finds the multipliers that `Reduced.proved` confirms.
A bound is the least value of the relaxed network, so its gradient follows from the point where that
is reached, and one pass forwards finds the point. Autograd is not needed.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from certmark_core.bounds.linear.curves import OVER, UNDER
from certmark_core.search.reduced import Reduced

_SLOPE_RATE, _MULTIPLIER_RATE, _DECAY = 0.15, 0.15, 0.96
_MOMENTUM, _MEMORY = 0.7, 0.99
# Copying the batch pays only once enough of it has finished.
_SHRINK_AT = 0.85


@dataclass(frozen=True)
class Lines:
    """For each subproblem and neuron: the slopes and offsets of the lines under and over it."""

    under: Tensor
    over: Tensor
    floor: Tensor | float
    ceiling: Tensor
    touches: tuple[Tensor | float, Tensor | float] = (0.0, 0.0)


@dataclass(frozen=True)
class Bounds:
    """`mu` are the multipliers behind each `value`, and `gain` the weight of each neuron's result.

    `slope` and `offset` are of the line that each neuron used, and `moves` is the ξ that is worst.
    """

    value: Tensor
    mu: Tensor
    gain: Tensor
    slope: Tensor
    offset: Tensor
    moves: Tensor


@dataclass(frozen=True)
class Batch:
    """Subproblems of one network. `top` weighs the last rows, and tuning may add to those `held`.

    `tuned` is laid out as the slopes under the neurons, their multipliers, what is added to `top`,
    and then, unless all are ReLUs, the slopes over them.
    """

    net: Reduced
    lower: Tensor
    upper: Tensor
    top: Tensor
    held: Tensor

    def __getitem__(self, chosen: Tensor) -> Self:
        parts = self.lower, self.upper, self.top, self.held
        return type(self)(self.net, *(each[chosen] for each in parts))

    def parts(self, tuned: Tensor) -> tuple[Tensor, ...]:
        sizes = [self.net.neurons, self.net.neurons, self.top.shape[1]]
        return tuple(tuned.split([*sizes, tuned.shape[1] - sum(sizes)], 1))

    def first_guess(self) -> Tensor:
        """CROWN's slopes, and no multipliers."""
        under = (self.upper > -self.lower).float()
        over = torch.zeros_like(under[:, : 0 if self.net.is_relu else None])
        for layer in self.net.layers:
            if layer.op != "relu":
                under[:, layer.span], over[:, layer.span] = layer.bend.usual_slopes(
                    self.lower[:, layer.span], self.upper[:, layer.span]
                )
        return torch.cat([under, torch.zeros_like(under), torch.zeros_like(self.top), over], 1)

    def limits(self) -> tuple[Tensor, Tensor]:
        """A multiplier may only press against a bound that a split has set."""
        net, far = self.net, torch.inf
        low = [(self.lower >= 0).float(), torch.where(self.lower > net.lower, -far, 0)]
        high = [(self.upper > 0).float(), torch.where(self.upper < net.upper, far, 0)]
        low.append(torch.zeros_like(self.top))
        high.append(torch.where(self.held, far, 0))
        if not net.is_relu:
            low.append(torch.full_like(self.lower, -far))
            high.append(torch.full_like(self.lower, far))
            for layer in (each for each in net.layers if each.op != "relu"):
                low[0][:, layer.span], high[0][:, layer.span] = -far, far
        return torch.cat(low, 1), torch.cat(high, 1)

    def chords(self) -> tuple[Tensor, Tensor]:
        """The slope and the offset of the line over a ReLU."""
        below, above = self.lower.clamp(max=0), self.upper.clamp(min=0)
        slope = above / (above - below).clamp(min=1e-30)
        return slope, -slope * below

    def lines(self, tuned: Tensor, chords: tuple[Tensor, Tensor]) -> Lines:
        under, _, _, over = self.parts(tuned)
        if self.net.is_relu:
            return Lines(under, chords[0], 0.0, chords[1])
        slopes, ceiling = chords[0].clone(), chords[1].clone()
        floor, low, high = (torch.zeros_like(ceiling) for _ in range(3))
        for layer in (each for each in self.net.layers if each.op != "relu"):
            at, touching = layer.span, layer.bend.touching
            ends, slopes[:, at] = (self.lower[:, at], self.upper[:, at]), over[:, at]
            low[:, at], floor[:, at] = touching(UNDER, under[:, at], *ends)
            high[:, at], ceiling[:, at] = touching(OVER, over[:, at], *ends)
        return Lines(under, slopes, floor, ceiling, (low, high))

    def bounds(self, tuned: Tensor, lines: Lines) -> Bounds:
        net, (_, beta, added, _) = self.net, self.parts(tuned)
        mu = self.top.new_empty(len(self.top), len(net.bias))
        gain, slope = torch.empty_like(self.lower), torch.empty_like(self.lower)
        torch.add(self.top, added, out=mu[:, net.neurons :])
        for layer in reversed(net.layers):
            at = layer.span
            own = gain[:, at] = mu[:, layer.stop :] @ net.weights[layer.stop :, at]
            torch.where(own >= 0, lines.under[:, at], lines.over[:, at], out=slope[:, at])
            torch.addcmul(beta[:, at], own, slope[:, at], out=mu[:, at])
        offset = torch.where(gain >= 0, lines.floor, lines.ceiling)
        slopes = mu @ net.inputs
        pressed = gain * offset - torch.maximum(beta * self.lower, beta * self.upper)
        value = mu @ net.bias - mu.abs() @ net.slack + pressed.sum(1) - slopes.abs().sum(1)
        return Bounds(value, mu, gain, slope, offset, slopes.sign_().neg_())

    def worst_values(self, found: Bounds) -> Tensor:
        """Every row's z at the worst point of the relaxed network."""
        net = self.net
        z, h = torch.addmm(net.bias, found.moves, net.inputs.T), torch.empty_like(found.gain)
        for layer in net.layers:
            at = layer.span
            if layer.start:
                z[:, at] += h[:, : layer.start] @ net.weights[at, : layer.start].T
            torch.addcmul(found.offset[:, at], found.slope[:, at], z[:, at], out=h[:, at])
        z[:, net.neurons :] += h @ net.weights[net.neurons :].T
        return z

    def gradient(self, tuned: Tensor, lines: Lines, found: Bounds, values: Tensor) -> Tensor:
        z, beta = values[:, : self.net.neurons], self.parts(tuned)[1]
        result = torch.empty_like(tuned)
        under, pressing, added, over = self.parts(result)
        torch.mul(found.gain.clamp(min=0), z - lines.touches[0], out=under)
        at_top = (beta > 0) | ((beta == 0) & (z > self.upper))
        torch.sub(z, torch.where(at_top, self.upper, self.lower), out=pressing)
        added.copy_(values[:, self.net.neurons :])
        if not self.net.is_relu:
            torch.mul(found.gain.clamp(max=0), z - lines.touches[1], out=over)
        return result

    def rates(self, found: Bounds) -> Tensor:
        """A multiplier adds to gain × slope, so its steps go by the size of the gains."""
        gains = found.gain.abs()
        scale = gains.maximum(gains.mean(1, keepdim=True))
        slopes = torch.full_like(gains, _SLOPE_RATE)
        for layer in (each for each in self.net.layers if each.op != "relu"):
            ends = self.lower[:, layer.span], self.upper[:, layer.span]
            spread = layer.bend.slope_spread(*ends)
            slopes[:, layer.span] *= spread / 2
        over = slopes[:, : 0 if self.net.is_relu else None]
        added = torch.full_like(self.top, _MULTIPLIER_RATE)
        return torch.cat([slopes, _MULTIPLIER_RATE * scale, added, over], 1)


@dataclass(frozen=True)
class Tuned:
    """The best that each subproblem reached. `values` is the mean of its worst points' z."""

    value: Tensor
    tuned: Tensor
    mu: Tensor
    values: Tensor


def tune(batch: Batch, tuned: Tensor, steps: int, enough: Tensor) -> Tuned:
    """Up to `steps` of Adam. A subproblem stops once its bound is above `enough`."""
    low, high = batch.limits()
    tuned, chords, count = tuned.clamp(low, high), batch.chords(), len(tuned)
    blank = tuned.new_zeros(count, len(batch.net.bias))
    done = Tuned(tuned.new_full((count,), -torch.inf), tuned.clone(), blank, blank.clone())
    best = Tuned(done.value.clone(), tuned.clone(), blank.clone(), blank.clone())
    speed, size, rates = torch.zeros_like(tuned), torch.zeros_like(tuned), None
    left = torch.arange(count, device=tuned.device)
    for step in range(steps + 1):
        lines = batch.lines(tuned, chords)
        found = batch.bounds(tuned, lines)
        better = (found.value > best.value).nonzero()[:, 0]
        best.value[better], best.tuned[better] = found.value[better], tuned[better]
        best.mu[better] = found.mu[better]
        if step == steps or (best.value > enough).all():
            break
        values = batch.worst_values(found)
        best.values.lerp_(values, max(1 / (step + 1), 0.2))
        rates = batch.rates(found) if rates is None else rates
        gradient = batch.gradient(tuned, lines, found, values)
        speed.lerp_(gradient, 1 - _MOMENTUM)
        size.lerp_(gradient.square_(), 1 - _MEMORY)
        unbias = (1 - _MEMORY ** (step + 1)) ** 0.5 / (1 - _MOMENTUM ** (step + 1))
        move = size.sqrt().add_(1e-20).reciprocal_().mul_(speed)
        tuned = tuned.addcmul_(move, rates, value=unbias * _DECAY**step).clamp_(low, high)
        going = (best.value <= enough).nonzero()[:, 0]
        if len(going) < _SHRINK_AT * len(left):
            _store(done, left, best)
            batch, chords = batch[going], (chords[0][going], chords[1][going])
            best = Tuned(*(each[going] for each in vars(best).values()))
            each = tuned, low, high, speed, size, rates, left, enough
            tuned, low, high, speed, size, rates, left, enough = (one[going] for one in each)
    _store(done, left, best)
    return done


def _store(done: Tuned, places: Tensor, best: Tuned) -> None:
    for whole, part in zip(vars(done).values(), vars(best).values(), strict=True):
        whole[places] = part
