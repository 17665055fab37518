"""What jobs hold of an upload, and which therefore goes when the upload is deleted.

Outputs repeat data: a trigger set's `inputs.zip`, and counterexamples, which lie next to their
inputs. So a job's outputs go with the data set that it made, or if it made none, with any that it
read. Ownership evidence is signed and may be the only copy, so it goes only with its own job.
"""

from collections.abc import Sequence

from sqlalchemy import and_, or_, select, update
from sqlalchemy.orm import Session, defer

from certmark_store import deleting, sizes
from certmark_store.tables import Job, JobInput, Upload


def holders(session: Session, upload: Upload) -> Sequence[Job]:
    """The jobs whose outputs go with the upload, locked."""
    if upload.kind != "dataset":
        return []
    read_it = Job.id.in_(select(JobInput.job_id).filter_by(upload_id=upload.id))
    makers = select(Job.id).filter_by(project_id=upload.project_id, kind="make_triggers")
    made_it = Job.id.in_(makers.where(Job.result["dataset"].as_string() == upload.id))
    lasting = "make_triggers", "verify_ownership", "verify_scores"
    holds = or_(made_it, and_(read_it, Job.kind.not_in(lasting)))
    found = select(Job).filter_by(project_id=upload.project_id).where(holds, sizes.HAS_OUTPUTS)
    locked = found.options(defer(Job.result), defer(Job.spec)).order_by(Job.id).with_for_update()
    return session.scalars(locked).all()


def forget(session: Session, upload: Upload, holding: Sequence[Job]) -> None:
    """Drop those jobs' outputs, and the ended job that read the upload: its error may quote it."""
    for job in holding:
        job.outputs = []
        sizes.forget(session, job)
        if job.kind == "make_triggers":
            job.seed = ""  # The whole set could be drawn again from it.
    if upload.seal is not None:
        made_it = Job.result["mark"].as_string() == upload.id
        marking = update(Job).filter_by(project_id=upload.project_id, kind="mark_scores")
        session.execute(marking.where(made_it).values(seed=""))  # Its secret follows from it.
    ours = {"project_id": upload.project_id, "kind": "read_upload", "reads": upload.id}
    for job in session.scalars(select(Job).filter_by(**ours).with_for_update()).all():
        deleting.forget_job(session, job)
