"""Uploads as models and data sets. Each is read once, and what that gave is stored beside it."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from cachetools import LRUCache
from sqlalchemy import select

import certmark_core
from certmark_core.data.dataset import Dataset
from certmark_core.data.properties import Property
from certmark_core.data.read_dataset import read_dataset
from certmark_core.data.vnnlib import read_property
from certmark_core.models.model import Model
from certmark_core.models.read_model import read_model
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions
from certmark_store import uploads
from certmark_store.blobs import DamagedBlobError, StoredFile, prefix
from certmark_store.store import Store
from certmark_store.tables import Json, Upload
from certmark_worker.work_folder import WorkFolder

Read = TypeVar("Read", Model, Dataset)

# The core's folders whose code decides what a reading gives, and how it is stored.
_READERS: dict[type, tuple[str, ...]] = {
    Dataset: ("schemas", "data"),
    Model: ("schemas", "data", "graph", "models"),
}

# Counted for each model beside its tensors, so that tiny ones cannot pile up without end.
_OVERHEAD_BYTES = 1 << 20
_RECENT_PROPERTIES = 2


@cache
def _source_digest(folders: tuple[str, ...]) -> str:
    """A cache's version. After any change to a reader, uploads are read again from their files."""
    core = Path(certmark_core.__file__).parent
    sources = sorted(path for name in folders for path in (core / name).rglob("*.py"))
    return hashlib.sha256(b"\0".join(map(Path.read_bytes, sources))).hexdigest()


def _bytes(model: Model) -> int:
    return _OVERHEAD_BYTES + sum(tensor.nbytes for tensor in model.graph.tensors.values())


def _changes(model: Model) -> int:
    """PyTorch counts each tensor's changes in place."""
    return sum(tensor._version for tensor in model.graph.tensors.values())


def read_files(files: Sequence[NamedFile], options: ModelOptions | DatasetOptions) -> Any:
    if isinstance(options, ModelOptions):
        return read_model(files, options, as_classifier=False)
    return read_dataset(files, options)


class UploadCache:
    def __init__(self, store: Store, work_folder: WorkFolder, most_bytes: int) -> None:
        self._store, self._work_folder = store, work_folder
        self._recent: LRUCache[str, tuple[Model, int]] = LRUCache(
            most_bytes, getsizeof=lambda entry: _bytes(entry[0])
        )
        self._properties: LRUCache[str, Property] = LRUCache(_RECENT_PROPERTIES)

    def drop_deleted(self) -> None:
        if cached := {*self._recent, *self._properties}:
            with self._store.database.read() as session:
                kept = set(session.scalars(select(Upload.id).where(Upload.id.in_(cached))))
            for upload_id in cached - kept:
                self._recent.pop(upload_id, None)
                self._properties.pop(upload_id, None)

    def require_intact(self, upload: Upload) -> None:
        """A cached reading must not outlast the files that a certificate names."""
        for file in upload.files:
            self._work_folder.require_intact(StoredFile.model_validate(file))

    def files(self, upload: Upload) -> list[NamedFile]:
        stored = map(StoredFile.model_validate, upload.files)
        return [NamedFile(file.name, self._work_folder.path(file)) for file in stored]

    def model(self, upload: Upload) -> Model:
        """A recent model comes from memory, unless some job has changed its tensors."""
        model, changes = self._recent.get(upload.id, (None, 0))
        if model is None or changes != _changes(model):
            model = self._load(upload, Model, ModelOptions(**upload.options))
            if _bytes(model) <= self._recent.maxsize:
                self._recent[upload.id] = model, _changes(model)
        return model

    def dataset(self, upload: Upload) -> Dataset:
        return self._load(upload, Dataset, DatasetOptions(**upload.options))

    def property_of(self, upload: Upload) -> Property:
        """Its file is quick to read, so no reading of it is stored."""
        if upload.id not in self._properties:
            self._properties[upload.id] = read_property(self.files(upload))
        return self._properties[upload.id]

    def store_cache(self, under: str, read: Model | Dataset) -> Json:
        with self._work_folder.empty_folder() as folder:
            read.save(folder)
            files = [NamedFile(path.name, path) for path in folder.iterdir()]
            stored = [self._store.blobs.put_file(under, file).model_dump() for file in files]
        return {"version": _source_digest(_READERS[type(read)]), "files": stored}

    def _load(
        self, upload: Upload, kind: type[Read], options: ModelOptions | DatasetOptions
    ) -> Read:
        if upload.cache is not None and upload.cache["version"] == _source_digest(_READERS[kind]):
            with suppress(DamagedBlobError):
                return self._open(upload.cache, kind)
        under = prefix(upload.project_id, "uploads", upload.id)
        read = read_files(self.files(upload), options)
        upload.cache, upload.info = self.store_cache(under, read), read.info.model_dump(mode="json")
        uploads.record_cache(self._store, upload)
        return self._open(upload.cache, kind)

    def _open(self, cache: Json, kind: type[Read]) -> Read:
        with self._work_folder.empty_folder() as folder:
            for file in map(StoredFile.model_validate, cache["files"]):
                (folder / file.name).symlink_to(self._work_folder.path(file))
            return kind.load(folder)
