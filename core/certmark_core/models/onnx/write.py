"""Put a graph's weights back into the ONNX file that it came from."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from certmark_core.graph.graph import Graph
from certmark_core.graph.refusals import refusing
from certmark_core.models.onnx.parse import parse_model
from certmark_core.models.onnx.read import read_proto
from certmark_core.models.onnx.tensors import locate, stored_tensors
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile


def write_onnx(
    main: NamedFile, others: Sequence[NamedFile], graph: Graph, folder: Path
) -> list[NamedFile]:
    """Copies of the files, in order and under their names, with `graph`'s weights and buffers.

    Each tensor keeps its place and type, so a half-precision file rounds what it is given.
    """
    with refusing(main.name):
        model = parse_model(main.path)
        original, _ = read_proto(model, others, graph.input_shape)
    tensors = {**graph.weights, **graph.buffers}
    expected = {**original.graph.weights, **original.graph.buffers}
    if _shapes(tensors) != _shapes(expected):
        raise ValueError("the graph's tensors are not those of this ONNX file")
    copies = {
        file: NamedFile(file.name, folder / f"external-{at}.data") for at, file in enumerate(others)
    }
    for file, copy in copies.items():
        shutil.copyfile(file.path, copy.path)
    stored = stored_tensors(model.graph)
    extents = locate(stored, others)
    for name, tensor in tensors.items():
        if name in original.repeated:
            # The graph reads, and so trains, only the first copy; the file reads them all.
            tensor = tensor.narrow(original.repeated[name], 0, 1).expand_as(tensor)
        proto = stored[name]
        encoded = _encoded(name, tensor, proto)
        if name not in extents:
            proto.CopyFrom(encoded)
            continue
        with copies[extents[name].file].path.open("r+b") as data:
            data.seek(extents[name].offset)
            data.write(encoded.raw_data)
    for name in extents:
        kept = [entry for entry in stored[name].external_data if entry.key != "checksum"]
        stored[name].ClearField("external_data")
        stored[name].external_data.extend(kept)
    written = NamedFile(main.name, folder / "model.onnx")
    written.path.write_bytes(model.SerializeToString())
    return [written, *copies.values()]


def _shapes(tensors: dict[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _encoded(name: str, tensor: Tensor, like: TensorProto) -> TensorProto:
    with np.errstate(over="ignore"):
        array = tensor.numpy(force=True).astype(helper.tensor_dtype_to_np_dtype(like.data_type))
    if not np.isfinite(array).all():
        raise InputError(
            "non_finite_weights",
            f"The tensor {name} is NaN, infinite, or too large for the file's type.",
            "Train with a lower learning rate, or from a float32 export.",
        )
    return numpy_helper.from_array(array, like.name)
