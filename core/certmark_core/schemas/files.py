"""A user's file, on disk and on record."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from certmark_core.schemas.base import Schema


@dataclass(frozen=True)
class NamedFile:
    """`name` is what the user called the file: text, never a path to open. Read from `path`."""

    name: str
    path: Path


class FileRecord(Schema):
    name: str
    sha256: str
    size: int


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def joint_sha256(digests: Sequence[str]) -> str:
    """A lone file's own digest; for several, the digest of their sorted digests, one to a line."""
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256("".join(f"{digest}\n" for digest in sorted(digests)).encode()).hexdigest()
