"""Which uploads are quantised ONNX. These have no graph, and only their runtime runs them."""

from collections.abc import Sequence
from mmap import ACCESS_READ, mmap

from certmark_core.schemas.files import NamedFile, protobuf_fields

# ONNX Runtime's quantisers leave an operator with one of these in its name.
_MARKS = (b"uantizeLinear", b"DynamicQuantize", b"MatMulNBits")
_ONNX_START = b"\x08"
_MOST_BYTES = 2**31 - 1
# In onnx.proto: the graph's nodes' operators.
_OPERATORS = (7, 1, 4)


def is_quantised(files: Sequence[NamedFile]) -> bool:
    return any(map(_quantises, files))


def _quantises(file: NamedFile) -> bool:
    with file.open() as stream:
        if stream.read(1) != _ONNX_START or file.path.stat().st_size > _MOST_BYTES:
            return False
        with mmap(stream.fileno(), 0, access=ACCESS_READ) as data, memoryview(data) as view:
            # Searching the bytes spares most files from being parsed.
            found = [mark for mark in _MARKS if data.find(mark) >= 0]
            operators = set(protobuf_fields(view, *_OPERATORS)) if found else ()
    return any(mark in operator for mark in found for operator in operators)
