"""The application, put together."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from certmark_app.api_examples import INTRODUCTION
from certmark_app.housekeeping import housekeeping
from certmark_app.middleware import Admission, RequestLog
from certmark_app.problems import MEDIA_TYPE, ProblemDocument, answer_with_problems
from certmark_app.routes import certificates, fingerprints, jobs, pages, public, uploads, usage
from certmark_app.service import Service
from certmark_core import __version__


def create_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with housekeeping(service):
            yield

    problem = {"content": {MEDIA_TYPE: {"schema": ProblemDocument.model_json_schema()}}}
    app: FastAPI = FastAPIOffline(
        title="certmark",
        summary="Signed certificates for neural networks.",
        description=INTRODUCTION,
        version=__version__,
        lifespan=lifespan,
        docs_url=None,  # `pages` serves it, with addresses that work under a proxy's prefix.
        redoc_url=None,
        responses={"4XX": problem, "5XX": problem},
    )
    app.state.service = service
    app.add_middleware(Admission, service=service)
    app.add_middleware(RequestLog)
    answer_with_problems(app)
    for routes in (uploads, jobs, certificates, fingerprints, usage, pages, public):
        app.include_router(routes.router)
    return app
