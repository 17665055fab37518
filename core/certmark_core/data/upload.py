"""An upload as one flat list of files, whether they came loose or in archives."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO

from certmark_core.data import limits
from certmark_core.data.archives import Entry, archive_entries
from certmark_core.data.members import HEAD_BYTES, Kind, Member, identify, without_suffix
from certmark_core.data.messages import quoted, refusing_damage
from certmark_core.data.report import Report
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile

_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini"}


@dataclass
class Upload:
    """`members` are in the order stored. `folders` include those that hold no file."""

    members: list[Member] = field(default_factory=list)
    folders: set[tuple[str, ...]] = field(default_factory=set)
    archives: int = 0

    def of(self, *kinds: Kind) -> list[Member]:
        return [member for member in self.members if member.kind in kinds]


@contextmanager
def open_upload(files: Sequence[NamedFile], report: Report) -> Iterator[Upload]:
    """Of several archives, each stands for a folder named after it."""
    limits.MEMBERS.require(len(files), "The upload")
    upload = Upload()
    with ExitStack() as stack:
        archives = []
        for file in files:
            size = file.path.stat().st_size
            limits.FILE_BYTES.require(size, quoted(file.name))
            if not size:
                raise InputError("no_data", f"{quoted(file.name)} is empty.", "Save it again.")
            name = "/".join(part for part in path_parts(file.name) if part != "..")
            stream = stack.enter_context(file.path.open("rb"))
            with refusing_damage(name):
                entries = archive_entries(name, stream, stack)
            if entries is not None:
                archives.append((name, entries))
                continue
            stream.seek(0)
            head = stream.read(HEAD_BYTES)
            stream.close()
            upload.members.append(identify(name, size, head, partial(_open, file.path)))
        upload.archives = len(archives)
        _add_archives(upload, archives, report)
        _require_distinct(upload.members)
        yield upload


def path_parts(path: str) -> tuple[str, ...]:
    """The names along a path, as any system writes it. macOS stores accents apart."""
    path = unicodedata.normalize("NFC", path).replace("\\", "/")
    return tuple(part for part in path.split("/") if part not in ("", "."))


def _open(path: Path) -> IO[bytes]:
    return path.open("rb")


def _add_archives(
    upload: Upload, archives: Sequence[tuple[str, Iterable[Entry]]], report: Report
) -> None:
    hidden = []
    count = unpacked = listing = 0
    for name, entries in archives:
        prefix = path_parts(without_suffix(name).removesuffix(".tar")) if len(archives) > 1 else ()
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


def _add_entry(upload: Upload, parts: tuple[str, ...], entry: Entry) -> None:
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
