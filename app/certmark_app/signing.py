"""Recheck what a worker drafted, add what only the database knows, and sign it.

The signature, the job's products and its success are recorded in one transaction.
"""

import logging
from collections.abc import Sequence
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import select
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from certmark_app.service import Service
from certmark_app.views import commitment_of
from certmark_app.zip_appending import appended
from certmark_core.certificates import envelope
from certmark_core.certificates.envelope import expect
from certmark_core.claims import registry
from certmark_core.claims.kinds import Cited, Claim
from certmark_core.claims.ownership.commitment import trusted_commitment
from certmark_core.claims.scores.commitment import mark_commitment
from certmark_core.schemas.commitment import Seal
from certmark_core.schemas.errors import Problem
from certmark_core.schemas.jobs import parse_spec
from certmark_core.schemas.spec import JobSpec
from certmark_core.schemas.statement import (
    FINGERPRINT_COMMITMENT,
    Draft,
    Provenance,
    UploadRecord,
)
from certmark_store import fingerprints, jobs, public_keys
from certmark_store.blobs import Blobs, BlobsUnreachableError, StoredFile
from certmark_store.database import allow_pauses
from certmark_store.errors import is_disk_full
from certmark_store.jobs import Ending
from certmark_store.logs import about
from certmark_store.lookup import find_fingerprint, find_upload
from certmark_store.store import confirming_damage
from certmark_store.tables import (
    Certificate,
    CertificateSubject,
    Job,
    Json,
    Now,
    Upload,
    new_id,
)

log = logging.getLogger(__name__)

_NO_SPACE = "The service's disk has no room for the signed result. The job ends once it has."
_OUTAGE = "The service cannot reach the place where it keeps files. The job ends once it can."
_COPY_SECONDS = 300
_READ_AS = (
    "format",
    "architecture",
    "activation",
    "input_shape",
    "fixes_input_shape",
    "repairs",
    "assumptions",
    "external_data",
    "library",
)


def needs_signature(session: Session, project: str, spec: JobSpec) -> bool:
    """Whether such a job ends in a statement. Triggers that are still unread may be committed."""
    claim = registry.BY_JOB.get(spec.kind)
    if claim is None or not claim.is_signed(spec):
        return False
    if not claim.needs_commitment:
        return True
    triggers = find_upload(session, project, "dataset", dict(spec)["triggers"])
    return triggers.status == "pending" or commitment_of(session, triggers) is not None


def sign_next(service: Service) -> bool:
    """Finish one job that waits for this process's signature. False if there is none."""
    with service.store.database.read() as session:
        if not service.signer.due(session):
            return False
    with service.store.database.write() as session:
        if (job := service.signer.lock_next(session)) is None:
            return False
        key, replaced = service.signer.key(session), set()
        with about(job=job.id):
            try:
                with confirming_damage(service.store), session.begin_nested():
                    replaced = _sign(service.store.blobs, session, job, key)
                log.info("Signed.", extra={"certificate": job.certificate_id})
            except Exception as error:
                if isinstance(error, OperationalError):
                    raise
                if is_disk_full(error) or isinstance(error, BlobsUnreachableError):
                    log.warning("The signature is put off: %s", error)
                    service.signer.put_off(job.id, _NO_SPACE if is_disk_full(error) else _OUTAGE)
                    return True
                log.exception("The result was not signed.")
                reason = error if isinstance(error, envelope.CheckError) else "The log says why."
                detail = f"The service would not sign this result. {reason} Submit the job again."
                jobs.fail(session, job, Problem(code="not_signed", detail=detail))
    service.store.blobs.backend.remove(replaced)
    return True


def _sign(blobs: Blobs, session: Session, job: Job, key: Ed25519PrivateKey) -> set[str]:
    """Returns the keys of the unsigned files that signed ones have replaced."""
    ending = Ending.model_validate(job.ending)
    assert ending.draft is not None
    uploads = {
        field: find_upload(session, job.project_id, referent, row_id)
        for field, (referent, row_id) in parse_spec(job.spec).uploads().items()
    }
    claim = registry.claim_of(job.kind, ending.draft)
    _cross_check(job, claim, ending.draft.claims)
    if "mark" in uploads:
        _require_trusted_mark(session, ending.draft.claims, uploads["mark"])
    importers = _importers(session, job, claim.fingerprints(ending.draft.claims))
    labels_key_id = _committer(session, ending.draft.claims, uploads) or next(iter(importers), None)

    if job.kind == "mark_scores":
        jobs.lock_project(
            session, job.project_id
        )  # Or two signers could give two marks one number.
    counts = {
        field: jobs.count_succeeded(session, job.project_id, kind) + (kind == job.kind)
        for field, kind in claim.job_counts.items()
    }
    draft = ending.draft.model_copy(update={"claims": ending.draft.claims | counts})
    statement = registry.complete(claim, draft, _provenance(session, job, uploads))
    signed = envelope.sign(statement, key)

    ending = ending.model_copy(update={"result": ending.result | counts})
    if draft.enclose_in is not None:
        allow_pauses(session, _COPY_SECONDS)
    delivered = _with_envelope(blobs, claim, ending, draft, signed)
    has_succeeded = jobs.succeed(session, job, delivered)
    if has_succeeded and statement.predicate_type == FINGERPRINT_COMMITMENT:
        issued = fingerprints.of_job(session, job.id)
        issued.envelope, issued.landmark = signed, draft.claims["landmark"]
    if has_succeeded and job.kind in registry.CERTIFICATES:
        job.certificate_id = new_id("certificate")
        session.add(
            Certificate(
                id=job.certificate_id,
                project_id=job.project_id,
                job_id=job.id,
                verdict=draft.claims["verdict"],
                envelope=signed,
                key_id=envelope.key_id(key.public_key()),
                labels_key_id=labels_key_id,
            )
        )
        session.flush()
        session.add_all(
            CertificateSubject(certificate_id=job.certificate_id, sha256=digest)
            for digest in {artifact.digest["sha256"] for artifact in statement.subject}
        )
    return ending.blob_keys() - delivered.blob_keys()


def _cross_check(job: Job, claim: Claim[Any], claims: Json) -> None:
    """Hold what the worker says of its settings and its seed against the database."""
    # A job from before an upgrade lacks the newer settings, which its worker gave their defaults.
    settings = parse_spec(job.spec).model_dump(mode="json")
    expect(claims.get("settings", settings) == settings, "Its settings are not the job's.")
    expect(claim.seed(claims) in (None, job.seed), "Its seed is not the one that the service drew.")


def _importers(session: Session, job: Job, cited: Sequence[Cited]) -> list[str]:
    """Hold fingerprints against the database. Returns the keys that signed the imported ones."""
    keys = []
    for fingerprint_id, serial, digest in cited:
        row = find_fingerprint(session, job.project_id, fingerprint_id)
        is_drawn = (row.serial, row.digest) == (serial, digest)
        is_known = row.job_id == job.id if job.kind == "fingerprint" else row.envelope is not None
        expect(is_drawn and is_known, "Its fingerprint is not the one that the service drew.")
        keys += [row.imported_from] if row.imported_from else []
    trusted = {key.id for key in public_keys.holding_trusted(session)} if keys else set()
    expect(trusted.issuperset(keys), "The signer of its fingerprint is no longer trusted.")
    return keys


def _require_trusted_mark(session: Session, claims: Json, mark: Upload) -> None:
    keys = envelope.read_pems(key.pem for key in public_keys.holding_trusted(session))
    made = mark_commitment(Seal(**mark.seal) if mark.seal else None, keys)
    expect(made is not None and made.digest == claims["digest"], "Its mark is not a trusted one.")


def _committer(session: Session, claims: Json, uploads: dict[str, Upload]) -> str | None:
    """The id of the key that committed the labels, if the claims say that one did."""
    if claims.get("labels") != "committed":
        return None
    if (seal := uploads["triggers"].seal) is not None:
        for key in public_keys.holding_trusted(session):
            commitment = trusted_commitment(Seal(**seal), envelope.read_pems([key.pem]))
            if commitment is not None and commitment.classes == claims["classes"]:
                return key.id
    raise envelope.CheckError("Its labels are not covered by a trusted commitment.")


def _provenance(session: Session, job: Job, uploads: dict[str, Upload]) -> Provenance:
    records = {}
    for field, upload in uploads.items():
        found = {name: value for name, value in (upload.info or {}).items() if name in _READ_AS}
        fields = {name: getattr(upload, name) for name in ("id", "name", "sha256", "files")}
        fields["read_as"] = upload.options | (found if upload.kind == "model" else {})
        records[field] = UploadRecord.model_validate(fields, extra="ignore")
    return Provenance.model_validate(
        {
            "format": 1,
            "job": job.id,
            "issued_at": session.scalar(select(Now())),
            "model": records.pop("model", None),
            "datasets": records,
        }
    )


def _with_envelope(
    blobs: Blobs, claim: Claim[Any], ending: Ending, draft: Draft, signed: bytes
) -> Ending:
    """The ending in which the zip that `draft` names is a copy that also holds the envelope."""

    def enclosed(files: Sequence[StoredFile]) -> tuple[StoredFile, ...]:
        return tuple(copy_with(f) if f.name == draft.enclose_in else f for f in files)

    def copy_with(file: StoredFile) -> StoredFile:
        chunks = appended(blobs.read(file), file.size, lambda zip_: claim.enclose(zip_, signed))
        return blobs.put_chunks(file.key.rpartition("/")[0], file.name, chunks)

    products = {}
    for field, product in ending.products.items():
        reading = product.reading or {}
        if product.kind == "dataset":
            reading = dict(claim.sealed(reading, draft.claims, signed))
        update = {"files": enclosed(product.files), "reading": reading}
        products[field] = product.model_copy(update=update)
    return ending.model_copy(update={"products": products, "outputs": enclosed(ending.outputs)})
