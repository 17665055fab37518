"""The `certify_watermark` job. Each family of methods plans and runs its own rounds."""

from certmark_core.jobs.protocol import JobKind
from certmark_core.schemas.watermark import CertifyWatermark


def _method(spec: CertifyWatermark) -> JobKind[CertifyWatermark]:
    """Imported on use, since each family needs libraries that the other does not."""
    if spec.method in ("approximate", "interval"):
        from certmark_core.jobs.certify_watermark.per_trigger import METHODS

        return METHODS[spec.method]
    from certmark_core.jobs.certify_watermark.sampling import SAMPLING

    return SAMPLING


KIND = JobKind[CertifyWatermark](
    lambda spec, inputs, finished: _method(spec).advance(spec, inputs, finished),
    lambda spec, shard, inputs: _method(spec).run(spec, shard, inputs),
)
