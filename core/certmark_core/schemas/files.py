"""A user's file, on disk and on record."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from certmark_core.schemas.base import Schema


@dataclass(frozen=True)
class NamedFile:
    """`name` is what the user called the file: text, never a path to open. Read from `path`."""

    name: str
    path: Path

    def open(self) -> IO[bytes]:
        return self.path.open("rb")


class FileRecord(Schema):
    name: str
    sha256: str
    size: int


def base_name(name: str) -> str:
    """An upload's name may have folders in it, with either slash. Every reader looks past them."""
    return name.replace("\\", "/").rpartition("/")[2]


def without_zip(name: str) -> str:
    """A folder goes up as `NAME.zip`, so a policy that names it accepts both names."""
    return re.sub(r"(\.zip)+$", "", name)


def protobuf_fields(message: bytes | memoryview, *numbers: int) -> list[bytes]:
    """What a protobuf message holds at a path of field numbers. Nothing, if it is not one."""
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.message import DecodeError
    from google.protobuf.unknown_fields import UnknownFieldSet

    try:
        fields = UnknownFieldSet(Empty.FromString(message))
    except DecodeError:
        return []
    found = [f.data for f in fields if f.field_number == numbers[0] and isinstance(f.data, bytes)]
    if len(numbers) == 1:
        return found
    return [end for each in found for end in protobuf_fields(each, *numbers[1:])]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def joint_sha256(digests: Sequence[str]) -> str:
    """A lone file's own digest; for several, the digest of their sorted digests, one to a line."""
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256("".join(f"{digest}\n" for digest in sorted(digests)).encode()).hexdigest()
