"""Blobs as files in a folder."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from certmark_store.blobs.backend import CHUNK_BYTES, BlobsUnreachableError


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Folder:
    """A key's last part is a file, and the part before it a folder that goes when it is empty."""

    def __init__(self, root: Path) -> None:
        self._root = root
        root.mkdir(mode=0o700, parents=True, exist_ok=True)

    def path(self, key: str) -> Path:
        return self._root / key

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
