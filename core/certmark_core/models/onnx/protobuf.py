"""Parse an ONNX file within limits, and load the tensors that it or its external data hold."""

import math
import mmap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from certmark_core.data.messages import listing, printable
from certmark_core.graph import refusals
from certmark_core.graph.refusals import UnsupportedVariantError, refusing, require_within
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile, base_name

MAX_FILE_BYTES = 2**31 - 1
MAX_FIELDS = 1_000_000
_MAX_DEPTH = 32
_FIXED_WIDTH = {1: 8, 5: 4}
# A packed whole number takes up to eight times its bytes once parsed.
_PACKED_BYTES_PER_FIELD = 16

HALVES = {TensorProto.FLOAT16, TensorProto.BFLOAT16}
REALS = {TensorProto.FLOAT, TensorProto.DOUBLE, *HALVES}
WHOLES: dict[int, torch.dtype] = {
    TensorProto.BOOL: torch.bool,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
}
_SHORTHANDS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def parse_model(path: Path) -> onnx.ModelProto:
    """The file's protobuf. External data is left unread."""
    require_within(path.stat().st_size, MAX_FILE_BYTES, "bytes in its ONNX file")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        _count_fields(data)
        return onnx.load_model_from_string(data[:])


def _count_fields(data: mmap.mmap) -> None:
    """Walk the wire format: two bytes of it can become a message of hundreds."""
    open_messages: list[tuple[Any, int]] = [(onnx.ModelProto.DESCRIPTOR, len(data))]
    at = count = 0
    while open_messages:
        message, end = open_messages[-1]
        if at > end or len(open_messages) > _MAX_DEPTH:
            raise ValueError("it is truncated, or not an ONNX file")
        if at == end:
            open_messages.pop()
            continue
        count += 1
        tag, at = _varint(data, at)
        if tag & 7 in _FIXED_WIDTH:
            at += _FIXED_WIDTH[tag & 7]
        elif tag & 7 == 0:
            _, at = _varint(data, at)
        elif tag & 7 == 2:
            length, at = _varint(data, at)
            field = message.fields_by_number.get(tag >> 3)
            if field is not None and field.message_type is not None and at + length <= end:
                open_messages.append((field.message_type, at + length))
            else:
                at += length
                if field is not None and field.type in (field.TYPE_INT64, field.TYPE_UINT64):
                    count += length // _PACKED_BYTES_PER_FIELD
        else:
            raise ValueError("it is not an ONNX file")
        if count > MAX_FIELDS:
            require_within(count, MAX_FIELDS, "or more fields in its ONNX file")


def _varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    number = 0
    for place, byte in enumerate(data[at : at + 10]):
        number |= (byte & 127) << 7 * place
        if byte < 128:
            return number, at + place + 1
    raise ValueError("it is truncated, or not an ONNX file")


@dataclass(frozen=True)
class Extent:
    """Where an external tensor's bytes lie."""

    file: NamedFile
    offset: int
    length: int
    location: str


def stored_tensors(graph: onnx.GraphProto) -> dict[str, TensorProto]:
    """Initializers and the values of Constant nodes. Changing one changes `graph`."""
    named = [(proto.name, proto) for proto in graph.initializer]
    for node in graph.node:
        if node.op_type == "Constant" and node.domain in ("", "ai.onnx"):
            with refusing("Constant"):
                named.append((node.output[0], _constant(node)))
    require_within(len(named), refusals.MAX_TENSORS, "tensors")
    if len(dict(named)) != len(named):
        raise ValueError("two tensors have one name")
    for name, proto in named:
        require_within(len(proto.dims), refusals.MAX_RANK, f"axes in {printable(name)}")
        if min(proto.dims, default=0) < 0:
            raise ValueError(f"{name} has a negative size")
    elements = sum(math.prod(proto.dims) for _, proto in named)
    require_within(elements, refusals.MAX_STORED_ELEMENTS, "stored elements")
    return dict(named)


def _constant(node: onnx.NodeProto) -> TensorProto:
    (attribute,) = node.attribute
    if attribute.name in _SHORTHANDS:
        array = np.array(helper.get_attribute_value(attribute), _SHORTHANDS[attribute.name])
        attribute.CopyFrom(helper.make_attribute("value", numpy_helper.from_array(array)))
    if attribute.name != "value":
        raise UnsupportedVariantError(attribute.name)
    tensor: TensorProto = attribute.t
    return tensor


def locate(stored: Mapping[str, TensorProto], others: Sequence[NamedFile]) -> dict[str, Extent]:
    """Match each external tensor to an uploaded file. No name in the model is opened as a path."""
    for name, proto in stored.items():
        _require_plain_entries(name, proto)
    extents = {
        name: _extent(name, proto, others)
        for name, proto in stored.items()
        if proto.data_location == TensorProto.EXTERNAL
    }
    used = {extent.file for extent in extents.values()}
    if unused := [file.name for file in others if file not in used]:
        raise InputError(
            "unused_file",
            f"The ONNX model does not use: {listing(unused)}.",
            "Upload only the model and the external data that it names.",
        )
    _require_own_files(extents.values())
    _require_apart(extents.values())
    return extents


def _require_plain_entries(name: str, proto: TensorProto) -> None:
    """Refuse entries for external data that a runtime could read otherwise than we do."""
    keys = [entry.key for entry in proto.external_data]
    if len(set(keys)) < len(keys) or (keys and proto.data_location != TensorProto.EXTERNAL):
        raise ValueError(f"{name} has doubled or stray entries for external data")
    # Such as `prepacked_0`, a second copy of the numbers that ONNX Runtime would prefer.
    if unknown := set(keys) - {"location", "offset", "length", "checksum"}:
        raise UnsupportedVariantError(f"external data with the entry {listing(sorted(unknown))}")


def _extent(name: str, proto: TensorProto, others: Sequence[NamedFile]) -> Extent:
    entries = {entry.key: entry.value for entry in proto.external_data}
    location = entries["location"]
    parts = location.replace("\\", "/").split("/")
    # A runtime would cut the path short at a NUL.
    if parts[0] == "" or ".." in parts or "\0" in location:
        raise InputError(
            "unsafe_path",
            f"The tensor {printable(name)} is stored outside the upload, at {printable(location)}.",
            "Save the model again with its external data beside it.",
        )
    matches = [file for file in others if file.name == location]
    matches = matches or [file for file in others if base_name(file.name) == parts[-1]]
    if len(matches) != 1:
        raise InputError(
            "missing_file",
            f"The ONNX model keeps its weights in {printable(location)}, and the upload has "
            f"{len(matches) or 'no'} files of that name.",
            "Upload that file once, under that name, together with the model.",
        )
    width = helper.tensor_dtype_to_np_dtype(proto.data_type).itemsize
    extent = Extent(
        matches[0], int(entries.get("offset", 0)), math.prod(proto.dims) * width, location
    )
    spare = matches[0].path.stat().st_size - extent.length
    if (
        not 0 <= extent.offset <= spare
        or int(entries.get("length", extent.length)) != extent.length
    ):
        raise ValueError(f"{location} is too short for {name}, or belongs to another model")
    return extent


def _require_own_files(extents: Iterable[Extent]) -> None:
    """A runtime reads `w.bin` and `old/w.bin` from two files, so one cannot stand for both."""
    first: dict[NamedFile, str] = {}
    for extent in extents:
        location = extent.location.removeprefix("./")
        if first.setdefault(extent.file, location) != location:
            raise InputError(
                "missing_file",
                f"The ONNX model keeps weights in both {printable(first[extent.file])} and "
                f"{printable(location)}, and the upload has one file for the two.",
                "Save the model again with its external data beside it.",
            )


def _require_apart(extents: Iterable[Extent]) -> None:
    ordered = sorted((each.file.path, each.offset, each.length) for each in extents if each.length)
    for (path, offset, length), (next_path, next_offset, _) in pairwise(ordered):
        if path == next_path and offset + length > next_offset:
            raise ValueError("two external tensors overlap")


def load(proto: TensorProto, extent: Extent | None = None) -> Tensor:
    """The tensor's numbers, with half precision widened to float32."""
    if proto.data_type not in REALS and proto.data_type not in WHOLES:
        raise UnsupportedVariantError(f"the type {type_name(proto.data_type)}")
    if extent is not None:
        dtype = helper.tensor_dtype_to_np_dtype(proto.data_type)
        flat = np.fromfile(extent.file.path, np.uint8, extent.length, offset=extent.offset)
        array = flat.view(dtype).reshape(tuple(proto.dims))
    elif proto.data_location == TensorProto.EXTERNAL:
        # numpy_helper would open the path that the file names.
        raise UnsupportedVariantError("external data in an attribute")
    else:
        array = numpy_helper.to_array(proto)
    return torch.from_numpy(array.astype(np.float32 if proto.data_type in HALVES else array.dtype))


def store(proto: TensorProto, content: bytes | None) -> None:
    """Give a tensor new bytes. None says that its external data has changed."""
    if content is not None:
        for field in ("float_data", "double_data", "int32_data", "int64_data"):
            proto.ClearField(field)
        proto.raw_data = content
    for entry in [each for each in proto.external_data if each.key == "checksum"]:
        proto.external_data.remove(entry)


def type_name(data_type: int) -> str:
    return str({v: k for k, v in TensorProto.DataType.items()}.get(data_type, data_type)).lower()
