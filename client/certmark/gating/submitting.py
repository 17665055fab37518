"""The gate's dealings with the service. A pipeline's key is enough for all of them."""

import hashlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from certmark.client import Client, Job, Upload
from certmark.errors import JobFailedError, UploadRejectedError
from certmark.gating.matching import Wanted, data_paths
from certmark.gating.schema import BareWord, DataSource
from certmark_core import __version__
from certmark_core.certificates.envelope import CheckError, read_public_keys, verify
from certmark_core.claims.registry import CERTIFICATES
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.spec import JobSpec
from certmark_core.schemas.statement import UploadRecord
from certmark_core.schemas.views import UNSETTLED, DatasetView, PropertyView

_POLL_SECONDS = 0.5


def first_copy(upload: Upload, same_digest: Iterable[Upload]) -> Upload:
    """The oldest upload like this one, so that gates that race still ask for the same job."""
    alike = [
        other
        for other in same_digest
        if (other.files, other.options) == (upload.files, upload.options) and not other.error
    ]
    return alike[-1] if alike else upload


def find_dataset(client: Client, wanted: Wanted, folder: Path) -> DatasetView:
    """The upload that a policy means. A path is uploaded, unless the service has it already."""
    source = wanted.source
    if source.path:
        _require_one_meaning(wanted, client.datasets)
        found = client.upload_dataset(data_paths(source, folder), source.options)
        found = first_copy(found, client.datasets(sha256=found.sha256))
    elif source.id:
        found = client.dataset(source.id)
    elif named := next(client.datasets(name=source.name), None):
        found = named
    else:
        raise _not_found("data set", "datasets", source)
    return _as_wanted(found, client.dataset, wanted, "data set")


def find_property(client: Client, wanted: Wanted, folder: Path) -> PropertyView:
    """As `find_dataset`."""
    source = wanted.source
    if len(source.path) > 1:
        raise InputError("bad_policy", "A `property` is one file.", "Give each a [[check]].")
    if source.path:
        _require_one_meaning(wanted, client.properties)
        found = client.upload_property(data_paths(source, folder)[0])
        found = first_copy(found, client.properties(sha256=found.sha256))
    elif source.id:
        found = client.property(source.id)
    elif named := next(client.properties(name=source.name), None):
        found = named
    else:
        raise _not_found("property", "properties", source)
    return _as_wanted(found, client.property, wanted, "property")


def _require_one_meaning(wanted: Wanted, uploads: Callable[..., Iterator[Upload]]) -> None:
    """A stray folder beside the policy must not stand in for the upload that it names."""
    word = str(wanted.source)
    named = next(uploads(name=word), None) if isinstance(wanted.source, BareWord) else None
    if named and wanted.mismatch(_record_of(named)):
        raise InputError(
            "bad_policy",
            f"{word!r} is both beside the policy and the name of another upload, {named.id}.",
            'Write `{ name = "…" }` for the upload, or `{ path = "…" }` for the files.',
        )


def _not_found(noun: str, collection: str, source: DataSource) -> InputError:
    return InputError(
        "not_found",
        f"The policy's {noun} {source.name!r} is neither beside it nor on the service.",
        f"See `certmark list {collection}`, with the CERTMARK_URL and the key that the gate uses.",
    )


def _as_wanted(found: Upload, fetch: Callable[[str], Upload], wanted: Wanted, noun: str) -> Upload:
    source = wanted.source
    while found.status == "pending":
        time.sleep(_POLL_SECONDS)
        found = fetch(found.id)
    if found.error is not None:
        raise UploadRejectedError(found.error.code, f"{source}: {found.error.detail}")
    if mismatch := wanted.mismatch(_record_of(found)):
        cause = f"The {noun} {str(source)!r} {mismatch}."
        raise InputError("wrong_data", cause, f"Restore the {noun}, or correct the policy.")
    return found


def _record_of(upload: Upload) -> UploadRecord:
    fields = dict(upload) | {"read_as": upload.options.model_dump()}
    return UploadRecord.model_validate(fields, extra="ignore")


def _stands(client: Client, job: Job) -> bool:
    """False once its certificate is revoked, or the key that signed it."""
    if (certificate := job.certificate) is None or client.certificate(certificate).verdict is None:
        return False
    if not CERTIFICATES[job.kind].is_final(job.result or {}):
        return False
    try:
        verify(client.envelope(certificate), read_public_keys(client.public_keys()))
    except CheckError:
        return False
    return True


def _submit_once(client: Client, spec: JobSpec) -> Job:
    """The job for this request: the earlier one, unless that left no certificate that stands.

    A job that takes its place gets the same seed from the service, so running a gate again cannot
    draw new noise until it passes, which would multiply alpha.
    """
    request = f"{__version__} {spec.model_dump_json()}"
    digest = hashlib.sha256(request.encode()).hexdigest()
    jobs = (client.submit(spec, idempotency_key=f"gate-{digest}-{n}") for n in itertools.count())
    return next(job for job in jobs if job.status in UNSETTLED or _stands(client, job))


def certify(client: Client, specs: list[JobSpec]) -> list[str]:
    """The id of each request's certificate.

    An interrupt leaves the jobs running: another gate may be waiting for them, and the next run
    takes them up.
    """
    jobs = [_submit_once(client, spec) for spec in specs]
    return [_certificate_of(client.wait(job.id)) for job in jobs]


def _certificate_of(job: Job) -> str:
    if job.error is not None:
        raise JobFailedError(job.error.code, job.error.detail)
    if job.certificate is None:
        raise JobFailedError(job.status, f"{job.id} ended as {job.status}, with no certificate.")
    return job.certificate
