"""Run an ONNX file in ONNX Runtime, once our reader has accepted it.

The runtime gets only the operators that the reader knows, with their tensors inside the model, so
it opens no path and loads no library that the file names. It gets the nodes that no output needs
too, since they change what its optimiser does to the others.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from certmark_core.data.messages import listing
from certmark_core.models.onnx.labels import LINEAR, LOOKUP, Labels, labels_of
from certmark_core.models.onnx.ml_operators import SCALER, replace_lists
from certmark_core.models.onnx.onnx_text import text_inputs_of
from certmark_core.models.onnx.protobuf import locate, parse_model, stored_tensors
from certmark_core.models.onnx.runtime_process import new_session
from certmark_core.models.onnx.translate import unknown_operators
from certmark_core.schemas.files import NamedFile

_MAY_NAME_FILES = {"g", "graphs", "tensors", "sparse_tensor", "sparse_tensors"}
# Beside those that the reader translates: what turns scores into a label and probabilities.
AFTER_SCORES = {"ArgMax", "ai.onnx.ml.ZipMap", "ai.onnx.ml.Normalizer", LINEAR, LOOKUP, SCALER}

# From inputs, or for a text model from ids and a mask.
Run = Callable[..., Tensor]


def open_session(
    main: NamedFile,
    others: Sequence[NamedFile],
    weights: Mapping[str, Tensor],
    rank: int | None = None,
) -> tuple[Run, int | None, Run | None]:
    """The file's scores on a CPU, its batch size if that is fixed, and its label output if any.

    Labels come from the file as it stands, as the numbers of their classes.
    `weights` stand in for the stored tensors of their names. `rank` is that of one input, which
    tells whether the file has a batch axis.
    """
    model = self_contained(parse_model(main.path), others)
    for name, proto in stored_tensors(model.graph).items():
        if name in weights:
            like = helper.tensor_dtype_to_np_dtype(proto.data_type)
            proto.CopyFrom(numpy_helper.from_array(weights[name].numpy().astype(like), proto.name))
    replace_lists(model, weights)
    labels = labels_of(model)
    outputs, batch = _started(labels.scored if labels else model, rank)

    def scores(x: Tensor, *mask: Tensor) -> Tensor:
        (output,) = outputs(x, None, *mask)
        return torch.from_numpy(np.asarray(output, np.float64))

    return scores, batch, _labelling(model, labels, rank) if labels else None


def _labelling(model: onnx.ModelProto, labels: Labels, rank: int | None) -> Run:
    outputs, _ = _started(model, rank)

    def run(x: Tensor, *mask: Tensor) -> Tensor:
        given = np.asarray(outputs(x, [labels.output], *mask)[0]).flatten().tolist()
        return torch.tensor([labels.number_of(each) for each in given])

    return run


def _started(model: onnx.ModelProto, rank: int | None) -> tuple[Callable[..., Any], int | None]:
    """A function from inputs to the named outputs, and the batch size if that is fixed."""
    stored = {proto.name for proto in model.graph.initializer}
    inputs = [each for each in model.graph.input if each.name not in stored]
    of_text = text_inputs_of(inputs)
    declared = (of_text["ids"] if of_text else inputs[0]).type.tensor_type
    session = new_session(model.SerializeToString(), torch.get_num_threads())

    is_unbatched = len(declared.shape.dim) == rank

    def run(x: Tensor, names: list[str] | None, mask: Tensor | None = None) -> Any:
        fed = [(inputs[0], x[0] if is_unbatched else x)]
        if mask is not None:
            given = {"ids": x, "mask": mask, "types": torch.zeros_like(x)}
            fed = [(each, given[role]) for role, each in of_text.items()]
        return session.run(names, {each.name: as_declared(each, t.numpy()) for each, t in fed})

    batch = declared.shape.dim[0].dim_value if declared.shape.dim else 0
    return run, 1 if is_unbatched else batch if batch > 0 else None


def as_declared(declared: onnx.ValueInfoProto, x: NDArray[Any]) -> NDArray[Any]:
    dtype = helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type)
    return x.astype(dtype, copy=False)


def self_contained(model: onnx.ModelProto, others: Sequence[NamedFile]) -> onnx.ModelProto:
    """As `with_tensors_inside`. Raises ValueError for a model that the runtime is not given."""
    if unknown := sorted({*unknown_operators(model, model.graph.node)} - AFTER_SCORES):
        raise ValueError(f"it has unused operators that certmark does not run: {listing(unknown)}")
    return with_tensors_inside(model, others)


def with_tensors_inside(model: onnx.ModelProto, others: Sequence[NamedFile]) -> onnx.ModelProto:
    """A model that names no file, and brings no functions or settings for the runtime."""
    stored = stored_tensors(model.graph)
    for name, extent in locate(stored, others).items():
        with extent.file.path.open("rb") as data:
            data.seek(extent.offset)
            stored[name].raw_data = data.read(extent.length)
        stored[name].ClearField("external_data")
        stored[name].data_location = TensorProto.DEFAULT
    for attribute in (each for node in model.graph.node for each in node.attribute):
        held = {field.name for field, _ in attribute.ListFields()}
        if held & _MAY_NAME_FILES or attribute.t.data_location == TensorProto.EXTERNAL:
            raise ValueError(f"a node's `{attribute.name}` could name another file")
    opsets = model.opset_import
    return helper.make_model(model.graph, ir_version=model.ir_version, opset_imports=opsets)
