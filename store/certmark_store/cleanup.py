"""Remove the blobs that nothing refers to.

Only this database's own projects are looked at, so a wrong database URL deletes nothing.
"""

import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice

from sqlalchemy import select
from sqlalchemy.orm import Session

from certmark_store.blobs import Area, BlobsUnreachableError, owner_of
from certmark_store.jobs import LIVE, Ending
from certmark_store.store import Store
from certmark_store.tables import Job, Project, Upload

# A blob is written before the row that names it, so a young one may not be an orphan at all.
GRACE_SECONDS = 6 * 3600

_BATCH = 500


def remove_blobs(store: Store, under: str) -> None:
    """Those of a row that was just deleted, or that was never made."""
    with suppress(BlobsUnreachableError):  # Then they are orphans, which the sweep collects.
        store.blobs.remove_under(under)


def _batches(store: Store, area: Area, before: float) -> Iterator[list[str]]:
    with store.database.read() as session:
        projects = session.scalars(select(Project.id)).all()
    for project in projects:
        listing = store.blobs.backend.listing(f"{project}/{area}")
        keys = (key for key, written in listing if written < before and key.count("/") == 3)
        while batch := list(islice(keys, _BATCH)):
            yield batch


def sweep_scratch(store: Store) -> None:
    """Checkpoints and the like go once their job has ended, however it ended."""
    for keys in _batches(store, "scratch", float("inf")):
        live = select(Job.id).where(Job.id.in_(set(map(owner_of, keys))), Job.status.in_(LIVE))
        with store.database.read() as session:
            needed = set(session.scalars(live))
        store.blobs.backend.remove(key for key in keys if owner_of(key) not in needed)


def _referred_to(session: Session, owners: Collection[str]) -> set[str]:
    # Endings first: signing moves their files to the other two tables.
    endings = session.scalars(select(Job.ending).filter_by(status="signing")).all()
    found = {key for ending in endings for key in Ending.model_validate(ending).blob_keys()}
    lists = [*session.scalars(select(Job.outputs).where(Job.id.in_(owners)))]
    for upload in session.scalars(select(Upload).where(Upload.id.in_(owners))):
        lists += [upload.files, (upload.cache or {}).get("files", [])]
    return found | {file["key"] for files in lists for file in files}


def collect_orphans(store: Store, grace_seconds: float = GRACE_SECONDS) -> int:
    """What a crash left between writing a blob and recording it. Returns how many were removed."""
    areas: tuple[Area, ...] = "uploads", "jobs"
    count, before = 0, time.time() - grace_seconds
    for keys in (batch for area in areas for batch in _batches(store, area, before)):
        with store.database.read() as session:
            orphans = set(keys) - _referred_to(session, set(map(owner_of, keys)))
        store.blobs.backend.remove(orphans)
        count += len(orphans)
    return count
