"""Submitting, polling and cancelling jobs."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Header, Query, Response
from fastapi.responses import FileResponse

from certmark_app.routes.common import DEFAULT_LIMIT, Cursor, Limit, download
from certmark_app.service import Project, TheService
from certmark_app.views import job_view
from certmark_app.waiting import Wait
from certmark_core.schemas.base import Name
from certmark_core.schemas.jobs import AnyJobSpec
from certmark_core.schemas.views import JobStatus, JobView, Page
from certmark_store import jobs, rows
from certmark_store.tables import Job

AnyJob = JobView[dict[str, Any]]

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])


@router.post("", status_code=202)
def submit_job(
    spec: Annotated[AnyJobSpec, Body(discriminator="kind")],
    project: Project,
    service: TheService,
    response: Response,
    idempotency_key: Annotated[Name | None, Header()] = None,
) -> AnyJob:
    """Queue a job. It may name uploads that are still pending."""
    with service.store.database.write() as session:
        view = job_view(jobs.submit(session, project, spec, idempotency_key))
    service.has_new_work.set()
    response.headers["Location"] = f"{router.prefix}/{view.id}"
    return view


@router.get("")
def list_jobs(
    project: Project,
    service: TheService,
    status: JobStatus | None = None,
    kind: Annotated[Name | None, Query()] = None,
    cursor: Cursor = None,
    limit: Limit = DEFAULT_LIMIT,
) -> Page[AnyJob]:
    where = [Job.reads.is_(None), *([Job.kind == kind] if kind else [])]
    if status is not None:
        where.append(Job.status.in_((status, "signing") if status == "running" else (status,)))
    with service.store.database.read() as session:
        found, following = rows.page(session, Job, project, cursor, limit, *where)
        return Page(items=tuple(map(job_view, found)), next=following)


@router.get("/{id}")
async def get_job(id: str, project: Project, service: TheService, wait: Wait = 0) -> AnyJob:
    def read() -> AnyJob:
        with service.store.database.read() as session:
            return job_view(rows.find_job(session, project, id))

    return await service.watcher.settled(read, wait)


@router.post("/{id}/cancel")
def cancel_job(id: str, project: Project, service: TheService) -> AnyJob:
    """Stop a job. One that has already ended stays as it is."""
    with service.store.database.write() as session:
        job = rows.find_job(session, project, id, lock=True)
        jobs.cancel(session, job)
        return job_view(job)


@router.get("/{id}/outputs/{name}", response_class=FileResponse)
def download_output(id: str, name: str, project: Project, service: TheService) -> FileResponse:
    with service.store.database.read() as session:
        return download(service.store.blobs, rows.find_job(session, project, id).outputs, name)
