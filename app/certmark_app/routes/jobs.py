"""Submitting, polling, cancelling and deleting jobs."""

from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Depends, Header, Query, Response
from sqlalchemy.orm import defer

from certmark_app import api_examples, permissions, summaries
from certmark_app.api_examples import JOB_EXAMPLES
from certmark_app.long_polls import Wait
from certmark_app.routes.dependencies import (
    Download,
    OwnedProject,
    TheCaller,
    TheService,
    download,
)
from certmark_app.routes.listing import Listing, ThePaging
from certmark_app.signing import needs_signature
from certmark_app.views import Views, viewing
from certmark_core.schemas.base import Name
from certmark_core.schemas.jobs import AnyJobSpec
from certmark_core.schemas.summaries import JobSummary
from certmark_core.schemas.views import CallbackSecret, JobStatus, JobView, Page
from certmark_store import deleting, hosts, jobs, lookup, quotas, searching
from certmark_store.tables import Job, Project

# A result goes out as it was stored. Only the OpenAPI document needs its type.
AnyJob = JobView[dict[str, Any]]
_TYPED: dict[str, Any] = {"model": api_examples.Job}

_STATUSES = {
    "running": ("running", "signing"),
    "unfinished": jobs.LIVE,
    "ended": ("succeeded", "failed", "cancelled"),
}

router = APIRouter(prefix="/v1", tags=["jobs"])


@router.post("/jobs", status_code=202, responses={202: _TYPED})
def submit_job(
    spec: Annotated[AnyJobSpec, Body(discriminator="kind", openapi_examples=JOB_EXAMPLES)],
    caller: TheCaller,
    service: TheService,
    response: Response,
    idempotency_key: Annotated[Name | None, Header()] = None,
) -> AnyJob:
    """Queue a job. It may name uploads that are still pending."""
    settings = service.store.settings
    if spec.callback_url is not None:
        hosts.allowed_callback(spec.callback_url, settings)
    if endpoint := getattr(spec, "endpoint", None):
        hosts.allowed_endpoint(endpoint, settings)
    with service.store.database.write() as session:
        permissions.require_submittable(session, caller, spec)
        service.require_device(session, spec.device)
        secret = service.signer.seed_secret(session)
        most_live = settings.max_queued_jobs
        admit = partial(quotas.require_room_for, session, settings)
        job = jobs.submit(session, caller, spec, idempotency_key, most_live, secret, admit)
        service.signer.follow(job)
        if job.status in jobs.LIVE and needs_signature(session, caller.project, spec):
            service.signer.require_signer(session, job)
        view = Views(service, caller, session).job(job)
    service.has_new_work.set()
    response.headers["Location"] = f"{router.prefix}/jobs/{view.id}"
    return view


async def _listing(
    caller: TheCaller,
    service: TheService,
    paging: ThePaging,
    status: JobStatus | Literal["unfinished", "ended"] | None = None,
    kind: Annotated[Name | None, Query()] = None,
) -> Listing[Job]:
    where = [lookup.IS_USERS_JOB, *([Job.kind == kind] if kind else [])]
    if status is not None:
        where.append(Job.status.in_(_STATUSES.get(status, (status,))))
    if not caller.is_owner:
        where.append(Job.kind.in_(permissions.PIPELINE_KINDS))
    return Listing(service, caller, Job, paging, where, partial(searching.job, caller))


Jobs = Annotated[Listing[Job], Depends(_listing)]


@router.get("/jobs", response_model=Page[api_examples.Job])
def list_jobs(listing: Jobs) -> Response:
    return listing.page(Views.job)


@router.get("/summaries/jobs", response_model=Page[JobSummary])
def summarise_jobs(listing: Jobs) -> Response:
    """The same list in short: what each job is about, and its outcome in words."""
    return listing.page(summaries.job, defer(Job.result))


@router.get("/jobs/{id}", responses={200: _TYPED})
async def get_job(id: str, caller: TheCaller, service: TheService, wait: Wait = 0) -> AnyJob:
    def read() -> AnyJob:
        with viewing(service, caller) as views:
            job = lookup.find_job(views.session, caller.project, id)
            if wait:
                service.signer.follow(job)
            return views.job(job)

    return await service.long_polls.settled(read, wait)


@router.post("/jobs/{id}/cancel", responses={200: _TYPED})
def cancel_job(id: str, caller: TheCaller, service: TheService) -> AnyJob:
    """Stop a job. One that has already ended stays as it is."""
    with service.store.database.write() as session:
        job = lookup.find_job(session, caller.project, id, lock=True)
        if job.submitted_by != caller.key:
            permissions.owners_only(caller, "cancel a job that another key submitted")
        jobs.cancel(session, job)
        return Views(service, caller, session).job(job)


@router.delete("/jobs/{id}", status_code=204)
def delete_job(id: str, project: OwnedProject, service: TheService, force: bool = False) -> None:
    """Remove a job and its outputs. Its certificate, fingerprint, model or data set stays.

    Refused with 409, unless forced, until the job has ended and its callback is settled.
    """
    deleting.remove_job(service.store, project, id, force=force)


@router.get("/jobs/{id}/outputs/{name}", response_class=Download)
def download_output(id: str, name: str, project: OwnedProject, service: TheService) -> Download:
    with service.store.database.read() as session:
        outputs = lookup.find_job(session, project, id).outputs
    return download(service.store, outputs, name)


@router.get("/callback-secret")
def get_callback_secret(project: OwnedProject, service: TheService) -> CallbackSecret:
    """What this project's callbacks are signed with."""
    with service.store.database.read() as session:
        return CallbackSecret(secret=session.get_one(Project, project).callback_secret)
