"""An empty blob that marks the one place where this database's blobs belong.

Without it a mistyped bucket, or a volume that is not mounted, would look like a store that has lost
every file, and would take new ones that nothing else could find.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import select
from sqlalchemy.orm import Session

from certmark_core.schemas.errors import InputError
from certmark_store.api_keys import DEFAULT_PROJECT
from certmark_store.blobs.backend import BlobsUnreachableError
from certmark_store.blobs.files import DamagedBlobError
from certmark_store.store import Store
from certmark_store.tables import Project, Upload


def _key(session: Session) -> str:
    return f"{session.scalar(select(Project.id).filter_by(name=DEFAULT_PROJECT))}/mark"


def _exists(store: Store, key: str) -> bool:
    try:
        next(store.blobs.backend.read(key), None)
    except FileNotFoundError:
        return False
    return True


def require_mark(store: Store) -> None:
    with store.database.read() as session:
        key = _key(session)
    if not _exists(store, key):
        raise BlobsUnreachableError(f"This database's blobs are not there: {key} is missing.")


def set_mark(store: Store, session: Session) -> None:
    """Take this place, unless the uploads are elsewhere. `session` holds the default project."""
    if _exists(store, key := _key(session)):
        return
    files = session.scalar(select(Upload.files).order_by(Upload.id.desc()).limit(1))
    if files and not _exists(store, files[0]["key"]):
        raise BlobsUnreachableError(
            f"This database's uploads are not there. To go on without them, make {key} there, "
            "as an empty file."
        )
    store.blobs.backend.write(key, iter(()))


@contextmanager
def starting(store: Store) -> Iterator[None]:
    """At a process's start, blobs that cannot be used are for the operator to put right."""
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
def doubting_damage(store: Store) -> Iterator[None]:
    """A blob counts as damaged only in the marked place. Elsewhere it is out of reach."""
    try:
        yield
    except DamagedBlobError:
        require_mark(store)
        raise
