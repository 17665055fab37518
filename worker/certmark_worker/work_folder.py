"""A worker's own folder: space for each shard, and checked copies of the blobs that it uses."""

import secrets
import shutil
import tempfile
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from certmark_store.blobs import StoredFile, file_stamp
from certmark_store.store import Store

_KEEP_SECONDS = 600
_LOCK = "lock"


class _Copy(NamedTuple):
    """`stamp` is that of the file at `path`, and `origin` that of the blob, when it was checked."""

    file: StoredFile
    path: Path
    stamp: Hashable
    origin: Hashable
    used: float


class WorkFolder:
    """The folder stays locked while its worker lives. The next worker clears a dead one's away."""

    def __init__(self, store: Store) -> None:
        self._blobs = store.blobs
        self._copies: dict[str, _Copy] = {}
        store.settings.data.mkdir(mode=0o700, parents=True, exist_ok=True)
        folders = store.settings.data / "work"
        with FileLock(folders.with_suffix(".lock")):
            for other in folders.glob("*"):
                with suppress(Timeout), FileLock(other / _LOCK, timeout=0):
                    shutil.rmtree(other, ignore_errors=True)
            self._folder = folders / secrets.token_hex(8)
            self._folder.mkdir(mode=0o700, parents=True)
            self._lock = FileLock(self._folder / _LOCK, thread_local=False)
            self._lock.acquire()

    @contextmanager
    def empty_folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            yield Path(folder)

    def path(self, file: StoredFile) -> Path:
        """A file with the blob's bytes. Raises DamagedBlobError unless they have its digest."""
        known = self._copies.get(file.key)
        if known is None or known.stamp is None or known.stamp != file_stamp(known.path):
            known = self._check(file)
        self._copies[file.key] = known._replace(used=time.monotonic())
        return known.path

    def require_intact(self, file: StoredFile) -> None:
        """Raise DamagedBlobError if the blob itself is damaged, even if a good copy is here."""
        known = self._copies.get(file.key)
        if known is not None and known.origin != self._blobs.backend.stamp(file.key):
            self._forget(file.key)
        self.path(file)

    def note_written(self, file: StoredFile) -> None:
        """This worker has just hashed the blob while writing it, and need not do so again."""
        if (path := self._blobs.backend.path(file.key)) is not None:
            stamp = file_stamp(path)
            self._copies[file.key] = _Copy(file, path, stamp, stamp, time.monotonic())

    def blob_at(self, path: Path) -> StoredFile | None:
        """The blob of which `path` is a checked copy, if it is one."""
        copies = (each for each in self._copies.values() if each.path == path)
        return next((each.file for each in copies if each.stamp == file_stamp(path)), None)

    def _check(self, file: StoredFile) -> _Copy:
        origin = self._blobs.backend.stamp(file.key)
        if (path := self._blobs.backend.path(file.key)) is not None:
            self._blobs.require_intact(file)
            return _Copy(file, path, origin, origin, 0)
        with self.empty_folder() as folder:
            with (folder / "copy").open("wb") as copy:
                copy.writelines(self._blobs.read(file))
            path = (folder / "copy").replace(self._folder / file.key.rpartition("/")[2])
        return _Copy(file, path, file_stamp(path), origin, 0)

    def tidy(self) -> None:
        """Drop what is gone, or has not been used for a while. Call it only between shards."""
        for key, copy in list(self._copies.items()):
            if copy.used < time.monotonic() - _KEEP_SECONDS or not copy.path.exists():
                self._forget(key)

    def _forget(self, key: str) -> None:
        if (copy := self._copies.pop(key)).path.parent == self._folder:
            copy.path.unlink(missing_ok=True)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
