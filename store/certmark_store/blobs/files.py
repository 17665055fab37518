"""Stored files: written once under a new key, and checked against their digest when read.

A key is `PROJECT/AREA/OWNER/RANDOM`. It is made of our own ids alone, never of a user's text.
"""

import hashlib
import secrets
from collections.abc import Iterator
from typing import BinaryIO, Literal

from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import FileRecord, NamedFile
from certmark_store.blobs.backend import CHUNK_BYTES, Backend
from certmark_store.blobs.folder import Folder
from certmark_store.settings import Settings

# An upload's files, a job's outputs, and what a job needs only until it ends.
Area = Literal["uploads", "jobs", "scratch"]


class StoredFile(FileRecord):
    key: str


class DamagedBlobError(InputError):
    def __init__(self, file: StoredFile, how: str) -> None:
        super().__init__(
            "damaged_blob",
            f"The service's copy of {file.name!r} {how}.",
            "Restore the blobs from a backup, or delete the upload and send it again.",
        )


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
        key, digest, size = f"{under}/{secrets.token_hex(12)}", hashlib.sha256(), 0

        def chunks() -> Iterator[bytes]:
            nonlocal size
            while chunk := source.read(CHUNK_BYTES):
                digest.update(chunk)
                size += len(chunk)
                yield chunk

        self.backend.write(key, chunks())
        return StoredFile(name=name, sha256=digest.hexdigest(), size=size, key=key)

    def put_file(self, under: str, file: NamedFile) -> StoredFile:
        with file.path.open("rb") as source:
            return self.put(under, file.name, source)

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

    def remove_under(self, under: str) -> None:
        self.backend.remove([key for key, _ in self.backend.listing(under)])
