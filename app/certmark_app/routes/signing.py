"""What anyone needs to verify a certificate. These routes need no API key."""

from fastapi import APIRouter, Response
from sqlalchemy import select

from certmark_app.routes.dependencies import TheService
from certmark_core.certificates.revocations import sign_revocations
from certmark_core.schemas.views import SigningKeys, SigningKeyView
from certmark_store import public_keys
from certmark_store.tables import Now

router = APIRouter(prefix="/v1", tags=["signing"])


@router.get("/signing-keys")
def list_signing_keys(service: TheService) -> SigningKeys:
    """Every key that this service has signed with, retired ones included, but no revoked one."""
    with service.store.database.read() as session:
        own = [key for key in public_keys.own(session) if not key.revoked_at]
    return SigningKeys(keys=tuple(SigningKeyView(id=key.id, pem=key.pem) for key in own))


@router.get("/revocations")
def download_revocations(service: TheService) -> Response:
    """The signed list of revoked keys and certificates, for `certmark check --revocations`."""
    with service.store.database.write() as session:
        key = service.signer.key(session)
        now = session.scalars(select(Now())).one()
        # In this order, a key that is revoked between the two queries hides no certificate.
        jobs = public_keys.revoked_jobs(session)
        own = public_keys.own(session)
        keys = [row.id for row in own if row.revoked_at]
        signed = sign_revocations(key, now, keys, jobs, [row.id for row in own])
    return Response(signed, media_type="application/json", headers={"Cache-Control": "no-store"})
