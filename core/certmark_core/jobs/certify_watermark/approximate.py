"""The `approximate` method, which estimates and proves nothing."""

import numpy as np

from certmark_core.jobs.certify_watermark.ends import conclude
from certmark_core.jobs.certify_watermark.per_trigger import per_trigger_kind
from certmark_core.jobs.protocol import Inputs, Outcome
from certmark_core.schemas.watermark import CertifyWatermark, Subject
from certmark_core.smoothing.counting import Trial
from certmark_core.statistics.confidence import Floats
from certmark_core.statistics.noise import Mollifier
from certmark_core.statistics.radii import estimated
from certmark_core.watermark import approximation

_PAPERS_SIGMA = 1.0


def _sigma(spec: CertifyWatermark, dimension: int) -> float:
    if isinstance(spec.noise_std, float):
        return Mollifier.with_std(spec.noise_std, spec.norm, dimension).sigma
    return spec.sigma or _PAPERS_SIGMA


def _measure(spec: CertifyWatermark, trial: Trial) -> Floats:
    sigma = _sigma(spec, trial.selection.dimension)
    return np.column_stack(
        [
            approximation.first_order_radii(trial, spec.norm),
            approximation.published_radii(trial, sigma, spec.a),
        ]
    )


def _finish(spec: CertifyWatermark, inputs: Inputs, subject: Subject, rows: Floats) -> Outcome:
    sigma = _sigma(spec, subject.dimension)
    return conclude(
        spec,
        inputs,
        subject,
        estimated(rows[:, 0], rows[:, 1]),
        "none",
        sigma=sigma,
        noise_std=spec.noise_std if isinstance(spec.noise_std, float) else None,
        log10_gradient_factor=approximation.log10_gradient_factor(sigma, subject.dimension),
        precision="float32",
    )


KIND = per_trigger_kind("taking gradients", _measure, _finish)
