"""Files, in a folder that the API and every worker share.

A key is made of our own ids alone, never of a user's text.
"""

import hashlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from certmark_core.schemas.files import FileRecord, NamedFile

SCRATCH = "scratch"

_CHUNK_BYTES = 1 << 20


class StoredFile(FileRecord):
    key: str


def upload_prefix(upload_id: str) -> str:
    return f"uploads/{upload_id}"


def job_prefix(job_id: str) -> str:
    return f"jobs/{job_id}"


def scratch_prefix(job_id: str) -> str:
    """For files that are needed only until the job ends."""
    return f"{SCRATCH}/{job_id}"


class Blobs:
    def __init__(self, root: Path) -> None:
        self._root = root
        root.mkdir(mode=0o700, parents=True, exist_ok=True)

    def path(self, key: str) -> Path:
        return self._root / key

    def named(self, file: StoredFile) -> NamedFile:
        return NamedFile(file.name, self.path(file.key))

    def put(self, prefix: str, name: str, source: BinaryIO) -> StoredFile:
        """Copy a stream under a new key. The key is returned only once the bytes are on disk."""
        key = f"{prefix}/{secrets.token_hex(12)}"
        path, digest = self.path(key), hashlib.sha256()
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("xb") as target:
                while chunk := source.read(_CHUNK_BYTES):
                    digest.update(chunk)
                    target.write(chunk)
                target.flush()
                os.fsync(target.fileno())
                return StoredFile(name=name, sha256=digest.hexdigest(), size=target.tell(), key=key)
        except BaseException:
            path.unlink(missing_ok=True)
            raise

    def put_file(self, prefix: str, file: NamedFile) -> StoredFile:
        with file.path.open("rb") as source:
            return self.put(prefix, file.name, source)

    def folder(self, key: str, build: Callable[[Path], None]) -> Path:
        """The folder at `key`. If there is none yet, `build` fills one, which appears whole."""
        path = self.path(key)
        if not path.is_dir():
            with tempfile.TemporaryDirectory(dir=path.parent) as holder:
                fresh = Path(holder, "folder")
                fresh.mkdir()
                build(fresh)
                for file in fresh.iterdir():
                    with file.open("rb") as written:
                        os.fsync(written.fileno())
                try:
                    fresh.rename(path)
                except OSError:
                    if not path.is_dir():  # Otherwise another worker was quicker.
                        raise
        return path

    def remove(self, key: str) -> None:
        self.path(key).unlink(missing_ok=True)

    def remove_prefix(self, prefix: str) -> None:
        shutil.rmtree(self.path(prefix), ignore_errors=True)

    def ids_under(self, area: str) -> list[str]:
        return [folder.name for folder in self.path(area).glob("*")]
