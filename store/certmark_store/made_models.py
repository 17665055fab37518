"""The models that jobs made: their names, and the options that their files are to be read with.

Such a file is recognised by its digest, within its project, for as long as the made model is kept.
Options are part of a model's identity, and a gate compares them with its policy. So an upload that
can be read as it was sent is read so, and a warning names what differs. Only one that would be
refused for want of an `architecture` takes the made model's options.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from sqlalchemy import select
from sqlalchemy.orm import Session

from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import Problem
from certmark_core.schemas.files import base_name, joint_sha256
from certmark_core.schemas.folders import holds_weights, is_folder
from certmark_core.schemas.jobs import parse_spec
from certmark_core.schemas.models import NO_GRAPH, ModelOptions
from certmark_store.blobs import StoredFile
from certmark_store.tables import Job, Json, Upload

# Whatever a user sends has the key that submitted it.
IS_MADE = (Upload.kind == "model") & Upload.submitted_by.is_(None)

# Left out, these give other answers and no refusal.
_CHANGE_ANSWERS = ("mean", "std", "activation", "output")
_FOUND = ("architecture", "activation", "input_shape")
_MOST_READINGS_SHOWN, _MOST_VALUES_SHOWN, _MOST_STEM = 3, 6, 40


def new_name(session: Session, job: Job, files: Sequence[StoredFile]) -> str:
    """The file's stem, what was done to it, and the end of the job's id: `plain-prune-3fa9c1`."""
    main = next((file for file in files if holds_weights(file.name)), files[0])
    stem = PurePosixPath(base_name(main.name)).stem
    typeable = "-".join(re.findall(r"\w+", stem[:_MOST_STEM], re.ASCII)) or "model"
    start = f"{typeable}-{job.spec.get('attack', job.kind).replace('_', '-')}"
    name = f"{start}-{job.id[-6:]}"
    is_taken = session.scalar(select(Upload.id).filter_by(project_id=job.project_id, name=name))
    return f"{start}-{job.id[-12:]}" if is_taken else name


def _made(session: Session, project: str, sha256: str) -> list[Upload]:
    """Newest first. One that was made as tensors alone says nothing of how to read them."""
    alike = select(Upload).filter_by(project_id=project, sha256=sha256).where(IS_MADE)
    found = session.scalars(alike.order_by(Upload.id.desc()))
    return [made for made in found if _has_graph(made)]


def _has_graph(upload: Upload) -> bool:
    return (upload.info or upload.options).get("architecture") != NO_GRAPH


def remembered_options(
    session: Session, project: str, files: Sequence[StoredFile], sent: Json
) -> Json | None:
    """For made weights that came with no `architecture`: the options sent, and the rest as made.

    None for any other file, and where made models of these bytes disagree about the rest.
    """
    if sent.get("architecture") is not None or is_folder(file.name for file in files):
        return None
    # Clients send the default `input_range` when none was chosen.
    defaults = ModelOptions().model_dump(mode="json")
    chosen = {field: value for field, value in sent.items() if value != defaults.get(field)}
    readings = [
        ModelOptions(**made.options | chosen).model_dump(mode="json")
        for made in _made(session, project, joint_sha256([file.sha256 for file in files]))
        if made.options.get("architecture") and (made.info or {}).get("architecture")
    ]
    return readings[0] if readings and all(each == readings[0] for each in readings) else None


@dataclass(frozen=True)
class OtherReading:
    """An upload of a made model's files that is read otherwise than that model.

    `is_oversight` if an option that changes the model's answers was left out, and not replaced.
    """

    message: str
    is_oversight: bool

    @property
    def notice(self) -> Notice:
        return Notice(code="other_reading", message=self.message)

    @property
    def in_place_of_fail(self) -> Problem:
        return Problem(
            code="options_left_out",
            detail=f"It did not pass, and no `fail` was signed. {self.message} To certify another "
            "reading on purpose, give each of these options: `mean` 0 and `std` 1 change nothing.",
        )


def other_reading(session: Session, upload: Upload) -> OtherReading | None:
    """None unless a job made these files, and no model made of them is read as `upload` is."""
    if upload.kind != "model" or not _has_graph(upload):
        return None
    made = _made(session, upload.project_id, upload.sha256)
    differences = [_differences(each, upload) for each in made]
    if not (made and all(differences)):
        return None
    # Of the models that are read alike, the newest stands for all.
    names: dict[str, str] = {}
    for each, found in zip(made, differences, strict=True):
        names.setdefault(_in_words(found), each.name or each.id)
    listed = [f"`{name}`, which is read with {how}" for how, name in names.items()]
    return OtherReading(
        f"A job of this project made this file as {'; and as '.join(listed[:_MOST_READINGS_SHOWN])}"
        ". With other options, as here, it is another model. Give the same options, or that model "
        "in place of the file.",
        is_oversight=all(_leaves_out(upload, found) for found in differences),
    )


def warn(session: Session, upload: Upload) -> None:
    """Put any other reading first among the warnings of an upload that has just been read."""
    if upload.info and (other := other_reading(session, upload)):
        warnings = [other.notice.model_dump(), *upload.info.get("warnings", ())]
        upload.info = upload.info | {"warnings": warnings}


def other_reading_in(session: Session, job: Job) -> OtherReading | None:
    """That of the model which a user's job runs, if it runs one."""
    if job.reads or not job.spec.get("model") or not parse_spec(job.spec).needs_graph:
        return None
    return other_reading(session, session.get_one(Upload, job.spec["model"]))


def _differences(made: Upload, upload: Upload) -> Json:
    """The made model's value of each option in which the two differ."""
    theirs, ours = dict(made.options), dict(upload.options)
    if made.info and upload.info:
        # Once both are read, leaving out what a default or the file supplies is no difference.
        for options, info in ((theirs, made.info), (ours, upload.info)):
            options |= {field: info.get(field) for field in _FOUND}
        if ours["architecture"] == "mlp":
            ours["input_shape"] = theirs["input_shape"]  # It flattens its input.
        if None in (theirs.get("checkpoint_key"), ours.get("checkpoint_key")):
            theirs["checkpoint_key"] = ours["checkpoint_key"] = None
    return {f: theirs.get(f) for f in ModelOptions.model_fields if theirs.get(f) != ours.get(f)}


def _leaves_out(upload: Upload, fields: Iterable[str]) -> bool:
    return any(field in _CHANGE_ANSWERS and upload.options.get(field) is None for field in fields)


def _in_words(options: Json) -> str:
    def worded(field: str, value: object) -> str:
        if value is None:
            return f"no `{field}`"
        if not isinstance(value, list):
            return f"`{field}` {value}"
        if len(value) > _MOST_VALUES_SHOWN:
            return f"its own `{field}` of {len(value):,} values"
        return f"`{field}` {','.join(str(each).removesuffix('.0') for each in value)}"

    return " and ".join(worded(*option) for option in options.items())
