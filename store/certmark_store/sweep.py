"""Remove the files of jobs that ended without a use for them."""

from sqlalchemy import select

from certmark_store.blobs import SCRATCH, scratch_prefix
from certmark_store.jobs import LIVE
from certmark_store.store import Store
from certmark_store.tables import Job


def sweep_scratch(store: Store) -> None:
    """Checkpoints and the like go once their job has ended, however it ended."""
    ids = store.blobs.ids_under(SCRATCH)
    with store.database.read() as session:
        ended = session.scalars(select(Job.id).where(Job.id.in_(ids), Job.status.not_in(LIVE)))
        for job_id in ended.all():
            store.blobs.remove_prefix(scratch_prefix(job_id))
