"""One file of an upload, loose or inside an archive, and what kind of data it holds."""

import gzip
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import IO, cast

from certmark_core.data.limits import Limit
from certmark_core.data.messages import quoted, refusing_damage

Opener = Callable[[], AbstractContextManager[IO[bytes]]]

HEAD_BYTES = 2048
GZIP_MAGIC = b"\x1f\x8b"
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}

_IMAGE_MAGIC = (b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")
_IMAGE_SUFFIXES = "bmp gif jfif jpeg jpg pbm pgm png pnm ppm tif tiff webp"
# These are never decoded. Counting them as images gets them refused, rather than left out.
_OTHER_IMAGE_SUFFIXES = "avif cr2 dcm dng eps exr heic heif ico jp2 jxl nef psd svg tga"
IMAGE_SUFFIXES = frozenset(f"{_IMAGE_SUFFIXES} {_OTHER_IMAGE_SUFFIXES}".split())


class Kind(StrEnum):
    NPY = "npy"
    IDX = "idx"
    IMAGE = "image"
    TABLE = "table"
    TEXT = "text"
    OTHER = "other"


@dataclass(frozen=True, slots=True, eq=False)
class Member:
    """`name` is text with `/` between folders, never a path to open. `size` is None if gzipped."""

    name: str
    kind: Kind
    size: int | None
    opener: Opener

    @property
    def folders(self) -> tuple[str, ...]:
        return tuple(self.name.split("/")[:-1])

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with refusing_damage(self.name), self.opener() as stream:
            yield stream

    def read(self, limit: Limit) -> bytes:
        """The whole file, once it is known to be within `limit`."""
        size = self._measure(limit) if self.size is None else self.size
        limit.require(size, quoted(self.name))
        with self.open() as stream:
            return stream.read(size + 1)

    def _measure(self, limit: Limit) -> int:
        size = 0
        with self.open() as stream:
            while size <= limit.most and (piece := stream.read(2**20)):
                size += len(piece)
        return size


def identify(name: str, size: int, head: bytes, opener: Opener) -> Member:
    """The member whose file starts with `head`. Arrays and tables may be gzipped."""
    if head.startswith(GZIP_MAGIC):
        with refusing_damage(name):
            inner_head = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(head, HEAD_BYTES)
        inner_name = without_suffix(name) if suffix(name) == "gz" else name
        if (kind := _kind(inner_name, inner_head)) is not Kind.IMAGE:
            return Member(inner_name, kind, None, partial(_unzipped, opener))
        return Member(name, kind, size, opener)
    return Member(name, _kind(name, head), size, opener)


def suffix(name: str) -> str:
    _, dot, ending = name.rpartition("/")[2].rpartition(".")
    return ending.lower() if dot else ""


def without_suffix(name: str) -> str:
    return name.rpartition(".")[0] if suffix(name) else name


def _kind(name: str, head: bytes) -> Kind:
    ending = suffix(name)
    if head.startswith(b"\x93NUMPY") or ending == "npy":
        return Kind.NPY
    if head.startswith(_IMAGE_MAGIC) or ending in IMAGE_SUFFIXES:
        return Kind.IMAGE
    if len(head) >= 8 and head[:2] == b"\0\0" and head[2] in IDX_TYPES and 1 <= head[3] <= 4:
        return Kind.IDX
    if ending in ("csv", "tsv"):
        return Kind.TABLE
    return (
        Kind.TEXT
        if ending in ("", "dat", "data", "tab", "txt") and b"\0" not in head
        else Kind.OTHER
    )


@contextmanager
def _unzipped(opener: Opener) -> Iterator[IO[bytes]]:
    with opener() as source, gzip.GzipFile(fileobj=source, mode="rb") as stream:
        yield cast(IO[bytes], stream)
