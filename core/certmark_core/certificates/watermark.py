"""The watermark certificate: what it states, and how its figures are rechecked."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from certmark_core.certificates.claims import (
    ARITHMETIC_LIMIT,
    FLOAT32_LIMIT,
    SIGNATURE_LIMIT,
    draft,
    expect,
    expect_at_most,
    parse,
)
from certmark_core.certificates.envelope import CheckError
from certmark_core.schemas.statement import WATERMARK_CERTIFICATE, Draft, Provenance
from certmark_core.schemas.watermark import CertifyWatermark, Figures, WatermarkResult
from certmark_core.statistics import confidence
from certmark_core.statistics.counts import Counts
from certmark_core.statistics.figures import control_counts, figures
from certmark_core.statistics.noise import family_of
from certmark_core.statistics.radii import Radii, deterministic, smoothed

_SMOOTHING_LIMIT = (
    "It is about the smoothed model, and can be wrong with probability alpha. Running several "
    "jobs and keeping the best multiplies that."
)
_LIMITS = (
    "It covers this architecture and these coordinates only: not distillation into another model, "
    "permuted or rescaled neurons, folded BatchNorm, or changes to the fixed tensors.",
    "It proves no legal title.",
    SIGNATURE_LIMIT,
)


class WatermarkClaims(WatermarkResult):
    settings: CertifyWatermark
    units: str
    limits: tuple[str, ...]
    versions: dict[str, str]


class WatermarkCertificate(WatermarkClaims, Provenance):
    """The predicate of a signed watermark certificate."""


def draft_certificate(
    spec: CertifyWatermark, result: WatermarkResult, versions: dict[str, str]
) -> Draft:
    # In the data set's order, the figures could reveal which triggers share a label.
    triggers = sorted(result.triggers, key=lambda each: (each.hits or 0, each.radius or 0))
    # The control's counts depend on the commonest label, and would name it. `collapsed` stays.
    claims = WatermarkClaims(
        **dict(result) | {"triggers": tuple(triggers), "control": None, "basis": None},
        settings=spec,
        units="the norm of the change to all perturbed weights, taken as one vector",
        limits=(*_LIMITS, FLOAT32_LIMIT)
        if result.guarantee == "deterministic"
        else (_SMOOTHING_LIMIT, *_LIMITS, ARITHMETIC_LIMIT),
        versions=versions,
    )
    return draft(
        WATERMARK_CERTIFICATE, claims, result.basis, 2 if result.log10_reading_price else 1
    )


def recheck(predicate: Mapping[str, Any]) -> str:
    """Work the figures out again. Returns what that covered, or raises CheckError."""
    claimed = parse(WatermarkCertificate, predicate)
    spec = claimed.settings
    expect(
        spec.seed is None and spec.method != "approximate",
        "It comes from a replay or an estimate, which proves nothing.",
    )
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
    if sampled:
        radii = _from_counts(claimed)
    else:
        proved = np.array([trigger.radius or 0.0 for trigger in claimed.triggers])
        radii = deterministic(spec, claimed, proved)

    # Where a control decided about collapse, that is the service's word.
    control = None if spec.control is None else control_counts(int(claimed.collapsed), 1)
    points = spec.model_copy(update={"radii": tuple(point.radius for point in claimed.curve)})
    _compare(claimed, figures(points, claimed, radii, control, is_proof=True))
    if sampled:
        return f"radii, curve and verdict recomputed from the counts of {claimed.samples:,} draws"
    return "curve and verdict follow from the radii; interval radii cannot be recomputed offline"


def _from_counts(claimed: WatermarkCertificate) -> Radii:
    spec = claimed.settings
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
        and counts.draws in confidence.looks(spec.most_samples, stop_early=spec.stops_early),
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
            expect_at_most(name, getattr(theirs, name), getattr(mine, name))
    expect(claimed.threshold == ours.threshold, "Its ownership threshold is wrong.")
    expect(claimed.collapsed or not ours.collapsed, "It hides a collapse that its figures show.")
    expect(
        claimed.verdict in (ours.verdict, "fail"),
        "Its verdict does not follow from its figures and its requirement.",
    )
