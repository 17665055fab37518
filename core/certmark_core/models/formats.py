"""Tell a model file's format from its content."""

import zipfile
from typing import Literal

from certmark_core.graph.refusals import printable
from certmark_core.models.messages import damaged, runs_code
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile

Format = Literal["safetensors", "checkpoint", "onnx", "pt2"]

ZIP_START = b"PK\x03\x04"
_PICKLE_STARTS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer, which `git lfs pull` replaces with the file",
    b"<!doctype html": "a web page, as a failed download leaves",
    b"<html": "a web page, as a failed download leaves",
    b"\x89hdf": "HDF5, as Keras writes",
    b"\x1f\x8b": "compressed with gzip",
    b"pk\x03\x04": "a zip archive that neither torch.save nor torch.export wrote",
}


def format_of(file: NamedFile) -> Format | None:
    """None for any other file, such as the external weights of an ONNX model."""
    start = _start(file)
    # A safetensors header's length can begin like any of the others, so it is tried first.
    if start[4:9] == b"\0\0\0\0{" and start[9:].lstrip()[:1] in (b'"', b"}"):
        return "safetensors"
    if start.startswith(ZIP_START):
        return _zip_format(file)
    if start.startswith(_PICKLE_STARTS):
        return "checkpoint"
    # Field 1 of an ONNX model is its IR version, a small number. A later field's tag follows.
    if len(start) > 2 and start[0] == 0x08 and 0 < start[1] < 64 and start[2] in b'\x12\x1a"(2:B':
        return "onnx"
    return None


def unknown_format(file: NamedFile) -> InputError:
    start = _start(file).lower()
    known = (what for mark, what in _LOOKALIKES.items() if start.startswith(mark))
    what = next(known, "not a model in a known format") if start else "empty"
    return InputError(
        "unknown_format",
        f"{printable(file.name)} is {what}.",
        "Upload safetensors, a PyTorch checkpoint, ONNX, or .pt2 from torch.export.",
    )


def _start(file: NamedFile) -> bytes:
    with file.path.open("rb") as stream:
        return stream.read(64)


def _zip_format(file: NamedFile) -> Format | None:
    try:
        with zipfile.ZipFile(file.path) as archive:
            names = archive.namelist()
    except Exception as error:  # zipfile reports damage through many types.
        raise damaged(file.name, error) from error
    # PyTorch puts every record in one folder, named after the file.
    records = {name.partition("/")[2] for name in names} | set(names)
    if records & {"archive_format", "serialized_exported_program.json"}:
        return "pt2"
    if "constants.pkl" in records:
        raise runs_code(file.name, "TorchScript")
    return "checkpoint" if "data.pkl" in records else None
