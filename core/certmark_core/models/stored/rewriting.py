"""Copy a model's files with new values in some tensors, and with every other byte as it was."""

import shutil
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from certmark_core.data.messages import printable
from certmark_core.models.formats import ZIP_START, sort_files
from certmark_core.models.pt2.pt2_archive import data_offset
from certmark_core.models.stored.tensors import StoredTensor, TensorFiles, raw_bytes
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile

# From a tensor's name to its new values, as consecutive blocks of rows. None leaves it as it is.
NewValues = Callable[[str], Iterable[Tensor] | None]

_HAS_DESCRIPTOR, _DESCRIPTOR_START = 0x08, b"PK\x07\x08"
_LOCAL_CHECKSUM, _LISTED_CHECKSUM = 14, 16
_LISTED = struct.Struct("<28xHHH12x")


def parts_of(opened: TensorFiles) -> list[list[int]]:
    """Groups of files, by position, that hold tensors and can each be rewritten by themselves."""
    if opened.format in ("onnx", "pt2"):
        return [list(range(len(opened.files)))]
    holding = {each.file for each in opened.tensors.values()}
    return [[at] for at, file in enumerate(opened.files) if file in holding]


def rewrite(
    opened: TensorFiles, part: Sequence[int], new_values: NewValues, folder: Path
) -> list[NamedFile]:
    """`opened`'s files, with those of one part replaced by copies in `folder`.

    Loaded tensors are overwritten on the way, so `opened` is of no use afterwards.
    """
    copies = {opened.files[at]: folder / str(at) for at in part}
    changed: dict[str, StoredTensor] = {}
    with ExitStack() as stack:
        streams = {
            file: stack.enter_context(Path(shutil.copyfile(file.path, path)).open("r+b"))
            for file, path in copies.items()
        }
        pending = [
            (name, tensor, values)
            for name, tensor in opened.tensors.items()
            if tensor.file in copies and (values := new_values(name)) is not None
        ]
        # All of them first, since a tensor may have several names or overlap another.
        pending = [(n, t, v if t.loaded is None else list(v)) for n, t, v in pending]
        for name, old in opened.stale.items():
            if (now := opened.tensors.get(name)) is not None and now.shape == old.shape:
                pending.append((name, old, list(new_values(name) or now.blocks())))
        if opened.format != "onnx":
            for storage in _storages(each for _, each, _ in pending):
                _require_in_place(storage, streams[storage.file])
        for name, tensor, values in pending:
            _put(tensor, values, streams[tensor.file])
            changed[name] = tensor
        if opened.format != "onnx":
            _write_storages([each for _, each, _ in pending], streams)
    if opened.format == "onnx":
        _write_onnx(copies[sort_files(opened.files, is_checked=True).main], changed)
    return [NamedFile(file.name, copies.get(file, file.path)) for file in opened.files]


def _put(tensor: StoredTensor, blocks: Iterable[Tensor], stream: BinaryIO) -> None:
    if tensor.loaded is not None:
        values = torch.cat([block.reshape(-1) for block in blocks])
        tensor.loaded.copy_(values.view(tensor.shape))
        return
    assert tensor.offset is not None
    stream.seek(tensor.offset)
    for block in blocks:
        stream.write(raw_bytes(block.to(tensor.dtype)))


def _storages(tensors: Iterable[StoredTensor]) -> list[StoredTensor]:
    """The distinct storages behind the loaded tensors, as vectors of bytes."""
    found = {}
    for each in tensors:
        if each.loaded is not None:
            storage = each.loaded.untyped_storage()
            content = torch.empty(0, dtype=torch.uint8).set_(storage)
            found[storage.data_ptr()] = StoredTensor.of(content, each.file, each.offset)
    return list(found.values())


def _require_in_place(storage: StoredTensor, stream: BinaryIO) -> None:
    stream.seek(storage.offset or 0)
    if storage.offset is None or stream.read(storage.size) != raw_bytes(storage.whole()):
        raise InputError(
            "unsupported_tensor",
            f"{printable(storage.file.name)} holds its tensors compressed or negated, so they "
            "cannot be changed in place.",
            "Save the model again with PyTorch, or as safetensors.",
        )


def _write_storages(tensors: Sequence[StoredTensor], streams: Mapping[NamedFile, BinaryIO]) -> None:
    checksums: dict[NamedFile, dict[int, int]] = {}
    for storage in _storages(tensors):
        assert storage.offset is not None
        streams[storage.file].seek(storage.offset)
        streams[storage.file].write(content := raw_bytes(storage.whole()))
        checksums.setdefault(storage.file, {})[storage.offset] = zlib.crc32(content)
    for file, by_offset in checksums.items():
        streams[file].seek(0)
        if streams[file].read(4) == ZIP_START:
            _write_checksums(streams[file], by_offset)


def _write_checksums(stream: BinaryIO, by_offset: Mapping[int, int]) -> None:
    """A zip gives each member's checksum twice: in its directory, and beside the member."""
    with zipfile.ZipFile(stream) as archive:
        members, listed_at = archive.infolist(), archive.start_dir
    for member in members:
        if (start := data_offset(stream, member)) in by_offset and member.file_size:
            beside = member.header_offset + _LOCAL_CHECKSUM
            if member.flag_bits & _HAS_DESCRIPTOR:
                beside = stream.seek(start + member.compress_size)
                beside += 4 * (stream.read(4) == _DESCRIPTOR_START)
            for place in (beside, listed_at + _LISTED_CHECKSUM):
                stream.seek(place)
                stream.write(by_offset[start].to_bytes(4, "little"))
        stream.seek(listed_at)
        listed_at += _LISTED.size + sum(_LISTED.unpack(stream.read(_LISTED.size)))


def _write_onnx(path: Path, changed: Mapping[str, StoredTensor]) -> None:
    """Put the loaded tensors back into the protobuf, and drop the external ones' checksums."""
    from certmark_core.models.onnx.protobuf import parse_model, store, stored_tensors

    model = parse_model(path)
    protos = stored_tensors(model.graph)
    for name, tensor in changed.items():
        store(protos[name], None if tensor.loaded is None else bytes(raw_bytes(tensor.loaded)))
    path.write_bytes(model.SerializeToString())
