"""A policy's data sets: finding them on the service, and knowing them in a certificate."""

import time
from dataclasses import dataclass
from pathlib import Path

from certmark.client import Client
from certmark.errors import UploadRejectedError
from certmark.gating.schema import DataSource
from certmark.gating.submitting import first_copy
from certmark.local_files import dataset_files
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import file_sha256, joint_sha256
from certmark_core.schemas.statement import UploadRecord
from certmark_core.schemas.views import DatasetView

_POLL_SECONDS = 0.5


def _paths(source: DataSource, folder: Path) -> list[Path]:
    paths = [folder / Path(path).expanduser() for path in source.path]
    if missing := next((path for path in paths if not path.exists()), None):
        raise InputError(
            "no_data",
            f"The policy's data set {missing} does not exist. Paths start at the policy's folder.",
            'For an upload of that name, write `{ name = "…" }`. To check certificates without '
            'the file, write `{ path = "…", sha256 = "…" }`.',
        )
    return paths


@dataclass(frozen=True)
class Wanted:
    """What a record of a data set must show. `files` gives the digests by name, if known."""

    source: DataSource
    sha256: str | None
    files: dict[str, str]

    @classmethod
    def of(cls, source: DataSource, folder: Path) -> "Wanted":
        if source.sha256 or not source.path:
            return cls(source, source.sha256, {})
        with dataset_files(_paths(source, folder)) as files:
            digests = [(file.name, file_sha256(file.path)) for file in files]
        return cls(source, joint_sha256([digest for _, digest in digests]), dict(digests))

    @property
    def is_only_a_name(self) -> bool:
        return self.sha256 is None and self.source.id is None

    def mismatch(self, record: UploadRecord) -> str | None:
        source = self.source
        if source.id not in (None, record.id) or source.name not in (None, record.name):
            return f"is {record.name or record.id!r}, not {str(source)!r}"
        if self.sha256 is None:
            return None
        if record.sha256 != self.sha256:
            return f"has the SHA-256 {record.sha256}, not {self.sha256}"
        # Among several files, the names say which part each plays.
        if len(self.files) > 1 and self.files != {f.name: f.sha256 for f in record.files}:
            return "has its files under other names"
        if DatasetOptions.model_validate(record.read_as) != source.options:
            return "was read with other options"
        return None


def find(client: Client, wanted: Wanted, folder: Path) -> DatasetView:
    """The upload that a policy means. A path is uploaded, unless the service has it already."""
    source = wanted.source
    if source.path:
        found = client.upload_dataset(_paths(source, folder), source.options)
        found = first_copy(found, client.datasets(sha256=found.sha256))
    elif source.id:
        found = client.dataset(source.id)
    elif named := next(client.datasets(name=source.name), None):
        found = named
    else:
        raise InputError(
            "not_found",
            f"The policy's data set {source.name!r} is neither beside it nor on the service.",
            "See `certmark list datasets`, with the CERTMARK_URL and the key that the gate uses.",
        )
    while found.status == "pending":
        time.sleep(_POLL_SECONDS)
        found = client.dataset(found.id)
    if found.error is not None:
        raise UploadRejectedError(found.error.code, f"{source}: {found.error.detail}")
    record = UploadRecord.model_validate(
        dict(found) | {"read_as": found.options.model_dump()}, extra="ignore"
    )
    if mismatch := wanted.mismatch(record):
        cause = f"The data set {str(source)!r} {mismatch}."
        raise InputError("wrong_data", cause, "Restore the data set, or correct the policy.")
    return found
