"""What a worker lends to one call of a job: its uploads, its seed and a place for files."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from certmark_core.certificates.commitment import trusted_commitment
from certmark_core.certificates.envelope import read_pems, read_unverified
from certmark_core.data.dataset import Dataset
from certmark_core.models.model import Model
from certmark_core.schemas.commitment import Commitment, Seal
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.spec import JobSpec
from certmark_store import public_keys
from certmark_store.blobs.files import StoredFile, prefix
from certmark_store.jobs import rejection
from certmark_store.queue import Claim
from certmark_store.rows import find_upload, standing_certificate
from certmark_store.store import Store
from certmark_store.tables import Json, Upload
from certmark_worker.readings import Readings
from certmark_worker.workroom import Workroom


@dataclass
class StoredInputs:
    store: Store
    room: Workroom
    readings: Readings
    claim: Claim
    spec: JobSpec
    folder: Path

    @property
    def seed(self) -> int:
        return self.claim.seed

    @property
    def device(self) -> torch.device:
        return torch.device(self.claim.device)

    @cached_property
    def _uploads(self) -> dict[str, Upload]:
        with self.store.database.read() as session:
            uploads = {
                field: find_upload(session, self.claim.project, referent, upload_id)
                for field, (referent, upload_id) in self.spec.references().items()
                if referent != "certificate"
            }
        for field, upload in uploads.items():
            if upload.status == "rejected":
                raise rejection(upload, field)
        return uploads

    def dataset_files(self, field: str) -> Sequence[NamedFile]:
        return self.readings.files(self._uploads[field])

    def model_source(self, field: str) -> tuple[Sequence[NamedFile], ModelOptions]:
        return self.dataset_files(field), ModelOptions(**self._uploads[field].options)

    def model_sha256(self, field: str) -> str:
        return self._uploads[field].sha256

    def model(self, field: str) -> Model:
        return self.readings.model(self._uploads[field])

    def dataset(self, field: str) -> Dataset:
        return self.readings.dataset(self._uploads[field])

    def commitment(self, field: str) -> Commitment | None:
        if (seal := self._uploads[field].seal) is None:
            return None
        with self.store.database.read() as session:
            return trusted_commitment(Seal(**seal), read_pems(public_keys.trusted(session)))

    def certificate(self, field: str) -> Json:
        with self.store.database.read() as session:
            row = standing_certificate(session, self.claim.project, getattr(self.spec, field))
        return read_unverified(row.envelope).predicate

    def keep(self, path: Path) -> str:
        under = prefix(self.claim.project, "scratch", self.claim.job)
        return self.store.blobs.put_file(under, NamedFile(path.name, path)).model_dump_json()

    def fetch(self, key: str) -> Path:
        return self.room.path(StoredFile.model_validate_json(key))

    def discard(self, keys: Sequence[str]) -> None:
        self.store.blobs.backend.remove(StoredFile.model_validate_json(key).key for key in keys)
