"""The typed client."""

import logging
import secrets
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from pydantic import BaseModel

from certmark.errors import JobFailedError, ServiceError, UploadRejectedError
from certmark.local_files import (
    PathLike,
    Paths,
    dataset_files,
    hub_folder,
    model_files,
    with_served_columns,
)
from certmark.transport import Transport, form_fields, route
from certmark_core.data.messages import listing
from certmark_core.schemas.attack import Attack, AttackResult
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.embed import Embed, EmbedResult
from certmark_core.schemas.files import NamedFile, file_sha256, joint_sha256
from certmark_core.schemas.fingerprint import (
    CertifiedFingerprint,
    CertifyFingerprint,
    Fingerprint,
    FingerprintResult,
    Trace,
    TraceResult,
)
from certmark_core.schemas.inputs import CertifyInputs, InputsResult
from certmark_core.schemas.inspection import Inspect, InspectionResult, Recheck, RecheckResult
from certmark_core.schemas.issued import FingerprintFile, FingerprintView
from certmark_core.schemas.models import NO_GRAPH, ModelOptions, Part
from certmark_core.schemas.ownership import OwnershipResult, VerifyOwnership
from certmark_core.schemas.properties import CertifyProperty, PropertyOptions, PropertyResult
from certmark_core.schemas.scores import MarkScores, MarkScoresResult, ScoresResult, VerifyScores
from certmark_core.schemas.spec import JobSpec, Verdict
from certmark_core.schemas.summaries import (
    CertificateSummary,
    DatasetSummary,
    JobSummary,
    ModelSummary,
    PropertySummary,
)
from certmark_core.schemas.train_robust import TrainRobust, TrainRobustResult
from certmark_core.schemas.triggers import MakeTriggers, TriggersResult
from certmark_core.schemas.usage import Usage
from certmark_core.schemas.views import (
    UNSETTLED,
    CallbackSecret,
    CertificateView,
    DatasetView,
    JobStatus,
    JobView,
    ModelView,
    Page,
    PropertyView,
    SigningKeys,
    UploadView,
)
from certmark_core.schemas.watermark import CertifyWatermark, WatermarkResult

log = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R", bound=BaseModel)
Upload = TypeVar("Upload", ModelView, DatasetView, PropertyView)

Job = JobView[dict[str, Any]]

_BESIDE_SETTINGS = ("callback_url", "device")
# Short enough that whoever waits soon hears what for.
_LONG_POLL_SECONDS = 10.0
_PROGRESS_POLL_SECONDS = 0.5


class Done(JobView[R]):
    """A job that succeeded, with its result as its kind's own class."""

    result: R


def _job_method(
    spec: Callable[P, JobSpec], result: type[R]
) -> Callable[Concatenate["Client", P], Done[R]]:
    def method(self: "Client", /, *args: P.args, **fields: P.kwargs) -> Done[R]:
        return self.run(spec(*args, **fields), result)

    method.__doc__ = f"{spec.__doc__} Takes the job's fields, and waits for its result."
    return method


class Client:
    """One service, as one project. Set `on_progress` to see each job as it is polled."""

    def __init__(self, url: str, api_key: str | None = None, *, use_proxies: bool = True) -> None:
        self.url = url
        self.on_progress: Callable[[Job], None] | None = None
        self._transport = Transport(url, api_key, use_proxies=use_proxies)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def upload_model(
        self, paths: Paths, options: ModelOptions | None = None, *, name: str | None = None
    ) -> ModelView:
        """Upload a model and wait until it is read. One that is already there is not sent again."""
        if (folder := hub_folder(paths)) and folder.left_out:
            log.warning("Left out, since they may hold other weights: %s", listing(folder.left_out))
        files = model_files(paths)
        return self._upload(
            ModelView, files, with_served_columns(paths, options or ModelOptions()), name
        )

    def upload_tensors(
        self, paths: Paths, options: ModelOptions | None = None, *, name: str | None = None
    ) -> ModelView:
        """As `upload_model`, for jobs that need no graph: without one, it takes the tensors alone.

        An `architecture` that is given must fit.
        """
        options = options or ModelOptions()
        if options.architecture is not None:
            return self.upload_model(paths, options, name=name)
        if any(file.name.lower().endswith((".onnx", ".pt2")) for file in model_files(paths)):
            with suppress(UploadRejectedError):
                return self.upload_model(paths, options, name=name)
        bare = ModelOptions(architecture=NO_GRAPH, checkpoint_key=options.checkpoint_key)
        return self.upload_model(paths, bare, name=name)

    def upload_dataset(
        self, paths: Paths, options: DatasetOptions | None = None, *, name: str | None = None
    ) -> DatasetView:
        """As `upload_model`, for files or for a folder of images."""
        with dataset_files(paths) as files:
            return self._upload(DatasetView, files, options or DatasetOptions(), name)

    def upload_property(self, path: PathLike, *, name: str | None = None) -> PropertyView:
        """As `upload_model`, for a VNN-LIB file, which may be gzipped."""
        file = NamedFile(Path(path).name, Path(path))
        return self._upload(PropertyView, [file], PropertyOptions(), name)

    def feature_options(
        self,
        source: Paths | DatasetView,
        options: ModelOptions | None = None,
        *,
        take: Collection[Part] | None = None,
        data: DatasetOptions | None = None,
    ) -> ModelOptions:
        """`options`, with feature names, a range or a normalisation from a data set or a file.

        The files are read here, with the options in `data`. An upload is fetched for that.
        """
        from certmark_core.data.feature_options import with_features  # It imports every reader.

        if not isinstance(source, DatasetView):
            with dataset_files(source) as files:
                return with_features(options or ModelOptions(), files, take, data)
        with tempfile.TemporaryDirectory() as folder:
            fetched = [
                NamedFile(f.name, self.download(source, Path(folder, str(at)), file=f.name))
                for at, f in enumerate(source.files)
            ]
            return with_features(options or ModelOptions(), fetched, take, source.options)

    def _upload(
        self, schema: type[Upload], files: Sequence[NamedFile], options: BaseModel, name: str | None
    ) -> Upload:
        collection, ours = _collection(schema), [(f.name, file_sha256(f.path)) for f in files]
        digest = joint_sha256([digest for _, digest in ours])
        for upload in self._pages(schema, collection, sha256=digest, name=name):
            theirs = [(file.name, file.sha256) for file in upload.files]
            is_usable = upload.status != "rejected" and not upload.damaged
            if (theirs, upload.options) == (ours, options) and is_usable:
                break
        else:
            given = options.model_dump(mode="json", exclude_none=True) | {"name": name}
            with ExitStack() as stack:
                upload = self._transport.view(
                    schema,
                    "POST",
                    route(collection),
                    data=form_fields(given),
                    files=[
                        ("file", (f.name, stack.enter_context(f.path.open("rb")))) for f in files
                    ],
                )
        while upload.status == "pending":
            path = route(collection, upload.id)
            upload = self._transport.get(schema, path, wait=_LONG_POLL_SECONDS)
            _warn_if_waiting(upload)
        if upload.error is not None:
            raise UploadRejectedError(upload.error.code, f"{files[0].name}: {upload.error.detail}")
        return upload

    def _pages(self, schema: type[R], *path: str, **filters: str | None) -> Iterator[R]:
        page_of: type[Page[R]] = Page[schema]  # type: ignore[valid-type]
        cursor = None
        while True:
            page = self._transport.get(page_of, route(*path), cursor=cursor, **filters)
            yield from page.items
            if (cursor := page.next) is None:
                return

    def model(self, model_id: str) -> ModelView:
        return self._transport.get(ModelView, route("models", model_id))

    def dataset(self, dataset_id: str) -> DatasetView:
        return self._transport.get(DatasetView, route("datasets", dataset_id))

    def models(self, *, name: str | None = None, sha256: str | None = None) -> Iterator[ModelView]:
        """Newest first, as are all lists."""
        return self._pages(ModelView, "models", name=name, sha256=sha256)

    def datasets(
        self, *, name: str | None = None, sha256: str | None = None
    ) -> Iterator[DatasetView]:
        return self._pages(DatasetView, "datasets", name=name, sha256=sha256)

    def property(self, property_id: str) -> PropertyView:
        return self._transport.get(PropertyView, route("properties", property_id))

    def properties(
        self, *, name: str | None = None, sha256: str | None = None
    ) -> Iterator[PropertyView]:
        return self._pages(PropertyView, "properties", name=name, sha256=sha256)

    def download(self, upload: UploadView, target: PathLike, *, file: str | None = None) -> Path:
        """Save an upload's first file, or the one named."""
        path = route(_collection(type(upload)), upload.id, "content")
        return self._transport.save(path, Path(target), file=file or upload.files[0].name)

    def delete(self, upload: UploadView, *, force: bool = False) -> None:
        path = route(_collection(type(upload)), upload.id)
        self._transport.send("DELETE", path, params={"force": force})

    def submit(self, spec: JobSpec, *, idempotency_key: str | None = None) -> Job:
        """Queue a job and return at once."""
        body = spec.model_dump(mode="json", exclude_defaults=True) | {"kind": spec.kind}
        body |= {name: value for name in _BESIDE_SETTINGS if (value := getattr(spec, name))}
        return self._transport.view(
            Job,
            "POST",
            route("jobs"),
            repeat=True,
            json=body,
            headers={"Idempotency-Key": idempotency_key or secrets.token_hex(16)},
        )

    def job(self, job_id: str, *, wait: float = 0) -> Job:
        return self._transport.get(Job, route("jobs", job_id), wait=wait)

    def jobs(self, *, status: JobStatus | None = None, kind: str | None = None) -> Iterator[Job]:
        return self._pages(Job, "jobs", status=status, kind=kind)

    def cancel(self, job_id: str) -> Job:
        return self._transport.view(Job, "POST", route("jobs", job_id, "cancel"))

    def delete_job(self, job_id: str, *, force: bool = False) -> None:
        """With its outputs. Its certificate, fingerprint, model or data set stays."""
        self._transport.send("DELETE", route("jobs", job_id), params={"force": force})

    def wait(self, job_id: str, *, timeout: float = float("inf")) -> Job:
        """The job once it has ended, however it ended, or as it stands after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        poll = _LONG_POLL_SECONDS if self.on_progress is None else _PROGRESS_POLL_SECONDS
        while True:
            job = self.job(job_id, wait=max(0.0, min(poll, deadline - time.monotonic())))
            _warn_if_waiting(job)
            if self.on_progress is not None:
                self.on_progress(job)
            if job.status not in UNSETTLED or time.monotonic() >= deadline:
                return job

    def run(self, spec: JobSpec, result: type[R]) -> Done[R]:
        """Submit a job and wait for it to succeed. An interrupt cancels it."""
        job = self.submit(spec)
        try:
            job = self.wait(job.id)
        except KeyboardInterrupt:
            with suppress(ServiceError):
                self.cancel(job.id)
            raise
        if job.error is not None:
            raise JobFailedError(job.error.code, job.error.detail)
        if job.status != "succeeded":
            raise JobFailedError(job.status, f"{job.id} was {job.status}.")
        done: type[Done[R]] = Done[result]  # type: ignore[valid-type]
        return done.model_validate(dict(job), extra="ignore")

    certify_watermark = _job_method(CertifyWatermark, WatermarkResult)
    make_triggers = _job_method(MakeTriggers, TriggersResult)
    embed = _job_method(Embed, EmbedResult)
    attack = _job_method(Attack, AttackResult)
    verify_ownership = _job_method(VerifyOwnership, OwnershipResult)
    certify_inputs = _job_method(CertifyInputs, InputsResult)
    certify_property = _job_method(CertifyProperty, PropertyResult)
    train_robust = _job_method(TrainRobust, TrainRobustResult)
    inspect = _job_method(Inspect, InspectionResult)
    recheck = _job_method(Recheck, RecheckResult)
    fingerprint = _job_method(Fingerprint, FingerprintResult)
    certify_fingerprint = _job_method(CertifyFingerprint, CertifiedFingerprint)
    trace = _job_method(Trace, TraceResult)
    mark_scores = _job_method(MarkScores, MarkScoresResult)
    verify_scores = _job_method(VerifyScores, ScoresResult)

    def fingerprints(self, *, original_sha256: str | None = None) -> Iterator[FingerprintView]:
        return self._pages(FingerprintView, "fingerprints", original_sha256=original_sha256)

    def export_fingerprint(self, fingerprint_id: str) -> FingerprintFile:
        """Its secret and its signed commitment. Whoever holds them can remove the mark."""
        return self._transport.get(FingerprintFile, route("fingerprints", fingerprint_id, "secret"))

    def import_fingerprint(self, file: FingerprintFile) -> FingerprintView:
        """The service must trust the key that signed it."""
        path, body = route("fingerprints"), file.model_dump()
        return self._transport.view(FingerprintView, "POST", path, repeat=True, json=body)

    def download_output(self, job_id: str, name: str, target: PathLike) -> Path:
        return self._transport.save(route("jobs", job_id, "outputs", name), Path(target))

    def certificate(self, certificate_id: str) -> CertificateView:
        return self._transport.get(CertificateView, route("certificates", certificate_id))

    def certificates(
        self, *, verdict: Verdict | None = None, sha256: str | None = None
    ) -> Iterator[CertificateView]:
        return self._pages(CertificateView, "certificates", verdict=verdict, sha256=sha256)

    def model_summaries(
        self, *, name: str | None = None, sha256: str | None = None
    ) -> Iterator[ModelSummary]:
        """As `models`, in the short form that each list has."""
        return self._pages(ModelSummary, "summaries", "models", name=name, sha256=sha256)

    def dataset_summaries(
        self, *, name: str | None = None, sha256: str | None = None
    ) -> Iterator[DatasetSummary]:
        return self._pages(DatasetSummary, "summaries", "datasets", name=name, sha256=sha256)

    def property_summaries(
        self, *, name: str | None = None, sha256: str | None = None
    ) -> Iterator[PropertySummary]:
        return self._pages(PropertySummary, "summaries", "properties", name=name, sha256=sha256)

    def job_summaries(
        self, *, status: JobStatus | None = None, kind: str | None = None
    ) -> Iterator[JobSummary]:
        return self._pages(JobSummary, "summaries", "jobs", status=status, kind=kind)

    def certificate_summaries(
        self, *, verdict: Verdict | None = None, sha256: str | None = None
    ) -> Iterator[CertificateSummary]:
        filters = {"verdict": verdict, "sha256": sha256}
        return self._pages(CertificateSummary, "summaries", "certificates", **filters)

    def envelope(self, certificate_id: str) -> bytes:
        """The signed bytes. A `fail` is signed too, so a valid signature is not a pass."""
        path = route("certificates", certificate_id, "envelope")
        return self._transport.send("GET", path, repeat=True)

    def report(self, certificate_id: str) -> bytes:
        """The certificate in plain words, as one HTML page in UTF-8. The page is not signed."""
        path = route("certificates", certificate_id, "report")
        return self._transport.send("GET", path, repeat=True)

    def public_keys(self) -> bytes:
        """Every key that the service has signed with and not revoked, as one PEM file."""
        keys = self._transport.get(SigningKeys, route("signing-keys")).keys
        return "".join(key.pem for key in keys).encode()

    def revoke(self, certificate_id: str, reason: str) -> CertificateView:
        """Take a certificate back, for good."""
        path = route("certificates", certificate_id, "revoke")
        body = {"reason": reason}
        return self._transport.view(CertificateView, "POST", path, repeat=True, json=body)

    def revocations(self) -> bytes:
        """The signed list of revoked keys and certificates, for `check_certificate`."""
        return self._transport.send("GET", route("revocations"), repeat=True)

    def usage(self) -> Usage:
        """The bytes that this project stores, beside its quota."""
        return self._transport.get(Usage, route("usage"))

    def callback_secret(self) -> str:
        """What this project's callbacks are signed with."""
        return self._transport.get(CallbackSecret, route("callback-secret")).secret


@lru_cache(maxsize=100)
def _warn_once(row_id: str, reason: str) -> None:
    log.warning("%s is waiting. %s", row_id, reason)


def _warn_if_waiting(view: Job | UploadView) -> None:
    if view.waiting is not None:
        _warn_once(view.id, view.waiting)


def _collection(schema: type[UploadView]) -> str:
    if issubclass(schema, PropertyView):
        return "properties"
    return "models" if issubclass(schema, ModelView) else "datasets"
