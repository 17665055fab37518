"""The gate's dealings with the service. A pipeline's key is enough for all of them."""

import hashlib
import itertools
from collections.abc import Iterable

from certmark.client import Client, Job, Upload
from certmark.errors import JobFailedError
from certmark_core import __version__
from certmark_core.certificates.envelope import CheckError, read_public_keys, verify
from certmark_core.schemas.spec import JobSpec
from certmark_core.schemas.views import UNSETTLED


def first_copy(upload: Upload, same_digest: Iterable[Upload]) -> Upload:
    """The oldest upload like this one, so that gates that race still ask for the same job."""
    alike = [
        other
        for other in same_digest
        if (other.files, other.options) == (upload.files, upload.options) and not other.error
    ]
    return alike[-1] if alike else upload


def _stands(client: Client, certificate: str | None) -> bool:
    """False once the certificate is revoked, or the key that signed it."""
    if certificate is None or client.certificate(certificate).verdict is None:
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
    return next(job for job in jobs if job.status in UNSETTLED or _stands(client, job.certificate))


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
