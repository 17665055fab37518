"""Removal attacks on a certified model, measured as the certificate measures."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from certmark_core.certificates.watermark import WatermarkCertificate
from certmark_core.schemas.attack import AttackName, AttackResult, AttackStep, is_within


@dataclass(frozen=True)
class Trail:
    """One attack's steps with their distances, nearest first.

    `leaves_scope` says that it changed, or may have changed, a tensor that the proof holds fixed.
    """

    attack: AttackName
    steps: tuple[tuple[float, AttackStep], ...]
    accuracy_before: float | None
    leaves_scope: bool

    def is_inside(self, radius: float) -> bool:
        return not self.leaves_scope and is_within(self.steps[-1][0], radius)


def trails(signed: WatermarkCertificate, attacks: Iterable[AttackResult]) -> list[Trail]:
    """An attack that was not measured in the certificate's norm is left out."""
    found = []
    for result in attacks:
        fields = {2: "distance_l2", math.inf: "distance_linf", result.norm: "distance"}
        if signed.norm in fields:
            steps = [(getattr(step, fields[signed.norm]), step) for step in result.steps]
            steps.sort(key=lambda each: each[0])
            before, leaves = result.before.test_accuracy, _leaves_scope(signed, result)
            found.append(Trail(result.attack, tuple(steps), before, leaves))
    return found


def _leaves_scope(signed: WatermarkCertificate, result: AttackResult) -> bool:
    if result.certified is not None and result.certified.perturbed == signed.perturbed:
        return any(step.fixed_changed for step in result.steps)
    has_chosen_tensors = signed.settings.parameters is not None
    return has_chosen_tensors or any(step.buffers_changed for step in result.steps)
