"""Rows as the API shows them. Blob keys, seeds and salts stay behind."""

from typing import Any

from sqlalchemy.orm import Session

from certmark_core.certificates.commitment import trusted_commitment
from certmark_core.certificates.envelope import read_public_keys, read_unverified
from certmark_core.schemas.commitment import Commitment, Seal
from certmark_core.schemas.views import CertificateView, DatasetView, JobView, ModelView
from certmark_store import keys
from certmark_store.tables import Certificate, Job, Json, Upload

_UPLOAD_COLUMNS = ("id", "name", "sha256", "files", "options", "status", "error", "created_at")
_UNTRUSTED = {
    "code": "untrusted_commitment",
    "message": "This file carries a commitment, but its data was changed or its signer is not "
    "trusted here, so its labels count as uploaded. The operator can trust the signer's public "
    "key with `certmark trust add`.",
}


def _upload_fields(upload: Upload) -> Json:
    return (upload.info or {}) | {name: getattr(upload, name) for name in _UPLOAD_COLUMNS}


def commitment_of(session: Session, upload: Upload) -> Commitment | None:
    if upload.seal is None:
        return None
    return trusted_commitment(Seal(**upload.seal), read_public_keys(keys.trusted_pem(session)))


def model_view(_: Session, upload: Upload) -> ModelView:
    return ModelView.model_validate(_upload_fields(upload), extra="ignore")


def dataset_view(session: Session, upload: Upload) -> DatasetView:
    fields = _upload_fields(upload)
    if commitment := commitment_of(session, upload):
        fields |= commitment.model_dump(include={"classes", "class_names"})
    if upload.status == "ready":
        fields["labels"] = "committed" if commitment else "uploaded"
    if upload.seal is not None and commitment is None:
        fields["warnings"] = [*fields["warnings"], _UNTRUSTED]
    return DatasetView.model_validate(fields, extra="ignore")


def job_view(job: Job) -> JobView[dict[str, Any]]:
    fields = {
        name: getattr(job, name)
        for name in ("id", "kind", "progress", "stage", "error", "result", "outputs")
    } | {
        "settings": job.spec,
        "status": "running" if job.status == "signing" else job.status,
        "certificate": job.certificate_id,
        "created_at": job.created_at,
        "finished_at": job.finished_at,
    }
    return JobView[dict[str, Any]].model_validate(fields, extra="ignore")


def certificate_view(row: Certificate) -> CertificateView:
    record = {"id": row.id, "job": row.job_id, "verdict": row.verdict, "created_at": row.created_at}
    statement = read_unverified(row.envelope).model_dump(by_alias=True)
    return CertificateView.model_validate(statement | record)
