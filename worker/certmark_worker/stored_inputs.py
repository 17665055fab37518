"""Connect one call of a job to the store: its uploads and seed going in, its files coming out."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from certmark_core.certificates.envelope import read_pems, read_unverified
from certmark_core.claims.ownership.commitment import trusted_commitment
from certmark_core.data.dataset import Dataset
from certmark_core.data.properties import Property
from certmark_core.jobs.matched_data import for_job
from certmark_core.jobs.protocol import Outcome, Product
from certmark_core.jobs.read_upload import model_reading, reading_of
from certmark_core.models.model import Model
from certmark_core.models.read_model import classifier
from certmark_core.schemas.commitment import Commitment, Seal
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.spec import JobSpec
from certmark_core.schemas.views import UploadKind
from certmark_store import public_keys
from certmark_store.blobs import StoredFile, prefix
from certmark_store.jobs import Ending, NewUpload, rejection
from certmark_store.lookup import find_upload, standing_certificate
from certmark_store.queue import ClaimedShard
from certmark_store.store import Store
from certmark_store.tables import Json, Upload, new_id
from certmark_worker import endpoints
from certmark_worker.stored_fingerprints import StoredFingerprints
from certmark_worker.upload_cache import UploadCache, read_files
from certmark_worker.work_folder import WorkFolder


@dataclass
class StoredInputs:
    store: Store
    work_folder: WorkFolder
    uploads: UploadCache
    claim: ClaimedShard
    spec: JobSpec
    folder: Path

    @property
    def seed(self) -> int:
        return self.claim.seed

    @property
    def device(self) -> torch.device:
        return torch.device(self.claim.device)

    @cached_property
    def fingerprints(self) -> StoredFingerprints:
        return StoredFingerprints(self.store, self.uploads, self.claim, self._rows)

    @cached_property
    def _rows(self) -> dict[str, Upload]:
        with self.store.database.read() as session:
            uploads = {
                field: find_upload(session, self.claim.project, referent, upload_id)
                for field, (referent, upload_id) in self.spec.uploads().items()
            }
        for field, upload in uploads.items():
            if upload.status == "rejected":
                raise rejection(upload, field)
        return uploads

    def require_intact(self) -> None:
        for upload in self._rows.values():
            self.uploads.require_intact(upload)

    def dataset_files(self, field: str) -> Sequence[NamedFile]:
        return self.uploads.files(self._rows[field])

    def model_source(self, field: str) -> tuple[Sequence[NamedFile], ModelOptions]:
        return self.dataset_files(field), ModelOptions(**self._rows[field].options)

    def model_sha256(self, field: str) -> str:
        return self._rows[field].sha256

    def model(self, field: str) -> Model:
        """A job that could do with tensors alone has no need of classes."""
        model = self.any_model(field)
        return classifier(model) if self.spec.needs_graph else model

    def any_model(self, field: str) -> Model:
        return self.uploads.model(self._rows[field])

    def property_of(self, field: str) -> Property:
        return self.uploads.property_of(self._rows[field])

    def dataset(self, field: str) -> Dataset:
        return for_job(self.uploads.dataset(self._rows[field]), self.spec, field, self)

    def commitment(self, field: str) -> Commitment | None:
        if (seal := self._rows[field].seal) is None:
            return None
        return trusted_commitment(Seal(**seal), self.trusted_keys())

    def trusted_keys(self) -> Sequence[Ed25519PublicKey]:
        with self.store.database.read() as session:
            return read_pems(public_keys.trusted(session))

    def request(self, url: str, body: bytes | None = None) -> bytes:
        return endpoints.request(self.store.settings, url, body)

    def certificate(self, field: str) -> Json:
        with self.store.database.read() as session:
            row = standing_certificate(session, self.claim.project, getattr(self.spec, field))
        return read_unverified(row.envelope).predicate

    def keep(self, path: Path, *, is_final: bool = False) -> str:
        under = prefix(self.claim.project, "scratch", self.claim.job)
        put = self.store.blobs.adopt if is_final else self.store.blobs.put_file
        stored = put(under, NamedFile(path.name, path))
        self.work_folder.note_written(stored)
        return stored.model_dump_json()

    def fetch(self, key: str) -> Path:
        return self.work_folder.path(StoredFile.model_validate_json(key))

    def discard(self, keys: Sequence[str]) -> None:
        self.store.blobs.backend.remove(StoredFile.model_validate_json(key).key for key in keys)

    def store_ending(self, outcome: Outcome) -> Ending:
        under = prefix(self.claim.project, "jobs", self.claim.job)
        return Ending(
            result=outcome.result.model_dump(mode="json"),
            draft=outcome.draft,
            products={field: self._store(product) for field, product in outcome.products.items()},
            outputs=[self.store.blobs.put_file(under, file) for file in outcome.outputs],
        )

    def _store(self, product: Product) -> NewUpload:
        """Read back like any upload, so later jobs use exactly what the user can download."""
        kind: UploadKind = "model" if isinstance(product.options, ModelOptions) else "dataset"
        upload_id, (files, options) = new_id(kind), (product.files, product.options)
        under = prefix(self.claim.project, "uploads", upload_id)
        read: Model | Dataset | None
        if isinstance(options, ModelOptions):
            reading, read = model_reading(files, options, lambda: read_files(files, options))
        else:
            reading = reading_of(read := read_files(files, options), files)
        cache = None if read is None else self.uploads.store_cache(under, read)
        return NewUpload(
            id=upload_id,
            kind=kind,
            name=product.name,
            files=tuple(self._put(under, file) for file in files),
            options=options.model_dump(mode="json"),
            reading=reading.model_dump(mode="json"),
            cache=cache,
        )

    def _put(self, under: str, file: NamedFile) -> StoredFile:
        if stored := self.work_folder.blob_at(file.path):
            return self.store.blobs.adopt(under, file, stored.sha256)
        return self.store.blobs.put_file(under, file)
