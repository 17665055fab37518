"""What a worker lends to one call of a job: its uploads, its seed and a place for files."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch

from certmark_core.certificates.commitment import trusted_commitment
from certmark_core.certificates.envelope import read_public_keys, read_unverified
from certmark_core.data.dataset import Dataset
from certmark_core.data.read import read_dataset
from certmark_core.models.model import Model
from certmark_core.models.read import read_model
from certmark_core.schemas.commitment import Commitment, Seal
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.spec import JobSpec
from certmark_store import keys
from certmark_store.blobs import Blobs, StoredFile, scratch_prefix, upload_prefix
from certmark_store.jobs import rejection
from certmark_store.queue import Claim
from certmark_store.rows import find_certificate, find_upload
from certmark_store.store import Store
from certmark_store.tables import Json, Upload

# Raise this when a cache's layout changes. Uploads are then read again from their own files.
_CACHE = "cache-1"


def read_once(
    blobs: Blobs, upload_id: str, files: Sequence[NamedFile], options: ModelOptions | DatasetOptions
) -> Path:
    """The folder with what reading the upload gave."""

    def build(folder: Path) -> None:
        if isinstance(options, ModelOptions):
            read_model(files, options).save(folder)
        else:
            read_dataset(files, options).save(folder)

    return blobs.folder(f"{upload_prefix(upload_id)}/{_CACHE}", build)


class StoredInputs:
    def __init__(self, store: Store, claim: Claim, spec: JobSpec, folder: Path) -> None:
        self.seed, self.device, self.folder = claim.seed, torch.device(claim.device), folder
        self._store, self._claim, self._references = store, claim, spec.references()

    @cached_property
    def _uploads(self) -> dict[str, Upload]:
        with self._store.database.read() as session:
            uploads = {
                field: find_upload(session, self._claim.project, referent, upload_id)
                for field, (referent, upload_id) in self._references.items()
                if referent != "certificate"
            }
        for field, upload in uploads.items():
            if upload.status == "rejected":
                raise rejection(upload, field)
        return uploads

    def dataset_files(self, field: str) -> Sequence[NamedFile]:
        return [self._store.blobs.named(StoredFile(**file)) for file in self._uploads[field].files]

    def model_source(self, field: str) -> tuple[Sequence[NamedFile], ModelOptions]:
        return self.dataset_files(field), ModelOptions(**self._uploads[field].options)

    def model_sha256(self, field: str) -> str:
        return self._uploads[field].sha256

    def model(self, field: str) -> Model:
        upload_id = self._uploads[field].id
        return Model.load(read_once(self._store.blobs, upload_id, *self.model_source(field)))

    def dataset(self, field: str) -> Dataset:
        upload = self._uploads[field]
        files, options = self.dataset_files(field), DatasetOptions(**upload.options)
        return Dataset.load(read_once(self._store.blobs, upload.id, files, options))

    def commitment(self, field: str) -> Commitment | None:
        if (seal := self._uploads[field].seal) is None:
            return None
        with self._store.database.read() as session:
            return trusted_commitment(Seal(**seal), read_public_keys(keys.trusted_pem(session)))

    def certificate(self, field: str) -> Json:
        with self._store.database.read() as session:
            row = find_certificate(session, self._claim.project, self._references[field][1])
        return read_unverified(row.envelope).predicate

    def keep(self, path: Path) -> str:
        prefix = scratch_prefix(self._claim.job)
        return self._store.blobs.put_file(prefix, NamedFile(path.name, path)).key

    def fetch(self, key: str) -> Path:
        return self._store.blobs.path(key)
