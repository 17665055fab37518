"""An ONNX file, with its external data, as a model."""

import math
from collections.abc import Collection, Sequence

import onnx
from onnx import TensorProto

from certmark_core.graph.reading import PRECISION, Reading, read_graph
from certmark_core.graph.refusals import listing, refusing
from certmark_core.graph.trace import Operand, Trace
from certmark_core.models.model import Model
from certmark_core.models.onnx.parse import parse_model
from certmark_core.models.onnx.roles import Role, assign_roles, role_warnings
from certmark_core.models.onnx.tensors import REALS, load, locate, stored_tensors, type_name
from certmark_core.models.onnx.translate import Scope, needed_nodes, opset_of
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelInfo


def read_onnx(
    main: NamedFile, others: Sequence[NamedFile], input_shape: tuple[int, ...] | None
) -> Model:
    """`others` hold external data. `input_shape` is needed only where sizes are left open."""
    with refusing(main.name):
        reading, info = read_proto(parse_model(main.path), others, input_shape)
    return Model(reading.graph, info)


def read_proto(
    model: onnx.ModelProto, others: Sequence[NamedFile], input_shape: tuple[int, ...] | None
) -> tuple[Reading, ModelInfo]:
    if not model.HasField("graph"):
        raise ValueError("it holds no graph")
    nodes, opset = needed_nodes(model), opset_of(model)
    stored = stored_tensors(model.graph)
    extents = locate(stored, others)
    source = _only([each for each in model.graph.input if each.name not in stored], "input")
    output = _only(model.graph.output, "output")
    declared = _declared_shape(source, input_shape)
    used = {name for node in nodes for name in node.input}
    tensors = {}
    for name, proto in stored.items():
        if name in used:
            with refusing(f"The tensor {name}"):
                tensors[name] = load(proto, extents.get(name))
    input_size = math.prod(size or 1 for size in input_shape or declared[1:])
    roles = assign_roles(model.graph, nodes, tensors, source.name, input_size)
    # A float64 constant is folded as such, and changes nothing.
    folded = {name for name in tensors if roles[name] in (Role.SCALAR, Role.SETTING)}
    types = {source.type.tensor_type.elem_type}
    types |= {stored[name].data_type for name in folded} - {TensorProto.DOUBLE}
    types |= {stored[name].data_type for name in tensors.keys() - folded}
    repairs = [PRECISION] if types & REALS != {TensorProto.FLOAT} else []

    def translate(trace: Trace) -> Operand:
        scope = Scope(trace, tensors, roles)
        scope.define(source.name, trace.input)
        scope.run(nodes, opset)
        repairs.extend(scope.repairs)
        return scope.get(output.name)

    reading = read_graph(translate, declared, input_shape)
    return reading, reading.describe("onnx", repairs, role_warnings(model.graph, roles))


def _only(values: Collection[onnx.ValueInfoProto], noun: str) -> onnx.ValueInfoProto:
    if len(values) != 1:
        raise InputError(
            "not_a_classifier",
            f"The model has {len(values)} {noun}s: {listing(each.name for each in values)}.",
            "Export it with its weights, one input, and its logits as the only output.",
        )
    return next(iter(values))


def _declared_shape(source: onnx.ValueInfoProto, given: tuple[int, ...] | None) -> list[int | None]:
    declared = source.type.tensor_type
    if declared.elem_type not in REALS:
        raise InputError(
            "unsupported_input",
            f"The model's input has type {type_name(declared.elem_type)}.",
            "Export it with a float32 input.",
        )
    if not declared.HasField("shape"):
        return [None] * (1 + len(given or (None,)))
    return [dim.dim_value if dim.dim_value > 0 else None for dim in declared.shape.dim]
