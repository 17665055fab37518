"""An upload as one flat list of files, whether they came loose, in a zip or in a tar.

Archives are read in place. Nothing is extracted, and no link is followed.
"""

import bz2
import gzip
import io
import lzma
import re
import stat
import struct
import tarfile
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any, Literal, cast

from certmark_core.data import limits
from certmark_core.data.members import (
    GZIP_MAGIC,
    HEAD_BYTES,
    Kind,
    Member,
    Opener,
    identify,
)
from certmark_core.data.messages import Report, damaged, quoted, refusing_damage
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile, without_zip

# Any other ending may be a part of a class's name, as in `iris.setosa`.
_ENDING = re.compile(r"(\.tar)?(\.(zip|npz|gz|tgz|bz2|tbz2?|xz|txz))?$", re.IGNORECASE)
_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini"}

_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    GZIP_MAGIC: gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_MAX_TAR_PADDING = 2**24


@dataclass
class Contents:
    """An upload's `members`, each archive's in the order stored, and all its `folders`."""

    members: list[Member] = field(default_factory=list)
    folders: set[tuple[str, ...]] = field(default_factory=set)
    archives: int = 0

    def of(self, *kinds: Kind) -> list[Member]:
        return [member for member in self.members if member.kind in kinds]


@dataclass(frozen=True)
class _Entry:
    """`type` is `special` for links, devices and sparse files. `head` is how a file starts."""

    name: str
    type: Literal["file", "folder", "special"]
    size: int
    head: bytes
    opener: Opener


@contextmanager
def open_upload(files: Sequence[NamedFile], report: Report) -> Iterator[Contents]:
    """List the files, which can be opened inside the block.

    Of several archives, each stands for a folder named after it.
    """
    limits.MEMBERS.require(len(files), "The upload")
    upload = Contents()
    with ExitStack() as stack:
        archives = []
        # Digests and seeds take no notice of the order in which the files were sent.
        for file in sorted(files, key=lambda file: (without_zip(file.name), file.name)):
            size = file.path.stat().st_size
            limits.FILE_BYTES.require(size, quoted(file.name))
            if not size:
                raise InputError("no_data", f"{quoted(file.name)} is empty.", "Save it again.")
            name = loose_name(file.name)
            stream = stack.enter_context(file.path.open("rb"))
            with refusing_damage(name):
                entries = _archive_entries(name, stream, stack)
            if entries is not None:
                archives.append((name, entries))
                continue
            stream.seek(0)
            head = stream.read(HEAD_BYTES)
            stream.close()
            # Names order the rows, which must not hang on a suffix that seeds pass over.
            name = without_zip(name) if len(files) > 1 else name
            upload.members.append(identify(name, size, head, file.open))
        upload.archives = len(archives)
        _add_archives(upload, archives, report)
        _require_distinct(upload.members)
        yield upload


def loose_name(name: str) -> str:
    """What the readers call a file that was uploaded under this name."""
    return "/".join(part for part in path_parts(name) if part != "..")


def path_parts(path: str) -> tuple[str, ...]:
    """The names along a path, as any system writes it. macOS stores accents apart."""
    path = unicodedata.normalize("NFC", path).replace("\\", "/")
    return tuple(part for part in path.split("/") if part not in ("", "."))


def _add_archives(
    upload: Contents, archives: Sequence[tuple[str, Iterable[_Entry]]], report: Report
) -> None:
    hidden = []
    count = unpacked = listing = 0
    for name, entries in archives:
        prefix = path_parts(_ENDING.sub("", without_zip(name))) if len(archives) > 1 else ()
        upload.folders.add(prefix)
        with refusing_damage(name):
            for entry in entries:
                count, unpacked = count + 1, unpacked + entry.size
                listing += len(entry.name)
                limits.LIST_BYTES.require(listing, "The upload")
                limits.MEMBERS.require(count, "The upload")
                limits.UNPACKED_BYTES.require(unpacked, "The upload")
                parts = _checked_parts(entry.name)
                if any(part[0] == "." or part.lower() in _SYSTEM_NAMES for part in parts):
                    hidden.append(entry.name)
                else:
                    _add_entry(upload, (*prefix, *parts), entry)
    report.skipped("hidden_files", "hidden and system files", hidden)


def _add_entry(upload: Contents, parts: tuple[str, ...], entry: _Entry) -> None:
    if entry.type == "special":
        raise InputError(
            "link_in_archive",
            f"{quoted(entry.name)} is a link or another special file, which is never read.",
            "Pack the files themselves, as `tar --dereference --hard-dereference` does.",
        )
    upload.folders.add(parts if entry.type == "folder" else parts[:-1])
    if entry.type == "file":
        upload.members.append(identify("/".join(parts), entry.size, entry.head, entry.opener))


def _checked_parts(path: str) -> tuple[str, ...]:
    limits.PATH_LENGTH.require(len(path), quoted(path))
    parts = path_parts(path)
    limits.PATH_DEPTH.require(len(parts) - 1, quoted(path))
    if ".." in parts or (parts and path.startswith(("/", "\\"))):
        raise InputError(
            "unsafe_path",
            f"The path {quoted(path)} leads outside its archive.",
            "Pack the archive from inside the data's folder, so that its paths are relative.",
        )
    return parts


def _require_distinct(members: Sequence[Member]) -> None:
    for name, count in Counter(member.name for member in members).most_common(1):
        if count > 1:
            raise InputError(
                "duplicate_file",
                f"The upload holds {count} files named {quoted(name)}.",
                "Keep one, or give each its own name.",
            )


def _archive_entries(name: str, file: IO[bytes], stack: ExitStack) -> Iterator[_Entry] | None:
    """The entries in the order stored, or None for a file that is no archive.

    They can be opened until `stack` closes. A compressed tar rewinds to open an earlier entry, so
    open them in order.
    """
    head = file.read(HEAD_BYTES)
    file.seek(0)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _zip_entries(name, file, stack)
    for magic, decompress in _DECOMPRESSORS.items():
        if head.startswith(magic):
            file = stack.enter_context(decompress(file))
            head = file.read(HEAD_BYTES)
            file.seek(0)
            break
    return _tar_entries(name, file, stack) if head[257:262] == b"ustar" else None


def _zip_entries(name: str, file: IO[bytes], stack: ExitStack) -> Iterator[_Entry]:
    count, list_bytes = _zip_totals(name, file)
    limits.MEMBERS.require(count, quoted(name))
    limits.LIST_BYTES.require(list_bytes, quoted(name))
    archive = stack.enter_context(zipfile.ZipFile(file))
    listing = archive.infolist()
    # zipfile does not notice lost entries. Writers without zip64 let the count wrap around.
    if (len(listing) - count) % 2**16:
        raise damaged(name, "its list of files is not whole")
    limits.UNPACKED_BYTES.require(sum(info.file_size for info in listing), quoted(name))
    for info in listing:
        # zipfile puts no bound on the memory that bzip2 or LZMA may unpack into.
        if info.flag_bits & 1 or info.compress_type not in (
            zipfile.ZIP_STORED,
            zipfile.ZIP_DEFLATED,
        ):
            raise InputError(
                "unsupported_archive",
                f"{quoted(name)} is encrypted, or compressed by a method other than Deflate.",
                "Pack it again as an ordinary zip, without a password.",
            )
        # Opening compares the name with its second copy, so damage cannot rename a file.
        with archive.open(info) as stream:
            head = stream.read(HEAD_BYTES)
        opener = partial(archive.open, info)
        if stat.S_ISLNK(info.external_attr >> 16):
            yield _Entry(info.filename, "special", 0, b"", opener)
        elif info.filename.endswith(("/", "\\")):
            yield _Entry(info.filename, "folder", 0, b"", opener)
        else:
            yield _Entry(info.filename, "file", info.file_size, head, opener)


def _zip_totals(name: str, file: IO[bytes]) -> tuple[int, int]:
    """How many entries a zip lists, and in how many bytes, from the record that ends it."""
    file.seek(max(0, file.seek(0, io.SEEK_END) - 2**16 - 128))
    tail = file.read()
    end = tail.rfind(b"PK\x05\x06", 0, -18)
    if end < 0:
        raise damaged(name, "its list of files, which ends a zip, is missing")
    if end >= 76 and tail.startswith(b"PK\x06\x07", end - 20):
        if not tail.startswith(b"PK\x06\x06", end - 76):
            raise damaged(name, "its zip64 record is missing")
        return cast(tuple[int, int], struct.unpack_from("<QQ", tail, end - 44))
    return cast(tuple[int, int], struct.unpack_from("<HI", tail, end + 10))


class _Metered:
    """Stands between tarfile and its stream, since tarfile reads a header of any length whole."""

    def __init__(self, name: str, stream: IO[bytes]) -> None:
        self._subject, self._stream = quoted(name), stream
        self.seek, self.tell, self.seekable = stream.seek, stream.tell, stream.seekable
        self.header_bytes: int | None = 0  # None while a file's content is being read.
        self.last_read = b""

    def read(self, size: int) -> bytes:
        if self.header_bytes is None:
            return self._stream.read(size)
        if size < 0:
            raise ValueError("a header has a negative length")
        self.header_bytes += size
        limits.TAR_HEADER_BYTES.require(self.header_bytes, self._subject)
        self.last_read = self._stream.read(size)
        return self.last_read


def _tar_entries(name: str, stream: IO[bytes], stack: ExitStack) -> Iterator[_Entry]:
    metered = _Metered(name, stream)
    archive = stack.enter_context(
        tarfile.TarFile(fileobj=cast(IO[bytes], metered), encoding="utf-8")
    )

    def open_at(offset: int, size: int) -> IO[bytes]:
        info = tarfile.TarInfo()
        info.offset_data, info.size = offset, size
        return cast(IO[bytes], archive.extractfile(info))

    while info := archive.next():
        if info.size < 0:
            raise damaged(name, "a file has a negative size")
        limits.UNPACKED_BYTES.require(info.offset_data + info.size, quoted(name))
        metered.header_bytes = None
        opener = partial(open_at, info.offset_data, info.size)
        if info.isreg() and not info.issparse():
            head = stream.read(min(info.size, HEAD_BYTES))
            yield _Entry(info.name, "file", info.size, head, opener)
        else:
            yield _Entry(info.name, "folder" if info.isdir() else "special", 0, b"", opener)
        # tarfile would keep every header, and copy the global ones into each.
        cast(Any, archive).members.clear()
        cast(Any, archive).pax_headers.clear()
        metered.header_bytes = 0
    metered.header_bytes = None
    # tarfile stops in silence at a bad header. Reading to the end also tests gzip's checksum.
    ending = metered.last_read + stream.read(_MAX_TAR_PADDING)
    if not tarfile.BLOCKSIZE <= len(ending) < _MAX_TAR_PADDING or ending.strip(b"\0"):
        raise damaged(name, "it does not end as a tar archive does")
