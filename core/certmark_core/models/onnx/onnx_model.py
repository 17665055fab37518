"""Read an ONNX file and its external data as a model, and put trained weights back into them."""

import math
import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Self

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from certmark_core.data.messages import listing
from certmark_core.graph.file_graph import (
    EVALUATION_MODE,
    PRECISION,
    FileGraph,
    read_graph,
    settled_shape,
)
from certmark_core.graph.graph import Graph
from certmark_core.graph.refusals import WITH_THE_FILE_ALONE, refusing
from certmark_core.graph.text_graph import LENGTHS, TextSettings, read_text_graph
from certmark_core.graph.trace import Operand, Trace
from certmark_core.graph.whole_numbers import text_inputs
from certmark_core.models.model import Model
from certmark_core.models.onnx.believed_shapes import require_believed_shapes
from certmark_core.models.onnx.fusions import require_no_wrong_fusion, rounded_gelu
from certmark_core.models.onnx.labels import Labels, labels_of
from certmark_core.models.onnx.ml_operators import (
    held_lists,
    in_standard_operators,
    replace_lists,
    require_scaled_rows,
)
from certmark_core.models.onnx.onnx_text import (
    fixed_sizes,
    require_guards_of_softmax,
    text_inputs_of,
)
from certmark_core.models.onnx.pieces import Translation
from certmark_core.models.onnx.protobuf import (
    REALS,
    load,
    locate,
    parse_model,
    store,
    stored_tensors,
    type_name,
)
from certmark_core.models.onnx.tensor_roles import Role, assign_roles, role_warnings
from certmark_core.models.onnx.translate import Scope, needed_nodes, opset_of
from certmark_core.models.onnx.trial_pieces import require_same_pieces
from certmark_core.models.onnx.unused_nodes import running_nodes, unread
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelInfo

_ONE_EACH = {
    "input": "To be run, it must hold its weights and take one array. skl2onnx exports that from "
    f"an array, and not from a data frame. {WITH_THE_FILE_ALONE}",
    "output": "Keep the one that holds the scores: `onnx.utils.extract_model(path, new_path, "
    "[input_name], [output_name])`.",
}


def read_onnx(
    main: NamedFile,
    others: Sequence[NamedFile],
    input_shape: tuple[int, ...] | None,
    text: TextSettings | None = None,
) -> Model:
    """`others` hold external data. `input_shape` is needed only where sizes are left open.

    `text` is what its folder says, should it be a text model.
    """
    with refusing(main.name):
        reading, info, translations = _read_proto(parse_model(main.path), others, input_shape, text)
    # These two say that the runtime computes something else.
    if {PRECISION, EVALUATION_MODE}.isdisjoint(info.repairs):
        found = require_same_pieces(main, others, translations, reading.graph.tokens)
        info = info.model_copy(update={"repairs": (*info.repairs, *found)})
    return Model(reading.graph, info)


def _read_proto(
    model: onnx.ModelProto,
    others: Sequence[NamedFile],
    input_shape: tuple[int, ...] | None,
    text: TextSettings | None,
) -> tuple[FileGraph, ModelInfo, list[Translation]]:
    """Read the nodes that the scores need. Any others are held to the same rules, apart."""
    file = _File.of(model)
    read = partial(_read_nodes, file, others, input_shape, text)
    reading, info, translations = read(needed := needed_nodes(file.model))
    try:
        with refusing("The file"):
            running = running_nodes(file.model, file.labels)
            repairs = read(running)[1].repairs if len(running) > len(needed) else ()
        is_training = EVALUATION_MODE in {*repairs} - {*info.repairs}
        found = [unread("One is in training mode.")] * is_training
    except InputError as refusal:
        found = [unread(refusal.cause)]
    return reading, info.model_copy(update={"repairs": (*info.repairs, *found)}), translations


@dataclass(frozen=True)
class _File:
    """`model` is in standard operators, and has the scores as its output."""

    model: onnx.ModelProto
    labels: Labels | None
    has_scalers: bool

    @classmethod
    def of(cls, model: onnx.ModelProto) -> Self:
        if not model.HasField("graph"):
            raise ValueError("it holds no graph")
        labels = labels_of(model)
        has_scalers = model.producer_name == "skl2onnx" or bool(held_lists(model))
        return cls(in_standard_operators(labels.scored if labels else model), labels, has_scalers)


def _read_nodes(
    file: _File,
    others: Sequence[NamedFile],
    input_shape: tuple[int, ...] | None,
    text: TextSettings | None,
    nodes: Sequence[onnx.NodeProto],
) -> tuple[FileGraph, ModelInfo, list[Translation]]:
    model, labels, has_scalers = file.model, file.labels, file.has_scalers
    opset = opset_of(model)
    stored = stored_tensors(model.graph)
    extents = locate(stored, others)
    inputs = [each for each in model.graph.input if each.name not in stored]
    of_text = text_inputs_of(inputs)
    source = of_text["ids"] if of_text else _only(inputs, "input")
    output = _only(model.graph.output, "output")
    declared = list(fixed_sizes(source)) if of_text else _declared_shape(source, input_shape)
    used = {name for node in nodes for name in node.input}
    tensors = {}
    for name, proto in stored.items():
        if name in used:
            with refusing(f"The tensor {name}"):
                tensors[name] = load(proto, extents.get(name))
    repairs = [labels.notice] if labels else []
    roles: dict[str, Role] = {}
    translations: list[Translation] = []

    @cache
    def roles_at(size: int) -> dict[str, Role]:
        return assign_roles(model.graph, nodes, tensors, source.name, size, has_scalers=has_scalers)

    settings = text or TextSettings()

    def translate(trace: Trace) -> Operand:
        # By the input that is read, since an option that changes no shape must change no role.
        size = (declared[-1] or 1) if of_text else math.prod(trace.input.shape) // trace.batch
        roles.update(roles_at(size))
        scope = Scope(trace, tensors, roles_at(size))
        if of_text:
            given = text_inputs(trace, settings.pad)
            for role, each in of_text.items():
                is_real = each.type.tensor_type.elem_type in REALS
                operand = (
                    given.types.float() if is_real and role == "types" else getattr(given, role)
                )
                scope.define(each.name, operand, is_integer=not is_real)
        else:
            scope.define(source.name, trace.input)
        scope.run(nodes, opset)
        require_guards_of_softmax(nodes)
        require_no_wrong_fusion(nodes, scope.get)
        require_believed_shapes(model.graph, nodes, opset, trace, scope.get)
        require_scaled_rows(nodes, scope.get)
        repairs.extend(scope.repairs)
        if labels:
            labels.require_fitting(tuple(scope.get(output.name).shape))
        translations.append(Translation(trace, scope.operands))
        return scope.get(output.name)

    if of_text:
        reading = read_text_graph(translate, declared, settings, has_mask="mask" in of_text)
    else:
        reading = read_graph(translate, declared, input_shape)
    repairs += rounded_gelu(nodes, translations[0])
    # A float64 constant is folded as such, and changes nothing.
    folded = {name for name in tensors if roles[name] in (Role.SCALAR, Role.SETTING)}
    types = {each.type.tensor_type.elem_type for each in inputs}
    types |= {stored[name].data_type for name in folded} - {TensorProto.DOUBLE}
    types |= {stored[name].data_type for name in tensors.keys() - folded}
    repairs[:0] = [PRECISION] if types & REALS != {TensorProto.FLOAT} else []
    info = reading.describe("onnx", repairs, role_warnings(model.graph, roles))
    external = {extent.location: extent.file.name for extent in extents.values()}
    found = {"external_data": external or None, "class_names": labels and labels.class_names}
    return reading, info.model_copy(update=found), translations


@dataclass(frozen=True)
class Signature:
    """How a file with one output is fed. `copies` fill its batch, and are None if it has none."""

    input_shape: tuple[int, ...]
    input_type: int
    is_fixed: bool
    copies: int | None


def signature_of(model: onnx.ModelProto, input_shape: tuple[int, ...] | None) -> Signature:
    stored = {proto.name for proto in model.graph.initializer}
    source = _only([each for each in model.graph.input if each.name not in stored], "input")
    _only(model.graph.output, "output")
    declared = _declared_shape(source, input_shape)
    sizes, copies = (declared[1:], declared[0] or 1) if len(declared) > 1 else (declared, None)
    shape = settled_shape(sizes, input_shape)
    return Signature(shape, source.type.tensor_type.elem_type, None not in sizes, copies)


def _only(values: Collection[onnx.ValueInfoProto], noun: str) -> onnx.ValueInfoProto:
    if len(values) != 1:
        raise InputError(
            "not_a_classifier",
            f"The model has {len(values)} {noun}s: {listing(each.name for each in values)}.",
            _ONE_EACH[noun],
        )
    return next(iter(values))


def _declared_shape(source: onnx.ValueInfoProto, given: tuple[int, ...] | None) -> list[int | None]:
    declared = source.type.tensor_type
    if declared.elem_type not in REALS:
        raise InputError(
            "unsupported_input",
            f"The model's input has type {type_name(declared.elem_type)}.",
            f"To be run, it must take real numbers. {WITH_THE_FILE_ALONE}",
        )
    if not declared.HasField("shape"):
        return [None] * (1 + len(given or (None,)))
    return [dim.dim_value if dim.dim_value > 0 else None for dim in declared.shape.dim]


def write_onnx(
    main: NamedFile, others: Sequence[NamedFile], graph: Graph, folder: Path
) -> list[NamedFile]:
    """Copies of the files, in order and under their names, with `graph`'s weights and buffers.

    Each tensor keeps its place and type, so a half-precision file rounds what it is given.
    """
    with refusing(main.name):
        file, text = _File.of(model := parse_model(main.path)), TextSettings(LENGTHS[0])
        original, *_ = _read_nodes(file, others, graph.input_shape, text, needed_nodes(file.model))
    tensors = {**graph.weights, **graph.buffers}
    expected = {**original.graph.weights, **original.graph.buffers}
    if _shapes(tensors) != _shapes(expected):
        raise ValueError("the graph's tensors are not those of this ONNX file")
    copies = {
        each: NamedFile(each.name, folder / f"external-{at}.data") for at, each in enumerate(others)
    }
    for each, copy in copies.items():
        shutil.copyfile(each.path, copy.path)
    stored = stored_tensors(model.graph)
    extents = locate(stored, others)
    for name in replace_lists(model, tensors):
        del tensors[name]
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
        store(stored[name], None)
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
