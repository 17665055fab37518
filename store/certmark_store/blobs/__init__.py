"""Stored files: written once under a new key, and checked against their digest when read.

They lie in a folder or an S3 bucket that the API and every worker can reach. A key is
`PROJECT/AREA/OWNER/RANDOM`. It is made of our own ids alone, never of a user's text.
"""

import hashlib
import os
import secrets
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, Literal, Protocol

from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import FileRecord, NamedFile, file_sha256
from certmark_store.settings import Settings

CHUNK_BYTES = 4 << 20

# An upload's files, a job's outputs, and what a job needs only until it ends.
Area = Literal["uploads", "jobs", "scratch"]


class StoredFile(FileRecord):
    key: str


class DamagedBlobError(InputError):
    def __init__(self, file: StoredFile, how: str) -> None:
        super().__init__(
            "damaged_blob",
            f"The service's copy of {file.name!r} {how}.",
            "Send the same files again, which mends the upload, or restore the blobs from a backup."
            if "/uploads/" in file.key
            else "Restore the blobs from a backup, or submit the job again.",
        )
        self.owner = owner_of(file.key)


class BlobsUnreachableError(Exception):
    """The place may answer again later. The message is for the log, and not for users."""


class Backend(Protocol):
    def write(self, key: str, chunks: Iterable[bytes]) -> None:
        """Returns once the bytes will outlast a crash. After an error nothing is left."""

    def read(self, key: str) -> Iterator[bytes]:
        """Raises FileNotFoundError if there is no such blob."""

    def path(self, key: str) -> Path | None:
        """Where this machine can open the blob, if it can."""

    def stamp(self, key: str) -> Hashable:
        """What changes whenever the blob is written to or replaced. None if there is none."""

    def remove(self, keys: Iterable[str]) -> None: ...

    def listing(self, prefix: str) -> Iterator[tuple[str, float]]:
        """Each key under `prefix`, and when it was written."""

    def probe(self) -> None:
        """Raise BlobsUnreachableError, and soon, unless blobs can be stored."""


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def file_stamp(path: Path) -> Hashable:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


class Folder:
    """A key's last part is a file, and the part before it a folder that goes when it is empty."""

    def __init__(self, root: Path) -> None:
        self._root = root
        root.mkdir(mode=0o700, parents=True, exist_ok=True)

    def path(self, key: str) -> Path:
        return self._root / key

    def stamp(self, key: str) -> Hashable:
        return file_stamp(self.path(key))

    def write(self, key: str, chunks: Iterable[bytes]) -> None:
        path = self.path(key)
        self.probe()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as target:
                target.writelines(chunks)
                target.flush()
                os.fsync(target.fileno())
            _sync(path.parent)
        except BaseException:
            self.remove([key])
            raise

    def read(self, key: str) -> Iterator[bytes]:
        self.probe()
        with self.path(key).open("rb") as source:
            yield from iter(partial(source.read, CHUNK_BYTES), b"")

    def remove(self, keys: Iterable[str]) -> None:
        for path in map(self.path, keys):
            path.unlink(missing_ok=True)
            with suppress(OSError):
                path.parent.rmdir()

    def listing(self, prefix: str) -> Iterator[tuple[str, float]]:
        for folder, _, names in os.walk(self.path(prefix)):
            for path in (Path(folder, name) for name in names):
                with suppress(FileNotFoundError):
                    yield path.relative_to(self._root).as_posix(), path.stat().st_mtime

    def probe(self) -> None:
        if not os.access(self._root, os.R_OK | os.W_OK | os.X_OK):
            raise BlobsUnreachableError(f"{self._root} is missing, or cannot be written to.")


def prefix(project: str, area: Area, owner: str) -> str:
    return f"{project}/{area}/{owner}"


def owner_of(key: str) -> str:
    return key.split("/")[2]


class Blobs:
    def __init__(self, settings: Settings) -> None:
        self.backend: Backend
        if isinstance(place := settings.blob_place, str):
            from certmark_store.blobs.bucket import Bucket

            self.backend = Bucket(place)
        else:
            self.backend = Folder(place)

    def put(self, under: str, name: str, source: BinaryIO) -> StoredFile:
        return self.put_chunks(under, name, iter(partial(source.read, CHUNK_BYTES), b""))

    def put_chunks(self, under: str, name: str, source: Iterable[bytes]) -> StoredFile:
        key, digest, size = f"{under}/{secrets.token_hex(12)}", hashlib.sha256(), 0

        def chunks() -> Iterator[bytes]:
            nonlocal size
            for chunk in source:
                digest.update(chunk)
                size += len(chunk)
                yield chunk

        self.backend.write(key, chunks())
        return StoredFile(name=name, sha256=digest.hexdigest(), size=size, key=key)

    def put_file(self, under: str, file: NamedFile) -> StoredFile:
        with file.path.open("rb") as source:
            return self.put(under, file.name, source)

    def adopt(self, under: str, file: NamedFile, sha256: str | None = None) -> StoredFile:
        """As `put_file`, for a file that will never change. In a folder it is a hard link."""
        key = f"{under}/{secrets.token_hex(12)}"
        if (path := self.backend.path(key)) is not None:
            self.backend.probe()
            with suppress(OSError):  # Such as a link to another file system.
                path.parent.mkdir(parents=True, exist_ok=True)
                os.utime(file.path)  # Or it could pass for an old orphan.
                path.hardlink_to(file.path)
                digest, size = sha256 or file_sha256(path), path.stat().st_size
                _sync(path)
                _sync(path.parent)
                return StoredFile(name=file.name, sha256=digest, size=size, key=key)
        return self.put_file(under, file)

    def read(self, file: StoredFile) -> Iterator[bytes]:
        """The last chunk is held back until the digest is known, so damage never arrives whole."""
        digest, held, size = hashlib.sha256(), b"", 0
        try:
            for chunk in self.backend.read(file.key):
                if (size := size + len(chunk)) > file.size:
                    break
                if held:
                    yield held
                digest.update(held := chunk)
        except FileNotFoundError as error:
            raise DamagedBlobError(file, "is missing") from error
        if (size, digest.hexdigest()) != (file.size, file.sha256):
            raise DamagedBlobError(file, "no longer matches its SHA-256")
        yield held

    def require_intact(self, file: StoredFile) -> None:
        deque(self.read(file), maxlen=0)

    def remove_under(self, under: str) -> None:
        self.backend.remove([key for key, _ in self.backend.listing(under)])
