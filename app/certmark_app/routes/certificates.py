"""Reading and revoking certificates."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response
from sqlalchemy import select

from certmark_app import summaries
from certmark_app.routes.dependencies import (
    OwnedProject,
    Sha256,
    TheCaller,
    TheProject,
    TheService,
)
from certmark_app.routes.listing import Listing, ThePaging
from certmark_app.views import certificate_view
from certmark_core.schemas.base import Name
from certmark_core.schemas.spec import Verdict
from certmark_core.schemas.summaries import CertificateSummary
from certmark_core.schemas.views import CertificateView, Page, Revocation
from certmark_store import lookup, searching
from certmark_store.tables import Certificate, CertificateSubject, Job, Now

router = APIRouter(prefix="/v1", tags=["certificates"])


async def _listing(
    caller: TheCaller,
    service: TheService,
    paging: ThePaging,
    verdict: Verdict | None = None,
    sha256: Sha256 = None,
    kind: Annotated[Name | None, Query(description="That of its job.")] = None,
    revoked: bool | None = None,
) -> Listing[Certificate]:
    where = [Certificate.verdict == verdict, Certificate.revoked.is_(None)] if verdict else []
    if kind is not None:
        jobs = select(Job.id).filter_by(project_id=caller.project, kind=kind)
        where.append(Certificate.job_id.in_(jobs))
    if revoked is not None:
        where.append(Certificate.revoked.is_not(None) if revoked else Certificate.revoked.is_(None))
    if sha256 is not None:
        about = select(CertificateSubject.certificate_id).filter_by(sha256=sha256.lower())
        where.append(Certificate.id.in_(about))
    return Listing(
        service, caller, Certificate, paging, where, partial(searching.certificate, caller)
    )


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
