"""Everything that lasts: the database and the blobs.

An empty blob, the marker, shows the one place where this database's blobs belong. Without it a
mistyped bucket, or a volume that is not mounted, would look like a store that has lost every file,
and would take new ones that nothing else could find.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from sqlalchemy import select
from sqlalchemy.orm import Session

from certmark_core.schemas.errors import InputError
from certmark_store.api_keys import DEFAULT_PROJECT
from certmark_store.blobs import Blobs, BlobsUnreachableError, DamagedBlobError
from certmark_store.database import Database
from certmark_store.settings import Settings
from certmark_store.tables import Project, Upload


@dataclass(frozen=True)
class Store:
    settings: Settings
    database: Database
    blobs: Blobs

    @classmethod
    def open(cls, settings: Settings) -> Self:
        return cls(settings, Database(settings), Blobs(settings))


def installation(session: Session) -> str:
    """What tells this database from every other: the id of its default project."""
    return str(session.scalar(select(Project.id).filter_by(name=DEFAULT_PROJECT)))


def _marker_key(session: Session) -> str:
    return f"{installation(session)}/mark"


def _exists(store: Store, key: str) -> bool:
    try:
        next(store.blobs.backend.read(key), None)
    except FileNotFoundError:
        return False
    return True


def require_marker(store: Store) -> None:
    with store.database.read() as session:
        key = _marker_key(session)
    if not _exists(store, key):
        raise BlobsUnreachableError(f"This database's blobs are not there: {key} is missing.")


def set_marker(store: Store, session: Session) -> None:
    """Mark this place, unless the uploads are elsewhere. `session` locks the default project."""
    if _exists(store, key := _marker_key(session)):
        return
    files = session.scalar(select(Upload.files).order_by(Upload.id.desc()).limit(1))
    if files and not _exists(store, files[0]["key"]):
        raise BlobsUnreachableError(
            f"This database's uploads are not there. To go on without them, make {key} there, "
            "as an empty file."
        )
    store.blobs.backend.write(key, iter(()))


@contextmanager
def probing_blobs(store: Store) -> Iterator[None]:
    """For a process's start: blobs that are out of reach become advice to the operator."""
    try:
        store.blobs.backend.probe()
        yield
    except BlobsUnreachableError as error:
        raise InputError(
            "bad_blob_url",
            f"The blobs at {store.settings.blob_place} cannot be used. {str(error).rstrip('.')}.",
            "Give the API and every worker the same CERTMARK_BLOB_URL, and for S3 check the AWS_ "
            "variables.",
        ) from error


@contextmanager
def confirming_damage(store: Store) -> Iterator[None]:
    """A blob counts as damaged only in the marked place. Elsewhere it is out of reach."""
    try:
        yield
    except DamagedBlobError:
        require_marker(store)
        raise
