"""The zip archive of a `.pt2` file: its JSON documents and raw tensors.

Python's `zipfile` and PyTorch's own zip reader can find different members in one archive, which is
then refused. A zip may hold two directories, of which each reader finds one. PyTorch looks names up
without regard to letter case, and does not read a member that is marked as a folder.
"""

import io
import json
import math
import operator
import re
import struct
import zipfile
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from certmark_core.data.messages import listing, printable
from certmark_core.graph import refusals
from certmark_core.graph.refusals import require_within
from certmark_core.models.formats import ZIP_START, record_fault
from certmark_core.schemas.errors import InputError

MAX_JSON_BYTES = 64 * 2**20
MAX_JSON_VALUES = 2_000_000
MAX_UNPACKED_BYTES = 4 * 2**30

# torch.export's own numbering.
DTYPES = {
    1: torch.uint8,
    2: torch.int8,
    3: torch.int16,
    4: torch.int32,
    5: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
    12: torch.bool,
    13: torch.bfloat16,
}
STRIDED = 7

_TORCH_VERSION = re.compile(rb'"torch_version": ?"([0-9][\w.+-]{0,40})"')
_TENSORS = re.compile(r"data/(weights/weight|constants/tensor)_[0-9]+")
_MEMBERS = re.compile(
    r"archive_format|archive_version|byteorder|\.data/(version|serialization_id)|extra/.*"
    r"|models/model\.json|data/sample_inputs/model\.pt"
    r"|data/weights/model_weights_config\.json|data/constants/model_constants_config\.json"
    rf"|{_TENSORS.pattern}"
    # Entries for folders, but not `models/`, which PyTorch takes for a second program.
    r"|(\.data/|data/(weights/|constants/|sample_inputs/)?)?"
)

EXPORT_AGAIN = (
    "With PyTorch 2.9 or later, run `program = torch.export.export(model.eval(), (example,))` "
    "and `torch.export.save(program, 'model.pt2')`."
)

_END = struct.Struct("<4s6xHII2x")
_END_64 = struct.Struct("<4s28xQQQ")
_LOCATOR_64 = struct.Struct("<4s4xQ4x")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
# PyTorch reads these as soon as it opens an archive.
_READ_ON_OPENING = ("version", ".data/version", ".data/serialization_id")


def unsupported(cause: str) -> InputError:
    return InputError("unsupported_pt2", cause, EXPORT_AGAIN)


def require_real_device(device: Any) -> None:
    """Any device that computes will do. A tensor on `meta` has a shape and no values."""
    if device["type"].startswith("meta"):
        raise unsupported("The program uses the meta device, which holds no values.")


class StoredTensor(NamedTuple):
    """A stored tensor: the member that holds its bytes, and how it views them."""

    member: str
    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Archive:
    """Members are looked up by name and read into memory; none is ever extracted.

    An archive with any member beyond those of an ordinary export is refused, since PyTorch gives
    meaning to others: it prefers pickled weights, and loads further programs and compiled code.
    """

    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file = file
        self._members = {record_name(member): member for member in file.infolist()}
        _refuse_older_layouts(file, self._members)
        if "models/model.json" not in self._members:
            raise unsupported("The archive does not hold exactly one program in today's layout.")
        if fault := disagreement(file):
            raise unsupported(f"The archive {fault}.")
        _refuse_members([name for name in self._members if not _MEMBERS.fullmatch(name)])
        if self.read("byteorder", 16) != b"little":
            raise unsupported("The archive was written on a big-endian machine.")
        if (self.read("archive_format", 16), self.read("archive_version", 16)) != (b"pt2", b"0"):
            raise unsupported("The archive is not of version 0 of the pt2 format.")

    def read(self, name: str, limit: int) -> bytes:
        require_within(self._member(name).file_size, limit, f"bytes in {name}")
        content = io.BytesIO()
        content.writelines(self._blocks(name))
        return content.getvalue()

    def document(self, name: str) -> Any:
        """Parsed as PyTorch parses it: as UTF-8, and with the last of two equal keys."""
        text = self.read(name, MAX_JSON_BYTES)
        # Parsed, each value takes far more memory than its text.
        values = sum(text.count(mark) for mark in (b",", b"[", b"{"))
        require_within(values, MAX_JSON_VALUES, "values in its JSON")
        return json.loads(text.decode())

    @cached_property
    def entries(self) -> dict[str, StoredTensor]:
        """Where each stored tensor lies, by name."""
        entries: dict[str, StoredTensor] = {}
        for kind in ("weights", "constants"):
            config = self.document(f"data/{kind}/model_{kind}_config.json")["config"]
            for name, entry in config.items():
                if name in entries:
                    raise unsupported(f"{printable(name)} is both a weight and a constant.")
                entries[name] = _entry(name, f"data/{kind}/", entry)
        require_within(len(entries), refusals.MAX_TENSORS, "tensors")
        dtypes: dict[str, torch.dtype] = {}
        for name, (member, dtype, *_) in entries.items():
            # PyTorch reads a member once, in the type of the first tensor that names it.
            if dtypes.setdefault(member, dtype) != dtype and self._member(member).file_size:
                raise unsupported(f"{printable(name)} shares its data with another type of tensor.")
        _refuse_members([n for n in self._members if _TENSORS.fullmatch(n) and n not in dtypes])
        return entries

    def views(self) -> dict[str, Tensor]:
        """Every stored tensor by name, with the strides and shared memory that PyTorch gives it."""
        distinct = set(self.entries.values())
        elements = sum(math.prod(entry.sizes) for entry in distinct)
        require_within(elements, refusals.MAX_STORED_ELEMENTS, "stored elements")
        members = {entry.member for entry in distinct}
        unpacked = sum(self._member(member).file_size for member in members)
        require_within(unpacked, MAX_UNPACKED_BYTES, "bytes unpacked")
        storage = {member: self._storage(member) for member in members}
        found = {entry: _view(storage[entry.member], entry) for entry in distinct}
        return {name: found[entry] for name, entry in self.entries.items()}

    def offset_of(self, name: str) -> int:
        """Where in the file the member that holds a tensor begins."""
        assert self._file.fp is not None
        return data_offset(self._file.fp, self._member(self.entries[name].member))

    def _member(self, name: str) -> zipfile.ZipInfo:
        if name not in self._members:
            raise unsupported(f"The archive lacks {printable(name)}.")
        return self._members[name]

    def _blocks(self, name: str) -> Iterator[bytes]:
        member, length = self._member(name), 0
        with self._file.open(member) as stream:
            while block := stream.read(2**20):
                length += len(block)
                yield block
        if length != member.file_size:
            raise ValueError(f"{name} is shorter than the archive says")

    def _storage(self, name: str) -> Tensor:
        content = bytearray()
        for block in self._blocks(name):
            content += block
        if not content:
            return torch.empty(0, dtype=torch.uint8)
        return torch.frombuffer(content, dtype=torch.uint8)


def _refuse_older_layouts(file: zipfile.ZipFile, members: dict[str, zipfile.ZipInfo]) -> None:
    """Before 2.9, PyTorch pickled the weights. Before 2.8, its archive had no folders either."""
    if "serialized_exported_program.json" in file.namelist():
        program, era = file.getinfo("serialized_exported_program.json"), "2.7 or earlier"
    elif (
        members.keys() >= {"models/model.json", "data/weights/model.pt"}
        and "data/weights/model_weights_config.json" not in members
    ):
        program, era = members["models/model.json"], "2.8"
    else:
        return
    found = None
    if not record_fault(program):
        with file.open(program) as stream:
            found = _TORCH_VERSION.search(stream.read(MAX_JSON_BYTES))
    raise InputError(
        "unsupported_pt2",
        f"The file is from PyTorch {found[1].decode() if found else era}, whose layout keeps the "
        "weights in a pickle and is not read.",
        f"{EXPORT_AGAIN} If you trust the file and it is from 2.7 or 2.8, "
        "`program = torch.export.load('old.pt2')` can replace the first step.",
    )


def _refuse_members(names: list[str]) -> None:
    if names:
        raise unsupported(
            f"The archive holds {listing(names, 5)}, which is no part of an ordinary export. "
            "PyTorch might load another model from it, or none."
        )


def _entry(name: str, folder: str, entry: Any) -> StoredTensor:
    meta, member = entry["tensor_meta"], folder + entry["path_name"]
    if entry["use_pickle"] or meta["dtype"] not in DTYPES or meta["layout"] != STRIDED:
        raise unsupported(f"{printable(name)} is pickled, sparse, quantised or complex.")
    # PyTorch tells from a member's name whether to unpickle it.
    if not _TENSORS.fullmatch(member):
        raise unsupported(f"{printable(name)} is in {printable(member)}, not in a tensor's member.")
    require_real_device(meta["device"])
    sizes, strides, (offset,) = (
        tuple(operator.index(each["as_int"]) for each in numbers)
        for numbers in (meta["sizes"], meta["strides"], [meta["storage_offset"]])
    )
    require_within(len(sizes), refusals.MAX_RANK, f"axes in {printable(name)}")
    if min((*sizes, *strides, offset)) < 0:
        raise ValueError(f"{name} has a negative size")
    return StoredTensor(member, DTYPES[meta["dtype"]], sizes, strides, offset)


def _view(storage: Tensor, entry: StoredTensor) -> Tensor:
    _, dtype, sizes, strides, offset = entry
    last = offset + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    if not math.prod(sizes):
        return torch.empty(sizes, dtype=dtype)
    if (last + 1) * dtype.itemsize > len(storage):
        raise ValueError("a tensor reaches past the end of its data")
    return storage.view(dtype).as_strided(sizes, strides, offset)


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
    ours = {record_name(each): (data_offset(stream, each), each.file_size) for each in used}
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
    if fault := record_fault(member):
        return fault
    if member.filename != member.orig_filename:
        return "has two names"
    if record_name(member).lower() in _READ_ON_OPENING and member.file_size > 1024:
        return "is too long"
    return None


def data_offset(stream: IO[bytes], member: zipfile.ZipInfo) -> int:
    header = _at(stream, member.header_offset, _LOCAL_HEADER.size)
    mark, name_length, extra_length = _LOCAL_HEADER.unpack(header)
    if mark != ZIP_START:
        raise ValueError(f"{member.filename} has no header")
    return int(member.header_offset + _LOCAL_HEADER.size + name_length + extra_length)


def _at(stream: IO[bytes], offset: int, length: int) -> bytes:
    stream.seek(offset)
    return stream.read(length)
