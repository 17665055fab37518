"""The watermark certificate as the registry holds it, with what a report and a pipeline see."""

import math
from collections.abc import Iterable
from typing import ClassVar

from certmark_core.claims.curves import Curve, Target, Trail, falling
from certmark_core.claims.kinds import Certificate, Json, without_order
from certmark_core.claims.watermark import figures, statement, wording
from certmark_core.claims.watermark.statement import WatermarkCertificate
from certmark_core.schemas.attack import AttackResult
from certmark_core.schemas.base import norm_name
from certmark_core.schemas.statement import WATERMARK_CERTIFICATE
from certmark_core.schemas.watermark import CertifyWatermark, WatermarkResult


class WatermarkClaim(Certificate[CertifyWatermark, WatermarkResult, WatermarkCertificate]):
    uri, name, command = WATERMARK_CERTIFICATE, "watermark", "certify"
    spec, result, signed = CertifyWatermark, WatermarkResult, WatermarkCertificate
    example_requirement = "accuracy = 0.9, radius = 0.5"
    unprovable: ClassVar = {
        ("method", "approximate"): (
            "`approximate` is an estimate, which proves nothing.",
            "Use a method that proves, such as `mollifier`.",
        )
    }
    attacked_by = "model", "triggers"
    recheck, is_signed = staticmethod(statement.recheck), staticmethod(statement.is_proof)
    sentence, summary = staticmethod(wording.sentence), staticmethod(wording.summary)
    required = staticmethod(wording.required)

    def read(self, predicate: Json) -> WatermarkCertificate:
        signed = super().read(predicate)
        return figures.with_ownership(signed.settings, signed)

    def proved(self, signed: WatermarkCertificate) -> str:
        return wording.proved(signed.settings, signed)

    def for_pipeline(self, result: Json) -> Json:
        return {**result, "triggers": without_order(result["triggers"]), "control": None}

    def curve(self, signed: WatermarkCertificate) -> Curve:
        levels, published, target = falling(each.radius for each in signed.triggers), None, None
        if signed.guarantee == "probabilistic" and signed.triggers[0].radius is None:
            # It signs no radius for a single trigger, but the counts that its curve rests on.
            levels = statement.radii_from_counts(signed).levels
        elif signed.method == "mollifier":
            published = falling(each.published_radius for each in signed.triggers)
        if (require := signed.settings.require) and require.accuracy is not None:
            scale = figures.weight_scale(signed, signed.norm)
            radius = figures.required_radius(require, scale) or 0
            target = Target(radius, require.accuracy, figures.accuracy_at(levels, radius))
        measure, marks = f"weights in {norm_name(signed.norm)}", (signed.ownership_radius or 0,)
        return Curve(measure, levels, target, marks, published)

    def trails(self, signed: WatermarkCertificate, attacks: Iterable[AttackResult]) -> list[Trail]:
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
