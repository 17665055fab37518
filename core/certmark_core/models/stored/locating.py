"""Find each tensor in one file of each format. The format's own reader checks the file first."""

import io
import json
import math
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import torch
from safetensors import safe_open

from certmark_core.data.messages import printable, refusing_damage
from certmark_core.graph.refusals import (
    MAX_RANK,
    MAX_STORED_ELEMENTS,
    MAX_TENSORS,
    refusing,
    require_within,
)
from certmark_core.models.formats import MAX_INDEX_BYTES
from certmark_core.models.stored.tensors import StoredTensor, TensorFiles
from certmark_core.models.weights.checkpoint_file import Checkpoint, load_checkpoint
from certmark_core.schemas.files import NamedFile

_SAFETENSORS_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "BOOL": torch.bool,
    "C64": torch.complex64,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("it gives one name twice")
    return found


def strict_json(text: bytes) -> Any:
    """Refuses a doubled key, of which readers do not agree which one counts."""
    return json.loads(text, object_pairs_hook=_unique_keys)


def in_safetensors(file: NamedFile) -> dict[str, StoredTensor]:
    with refusing_damage(file.name), file.open() as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length < file.path.stat().st_size:
            require_within(length, MAX_INDEX_BYTES, "bytes of header")
        with safe_open(file.path, framework="numpy") as opened:
            names = sorted(opened.keys())
        header = strict_json(stream.read(length))
    require_within(len(names), MAX_TENSORS, "tensors")
    tensors = {}
    for name in names:
        entry = header[name]
        shape, (start, end) = tuple(entry["shape"]), entry["data_offsets"]
        if (dtype := _SAFETENSORS_TYPES.get(entry["dtype"])) is None:
            # Such as four-bit floats, which are carried along as their bytes.
            shape, dtype = (*shape[:1], (end - start) // max((*shape[:1], 1))), torch.uint8
        tensors[name] = StoredTensor(shape, dtype, file, 8 + length + start)
    return tensors


class _Watched(io.RawIOBase):
    """A file that notes, by address, from where in it each buffer was filled.

    PyTorch reads a storage's bytes straight into the storage, in both of its formats.
    """

    def __init__(self, stream: BinaryIO, offsets: dict[int, int]) -> None:
        self._stream, self._offsets = stream, offsets

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        self._offsets[np.frombuffer(buffer, np.uint8).ctypes.data] = self._stream.tell()
        return int(self._stream.readinto(buffer))  # type: ignore[attr-defined]


def in_checkpoint(file: NamedFile) -> tuple[Checkpoint, dict[int, int]]:
    """What it holds, and each storage's offset.

    The offsets go by the storages' addresses. They are hints, which a writer must confirm.
    """
    offsets: dict[int, int] = {}
    checkpoint = load_checkpoint(
        file, through=lambda stream: _Watched(stream, offsets), takes_quantised=True
    )
    return checkpoint, offsets


def in_pt2(file: NamedFile) -> dict[str, StoredTensor]:
    from certmark_core.models.pt2.pt2_archive import Archive

    with refusing(file.name), zipfile.ZipFile(file.path) as zipped:
        archive = Archive(zipped)
        return {
            name: StoredTensor.of(view, file, archive.offset_of(name))
            for name, view in archive.views().items()
        }


def _parts_of(message: Any, kind: str) -> Iterator[Any]:
    """Every message of a kind in a protobuf, at any depth: in branches and functions too."""
    if message.DESCRIPTOR.name == kind:
        yield message
    if message.DESCRIPTOR.name == "TensorProto":
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for each in [value] if hasattr(value, "DESCRIPTOR") else value:
                yield from _parts_of(each, kind)


def _listed(attribute: Any) -> int:
    """How many numbers it lists, as a linear classifier does its weights. Axes do not count."""
    return len(attribute.floats) + len(attribute.ints) * (len(attribute.ints) > 2 * MAX_RANK)


def _onnx_tensor(proto: Any, main: NamedFile, extent: Any) -> StoredTensor | None:
    """Four-bit integers are widened to eight."""
    from onnx import helper, numpy_helper

    kind = helper.tensor_dtype_to_np_dtype(proto.data_type).name
    is_packed = kind in ("int4", "uint4")
    dtype = torch.int8 if is_packed else getattr(torch, kind, None)
    if not isinstance(dtype, torch.dtype) or min(proto.dims, default=1) < 1:
        return None
    if proto.data_location == proto.EXTERNAL:
        is_plain = extent is not None and not is_packed
        return (
            StoredTensor(tuple(proto.dims), dtype, extent.file, extent.offset) if is_plain else None
        )
    array = numpy_helper.to_array(proto)
    flat = array.astype(np.int8 if is_packed else array.dtype).reshape(-1)
    return StoredTensor.of(
        torch.from_numpy(flat.view(np.uint8)).view(dtype).view(array.shape), main
    )


def in_onnx(main: NamedFile, others: Sequence[NamedFile]) -> TensorFiles:
    """The main graph's initializers and constants are its `tensors`."""
    from certmark_core.models.onnx.protobuf import locate, parse_model, stored_tensors

    with refusing(main.name):
        model = parse_model(main.path)
        protos = stored_tensors(model.graph)
        extents, every = locate(protos, others), list(_parts_of(model, "TensorProto"))
        require_within(len(every), MAX_TENSORS, "tensors")
        total = sum(abs(math.prod(each.dims)) for each in every)
        require_within(total, MAX_STORED_ELEMENTS, "stored elements")
        named = {id(each) for each in protos.values()}
        inner = [each for each in every if id(each) not in named]
        tensors = {
            name: found
            for name, proto in protos.items()
            if (found := _onnx_tensor(proto, main, extents.get(name)))
        }
        nested = {
            f"{printable(proto.name)} (nested, {at})": found
            for at, proto in enumerate(inner)
            if (found := _onnx_tensor(proto, main, None))
        }
        scaled = {
            node.input[0]: (
                node.input[1],
                next(iter(node.input[2:]), None),
                next((each.i for each in node.attribute if each.name == "axis"), 1),
            )
            for node in model.graph.node
            if node.op_type == "DequantizeLinear"
        }
    unread = total - sum(each.size for each in (*tensors.values(), *nested.values()))
    unread += sum(map(_listed, _parts_of(model, "AttributeProto")))
    places = {extent.location: extent.file.name for extent in extents.values()} or None
    return TensorFiles(
        "onnx", (main, *others), tensors, ".", nested, unread, scaled, external_data=places
    )
