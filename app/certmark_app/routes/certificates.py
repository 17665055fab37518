"""Reading and revoking certificates."""

from fastapi import APIRouter, Response
from sqlalchemy import select

from certmark_app.routes.dependencies import (
    DEFAULT_LIMIT,
    Cursor,
    Limit,
    OwnedProject,
    Sha256,
    TheProject,
    TheService,
)
from certmark_app.views import certificate_view
from certmark_core.schemas.spec import Verdict
from certmark_core.schemas.views import CertificateView, Page, Revocation
from certmark_store import lookup
from certmark_store.tables import Certificate, CertificateSubject, Now

router = APIRouter(prefix="/v1", tags=["certificates"])


@router.get("/certificates")
def list_certificates(
    project: TheProject,
    service: TheService,
    verdict: Verdict | None = None,
    sha256: Sha256 = None,
    cursor: Cursor = None,
    limit: Limit = DEFAULT_LIMIT,
) -> Page[CertificateView]:
    """`sha256` is the digest of any one of the model's files. A revoked one has no verdict."""
    where = [Certificate.verdict == verdict, Certificate.revoked.is_(None)] if verdict else []
    if sha256 is not None:
        about = select(CertificateSubject.certificate_id).filter_by(sha256=sha256.lower())
        where.append(Certificate.id.in_(about))
    with service.store.database.read() as session:
        found, following = lookup.page(session, Certificate, project, cursor, limit, *where)
        return Page(items=tuple(map(certificate_view, found)), next=following)


@router.get("/certificates/{id}")
def get_certificate(id: str, project: TheProject, service: TheService) -> CertificateView:
    """The statement, decoded. A `fail` is signed too, so read its `verdict`."""
    with service.store.database.read() as session:
        return certificate_view(lookup.find_certificate(session, project, id))


@router.get("/certificates/{id}/envelope")
def download_envelope(id: str, project: TheProject, service: TheService) -> Response:
    """The signed bytes, for `certmark check` or cosign. A valid signature is not a pass."""
    with service.store.database.read() as session:
        signed = lookup.find_certificate(session, project, id).envelope
    return Response(signed, media_type="application/json")


@router.post("/certificates/{id}/revoke")
def revoke_certificate(
    id: str, revocation: Revocation, project: OwnedProject, service: TheService
) -> CertificateView:
    """Take a certificate back, for good. Offline checks learn of it from `/v1/revocations`."""
    with service.store.database.write() as session:
        row = lookup.find_certificate(session, project, id)
        if row.revoked is None:
            row.revoked, row.revoked_at = revocation.reason, session.scalar(select(Now()))
        return certificate_view(row)
