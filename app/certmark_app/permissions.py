"""What a pipeline's key may do and see. An owner's key may do anything within its project."""

from sqlalchemy.orm import Session

from certmark_core.claims.registry import CERTIFICATES
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.spec import JobSpec
from certmark_store.api_keys import Caller
from certmark_store.errors import ForbiddenError
from certmark_store.lookup import find_upload
from certmark_store.tables import Json, Upload, UsedAsTriggers

PIPELINE_KINDS = tuple(CERTIFICATES)

_WITHHELD = "The details may quote the data, so only an owner's key can read them."

# The errors that quote a value, a label or another error.
_QUOTING = {
    "outside_input_range": "The data lies outside the model's `input_range`.",
    "label_out_of_range": "The data has a label that is not among the model's classes.",
    "control_has_one_class": "The control data set cannot serve for these triggers.",
    "rejected_upload": "An upload that the job names was rejected: see that upload's `error`.",
}


def owners_only(caller: Caller, action: str) -> None:
    if not caller.is_owner:
        cause = f"A pipeline's key cannot {action}."
        raise ForbiddenError("forbidden", cause, "Use an owner's key.")


def require_kind(caller: Caller, kind: str) -> None:
    if kind not in PIPELINE_KINDS:
        owners_only(caller, f"submit or read `{kind}` jobs")


def _is_private(caller: Caller, upload: Upload) -> bool:
    """Whether it is data, or a property, that a pipeline did not bring itself."""
    return not caller.is_owner and upload.kind != "model" and upload.submitted_by != caller.key


def require_submittable(session: Session, caller: Caller, spec: JobSpec) -> None:
    require_kind(caller, spec.kind)
    for field, (referent, row_id) in spec.references().items():
        if caller.is_owner or referent not in ("dataset", "property"):
            continue
        upload = find_upload(session, caller.project, referent, row_id)
        if upload.error is not None and _is_private(caller, upload):
            cause = f"The upload given as `{field}` was rejected."
            raise InputError("rejected_upload", cause, _WITHHELD)
        if referent == "property":
            continue
        # With `limit` at 1, 2, 3 and so on, the results would give each trigger's figures in order.
        might_be_triggers = upload.seal is not None or upload.status == "pending"
        if field != "triggers" and might_be_triggers and _is_private(caller, upload):
            owners_only(caller, f"give a trigger set, or data that is still unread, as `{field}`")
        is_cut = any(getattr(spec, cut, None) is not None for cut in ("limit", "sample"))
        if is_cut and _is_private(caller, upload) and _served_as_triggers(session, upload):
            owners_only(caller, "set a `limit` or `sample` on data that has served as `triggers`")


def _served_as_triggers(session: Session, upload: Upload) -> bool:
    """Nothing else tells triggers with uploaded labels from other data."""
    return session.get(UsedAsTriggers, upload.id) is not None


def upload_as_seen(caller: Caller, upload: Upload, fields: Json) -> Json:
    """What a reader said about data may quote its cells and its file names."""
    if not _is_private(caller, upload):
        return fields
    error = upload.error and upload.error | {"detail": f"It was rejected. {_WITHHELD}"}
    return fields | {"error": error, "repairs": (), "warnings": ()}


def job_as_seen(caller: Caller, fields: Json) -> Json:
    """A pipeline learns from a job no more than from its certificate."""
    require_kind(caller, fields["kind"])
    if caller.is_owner:
        return fields
    result, error = fields["result"], fields["error"]
    if result is not None:
        result = CERTIFICATES[fields["kind"]].for_pipeline(result)
    if error is not None and error["code"] in _QUOTING:
        error = error | {"detail": f"{_QUOTING[error['code']]} {_WITHHELD}"}
    return fields | {"result": result, "error": error, "outputs": ()}
