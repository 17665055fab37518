"""The zip archive of a `.pt2` file: its JSON documents and raw tensors."""

import json
import math
import operator
import zipfile
from typing import Any

import torch
from torch import Tensor

from certmark_core.graph import refusals
from certmark_core.graph.refusals import printable, require_within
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
_STRIDED = 7

EXPORT_AGAIN = (
    "With PyTorch 2.9 or later, run `program = torch.export.export(model.eval(), (example,))` "
    "and `torch.export.save(program, 'model.pt2')`."
)


def unsupported(cause: str) -> InputError:
    return InputError("unsupported_pt2", cause, EXPORT_AGAIN)


class Archive:
    """Members are looked up by name and read into memory; none is ever extracted."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file = file
        names = file.namelist()
        if len(set(names)) != len(names):
            raise ValueError("two members have one name")
        programs = [name for name in names if name.split("/")[1:] == ["models", "model.json"]]
        if len(programs) != 1:
            raise unsupported("The archive does not hold exactly one program in today's layout.")
        self._root = programs[0].partition("/")[0]
        if self._read("byteorder", 16) != b"little":
            raise unsupported("The archive was written on a big-endian machine.")

    def document(self, name: str) -> Any:
        text = self._read(name, MAX_JSON_BYTES)
        # Parsed, each value takes far more memory than its text.
        values = sum(text.count(mark) for mark in (b",", b"[", b"{"))
        require_within(values, MAX_JSON_VALUES, "values in its JSON")
        return json.loads(text)

    def tensors(self) -> dict[str, Tensor]:
        """Every stored tensor by name. Names for one shared tensor give the same object."""
        entries = {
            name: (f"data/{kind}/{entry['path_name']}", _layout(name, entry))
            for kind in ("weights", "constants")
            for name, entry in self.document(f"data/{kind}/model_{kind}_config.json")[
                "config"
            ].items()
        }
        require_within(len(entries), refusals.MAX_TENSORS, "tensors")
        views = set(entries.values())
        elements = sum(math.prod(sizes) for _, (_, sizes, _, _) in views)
        require_within(elements, refusals.MAX_STORED_ELEMENTS, "stored elements")
        members = {member for member, _ in views}
        unpacked = sum(self._member(member).file_size for member in members)
        require_within(unpacked, MAX_UNPACKED_BYTES, "bytes unpacked")
        storage = {member: self._storage(member) for member in members}
        found = {view: _view(storage[view[0]], *view[1]) for view in views}
        return {name: found[view] for name, view in entries.items()}

    def _member(self, name: str) -> zipfile.ZipInfo:
        member = self._file.getinfo(f"{self._root}/{name}")
        # zipfile bounds what one step of decompression may yield only for deflate.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise unsupported("The archive is compressed in a way that PyTorch does not read.")
        return member

    def _read(self, name: str, limit: int) -> bytes:
        member = self._member(name)
        require_within(member.file_size, limit, f"bytes in {name}")
        with self._file.open(member) as stream:
            return stream.read(member.file_size + 1)

    def _storage(self, name: str) -> Tensor:
        member = self._member(name)
        content = bytearray()
        with self._file.open(member) as stream:
            while block := stream.read(2**20):
                content += block
        if not content:
            return torch.empty(0, dtype=torch.uint8)
        return torch.frombuffer(content, dtype=torch.uint8)


def _layout(name: str, entry: Any) -> tuple[torch.dtype, tuple[int, ...], tuple[int, ...], int]:
    meta = entry["tensor_meta"]
    if entry["use_pickle"] or meta["dtype"] not in DTYPES or meta["layout"] != _STRIDED:
        raise unsupported(f"{printable(name)} is pickled, sparse, quantised or complex.")
    sizes, strides, (offset,) = (
        tuple(operator.index(each["as_int"]) for each in numbers)
        for numbers in (meta["sizes"], meta["strides"], [meta["storage_offset"]])
    )
    require_within(len(sizes), refusals.MAX_RANK, f"axes in {printable(name)}")
    if min((*sizes, *strides, offset)) < 0:
        raise ValueError(f"{name} has a negative size")
    return DTYPES[meta["dtype"]], sizes, strides, offset


def _view(
    storage: Tensor,
    dtype: torch.dtype,
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    offset: int,
) -> Tensor:
    last = offset + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    if not math.prod(sizes):
        return torch.empty(sizes, dtype=dtype)
    if (last + 1) * dtype.itemsize > len(storage):
        raise ValueError("a tensor reaches past the end of its data")
    view = storage.view(dtype).as_strided(sizes, strides, offset)
    return view.clone(memory_format=torch.contiguous_format)
