"""Models, data sets and properties. The collections differ only in their options and their view."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, TypeVar

from fastapi import APIRouter, Depends, File, Query, Response, UploadFile
from pydantic import Field, TypeAdapter, field_validator

from certmark_app import summaries
from certmark_app.long_polls import Wait
from certmark_app.routes.dependencies import (
    Download,
    OwnedProject,
    Sha256,
    TheCaller,
    TheService,
    download,
)
from certmark_app.routes.listing import Listing, ThePaging
from certmark_app.service import Service
from certmark_app.views import Views, viewing
from certmark_core.schemas.base import Name, Schema
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.properties import PropertyOptions
from certmark_core.schemas.summaries import (
    DatasetSummary,
    ModelSummary,
    PropertySummary,
    UploadSummary,
)
from certmark_core.schemas.typed_lists import split_names
from certmark_core.schemas.views import (
    COLLECTIONS,
    DatasetView,
    ModelView,
    Page,
    PropertyView,
    UploadKind,
    UploadStatus,
    UploadView,
)
from certmark_store import lookup, searching, uploads
from certmark_store.api_keys import Caller
from certmark_store.store import require_marker
from certmark_store.tables import Upload

View = TypeVar("View", bound=UploadView)

MAX_FILES = 1000

router = APIRouter(prefix="/v1")

_NAMES = TypeAdapter(list[Name])


class _Files(Schema):
    file: list[UploadFile] = Field(min_length=1, max_length=MAX_FILES)
    name: Name | None = None

    @field_validator("file")
    @classmethod
    def _have_distinct_names(cls, files: list[UploadFile]) -> list[UploadFile]:
        if len(set(_NAMES.validate_python([file.filename for file in files]))) < len(files):
            raise ValueError("two files have the same name")
        return files


class ModelForm(ModelOptions, _Files):
    @field_validator("feature_names", mode="before")
    @classmethod
    def _as_one_row(cls, occurrences: list[str] | None) -> object:
        """Each occurrence of the field is a row of CSV, and together they are one list."""
        return split_names(",".join(occurrences)) if occurrences else None


class DatasetForm(DatasetOptions, _Files):
    pass


class PropertyForm(_Files):
    pass


def _add(
    service: Service, caller: Caller, kind: UploadKind, form: _Files, options: type[Schema]
) -> Upload:
    chosen = options(**{name: getattr(form, name) for name in options.model_fields})
    streams = [(str(file.filename), file.file) for file in form.file]
    require_marker(service.store)
    upload = uploads.add(service.store, caller, kind, form.name, streams, chosen)
    service.has_new_work.set()
    return upload


@router.post("/models", status_code=201, tags=["models"])
def upload_model(
    form: Annotated[ModelForm, File()], caller: TheCaller, service: TheService
) -> ModelView:
    """Store a model's files. It is `pending` until a worker has read them."""
    upload = _add(service, caller, "model", form, ModelOptions)
    with viewing(service, caller) as views:
        return views.model(upload)


@router.post("/datasets", status_code=201, tags=["datasets"])
def upload_dataset(
    form: Annotated[DatasetForm, File()], caller: TheCaller, service: TheService
) -> DatasetView:
    """Store a data set's files. It is `pending` until a worker has read them."""
    upload = _add(service, caller, "dataset", form, DatasetOptions)
    with viewing(service, caller) as views:
        return views.dataset(upload)


@router.post("/properties", status_code=201, tags=["properties"])
def upload_property(
    form: Annotated[PropertyForm, File()], caller: TheCaller, service: TheService
) -> PropertyView:
    """Store a VNN-LIB file, which may be gzipped. It is `pending` until a worker has read it."""
    upload = _add(service, caller, "property", form, PropertyOptions)
    with viewing(service, caller) as views:
        return views.property_(upload)


def _collection(
    kind: UploadKind,
    schema: type[View],
    view: Callable[[Views, Upload], View],
    short: type[UploadSummary],
    summary: Callable[[Views, Upload], UploadSummary],
) -> None:
    plural = COLLECTIONS[kind]
    routes = APIRouter(prefix=f"/{plural}", tags=[plural])

    async def asked(
        caller: TheCaller,
        service: TheService,
        paging: ThePaging,
        name: Annotated[Name | None, Query()] = None,
        sha256: Sha256 = None,
        status: UploadStatus | None = None,
    ) -> Listing[Upload]:
        where = [Upload.kind == kind]
        where += [Upload.status == status] if status else []
        where += [Upload.name == name] if name else []
        where += [Upload.sha256 == sha256.lower()] if sha256 else []
        return Listing(service, caller, Upload, paging, where, partial(searching.upload, caller))

    @routes.get("", name=f"list_{plural}", response_model=Page[schema])  # type: ignore[valid-type]
    def list_(listing: Annotated[Listing[Upload], Depends(asked)]) -> Response:
        return listing.page(view)

    @router.get(
        f"/summaries/{plural}",
        name=f"summarise_{plural}",
        tags=routes.tags,
        response_model=Page[short],  # type: ignore[valid-type]
    )
    def summarise(listing: Annotated[Listing[Upload], Depends(asked)]) -> Response:
        """The same list without each one's files, options and the names in it."""
        return listing.page(summary)

    @routes.get("/{id}", name=f"get_{kind}", response_model=schema)
    async def get(id: str, caller: TheCaller, service: TheService, wait: Wait = 0) -> UploadView:
        def read() -> View:
            with viewing(service, caller) as views:
                return view(views, lookup.find_upload(views.session, caller.project, kind, id))

        return await service.long_polls.settled(read, wait)

    @routes.get("/{id}/content", name=f"download_{kind}", response_class=Download)
    def content(
        id: str, project: OwnedProject, service: TheService, file: str | None = None
    ) -> Download:
        """The bytes as they were uploaded: the first file, or the one named."""
        with service.store.database.read() as session:
            files = lookup.find_upload(session, project, kind, id).files
        return download(service.store, files, file)

    @routes.delete("/{id}", name=f"delete_{kind}", status_code=204)
    def delete(id: str, project: OwnedProject, service: TheService, force: bool = False) -> None:
        """Refused with 409, unless forced, while a certificate or an unfinished job uses it."""
        uploads.remove(service.store, project, kind, id, force=force)

    router.include_router(routes)


_collection("model", ModelView, Views.model, ModelSummary, summaries.model)
_collection("dataset", DatasetView, Views.dataset, DatasetSummary, summaries.dataset)
_collection("property", PropertyView, Views.property_, PropertySummary, summaries.property_)
