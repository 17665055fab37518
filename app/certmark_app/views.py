"""Rows as the API shows them to one caller. Blob keys, seeds and salts stay behind."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from certmark_app import permissions
from certmark_app.service import Service
from certmark_core.certificates.envelope import read_pems, read_unverified
from certmark_core.claims.ownership.commitment import trusted_commitment
from certmark_core.claims.scores.commitment import mark_commitment
from certmark_core.schemas.commitment import Commitment, Seal
from certmark_core.schemas.views import (
    CertificateView,
    DatasetView,
    JobView,
    ModelView,
    PropertyView,
)
from certmark_store import public_keys, queue, searching
from certmark_store.api_keys import Caller
from certmark_store.tables import Certificate, Job, Json, Upload

_UPLOAD_COLUMNS = ("id", "name", "sha256", "files", "options", "status", "error", "created_at")
_JOB_COLUMNS = ("id", "kind", "progress", "stage", "error", "outputs", "callback")
_PATIENT_SECONDS = 5
_UNTRUSTED = {
    "code": "untrusted_commitment",
    "message": "This file carries a commitment, but its data was changed, or its signer is not "
    "trusted here or was revoked, so its labels count as uploaded. The operator can trust another "
    "installation's public key with `certmark trust add`.",
}


def commitment_of(session: Session, upload: Upload) -> Commitment | None:
    if upload.seal is None:
        return None
    return trusted_commitment(Seal(**upload.seal), read_pems(public_keys.trusted(session)))


@dataclass(frozen=True)
class Views:
    service: Service
    caller: Caller
    session: Session

    @cached_property
    def _devices(self) -> Sequence[str]:
        return self.service.live_devices(self.session)

    @cached_property
    def _neglected(self) -> set[str]:
        return queue.neglected(self.session, _PATIENT_SECONDS)

    @cached_property
    def _busy(self) -> str | None:
        if not (served := queue.served(self.session)):
            return None
        # Only the slow ones are named, so that the text does not change with every turn.
        slow = [job for job, seconds in served if seconds >= _PATIENT_SECONDS]
        ours = [job for job in slow if job.project_id == self.caller.project and not job.reads]
        seen = [
            job for job in ours if self.caller.is_owner or job.kind in permissions.PIPELINE_KINDS
        ]
        names = ", ".join(f"{job.id} (`{job.kind}`)" for job in seen[:3])
        advice = f" They include {names}, which `certmark cancel` stops." if names else ""
        return f"The workers are busy with other jobs, and take turns.{advice}"

    @cached_property
    def recipients(self) -> dict[str, str]:
        """By the id of each one's copy. A pipeline's key gets none."""
        if not self.caller.is_owner:
            return {}
        return {
            row[0]: row[1] for row in self.session.execute(searching.copies(self.caller.project))
        }

    def _waiting(self, row_id: str, device: str | None = None) -> str | None:
        if not self._devices:
            cluster = " A running one must have the API's CERTMARK_BROKER_URL."
            hint = cluster * self.service.store.settings.is_cluster
            return f"No worker is alive. The work goes on as soon as one starts.{hint}"
        if device == "cuda" and device not in self._devices:
            return "This job asked for a GPU or began on one, and no worker with one is alive."
        return self._busy if row_id in self._neglected else None

    def _upload_fields(self, upload: Upload) -> Json:
        fields = (upload.info or {}) | {name: getattr(upload, name) for name in _UPLOAD_COLUMNS}
        fields["waiting"] = self._waiting(upload.id) if upload.status == "pending" else None
        fields["damaged"] = bool(upload.is_damaged)
        return permissions.upload_as_seen(self.caller, upload, fields)

    def model(self, upload: Upload) -> ModelView:
        return ModelView.model_validate(self._upload_fields(upload), extra="ignore")

    def dataset(self, upload: Upload) -> DatasetView:
        fields = self._upload_fields(upload)
        if commitment := commitment_of(self.session, upload):
            fields |= commitment.model_dump(include={"classes", "class_names"})
        if upload.status == "ready":
            fields["labels"] = "committed" if commitment else "uploaded"
        if upload.seal is not None and commitment is None and not self._is_mark(upload.seal):
            fields["warnings"] = [*fields["warnings"], _UNTRUSTED]
        return DatasetView.model_validate(fields, extra="ignore")

    def _is_mark(self, seal: Json) -> bool:
        keys = read_pems(public_keys.trusted(self.session))
        return mark_commitment(Seal(**seal), keys) is not None

    def property_(self, upload: Upload) -> PropertyView:
        return PropertyView.model_validate(self._upload_fields(upload), extra="ignore")

    def job(self, job: Job, *, with_result: bool = True) -> JobView[dict[str, Any]]:
        fields = {name: getattr(job, name) for name in _JOB_COLUMNS} | {
            "settings": job.spec,
            "result": job.result if with_result else None,
            "status": "running" if job.status == "signing" else job.status,
            "certificate": job.certificate_id,
            "created_at": job.created_at,
            "finished_at": job.finished_at,
        }
        if job.status in ("queued", "running"):
            fields["waiting"] = self._waiting(job.id, job.device)
        if job.status == "signing":
            fields["waiting"] = self.service.signer.why_unsigned(self.session, job)
        if with_result and job.certificate_id and self.standing_of(job.certificate_id) == "revoked":
            fields["result"] = (job.result or {}) | {"verdict": None}
        seen = permissions.job_as_seen(self.caller, fields)
        return JobView[dict[str, Any]].model_validate(seen, extra="ignore")

    def standing_of(self, certificate_id: str) -> str | None:
        """Its verdict, or `revoked`."""
        query = select(Certificate.revoked, Certificate.verdict).filter_by(id=certificate_id)
        reason, verdict = self.session.execute(query).first() or (None, None)
        return verdict if reason is None else "revoked"


@contextmanager
def viewing(service: Service, caller: Caller) -> Iterator[Views]:
    with service.store.database.read() as session:
        yield Views(service, caller, session)


def certificate_view(row: Certificate) -> CertificateView:
    record: Json = {"id": row.id, "job": row.job_id, "created_at": row.created_at}
    if row.revoked is None:
        record["verdict"] = row.verdict
    else:
        record |= {"verdict": None, "revoked": {"reason": row.revoked, "at": row.revoked_at}}
    statement = read_unverified(row.envelope).model_dump(by_alias=True)
    return CertificateView.model_validate(statement | record)
