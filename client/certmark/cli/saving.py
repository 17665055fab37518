"""Write what a job made to the user's disk."""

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
from certmark_core.schemas.files import file_sha256
from certmark_core.schemas.views import DatasetView, JobView, ModelView

OUT_HELP = "Save what it made: into this folder, or as this file with any others beside it."


@dataclass(frozen=True)
class Saveable:
    """With a `sha256`, it never replaces another file: that could be a model or a secret."""

    name: str
    write: Callable[[Path], object]
    sha256: str | None = None


def of_upload(client: Client, upload: ModelView | DatasetView) -> Iterator[Saveable]:
    for file in upload.files:
        yield Saveable(file.name, partial(client.download, upload, file=file.name), file.sha256)


def of_certificate(client: Client, certificate_id: str) -> Iterator[Saveable]:
    yield Saveable(
        "certificate.json", lambda path: path.write_bytes(client.envelope(certificate_id))
    )


def of_job(client: Client, job: JobView[Any]) -> Iterator[Saveable]:
    """The main thing comes first."""
    if job.certificate is not None:
        yield from of_certificate(client, job.certificate)
    result = dict(job.result) if isinstance(job.result, BaseModel) else job.result or {}
    for field, find in (("model", client.model), ("dataset", client.dataset)):
        if isinstance(result.get(field), str) and kind_of_id(result[field]):
            yield from of_upload(client, find(result[field]))
    for file in job.outputs:
        yield Saveable(file.name, partial(client.download_output, job.id, file.name), file.sha256)


def _plain_name(name: str) -> str:
    """A file's name came from a user, and must not choose the folder."""
    return re.split(r"[/\\:]", name)[-1].lstrip(".") or "file"


def save(items: list[Saveable], out: Path, source_id: str) -> list[Path]:
    is_file = bool(out.suffix) and not out.is_dir()
    folder = out.parent if is_file else out
    targets = [folder / _plain_name(item.name) for item in items]
    if is_file and targets:
        targets[0] = out
    for item, target in zip(items, targets, strict=True):
        if item.sha256 and target.exists() and file_sha256(target) != item.sha256:
            raise click.UsageError(
                f"{target} exists, and was left as it is. The result is kept by the service: "
                f"`certmark download {source_id} --out ANOTHER_FOLDER` saves it."
            )
    folder.mkdir(parents=True, exist_ok=True)
    for item, target in zip(items, targets, strict=True):
        item.write(target)
    return targets
