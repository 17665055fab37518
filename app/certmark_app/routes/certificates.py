"""Reading and revoking certificates."""

from typing import Annotated

from fastapi import APIRouter, Depends, Response
from sqlalchemy import select

from certmark_app import summaries
from certmark_app.routes.dependencies import (
    DEFAULT_LIMIT,
    Cursor,
    Limit,
    OwnedProject,
    Sha256,
    TheCaller,
    TheProject,
    TheService,
)
from certmark_app.routes.listing import Listing
from certmark_app.views import certificate_view
from certmark_core.schemas.spec import Verdict
from certmark_core.schemas.summaries import CertificateSummary
from certmark_core.schemas.views import CertificateView, Page, Revocation
from certmark_store import lookup
from certmark_store.tables import Certificate, CertificateSubject, Now

router = APIRouter(prefix="/v1", tags=["certificates"])


async def _listing(
    caller: TheCaller,
    service: TheService,
    verdict: Verdict | None = None,
    sha256: Sha256 = None,
    cursor: Cursor = None,
    limit: Limit = DEFAULT_LIMIT,
) -> Listing[Certificate]:
    where = [Certificate.verdict == verdict, Certificate.revoked.is_(None)] if verdict else []
    if sha256 is not None:
        about = select(CertificateSubject.certificate_id).filter_by(sha256=sha256.lower())
        where.append(Certificate.id.in_(about))
    return Listing(service, caller, Certificate, cursor, limit, where)


Certificates = Annotated[Listing[Certificate], Depends(_listing)]


@router.get("/certificates", response_model=Page[CertificateView])
def list_certificates(listing: Certificates) -> Response:
    """`sha256` is the digest of any one of the model's files. A revoked one has no verdict."""
    return listing.page(lambda _, row: certificate_view(row))


@router.get("/summaries/certificates", response_model=Page[CertificateSummary])
def summarise_certificates(listing: Certificates) -> Response:
    """The same list without the statements."""
    return listing.page(summaries.certificate)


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
