"""What a place for blobs must offer."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

CHUNK_BYTES = 4 << 20


class BlobsUnreachableError(Exception):
    """The place may answer again later. The message is for the log, and not for users."""


class Backend(Protocol):
    def write(self, key: str, chunks: Iterable[bytes]) -> None:
        """Returns once the bytes will outlast a crash. After an error nothing is left."""

    def read(self, key: str) -> Iterator[bytes]:
        """Raises FileNotFoundError if there is no such blob."""

    def path(self, key: str) -> Path | None:
        """Where this machine can open the blob, if it can."""

    def remove(self, keys: Iterable[str]) -> None: ...

    def listing(self, prefix: str) -> Iterator[tuple[str, float]]:
        """Each key under `prefix`, and when it was written."""

    def probe(self) -> None:
        """Raise BlobsUnreachableError, and soon, unless blobs can be stored."""
