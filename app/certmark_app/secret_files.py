"""Files that hold a secret: they appear whole, and only their owner can read them."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def _write(path: Path, secret: bytes, publish: Callable[[Path, Path], None]) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.touch(mode=0o600)
        with draft.open("wb") as file:
            file.write(secret)
            file.flush()
            os.fsync(file.fileno())
        publish(draft, path)


def ensure(path: Path, make: Callable[[], bytes]) -> Path:
    """Of processes that race to make it, one wins."""
    if not path.exists():
        with suppress(FileExistsError):
            _write(path, make(), os.link)
    return path


def replace(path: Path, secret: bytes) -> None:
    _write(path, secret, os.replace)
