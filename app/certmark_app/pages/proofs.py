"""A certificate of either kind, read as what a page shows of it."""

import math
from dataclasses import dataclass

import numpy as np

from certmark_core.certificates.departures import basis_of
from certmark_core.certificates.inputs import InputsCertificate
from certmark_core.certificates.watermark import WatermarkCertificate
from certmark_core.schemas.basis import Basis
from certmark_core.schemas.statement import INPUTS_CERTIFICATE
from certmark_core.schemas.views import CertificateView
from certmark_core.statistics import figures, input_figures
from certmark_core.statistics.confidence import Floats
from certmark_core.statistics.counts import Counts
from certmark_core.statistics.noise import family_of
from certmark_core.statistics.radii import smoothed

Predicate = WatermarkCertificate | InputsCertificate


@dataclass(frozen=True)
class Target:
    """The point that the curve had to reach, and the share that it has at that radius."""

    radius: float
    share: float
    reached: float


@dataclass(frozen=True)
class Proof:
    """Inside `levels[j − 1]`, at least j triggers or inputs hold. Only their sizes give the order.

    `published` is the same by the paper's bound, where that differs.
    """

    id: str
    signed: Predicate
    levels: Floats
    published: Floats | None
    target: Target | None

    @property
    def is_watermark(self) -> bool:
        return isinstance(self.signed, WatermarkCertificate)

    @property
    def basis(self) -> Basis:
        return basis_of(self.signed.model.read_as if self.signed.model else {})

    @property
    def is_smoothed(self) -> bool:
        return self.signed.guarantee == "probabilistic"

    @property
    def half(self) -> int:
        return math.ceil(len(self.levels) / 2)

    @property
    def median(self) -> float:
        return figures.median(self.levels)

    @property
    def shows_ownership(self) -> bool:
        """Whether a copy inside the ownership radius would be caught by the ownership test."""
        signed = self.signed
        return (
            isinstance(signed, WatermarkCertificate)
            and signed.labels == "committed"
            and not signed.collapsed
            and all(warning.code != "nonstandard_noise" for warning in signed.warnings)
        )


def read_proof(certificate: CertificateView) -> Proof:
    if certificate.predicate_type == INPUTS_CERTIFICATE:
        return _of_inputs(certificate.id, InputsCertificate(**certificate.predicate))
    return _of_watermark(certificate.id, WatermarkCertificate(**certificate.predicate))


def _falling(radii: list[float | None]) -> Floats:
    return np.array(sorted((radius or 0.0 for radius in radii), reverse=True))


def _of_inputs(id: str, signed: InputsCertificate) -> Proof:
    target = None
    if require := signed.settings.require:
        radius = signed.epsilon if require.radius is None else require.radius
        target = Target(radius, require.accuracy, input_figures.accuracy_at(signed.inputs, radius))
    levels = _falling([each.radius for each in signed.inputs])
    return Proof(id, signed, levels, None, target)


def _of_watermark(id: str, signed: WatermarkCertificate) -> Proof:
    levels, published, target = _falling([each.radius for each in signed.triggers]), None, None
    if signed.method == "certified_watermarks":
        levels = _levels_from_counts(signed)
    elif signed.method == "mollifier":
        published = _falling([each.published_radius for each in signed.triggers])
    if (require := signed.settings.require) and require.accuracy is not None:
        radius = figures.required_radius(require, figures.weight_scale(signed, signed.norm)) or 0
        target = Target(radius, require.accuracy, figures.accuracy_at(levels, radius))
    return Proof(id, signed, levels, published, target)


def _levels_from_counts(signed: WatermarkCertificate) -> Floats:
    """This method signs no radius for a single trigger, but the counts that its curve rests on."""
    assert signed.sigma is not None
    noise = family_of(signed.method)(signed.sigma, signed.norm, signed.dimension)
    hits = tuple(each.hits or 0 for each in signed.triggers)
    counts = Counts(hits=hits, histogram=signed.histogram or ())
    return smoothed(signed.settings, signed, noise, counts).levels
