"""The toy claim's job."""

from certmark_core.claims.size import Drafted, SizeClaim
from certmark_core.schemas.size import SizeResult

from certmark_core.claims.kinds import draft
from certmark_core.jobs.protocol import Outcome, one_step_kind


def count(spec, inputs):
    weights = inputs.model("model").info.dimension
    found = {"weights": weights, "verdict": "pass" if weights <= spec.require.most else "fail"}
    claims = Drafted(**found, note=None, settings=spec, versions={})
    result = SizeResult(**found, note="for owners")
    return Outcome(result, draft(SizeClaim.uri, claims, None, format=1))


KIND = one_step_kind(count)
