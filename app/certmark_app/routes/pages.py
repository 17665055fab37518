"""Reports, the console and /docs. The last two need no key for their files: they ask for one."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query
from fastapi.responses import FileResponse, HTMLResponse
from sqlalchemy import select
from sqlalchemy.orm import Session

from certmark_app.pages.report import (
    CONSOLE,
    CONSOLE_POLICY,
    MOST_ATTACKS,
    MOST_COMPARED,
    PAGE_POLICY,
    render_comparison,
    render_report,
)
from certmark_app.routes.dependencies import TheCaller, TheProject, TheService
from certmark_app.views import certificate_view
from certmark_core.claims.registry import certificate_kind
from certmark_core.schemas.attack import AttackResult
from certmark_core.schemas.views import CertificateView
from certmark_store import lookup
from certmark_store.tables import Job, Upload

router = APIRouter(tags=["certificates"])

_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_ASSETS = {path.name: path for path in CONSOLE.iterdir() if path.suffix in _MEDIA_TYPES}


def _headers(policy: str, cache: str) -> dict[str, str]:
    return {
        "Content-Security-Policy": f"{policy}; frame-ancestors 'self'",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",
        "Cache-Control": cache,
    }


_PAGE_HEADERS = _headers(PAGE_POLICY, "no-store")
_CONSOLE_HEADERS = _headers(CONSOLE_POLICY, "no-cache")
_DOCS_HEADERS = _headers(
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:", "no-cache"
)


def _attacks(session: Session, project: str, certificate: CertificateView) -> list[AttackResult]:
    if not (fields := certificate_kind(certificate).attacked_by):
        return []
    settings = certificate.predicate["settings"]
    results = session.scalars(
        select(Job.result)
        .filter_by(project_id=project, kind="attack", status="succeeded")
        .where(*(Job.spec[field].as_string() == settings[field] for field in fields))
        .order_by(Job.id.desc())
        .limit(MOST_ATTACKS + 1)
    )
    return [AttackResult.model_validate(result) for result in results]


@router.get("/v1/certificates/{id}/report", response_class=HTMLResponse)
def get_report(id: str, caller: TheCaller, service: TheService) -> HTMLResponse:
    """The certificate in plain words, as one page that needs no other file.

    An owner's key also gets the attacks that were run on the same model and triggers.
    """
    with service.store.database.read() as session:
        certificate = certificate_view(lookup.find_certificate(session, caller.project, id))
        attacks = _attacks(session, caller.project, certificate) if caller.is_owner else None
        model = session.get(Upload, certificate.predicate["model"]["id"])
    page = render_report(certificate, attacks, has_model=caller.is_owner and model is not None)
    return HTMLResponse(page, headers=_PAGE_HEADERS)


@router.get("/v1/certificates/{id}/comparison", response_class=HTMLResponse)
def get_comparison(
    id: str,
    project: TheProject,
    service: TheService,
    others: Annotated[tuple[str, ...], Query(alias="with", max_length=MOST_COMPARED - 1)] = (),
) -> HTMLResponse:
    """One page with the curves of this certificate and of others of its kind and norm."""
    with service.store.database.read() as session:
        found = [lookup.find_certificate(session, project, each) for each in (id, *others)]
        views = list(map(certificate_view, found))
    return HTMLResponse(render_comparison(views), headers=_PAGE_HEADERS)


@router.get("/", include_in_schema=False)
def get_console() -> FileResponse:
    return FileResponse(CONSOLE / "index.html", media_type="text/html", headers=_CONSOLE_HEADERS)


@router.get("/docs", include_in_schema=False)
def get_docs() -> FileResponse:
    return FileResponse(CONSOLE / "docs.html", media_type="text/html", headers=_DOCS_HEADERS)


@router.get("/console/{name}", include_in_schema=False)
def get_console_asset(name: str) -> FileResponse:
    if (path := _ASSETS.get(name)) is None:
        raise HTTPException(404)
    return FileResponse(path, media_type=_MEDIA_TYPES[path.suffix], headers=_CONSOLE_HEADERS)
