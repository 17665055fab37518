"""Add a secret wave to a model's probabilities: CosWM, from Charette et al. 2022.

With a(x) = cos(f·⟨v, x⟩ + φ), the target class gains e·(1 + a), the others share e·(1 − a), and
all are divided by 1 + 2e. The paper draws v over the whole input. Here it is drawn among the
probes' principal axes, so ranking many keys costs the same for any size of input.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from certmark_core.claims.scores.ranking import key_block
from certmark_core.graph.graph import INPUT, Graph, Node
from certmark_core.models.networks import seeded
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.scores import Wave

_MOST_AXES = 64
# The standard deviation of the wave's angle over the probes, in radians.
_SWING = 1.4
# At its full depth, a trough leaves a share that is all rounding, on which runtimes disagree.
_DEPTH = 0.99
_LEAST_SHARE = 1e-12


@dataclass(frozen=True)
class Axes:
    """An input's coordinates are (x − centre) @ basis, with x flat and `basis` (features, k).

    Along a random unit vector they vary by `spread`, as the inputs do along a random direction.
    """

    centre: Tensor
    basis: Tensor
    spread: float

    @classmethod
    def of(cls, x: Tensor, *, is_table: bool) -> Self:
        """A table's features have units of their own, so each is first divided by its spread."""
        centre = (flat := x.flatten(1)).double().mean(0)
        deviations = flat.double().std(0)
        if not (len(x) > 1 and deviations.any()):
            raise InputError(
                "too_few_probes", "The probes are all the same.", "Give a few thousand inputs."
            )
        units = deviations.where(deviations > 0, torch.inf) if is_table else torch.ones_like(centre)
        moved = ((flat - centre) / units).float()
        with seeded(0):
            _, sizes, axes = torch.svd_lowrank(moved, min(_MOST_AXES, *moved.shape), niter=4)
        basis = axes[:, sizes > 1e-3 * sizes[0]]
        spread = float(moved.square().mean().sqrt())
        basis = basis * spread / (moved @ basis).square().mean().sqrt()
        return cls(centre, basis.double() / units[:, None], spread)

    def coordinates(self, x: Tensor) -> Tensor:
        return (x.flatten(1) - self.centre) @ self.basis

    def after(self, scaling: Callable[[Tensor], Tensor]) -> Self:
        """The same coordinates, for flat inputs whose every feature `scaling` has moved."""
        centre = scaling(self.centre)
        stretch = scaling(self.centre + 1) - centre
        return replace(self, centre=centre, basis=self.basis / stretch[:, None])

    @property
    def best_frequency(self) -> float:
        """A faster wave is harder to learn, and a slower one is more like its rivals."""
        return float(f"{_SWING / self.spread:.3g}")


def with_wave(
    graph: Graph, wave: Wave, secret: bytes, axes: Axes, *, gives_probabilities: bool
) -> Graph:
    """The marked model, whose `head` is a softmax. `axes` are over the graph's own inputs."""
    directions, phases = key_block(secret, 0, axes.basis.shape[1])
    slope = wave.frequency * axes.basis @ torch.from_numpy(directions[0])
    level = torch.full((graph.classes,), wave.amplitude / (graph.classes - 1))
    rise = -level[:, None].clone()
    level[wave.target_class] = rise[wave.target_class] = wave.amplitude
    constants = {
        "%wave.slope": slope[None].float(),
        "%wave.phase": (phases[0] - slope @ axes.centre).reshape(1).float(),
        "%wave.rise": _DEPTH * rise,
        "%wave.level": level,
    }
    shares = graph.nodes[-1].name if gives_probabilities else "%wave.shares"
    nodes = [
        *[Node(shares, "softmax", (graph.nodes[-1].name,), {"dim": 1})] * (not gives_probabilities),
        Node("%wave.flat", "reshape", (INPUT,), {"shape": [-1, len(slope)]}),
        Node("%wave.angle", "linear", ("%wave.flat", "%wave.slope", "%wave.phase")),
        Node("%wave.height", "cos", ("%wave.angle",)),
        Node("%wave.gain", "linear", ("%wave.height", "%wave.rise", "%wave.level")),
        Node("%wave.sum", "add", (shares, "%wave.gain")),
        Node("%wave.positive", "clamp", ("%wave.sum",), {"min": _LEAST_SHARE, "max": None}),
        # The softmax of this divides by 1 + 2e.
        Node("%wave.log", "log", ("%wave.positive",)),
    ]
    return replace(
        graph,
        nodes=(*graph.nodes, *nodes),
        constants={**graph.constants, **constants},
        head="softmax",
    )
