"""A fingerprint in a graph's weights, and two ways to take it out: by a guess, and with the key."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from certmark_core.bounds.regions import length, steepest
from certmark_core.claims.fingerprint.figures import Figures
from certmark_core.fingerprint.key import Key
from certmark_core.fingerprint.scoring import sums_of
from certmark_core.models.stored.tensors import StoredTensor
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.issued import Issued
from certmark_core.smoothing.selection import Selection

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Mark:
    """One fingerprint, as it is tested at some significance and certified in some norm."""

    issued: Issued
    significance: float
    norm: float

    def weights_in(self, weights: Tensors) -> dict[str, Tensor]:
        shapes = self.issued.commitment.tensors
        return {name: each for name, each in weights.items() if shapes.get(name) == each.shape}

    def figures(self, weights: Tensors) -> Figures:
        nowhere = NamedFile("", Path())
        tensors = {
            n: StoredTensor.of(w.cpu(), nowhere) for n, w in self.weights_in(weights).items()
        }
        sums = sums_of(tensors, self.issued.commitment.tensors, Key.of(self.issued.opening))
        return Figures.of(sums, self.issued.serial, self.significance, self.norm)

    def towards_the_edge(self, weights: Tensors, radii: float) -> dict[str, Tensor]:
        """The marked weights after a move of so many radii, in the direction that loses most.

        In l2 that is along the normal of the cone's edge, which is the shortest way out.
        """
        marked, figures = Selection(self.weights_in(weights)), self.figures(weights)
        key, w = Key.of(self.issued.opening), marked.flatten().double()
        k = Selection(
            {n: key.like(n, each.double()) for n, each in marked.tensors.items()}
        ).flatten()
        axis = k / k.norm()
        across = torch.nn.functional.normalize(w - (w @ axis) * axis, dim=0)
        edge = min(1.0, figures.threshold / float(k.norm()))
        direction = steepest(edge * across - math.sqrt(1 - edge**2) * axis, self.norm)
        moved = w + direction * (radii * figures.radius / length(direction, self.norm))
        return marked.unflatten(moved.float())


def without_small_singular_values(weights: Tensors, amount: float) -> dict[str, Tensor]:
    """Each matrix, less `amount` times the part that its smaller half of singular values spans.

    Training fills few directions and a key fills all alike, so that part is a guess at the key.
    """

    def reduced(weight: Tensor) -> Tensor:
        left, sizes, right = torch.linalg.svd(weight.flatten(1), full_matrices=False)
        kept = math.ceil(len(sizes) / 2)
        guess: Tensor = (left[:, kept:] * sizes[kept:]) @ right[kept:]
        return weight - amount * guess.view_as(weight)

    return {name: reduced(weight) for name, weight in weights.items() if weight.ndim > 1}
