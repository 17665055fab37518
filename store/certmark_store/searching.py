"""What it means for a row to match one word of a search. Letter case never matters."""

from typing import Any

from sqlalchemy import ColumnElement, Select, SQLColumnExpression, or_, select

from certmark_store.api_keys import Caller
from certmark_store.tables import Certificate, Fingerprint, Job, JobInput, Owned, Upload

_UPLOADS_OF_CERTIFICATES = ("model", "triggers", "dataset", "property")


def _holds(word: str, *texts: SQLColumnExpression[str | None]) -> ColumnElement[bool]:
    return or_(*(text.icontains(word, autoescape=True) for text in texts))


def _id_fits(table: type[Owned], word: str) -> ColumnElement[bool]:
    """The whole id, or its end as pages show it. A short number would match ids by chance."""
    tail = word.lower().lstrip("….")
    return table.id.endswith(tail, autoescape=True) if len(tail) >= 6 else table.id == word


def copies(project: str) -> Select[Any, Any]:
    """The id of each fingerprinted copy whose job is still here, and its recipient."""
    made = select(Job.result["model"].as_string(), Fingerprint.recipient)
    return made.join_from(Fingerprint, Job).where(Fingerprint.project_id == project)


def upload(caller: Caller, word: str) -> ColumnElement[bool]:
    """Only an owner's key may learn whose copy a model is."""
    found = [_holds(word, Upload.name, Upload.files[(0, "name")].as_string())]
    if len(word) >= 8:
        found.append(Upload.sha256.istartswith(word, autoescape=True))
    if caller.is_owner:
        theirs = copies(caller.project).where(_holds(word, Fingerprint.recipient))
        found.append(Upload.id.in_(select(theirs.subquery().c[0])))
    return or_(_id_fits(Upload, word), *found)


def _uploads(caller: Caller, word: str) -> Select[Any]:
    return select(Upload.id).filter_by(project_id=caller.project).where(upload(caller, word))


def _settings_fit(word: str) -> ColumnElement[bool]:
    worded = (Job.spec[field].as_string() for field in ("recipient", "method", "attack", "name"))
    return _holds(word, Job.kind, *worded) | _id_fits(Job, word)


def job(caller: Caller, word: str) -> ColumnElement[bool]:
    """By its kind, its recipient, its method, or any of its uploads."""
    users = select(JobInput.job_id).where(JobInput.upload_id.in_(_uploads(caller, word)))
    return _settings_fit(word) | Job.id.in_(users)


def certificate(caller: Caller, word: str) -> ColumnElement[bool]:
    """As its job, whose settings outlast that job's deletion."""
    uploads = _uploads(caller, word)
    about = (Job.spec[field].as_string().in_(uploads) for field in _UPLOADS_OF_CERTIFICATES)
    jobs = select(Job.id).filter_by(project_id=caller.project)
    jobs = jobs.where(or_(_settings_fit(word), *about))
    return _id_fits(Certificate, word) | Certificate.job_id.in_(jobs)


def fingerprint(word: str) -> ColumnElement[bool]:
    return _holds(word, Fingerprint.recipient) | _id_fits(Fingerprint, word)
