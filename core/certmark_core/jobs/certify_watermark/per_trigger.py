"""The rounds of a method that works through the triggers one range at a time."""

from collections.abc import Callable

import numpy as np

from certmark_core.jobs.certify_watermark.ends import begin, open_trial
from certmark_core.jobs.pacing import units_per_shard
from certmark_core.jobs.protocol import Finished, Inputs, JobKind, Json, Outcome, Round, split_range
from certmark_core.schemas.watermark import CertifyWatermark, Subject
from certmark_core.smoothing.counting import Trial
from certmark_core.statistics.confidence import Floats


def per_trigger_kind(
    stage: str,
    measure: Callable[[CertifyWatermark, Trial], Floats],
    finish: Callable[[CertifyWatermark, Inputs, Subject, Floats], Outcome],
) -> JobKind[CertifyWatermark]:
    """`measure` gives one row per trigger of a trial, and `finish` gets the rows of them all."""

    def advance(
        spec: CertifyWatermark, inputs: Inputs, finished: Finished | None
    ) -> Round | Outcome:
        if finished is None:
            trial, subject = begin(spec, inputs)
            # A trigger that misses costs nothing, so time the likeliest one to hit.
            row = int(trial.margins_at({}).argmax())
            size = units_per_shard(lambda: measure(spec, trial.rows(slice(row, row + 1))))
            state: Json = {"subject": subject.model_dump(mode="json"), "size": size, "rows": []}
        else:
            rows = [row for answer in finished.answers for row in answer["rows"]]
            state = finished.state | {"rows": finished.state["rows"] + rows}

        count = len(inputs.dataset("triggers"))
        if shards := split_range(len(state["rows"]), count, state["size"]):
            return Round(shards, state, shards[-1]["stop"] / count, stage)
        subject = Subject.model_validate(state["subject"])
        return finish(spec, inputs, subject, np.array(state["rows"], dtype=np.float64))

    def run(spec: CertifyWatermark, shard: Json, inputs: Inputs) -> Json:
        trial = open_trial(spec, inputs).rows(slice(shard["start"], shard["stop"]))
        return {"rows": measure(spec, trial).tolist()}

    return JobKind(CertifyWatermark, advance, run)
