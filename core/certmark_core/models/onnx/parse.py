"""Parse an ONNX file, once its size in memory is known to be modest."""

import mmap
from pathlib import Path
from typing import Any

import onnx

from certmark_core.graph.refusals import require_within

MAX_FILE_BYTES = 2**31 - 1
MAX_FIELDS = 1_000_000
_MAX_DEPTH = 32
_FIXED_WIDTH = {1: 8, 5: 4}
# A packed whole number takes up to eight times its bytes once parsed.
_PACKED_BYTES_PER_FIELD = 16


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
