"""Write what a job made to the user's disk."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click
from pydantic import BaseModel

from certmark.cli.references import kind_of_id
from certmark.client import Client
from certmark.systems import identity, storable
from certmark_core.schemas.files import file_sha256
from certmark_core.schemas.folders import is_folder
from certmark_core.schemas.ownership import EVIDENCE_FILE
from certmark_core.schemas.scores import MARK_FILE
from certmark_core.schemas.triggers import TRIGGERS_FILE
from certmark_core.schemas.views import JobView, ModelView, UploadView

OUT_HELP = "Save what it made: into this folder, or as this file with any others beside it."


@dataclass(frozen=True)
class Saveable:
    """With a `sha256`, it never replaces another file: that could be a model or a secret.

    A companion is named after the main file: `a.json` gets `a.report.html`, so that several
    certificates in one folder each keep their own. Only the files of a model's folder `may_nest`.
    """

    name: str
    write: Callable[[Path], object]
    sha256: str | None = None
    is_companion: bool = False
    may_nest: bool = False


def of_upload(client: Client, upload: UploadView) -> Iterator[Saveable]:
    may_nest = isinstance(upload, ModelView) and is_folder(file.name for file in upload.files)
    for file in upload.files:
        write = partial(client.download, upload, file=file.name)
        yield Saveable(file.name, write, file.sha256, may_nest=may_nest)


def of_certificate(client: Client, certificate_id: str) -> Iterator[Saveable]:
    yield Saveable(
        "certificate.json", lambda path: path.write_bytes(client.envelope(certificate_id))
    )
    yield Saveable(
        "report.html",
        lambda path: path.write_bytes(client.report(certificate_id)),
        is_companion=True,
    )


def of_job(client: Client, job: JobView[Any]) -> Iterator[Saveable]:
    """The main thing comes first."""
    if job.certificate is not None:
        yield from of_certificate(client, job.certificate)
    result = dict(job.result) if isinstance(job.result, BaseModel) else job.result or {}
    for field, find in (
        ("model", client.model),
        ("dataset", client.dataset),
        ("mark", client.dataset),
    ):
        if isinstance(result.get(field), str) and kind_of_id(result[field]):
            yield from of_upload(client, find(result[field]))
    for file in job.outputs:
        yield Saveable(file.name, partial(client.download_output, job.id, file.name), file.sha256)


def _plain_name(item: Saveable) -> str:
    """A file's name came from a user, and must not lead out of the folder or to a device."""
    if item.may_nest and re.fullmatch(r"(\w[\w .-]*/)+\w[\w .-]*", item.name):
        return "/".join(map(storable, item.name.split("/")))
    return storable(re.split(r"[/\\:]", item.name)[-1].lstrip(".") or "file")


def _targets(items: list[Saveable], out: str) -> list[Path]:
    path, names = Path(out).expanduser(), list(map(_plain_name, items))
    is_directory = not path.suffix or path.is_dir() or out.endswith(("/", os.sep))
    main = path / names[0] if is_directory else path
    others = zip(items[1:], names[1:], strict=True)
    beside = (f"{main.stem}.{name}" if item.is_companion else name for item, name in others)
    return [main, *(main.parent / name for name in beside)]


def _obstacle(items: list[Saveable], targets: list[Path]) -> str | None:
    # A name that misleads could get a secret shared, such as a trigger set called queries.zip.
    suffixes = {Path(name).suffix.lower() for name in (items[0].name, _plain_name(items[0]))}
    if targets[0].suffix.lower() not in suffixes:
        return f"{targets[0]} has the wrong suffix for {items[0].name}."
    if len(set(map(identity, targets))) < len(targets):
        return "Two of its files would get the same name."
    for item, target in zip(items, targets, strict=True):
        if item.sha256 and target.exists() and file_sha256(target) != item.sha256:
            return f"{target} exists, and was left as it is."
    return None


def save(items: list[Saveable], out: str, source_id: str) -> list[Path]:
    if not items:
        raise click.UsageError(f"{source_id} has no file or certificate, so {out} was not written.")
    targets = _targets(items, out)
    if obstacle := _obstacle(items, targets):
        raise click.UsageError(
            f"{obstacle} The service keeps the result: "
            f"`certmark download {source_id} --out FOLDER` saves it."
        )
    for item, target in zip(items, targets, strict=True):
        target.parent.mkdir(parents=True, exist_ok=True)
        item.write(target)
        if item.name in (TRIGGERS_FILE, MARK_FILE, EVIDENCE_FILE):
            target.chmod(0o600)
    return targets
