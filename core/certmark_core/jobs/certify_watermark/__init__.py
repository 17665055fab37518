"""The `certify_watermark` job. Each family of methods plans and runs its own rounds."""

from certmark_core.jobs.certify_watermark import approximate, interval, sampling
from certmark_core.jobs.protocol import Finished, Inputs, JobKind, Json, Outcome, Round
from certmark_core.schemas.watermark import CertifyWatermark

_METHODS = {"approximate": approximate.KIND, "interval": interval.KIND}


def advance(spec: CertifyWatermark, inputs: Inputs, finished: Finished | None) -> Round | Outcome:
    return _METHODS.get(spec.method, sampling.KIND).advance(spec, inputs, finished)


def run(spec: CertifyWatermark, shard: Json, inputs: Inputs) -> Json:
    return _METHODS.get(spec.method, sampling.KIND).run(spec, shard, inputs)


KIND = JobKind(CertifyWatermark, advance, run)
