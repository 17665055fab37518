"""Listing fingerprints, and moving one between installations. Only an owner's key may."""

from collections.abc import Collection

from fastapi import APIRouter, Response

from certmark_app.routes.dependencies import (
    OwnedProject,
    Sha256,
    TheCaller,
    TheService,
)
from certmark_app.routes.listing import Listing, ThePaging
from certmark_core.certificates.envelope import (
    CheckError,
    read_pems,
    read_unverified,
    sign,
    signers,
)
from certmark_core.claims.fingerprint.commitment import open_file
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.issued import FingerprintFile, FingerprintView
from certmark_core.schemas.views import Page
from certmark_store import fingerprints, jobs, public_keys, searching
from certmark_store.tables import Fingerprint

router = APIRouter(prefix="/v1", tags=["fingerprints"])


def _view(row: Fingerprint, trusted: Collection[str]) -> FingerprintView:
    shown = ("id", "serial", "recipient", "original_sha256", "created_at")
    status = "unfinished" if row.envelope is None else "issued"
    if row.imported_from not in (None, *trusted):
        status = "untrusted"
    fields = {name: getattr(row, name) for name in shown}
    return FingerprintView.model_validate(fields | {"status": status, "job": row.job_id})


@router.get(
    "/summaries/fingerprints", name="summarise_fingerprints", response_model=Page[FingerprintView]
)
@router.get("/fingerprints", response_model=Page[FingerprintView])
def list_fingerprints(
    _: OwnedProject,
    caller: TheCaller,
    service: TheService,
    paging: ThePaging,
    original_sha256: Sha256 = None,
) -> Response:
    """Without their secrets."""
    where = [Fingerprint.original_sha256 == original_sha256.lower()] if original_sha256 else []
    with service.store.database.read() as session:
        trusted = [key.id for key in public_keys.oldest_first(session) if key.revoked_at is None]
    listing = Listing(service, caller, Fingerprint, paging, where, searching.fingerprint)
    return listing.page(lambda _, row: _view(row, trusted))


@router.get("/fingerprints/{id}/secret")
def export_fingerprint(
    id: str, project: OwnedProject, service: TheService, response: Response
) -> FingerprintFile:
    """The secret and its signed commitment. Whoever holds them can remove the mark."""
    with service.store.database.write() as session:
        row = fingerprints.find_usable(session, project, id)
        signed = row.envelope or b""
        if row.imported_from is None:
            # The key that first signed it may be revoked by now, and the database saw it drawn.
            signed = sign(read_unverified(signed), service.signer.key(session))
        response.headers["Cache-Control"] = "no-store"
        return FingerprintFile(secret=row.secret, salt=row.salt, envelope=signed.decode())


@router.post("/fingerprints", status_code=201)
def import_fingerprint(
    file: FingerprintFile, project: OwnedProject, service: TheService
) -> FingerprintView:
    """Take in what another installation's `/secret` gave. Sending it twice adds it once."""
    with service.store.database.write() as session:
        jobs.lock_project(session, project)
        try:
            signed_by = signers(file.envelope.encode())
            keys = [key for key in public_keys.holding_trusted(session) if key.id in signed_by][:1]
            commitment = open_file(file, read_pems(key.pem for key in keys))
        except CheckError as error:
            raise InputError(
                "untrusted_commitment",
                f"This is no fingerprint that a trusted key has signed. {error}",
                "The operator can trust another installation's key with `certmark trust add`.",
            ) from error
        row = fingerprints.add_imported(session, project, file, commitment, keys[0].id)
        return _view(row, [keys[0].id])
