"""Whether Python's `zipfile` and PyTorch's own zip reader find the same members in an archive.

They can differ. A zip may hold two directories, of which each reader finds one. PyTorch looks
names up without regard to letter case, and does not read a member that is marked as a folder.
"""

import io
import struct
import zipfile
from collections import Counter
from typing import IO, Any

import torch

from certmark_core.graph.refusals import printable
from certmark_core.models.formats import ZIP_START

_END = struct.Struct("<4s6xHII2x")
_END_64 = struct.Struct("<4s28xQQQ")
_LOCATOR_64 = struct.Struct("<4s4xQ4x")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_FOLDER_ATTRIBUTE = 0x10
# PyTorch reads these as soon as it opens an archive.
_READ_ON_OPENING = ("version", ".data/version", ".data/serialization_id")


def record_name(member: zipfile.ZipInfo) -> str:
    """A member's name below the archive's one folder, which is how PyTorch knows it."""
    return member.orig_filename.partition("/")[2]


def disagreement(zipped: zipfile.ZipFile) -> str | None:
    """Why PyTorch might read other bytes than `zipped` gives, as words that follow a subject."""
    stream, members = zipped.fp, zipped.infolist()
    if stream is None:
        raise ValueError("the archive is closed")
    if not _has_one_directory(zipped, stream):
        return "has stray bytes or a second zip directory"
    roots = {member.orig_filename.partition("/")[:2] for member in members}
    if len(roots) != 1 or not roots.pop()[1]:
        return "does not keep all its members in one folder"
    # Extra files are the user's own notes, which do not affect the program.
    used = [member for member in members if not record_name(member).startswith("extra/")]
    for name, count in Counter(record_name(member).lower() for member in used).items():
        if count > 1:
            return f"has two members named {printable(name)}, letter case aside"
    for member in used:
        if fault := _member_fault(member):
            return f"has a member, {printable(record_name(member))}, that {fault}"
    ours = {record_name(each): (_data_offset(stream, each), each.file_size) for each in used}
    stream.seek(0)
    reader: Any = torch._C.PyTorchFileReader(stream)
    if sorted(reader.get_all_records()) != sorted(map(record_name, members)) or any(
        (reader.get_record_offset(name), reader.get_record_size(name)) != place
        for name, place in ours.items()
    ):
        return "has other members for PyTorch's zip reader"
    return None


def _has_one_directory(zipped: zipfile.ZipFile, stream: IO[bytes]) -> bool:
    """Whether the closing records name the directory that `zipfile` read, and all of it.

    `zipfile` takes the directory that lies just before them, and PyTorch the one they point at.
    """
    end = stream.seek(0, io.SEEK_END) - len(zipped.comment) - _END.size
    mark, count, size, start = _END.unpack(_at(stream, end, _END.size))
    if mark != b"PK\x05\x06" or _at(stream, 0, 4) != ZIP_START:
        return False
    locator = end - _LOCATOR_64.size
    mark, pointer = _LOCATOR_64.unpack(_at(stream, locator, _LOCATOR_64.size))
    if mark == b"PK\x06\x07":
        end = locator - _END_64.size
        mark, count, size, start = _END_64.unpack(_at(stream, end, _END_64.size))
        if (mark, pointer) != (b"PK\x06\x06", end):
            return False
    return (count, start, start + size) == (len(zipped.infolist()), zipped.start_dir, end)


def _member_fault(member: zipfile.ZipInfo) -> str | None:
    # zipfile bounds what one step of decompression may yield only for deflate.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return "is compressed in a way that PyTorch does not read"
    if member.compress_type == zipfile.ZIP_STORED and member.compress_size != member.file_size:
        return "has two sizes"
    if member.file_size and (member.is_dir() or member.external_attr & _FOLDER_ATTRIBUTE):
        return "is marked as a folder"
    if member.filename != member.orig_filename:
        return "has two names"
    if record_name(member).lower() in _READ_ON_OPENING and member.file_size > 1024:
        return "is too long"
    return None


def _data_offset(stream: IO[bytes], member: zipfile.ZipInfo) -> int:
    header = _at(stream, member.header_offset, _LOCAL_HEADER.size)
    mark, name_length, extra_length = _LOCAL_HEADER.unpack(header)
    if mark != ZIP_START:
        raise ValueError(f"{member.filename} has no header")
    return int(member.header_offset + _LOCAL_HEADER.size + name_length + extra_length)


def _at(stream: IO[bytes], offset: int, length: int) -> bytes:
    stream.seek(offset)
    return stream.read(length)
