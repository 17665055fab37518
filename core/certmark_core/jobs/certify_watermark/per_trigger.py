"""The two methods that draw no noise, and work through the triggers one span at a time.

`interval` is a deterministic proof about the deployed model. `approximate` only estimates.
"""

from collections.abc import Callable

import numpy as np

from certmark_core.bounds.intervals import interval_radii
from certmark_core.claims.watermark.figures import control_counts, deterministic, estimated
from certmark_core.jobs.certify_watermark.shared_steps import begin, conclude, open_trial
from certmark_core.jobs.pacing import units_per_shard
from certmark_core.jobs.protocol import Finished, Inputs, JobKind, Outcome, Round, Span, typed_kind
from certmark_core.noise.mollifier import Mollifier
from certmark_core.schemas.base import Schema
from certmark_core.schemas.watermark import CertifyWatermark, Subject
from certmark_core.smoothing.counting import Trial
from certmark_core.statistics import Floats
from certmark_core.watermark import approximation

_INTERVAL_PRECISION = "bounds in float64, with margins that clear float32 rounding"
_CONTROL_TURNS = 32
_PAPERS_SIGMA = 1.0


class TriggerRows(Schema):
    rows: list[float | list[float]]


class PerTriggerState(TriggerRows):
    subject: Subject
    size: int


def _per_trigger_kind(
    stage: str,
    measure: Callable[[CertifyWatermark, Trial], Floats],
    finish: Callable[[CertifyWatermark, Inputs, Subject, Floats], Outcome],
) -> JobKind[CertifyWatermark]:
    """`measure` gives one row per trigger of a trial, and `finish` gets the rows of them all."""

    def advance(
        spec: CertifyWatermark,
        inputs: Inputs,
        finished: Finished[PerTriggerState, TriggerRows] | None,
    ) -> Round[PerTriggerState, Span] | Outcome:
        if finished is None:
            trial, subject = begin(spec, inputs)
            # A trigger that misses costs nothing, so time the likeliest one to hit.
            row = int(trial.margins_at({}).argmax())
            size = units_per_shard(lambda: measure(spec, trial.rows(slice(row, row + 1))))
            state = PerTriggerState(subject=subject, size=size, rows=[])
        else:
            rows = [row for part in (finished.state, *finished.answers) for row in part.rows]
            state = finished.state.model_copy(update={"rows": rows})

        count = len(inputs.dataset("triggers"))
        if shards := Span.split(len(state.rows), count, state.size):
            return Round(shards, state, shards[-1].stop / count, stage)
        return finish(spec, inputs, state.subject, np.array(state.rows, dtype=np.float64))

    def run(spec: CertifyWatermark, shard: Span, inputs: Inputs) -> TriggerRows:
        trial = open_trial(spec, inputs).rows(slice(shard.start, shard.stop))
        return TriggerRows(rows=measure(spec, trial).tolist())

    return typed_kind(advance, run)


def _bound(spec: CertifyWatermark, trial: Trial) -> Floats:
    """Radii in l∞. Every other norm's ball of the same radius lies inside that one."""
    return interval_radii(trial.graph, trial.selection, trial.x, trial.y)


def _proof(spec: CertifyWatermark, inputs: Inputs, subject: Subject, rows: Floats) -> Outcome:
    trial = open_trial(spec, inputs)
    turns = 1 if trial.control is None else min(trial.control.turns, _CONTROL_TURNS)
    landed, tried = np.sum([trial.landings_at(turn, {}) for turn in range(turns)], 0).tolist()
    radii, control = deterministic(spec, subject, rows), control_counts(landed, tried)
    return conclude(
        spec, inputs, subject, radii, "deterministic", control, precision=_INTERVAL_PRECISION
    )


def _sigma(spec: CertifyWatermark, dimension: int) -> float:
    if isinstance(spec.noise_std, float):
        return Mollifier.with_std(spec.noise_std, spec.norm, dimension).sigma
    return spec.sigma or _PAPERS_SIGMA


def _approximate(spec: CertifyWatermark, trial: Trial) -> Floats:
    first_order = approximation.first_order_radii(trial, spec.norm)
    sigma = _sigma(spec, trial.selection.dimension)
    return np.column_stack([first_order, approximation.published_radii(trial, sigma, spec.a)])


def _estimate(spec: CertifyWatermark, inputs: Inputs, subject: Subject, rows: Floats) -> Outcome:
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


METHODS = {
    "interval": _per_trigger_kind("bounding", _bound, _proof),
    "approximate": _per_trigger_kind("taking gradients", _approximate, _estimate),
}
