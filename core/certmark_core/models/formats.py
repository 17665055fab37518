"""Tell a model's files apart by their content, and word the refusals that the formats share."""

import pickletools
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from mmap import ACCESS_READ, mmap
from typing import IO, Literal, cast

from certmark_core.data.messages import listing, printable, refusing_damage
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile, protobuf_fields

Format = Literal["safetensors", "checkpoint", "onnx", "pt2"]

# A safetensors header, or the pickle that lists a checkpoint's tensors.
MAX_INDEX_BYTES = 32 * 2**20

ZIP_START = b"PK\x03\x04"
_PICKLE_STARTS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))
# The first pickle of a checkpoint from before PyTorch 1.6 is this number.
OLD_CHECKPOINT = 0x1950A86A20F9469CFC6C
_ZIP_TAIL = 2**17
_NAMES = {
    "checkpoint": "a PyTorch checkpoint",
    "onnx": "ONNX",
    "ort": "ONNX Runtime's own format",
    "pt2": "a .pt2",
}
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer, which `git lfs pull` replaces with the file",
    b"<!doctype html": "a web page, as a failed download leaves",
    b"<html": "a web page, as a failed download leaves",
    b"\x89hdf": "HDF5, as Keras writes",
    b"pk\x03\x04": "a zip archive that neither torch.save nor torch.export wrote",
}

EXPORT_LINES = (
    "Where you trust the model, load it and export it:\n"
    "  program = torch.export.export(model.eval(), (example_batch,))\n"
    '  torch.export.save(program, "model.pt2")\n'
    "Then upload model.pt2."
)
# torch.export takes no scripted module.
_SCRIPT_LINES = (
    f"{EXPORT_LINES}\nThat needs the module from before scripting. With only this file, run "
    '`torch.onnx.export(torch.jit.load("model.pt"), (example_batch,), "model.onnx", dynamo=False)`.'
)
OR_EXPORT = "Any other network can be uploaded as ONNX, or as .pt2 from torch.export."


@dataclass(frozen=True)
class ModelFiles:
    """`others` are an ONNX model's external data, or the safetensors that go with a `.pt2`."""

    format: Format
    main: NamedFile
    others: tuple[NamedFile, ...] = ()


def sort_files(files: Sequence[NamedFile], *, is_checked: bool = False) -> ModelFiles:
    """Which part each file plays. Files that are not one model, in one way only, are refused.

    `is_checked` skips the search for other ways, for files that have been through it.
    """
    upload = _parts_played(files)
    # A seed's question has the names of several external files, and leaves out the graph's.
    if len(files) > 2 and not is_checked:
        require_named_graph(upload)
    for file in () if is_checked else files:
        # ONNX may keep its external data in safetensors.
        ours = upload.format if file == upload.main else "safetensors"
        if other := next((each for each in _loadable_as(file) if each != ours), None):
            raise InputError(
                "ambiguous_format",
                f"{printable(file.name)} could also be loaded as {_NAMES[other]}, so its runtime "
                "may find another model in it than certmark would.",
                "Save the model again with its own library, and upload only what that writes.",
            )
    return upload


def named_graph(files: Sequence[NamedFile]) -> ModelFiles | None:
    """ONNX with external data, going by the names alone."""
    graphs = [file for file in files if file.name.lower().endswith(".onnx")]
    if len(files) == 1 or len(graphs) != 1:
        return None
    return ModelFiles("onnx", graphs[0], tuple(file for file in files if file != graphs[0]))


def require_named_graph(upload: ModelFiles) -> None:
    is_split = upload.format == "onnx" and upload.others
    if is_split and named_graph([upload.main, *upload.others]) != upload:
        raise InputError(
            "ambiguous_format",
            f"The files' names do not show that {printable(upload.main.name)} is the graph.",
            "End the graph's name, and no other, with .onnx.",
        )


def _loadable_as(file: NamedFile) -> Iterator[str]:
    """Each loader that might accept the file. They look in different places, so several can."""
    start = _start(file)
    if start.startswith(ZIP_START) and (kind := _zip_format(file)):
        yield kind
        return
    if not start:
        return
    if start[4:8] == b"ORTM":
        yield "ort"
    with file.path.open("rb") as stream, mmap(stream.fileno(), 0, access=ACCESS_READ) as data:
        # A zip is found from its end, whatever comes before it.
        if data.find(b"PK\x05\x06", -_ZIP_TAIL) >= 0 and data.find(b"PK\x01\x02") >= 0:
            yield "pt2"
        data.seek(0)
        with suppress(ValueError):
            first_pickle = pickletools.genops(cast("IO[bytes]", data))
            if any(value == OLD_CHECKPOINT for _, value, _ in first_pickle):
                yield "checkpoint"
        with memoryview(data) as view:
            has_nodes = len(view) < 2**31 and bool(protobuf_fields(view, 7, 1))
    if has_nodes:
        yield "onnx"


def _parts_played(files: Sequence[NamedFile]) -> ModelFiles:
    if not files:
        raise InputError("no_model", "No model file was given.", "Upload one.")
    formats = {file: format_of(file) for file in files}
    graphs = [file for file in files if formats[file] == "onnx"]
    if len(graphs) > 1:  # External data is raw numbers, which can begin as anything does.
        graphs = [file for file in graphs if file.name.lower().endswith(".onnx")]
    if len(graphs) == 1:
        return ModelFiles("onnx", graphs[0], tuple(file for file in files if file != graphs[0]))
    known = {kind: file for file, kind in formats.items() if kind}
    if not known:
        raise _unknown_format(files[0])
    if len(files) == 1:
        return ModelFiles(*known.popitem())
    if len(files) == 2 and known.keys() == {"pt2", "safetensors"}:
        return ModelFiles("pt2", known["pt2"], (known["safetensors"],))
    raise InputError(
        "too_many_files",
        f"These files are not one model: {listing(file.name for file in files)}.",
        f"Upload one, such as {printable(next(iter(known.values())).name)}. Only ONNX with its "
        "external data, .pt2 with safetensors, and shards with their index, go together.",
    )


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


def _unknown_format(file: NamedFile) -> InputError:
    start = _start(file).lower()
    if start.startswith(b"\x1f\x8b"):
        return InputError(
            "unknown_format",
            f"{printable(file.name)} is compressed with gzip.",
            "Unpack it with `gunzip`. The command line and the Python client unpack a lone "
            "NAME.onnx.gz by themselves.",
        )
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
    with refusing_damage(file.name), zipfile.ZipFile(file.path) as archive:
        names = archive.namelist()
    # PyTorch puts every record in one folder, named after the file.
    records = {name.partition("/")[2] for name in names} | set(names)
    if records & {"archive_format", "serialized_exported_program.json"}:
        return "pt2"
    if "constants.pkl" in records:
        raise runs_code(file.name, "TorchScript", _SCRIPT_LINES)
    return "checkpoint" if "data.pkl" in records else None


def record_fault(record: zipfile.ZipInfo) -> str | None:
    """Why PyTorch would not read this member of a zip as `zipfile` does, to follow its name."""
    # zipfile bounds what one step of decompression may yield only for deflate.
    if record.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return "is compressed in a way that PyTorch does not read"
    if record.compress_type == zipfile.ZIP_STORED and record.compress_size != record.file_size:
        return "has two sizes"
    # PyTorch leaves such a record's tensor uninitialised.
    is_folder = record.is_dir() or record.external_attr & 0x10
    return "is marked as a folder" if record.file_size and is_folder else None


def runs_code(name: str, what: str, remedy: str = EXPORT_LINES) -> InputError:
    return InputError(
        "unsafe_file",
        f"{printable(name)} is {what}, and loading it would run code from the file.",
        remedy,
    )
