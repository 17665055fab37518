"""Which part each of a model's files plays."""

from collections.abc import Sequence
from dataclasses import dataclass

from certmark_core.graph.refusals import printable
from certmark_core.models.formats import Format, format_of, unknown_format
from certmark_core.models.messages import listed
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile


@dataclass(frozen=True)
class Upload:
    """`others` are an ONNX model's external data, or the safetensors that go with a `.pt2`."""

    format: Format
    main: NamedFile
    others: tuple[NamedFile, ...] = ()


def sort_files(files: Sequence[NamedFile]) -> Upload:
    if not files:
        raise InputError("no_model", "No model file was given.", "Upload one.")
    formats = {file: format_of(file) for file in files}
    graphs = [file for file in files if formats[file] == "onnx"]
    if len(graphs) > 1:  # External data is raw numbers, which can begin as anything does.
        graphs = [file for file in graphs if file.name.lower().endswith(".onnx")]
    if len(graphs) == 1:
        return Upload("onnx", graphs[0], tuple(file for file in files if file != graphs[0]))
    known = {kind: file for file, kind in formats.items() if kind}
    if not known:
        raise unknown_format(files[0])
    if len(files) == 1:
        return Upload(*known.popitem())
    if len(files) == 2 and known.keys() == {"pt2", "safetensors"}:
        return Upload("pt2", known["pt2"], (known["safetensors"],))
    raise InputError(
        "too_many_files",
        f"These files are not one model: {listed(file.name for file in files)}.",
        f"Upload one, such as {printable(next(iter(known.values())).name)}. Only ONNX with its "
        "external data, and .pt2 with safetensors, go together.",
    )
