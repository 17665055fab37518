"""Rows in their short form. Each is cut from the caller's full view, and so shows no more."""

from certmark_app.views import Views, certificate_view
from certmark_core.schemas.summaries import (
    CertificateSummary,
    DatasetSummary,
    JobSummary,
    ModelSummary,
    PropertySummary,
)
from certmark_core.schemas.views import UploadView
from certmark_store.tables import Certificate, Job, Json, Upload


def _with_files(view: UploadView) -> Json:
    return dict(view) | {"file": view.files[0].name, "size": sum(file.size for file in view.files)}


def model(views: Views, row: Upload) -> ModelSummary:
    return ModelSummary.model_validate(_with_files(views.model(row)), extra="ignore")


def dataset(views: Views, row: Upload) -> DatasetSummary:
    return DatasetSummary.model_validate(_with_files(views.dataset(row)), extra="ignore")


def property_(views: Views, row: Upload) -> PropertySummary:
    return PropertySummary.model_validate(_with_files(views.property_(row)), extra="ignore")


def job(views: Views, row: Job) -> JobSummary:
    fields = dict(views.job(row, with_result=False)) | {"model": row.spec.get("model")}
    return JobSummary.model_validate(fields, extra="ignore")


def certificate(_: Views, row: Certificate) -> CertificateSummary:
    view = certificate_view(row)
    signed = view.predicate
    fields = dict(view) | {name: signed.get(name) for name in ("method", "norm", "labels")}
    fields |= {"name": signed["model"]["name"], "file": view.subject[0].name}
    fields["kind"] = signed["settings"]["kind"]
    return CertificateSummary.model_validate(fields, extra="ignore")
