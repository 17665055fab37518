"""From bounds to a proved radius for each input: at one epsilon, or by a search below it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from certmark_core.bounds.linear.cost import batch_size
from certmark_core.bounds.linear.forward import ROUNDING, ForwardPass
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.linear.planes import (
    MARGIN,
    Planes,
    margin_columns,
    margin_planes,
    planes_of,
)
from certmark_core.bounds.regions import Ball, Box, Region
from certmark_core.graph.interpreter import ShrinkingBatches
from certmark_core.robustness.plane_distance import envelope_radius, signed_distance

_SHARES_BELOW = (1 / 2, 1 / 4, 1 / 16, 1 / 128)
# An envelope proves little if it ends within this share of epsilon.
_LITTLE = 1 / 10
_TUNED = "tuned"

_CURVED = ("sigmoid", "tanh")
_LEARNING_RATE = 0.03


@dataclass(frozen=True)
class Proofs:
    """For each input: its radius, whether the whole ball is certified, and the bounds computed."""

    radius: Tensor
    certified: Tensor
    calls: Tensor

    @classmethod
    def none(cls, x: Tensor) -> Self:
        radius = x.new_zeros(len(x))
        return cls(radius, radius.bool(), radius.long())


@dataclass(frozen=True)
class Prover:
    """Inputs in the network's type, their labels, and the ball to certify.

    The label's logit must be ahead of every other by more than `lead`.
    """

    network: Network
    x: Tensor
    labels: Tensor
    ball: Ball
    rounding: float = ROUNDING["real"]
    tune_steps: int = 0
    lead: float = 0.0

    @property
    def _tuning(self) -> list[str]:
        """The last method to try, where it applies."""
        return [_TUNED] if self.tune_steps and is_tunable(self.network) else []

    @cached_property
    def _batches(self) -> ShrinkingBatches:
        return ShrinkingBatches(batch_size(self.network))

    @torch.no_grad()
    def _attempt(
        self, proofs: Proofs, bounds: str, chosen: Tensor, epsilon: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Bound the `chosen` inputs, each at its `epsilon`, and record what that proves.

        Returns whether each held, and the distance to its nearest plane, cut to the whole ball's
        radius. Past `epsilon` that distance is only a guess.
        """

        def bound(rows: slice) -> tuple[Tensor, Tensor, Tensor]:
            part, tried = chosen[rows], epsilon[rows]
            whole = Region(self.x, self.ball).of(part)
            setting = self.network, Region(whole.x, replace(whole.ball, epsilon=tried))
            if bounds == _TUNED:
                planes = tuned_planes(*setting, self.labels[part], self.tune_steps, self.rounding)
            else:
                planes = margin_planes(*setting, self.labels[part], bounds, self.rounding)
            nearest, clear = envelope_radius(Planes(whole, planes.slope, planes.value - self.lead))
            return nearest, clear, clear & (tried >= whole.ball.radii(whole.x))

        parts = self._batches.map(len(chosen), bound)
        nearest, clear, certified = map(torch.cat, zip(*parts, strict=True))
        proofs.radius[chosen] = proofs.radius[chosen].maximum(nearest.minimum(epsilon))
        proofs.certified[chosen] |= certified
        proofs.calls[chosen] += 1
        return clear | (nearest > epsilon), nearest

    def at_epsilon(self, methods: Sequence[str]) -> Proofs:
        """The largest envelope of any method. An input leaves the sequence once it is certified."""
        proofs = Proofs.none(self.x)
        for bounds in [*methods, *self._tuning]:
            if len(chosen := (~proofs.certified).nonzero()[:, 0]):
                self._attempt(proofs, bounds, chosen, self.ball.radii(self.x)[chosen])
        return proofs

    def look_below(self, proofs: Proofs, methods: Sequence[str]) -> None:
        """Raise the radii that the envelopes at epsilon left small, with a few smaller balls.

        An input is bounded again only in a ball that could at least double its radius.
        """
        epsilon = self.ball.radii(self.x)
        bounds = next((name for name in ("crown", "crown_ibp") if name in methods), methods[0])
        is_small = proofs.radius < _LITTLE * epsilon
        for tried in (share * epsilon for share in _SHARES_BELOW):
            if len(chosen := (is_small & (2 * proofs.radius < tried)).nonzero()[:, 0]):
                self._attempt(proofs, bounds, chosen, tried[chosen])

    def search(self, methods: Sequence[str], halvings: int) -> Proofs:
        """The largest radius up to epsilon, to within epsilon / 2^halvings. It is always proved.

        CROWN goes first if it is there, since it mostly wins. Each later method goes on only if
        it holds just past the radius so far.
        """
        proofs, epsilon = Proofs.none(self.x), self.ball.radii(self.x)
        tolerance = epsilon / 2**halvings
        for turn, bounds in enumerate(
            sorted([*methods, *self._tuning], key=lambda name: name != "crown")
        ):
            first = (proofs.radius + tolerance).minimum(epsilon) if turn else epsilon / 2
            self._bisect(proofs, bounds, first, tolerance)
        return proofs

    def _bisect(self, proofs: Proofs, bounds: str, tried: Tensor, tolerance: Tensor) -> None:
        epsilon = self.ball.radii(self.x)
        failed_at = torch.full_like(epsilon, torch.inf)
        chosen = (~proofs.certified).nonzero()[:, 0]
        guessed = torch.zeros_like(proofs.certified)
        while len(chosen):
            held, nearest = self._attempt(proofs, bounds, chosen, tried[chosen])
            failed_at[chosen[~held]] = tried[chosen[~held]]
            # A failed try still proves its envelope, which has already raised the lower end.
            low, high = proofs.radius[chosen], failed_at.minimum(epsilon)[chosen]
            middle, narrow = (low + high) / 2, high - low <= tolerance[chosen] * (1 + 1e-6)
            # Planes fall as the ball grows, so the nearest one that held tends to lie just past
            # the answer. Guesses alternate with halvings, which bounds the number of tries.
            guess = nearest.maximum(low + tolerance[chosen])
            guessed[chosen] = held & (guess < middle) & ~guessed[chosen]
            to_the_end = failed_at[chosen].isinf() & (narrow | (nearest >= high))
            tried[chosen] = high.where(to_the_end, guess.where(guessed[chosen], middle))
            chosen = chosen[~proofs.certified[chosen] & (to_the_end | ~narrow)]


def is_tunable(network: Network) -> bool:
    return any(node.op in _CURVED for node in network.activations)


def _tuned_plane(first: ForwardPass, row: Tensor, columns: Tensor, steps: int) -> Planes:
    """For the inputs `row` of the `first` pass, each against one rival, after `steps` of Adam."""
    network, region = first.network, first.region.of(row)
    turns = {
        node.name: region.x.new_zeros(2, len(row), *network.shapes[node.name], requires_grad=True)
        for node in network.activations
        if node.op in _CURVED
    }
    # Refining these again would keep a row of every hidden neuron for the gradient.
    boxes = {name: first.boxes[name] for each in network.relaxed for name in network.sources(each)}
    known = {name: Box(box.centre[row], box.half_width[row]) for name, box in boxes.items()}

    def planes(rounding: float) -> Planes:
        forward = ForwardPass(network, region, "crown", rounding, turns, known)
        return planes_of(forward, MARGIN, 0.0, columns)

    optimizer = torch.optim.Adam(turns.values(), _LEARNING_RATE, maximize=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / steps)
        optimizer.zero_grad()
        with torch.enable_grad():
            signed_distance(planes(0)).sum().backward(inputs=list(turns.values()))
        optimizer.step()
    return planes(first.rounding)


@torch.no_grad()
def tuned_planes(
    network: Network, region: Region, labels: Tensor, steps: int, rounding: float
) -> Planes:
    """CROWN's planes. Each that dips to 0 in the ball gives way to a farther, tuned one.

    Tuning turns the sigmoid and tanh lines to push a plane away from the input.
    A line's offset is the extreme gap over the neuron's whole interval, so every slope is sound.
    The search only chooses slopes, and the planes then come from an ordinary forward pass.
    """
    first = ForwardPass(network, region, "crown", rounding)
    columns = margin_columns(labels, network.classes)
    planes = planes_of(first, MARGIN, 0.0, columns)
    dipping = (planes.lowest() <= 0).nonzero()
    for start in range(0, len(dipping), len(labels)):
        row, plane = dipping[start : start + len(labels)].T
        tuned = _tuned_plane(first, row, columns[row, plane, None], steps)
        farther = (signed_distance(tuned) > signed_distance(planes.picked(row, plane)))[:, 0]
        place = row[farther], plane[farther]
        planes.slope[place], planes.value[place] = tuned.slope[farther, 0], tuned.value[farther, 0]
    return planes
