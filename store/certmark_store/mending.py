"""Uploads whose stored files are lost or altered. The same files, sent again, mend them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sqlalchemy import select, update
from sqlalchemy.exc import OperationalError

from certmark_core.schemas.files import joint_sha256
from certmark_store.blobs import DamagedBlobError, StoredFile, prefix
from certmark_store.jobs import NewUpload
from certmark_store.store import Store, confirming_damage
from certmark_store.tables import Upload

# Each one is read in full, so only the known damaged ones and then the newest are looked at.
_MOST_CHECKED = 8


@contextmanager
def noting_damage(store: Store) -> Iterator[None]:
    """Mark the upload of a damaged blob, so that clients no longer spare themselves sending it."""
    try:
        with confirming_damage(store):
            yield
    except DamagedBlobError as error:
        with suppress(OperationalError), store.database.write() as session:
            session.execute(update(Upload).filter_by(id=error.owner).values(is_damaged=True))
        raise


def mend_with(store: Store, project: str, new: NewUpload) -> Upload | None:
    """Mend the project's uploads of the same bytes. Returns a mended one that `new` repeats."""
    digest = joint_sha256([file.sha256 for file in new.files])
    alike = select(Upload).filter_by(project_id=project, kind=new.kind, sha256=digest)
    alike = alike.where(Upload.status != "rejected").limit(_MOST_CHECKED)
    with store.database.read() as session:
        found = session.scalars(alike.order_by(Upload.is_damaged.is_(None), Upload.id.desc())).all()
    mended = [upload for upload in found if _mend(store, upload, new)]
    return next((upload for upload in mended if repeats(new, upload)), None)


def repeats(new: NewUpload, upload: Upload) -> bool:
    """Whether it has the same files and options, and asks for no other name."""
    sent = [(file.name, file.sha256) for file in new.files]
    return (
        [(file["name"], file["sha256"]) for file in upload.files] == sent
        and new.name in (None, upload.name)
        and _given(upload.options) == _given(new.options)
    )


def _given(options: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in options.items() if value is not None}


def _mend(store: Store, upload: Upload, new: NewUpload) -> bool:
    """False if nothing was wrong. What is replaced becomes an orphan, which the sweep collects."""
    under = prefix(upload.project_id, "uploads", upload.id)
    good, files = {file.sha256: file for file in new.files}, []
    for file in map(StoredFile.model_validate, upload.files):
        try:
            store.blobs.require_intact(file)
        except DamagedBlobError:
            if file.sha256 not in good:
                return False
            file = store.blobs.put_chunks(under, file.name, store.blobs.read(good[file.sha256]))
        files.append(file.model_dump())
    if files == upload.files and not upload.is_damaged:
        return False
    upload.files, upload.is_damaged = files, None
    with store.database.write() as session:
        change = update(Upload).filter_by(id=upload.id).values(files=files, is_damaged=None)
        return session.scalar(change.returning(Upload.id)) is not None
