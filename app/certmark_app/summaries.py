"""Rows in their short form. Each is cut from the caller's full view, and so shows no more."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from certmark_app.outcomes import outcome
from certmark_app.views import Views, certificate_view
from certmark_core.schemas.jobs import SPECS
from certmark_core.schemas.summaries import (
    CertificateSummary,
    DatasetSummary,
    JobSummary,
    ModelSummary,
    PropertySummary,
)
from certmark_core.schemas.views import UploadView
from certmark_store.tables import Certificate, Job, Json, Upload

_MOST_LISTED = 4


def _with_files(view: UploadView) -> Json:
    return dict(view) | {"file": view.files[0].name, "size": sum(file.size for file in view.files)}


def model(views: Views, row: Upload) -> ModelSummary:
    fields = _with_files(views.model(row)) | {"recipient": views.recipients.get(row.id)}
    return ModelSummary.model_validate(fields, extra="ignore")


def dataset(views: Views, row: Upload) -> DatasetSummary:
    return DatasetSummary.model_validate(_with_files(views.dataset(row)), extra="ignore")


def property_(views: Views, row: Upload) -> PropertySummary:
    return PropertySummary.model_validate(_with_files(views.property_(row)), extra="ignore")


@cache
def _defaults(kind: str) -> Json:
    """A newer API on the same database may have taken a kind that this one lacks."""
    return SPECS[kind].model_construct(kind=kind).model_dump(mode="json") if kind in SPECS else {}


def _in_short(value: object) -> str:
    if isinstance(value, list | dict):
        is_short = isinstance(value, list) and len(value) <= _MOST_LISTED
        return ", ".join(map(_in_short, value)) if is_short else f"({len(value):,} values)"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _chosen(settings: Mapping[str, Any], uploads: Mapping[str, str]) -> dict[str, str]:
    defaults = _defaults(settings["kind"])
    flat = {**settings, **{f"require.{k}": v for k, v in (settings.get("require") or {}).items()}}
    return {
        name: _in_short(value)
        for name, value in flat.items()
        if value not in (None, defaults.get(name)) and name not in (*uploads, "kind", "require")
    }


def job(views: Views, row: Job) -> JobSummary:
    view, names = views.job(row, with_result=False), {}
    for field, referent in (SPECS[row.kind].refers if row.kind in SPECS else {}).items():
        if (upload_id := row.spec.get(field)) and referent not in ("certificate", "fingerprint"):
            upload = views.session.get(Upload, upload_id)
            names[field] = (upload.name or upload.files[0]["name"]) if upload else "(deleted)"
    fields = dict(view) | {
        "model": row.spec.get("model"),
        "names": names,
        "recipient": views.recipients.get(row.spec.get("model") or ""),
        "chosen": _chosen(row.spec, names),
        "is_own": row.submitted_by == views.caller.key,
        "files": [file.name for file in view.outputs],
    }
    if row.certificate_id is not None:
        fields["finding"] = views.standing_of(row.certificate_id)
        if triggers := views.session.get(Upload, row.spec.get("triggers") or ""):
            fields["labels"] = views.dataset(triggers).labels
    elif row.status == "succeeded" and views.caller.is_owner:
        fields |= outcome(row.kind, row.result or {})
    return JobSummary.model_validate(fields, extra="ignore")


def certificate(views: Views, row: Certificate) -> CertificateSummary:
    view = certificate_view(row)
    signed = view.predicate
    names = {
        field: record["name"] or record["files"][0]["name"]
        for field, record in {"model": signed["model"], **signed["datasets"]}.items()
    }
    fields = dict(view) | {name: signed.get(name) for name in ("method", "norm", "labels")}
    fields |= {"name": signed["model"]["name"], "file": view.subject[0].name, "names": names}
    fields |= {"kind": signed["settings"]["kind"], "chosen": _chosen(signed["settings"], names)}
    fields["recipient"] = views.recipients.get(signed["model"]["id"])
    return CertificateSummary.model_validate(fields, extra="ignore")
