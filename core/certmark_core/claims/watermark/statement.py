"""The watermark certificate: what it states, how it is rechecked, and what a report draws."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np

from certmark_core import statistics
from certmark_core.certificates.envelope import CheckError, expect, parse
from certmark_core.claims.curves import Curve, Target, Trail, falling
from certmark_core.claims.departures import basis_of
from certmark_core.claims.kinds import Certificate, Condition, Json, draft, without_order
from certmark_core.claims.watermark import wording
from certmark_core.claims.watermark.figures import (
    Radii,
    accuracy_at,
    control_counts,
    deterministic,
    figures,
    is_unearned,
    required_radius,
    smoothed,
    weight_scale,
    with_ownership,
)
from certmark_core.noise.families import family_of
from certmark_core.schemas.attack import AttackResult
from certmark_core.schemas.base import norm_name
from certmark_core.schemas.statement import WATERMARK_CERTIFICATE, Draft, Provenance
from certmark_core.schemas.watermark import CertifyWatermark, Figures, WatermarkResult
from certmark_core.statistics import Counts

# Libraries differ in their last digits. Radii are rounded down by more than this.
_SLACK = 5e-10


class _Drafted(WatermarkResult):
    settings: CertifyWatermark
    units: str
    limits: tuple[str, ...]
    versions: dict[str, str]


class WatermarkCertificate(_Drafted, Provenance):
    """The predicate of a signed watermark certificate."""


def draft_certificate(
    spec: CertifyWatermark, result: WatermarkResult, versions: dict[str, str]
) -> Draft:
    # In the data set's order, the figures could reveal which triggers share a label.
    triggers = sorted(result.triggers, key=lambda each: (each.hits or 0, each.radius or 0))
    # The control's counts depend on the commonest label, and would name it. `collapsed` stays.
    unsigned = dict.fromkeys(("control", "basis", "proves_ownership"))
    claims = _Drafted(
        **dict(result) | {"triggers": tuple(triggers)} | unsigned,
        settings=spec,
        units="the norm of the change to all perturbed weights, taken as one vector",
        limits=wording.limits(result),
        versions=versions,
    )
    return draft(
        WATERMARK_CERTIFICATE, claims, result.basis, 2 if result.log10_reading_price else 1
    )


def is_proof(spec: CertifyWatermark) -> bool:
    return spec.seed is None and spec.method != "approximate"


def recheck(predicate: Json) -> str:
    claimed = parse(WatermarkCertificate, predicate)
    spec = claimed.settings
    expect(is_proof(spec), "It comes from a replay or an estimate, which proves nothing.")
    expect(
        (claimed.method, claimed.norm, claimed.significance)
        == (spec.method, spec.norm, spec.significance),
        "Its method, norm or significance differs from its own settings.",
    )
    sampled = spec.method != "interval"
    expect(
        claimed.guarantee == ("probabilistic" if sampled else "deterministic"),
        "Its method cannot give the guarantee that it states.",
    )
    radii = _radii_of(claimed)
    # Where a control decided about collapse, that is the service's word.
    control = None if spec.control is None else control_counts(int(claimed.collapsed), 1)
    points = spec.model_copy(update={"radii": tuple(point.radius for point in claimed.curve)})
    if claimed.weight_rms == 0:
        points = _as_first_judged(points, claimed)
    _compare(claimed, figures(points, claimed, radii, control, is_proof=True, is_issued=True))
    if sampled:
        return f"radii, curve and verdict recomputed from the counts of {claimed.samples:,} draws"
    return "curve and verdict follow from the radii; interval radii cannot be recomputed offline"


def _radii_of(claimed: WatermarkCertificate) -> Radii:
    if claimed.method != "interval":
        return radii_from_counts(claimed.settings, claimed)
    proved = np.array([trigger.radius or 0.0 for trigger in claimed.triggers])
    return deterministic(claimed.settings, claimed, proved)


def hides_collapse(signed: WatermarkCertificate) -> bool:
    """Whether it verifies, although a job with its figures would count as collapsed."""
    spec, has_control = signed.settings, signed.settings.control is not None
    is_void = is_unearned(spec, signed, _radii_of(signed), has_control=has_control)
    return is_void and not signed.collapsed


def _as_first_judged(spec: CertifyWatermark, claimed: WatermarkCertificate) -> CertifyWatermark:
    """The settings under which a certificate with a scale of 0 is rechecked.

    certmark 0.1, which compared its models with nothing, had that scale only for weights that
    were all zero, and took any relative radius of them for the radius 0.
    """
    is_later = claimed.model is None or basis_of(claimed.model.read_as).compared_with
    if is_later or spec.require is None or spec.require.relative_radius is None:
        return spec
    require = spec.require.model_copy(update={"relative_radius": None, "radius": 0.0})
    return spec.model_copy(update={"require": require})


def radii_from_counts(spec: CertifyWatermark, claimed: WatermarkResult) -> Radii:
    hits = tuple(trigger.hits for trigger in claimed.triggers if trigger.hits is not None)
    if claimed.sigma is None or claimed.histogram is None or len(hits) != len(claimed.triggers):
        raise CheckError("It lacks the counts or the noise behind its radii.")
    counts = Counts(hits=hits, histogram=claimed.histogram)
    expect(
        len(counts.histogram) == len(hits) + 1
        and max(hits) <= counts.draws == claimed.samples
        and sum(hits) == sum(j * draws for j, draws in enumerate(counts.histogram)),
        "Its hits, histogram and number of draws do not agree.",
    )
    expect(
        claimed.alpha == spec.alpha
        and counts.draws in statistics.looks(spec.most_samples, stop_early=spec.stops_early),
        "Its alpha or its number of draws is not one that its settings fixed in advance.",
    )
    noise = family_of(spec.method)(claimed.sigma, spec.norm, claimed.dimension)
    asked = spec.noise_std if isinstance(spec.noise_std, float) else noise.std
    expect(
        claimed.noise == noise.family
        and spec.sigma in (None, noise.sigma)
        and all(
            math.isclose(noise.std, std, rel_tol=1e-10) for std in (asked, claimed.noise_std or 0)
        ),
        "Its sigma, its noise per weight and its settings do not agree.",
    )
    return smoothed(spec, claimed, noise, counts)


def _compare(claimed: Figures, ours: Figures) -> None:
    rows: list[tuple[Any, Any, tuple[str, ...]]] = [
        (theirs, mine, ("radius", "published_radius", "p_lower"))
        for theirs, mine in zip(claimed.triggers, ours.triggers, strict=True)
    ]
    rows += [
        (theirs, mine, ("accuracy", "published_accuracy", "relative_radius"))
        for theirs, mine in zip(claimed.curve, ours.curve, strict=True)
    ]
    rows.append((claimed, ours, tuple(name for name in Figures.model_fields if "radius" in name)))
    for theirs, mine, names in rows:
        for name in names:
            _expect_at_most(name, getattr(theirs, name), getattr(mine, name))
    expect(claimed.threshold == ours.threshold, "Its ownership threshold is wrong.")
    expect(claimed.collapsed or not ours.collapsed, "It hides a collapse that its figures show.")
    expect(
        claimed.verdict in (ours.verdict, "fail"),
        "Its verdict does not follow from its figures and its requirement.",
    )


def _expect_at_most(name: str, claimed: float | None, supported: float | None) -> None:
    """A statement may claim less than its evidence supports, and never more."""
    if claimed is not None and (supported is None or claimed > supported * (1 + _SLACK)):
        raise CheckError(
            f"It claims {name} {claimed:.9g}, but its own figures support "
            f"{'none' if supported is None else format(supported, '.9g')}."
        )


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
    recheck, is_signed = staticmethod(recheck), staticmethod(is_proof)
    sentence, summary = staticmethod(wording.sentence), staticmethod(wording.summary)
    required = staticmethod(wording.required)

    def read(self, predicate: Json) -> WatermarkCertificate:
        signed = super().read(predicate)
        return with_ownership(signed.settings, signed)

    def proved(self, signed: WatermarkCertificate) -> str:
        return wording.proved(signed.settings, signed)

    def objections(self, signed: WatermarkCertificate) -> list[str]:
        objection = "It cannot pass, since one constant answer or guessing would do about as well."
        return [objection] * hides_collapse(signed)

    def for_pipeline(self, result: Json) -> Json:
        return {**result, "triggers": without_order(result["triggers"]), "control": None}

    def conditions(self, spec: CertifyWatermark, result: WatermarkResult) -> list[Condition]:
        target = _curve(spec, result).target if result.guarantee != "none" else None
        held = round(target.reached * len(result.triggers)) if target else 0
        return wording.conditions(spec, result, held)

    def is_table_apt(self, spec: CertifyWatermark) -> bool:
        return spec.require is None or spec.require.accuracy is not None

    def curve(self, signed: WatermarkCertificate) -> Curve:
        return _curve(signed.settings, signed)

    def trails(self, signed: WatermarkCertificate, attacks: Iterable[AttackResult]) -> list[Trail]:
        """An attack that was not measured in the certificate's norm is left out."""
        found = []
        for result in attacks:
            fields = {2: "distance_l2", math.inf: "distance_linf", result.norm: "distance"}
            # Beside a fingerprint's radius, a distance is that of the marked weights alone.
            is_partial = result.certified is not None and result.certified.radius_name == "radius"
            if result.attack == "extract":
                found.append(Trail(result, ((None, result.steps[-1]),), leaves_scope=True))
            elif signed.norm in fields and not is_partial:
                steps = [(getattr(step, fields[signed.norm]), step) for step in result.steps]
                found.append(Trail(result, tuple(steps), _leaves_scope(signed, result)))
        return found


def _curve(spec: CertifyWatermark, result: WatermarkResult) -> Curve:
    levels, published, target = falling(each.radius for each in result.triggers), None, None
    if result.guarantee == "probabilistic" and result.triggers[0].radius is None:
        # It has no radius for a single trigger, but the counts that its curve rests on.
        levels = radii_from_counts(spec, result).levels
    elif result.method == "mollifier":
        published = falling(each.published_radius for each in result.triggers)
    if (require := spec.require) and require.accuracy is not None:
        scale = weight_scale(result, result.norm)
        radius = required_radius(require, scale) or 0
        # Weights that are all zero meet no relative radius.
        is_void = require.relative_radius is not None and scale == 0 and result.verdict != "pass"
        target = Target(radius, require.accuracy, 0 if is_void else accuracy_at(levels, radius))
    marks = result.ownership_radius or 0, (require and require.ownership_radius) or 0
    return Curve(f"weights in {norm_name(result.norm)}", levels, target, marks, published)


def _leaves_scope(signed: WatermarkCertificate, result: AttackResult) -> bool:
    if result.certified is not None and result.certified.perturbed == signed.perturbed:
        return any(step.fixed_changed for step in result.steps)
    has_chosen_tensors = signed.settings.parameters is not None
    return has_chosen_tensors or any(step.buffers_changed for step in result.steps)
