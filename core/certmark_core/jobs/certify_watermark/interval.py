"""The `interval` method: a deterministic proof about the deployed model."""

import numpy as np

from certmark_core.bounds.weight_radius import interval_radii, require_interval_rules
from certmark_core.jobs.certify_watermark.ends import conclude, open_trial
from certmark_core.jobs.certify_watermark.per_trigger import per_trigger_kind
from certmark_core.jobs.protocol import Inputs, Outcome
from certmark_core.schemas.watermark import CertifyWatermark, Subject
from certmark_core.smoothing.counting import Trial
from certmark_core.statistics.confidence import Floats
from certmark_core.statistics.figures import control_counts
from certmark_core.statistics.radii import deterministic

PRECISION = "bounds in float64, with margins that clear float32 rounding"

_CONTROL_TURNS = 32


def _measure(spec: CertifyWatermark, trial: Trial) -> Floats:
    """Radii in l∞. Every other norm's ball of the same radius lies inside that one."""
    require_interval_rules(trial.graph)
    return interval_radii(trial.graph, trial.selection, trial.x, trial.y)


def _finish(spec: CertifyWatermark, inputs: Inputs, subject: Subject, radii: Floats) -> Outcome:
    trial = open_trial(spec, inputs)
    turns = 1 if trial.control is None else min(trial.control.turns, _CONTROL_TURNS)
    landed, tried = np.sum([trial.landings_at(turn, {}) for turn in range(turns)], 0).tolist()
    return conclude(
        spec,
        inputs,
        subject,
        deterministic(spec, subject, radii),
        "deterministic",
        control_counts(landed, tried),
        precision=PRECISION,
    )


KIND = per_trigger_kind("bounding", _measure, _finish)
