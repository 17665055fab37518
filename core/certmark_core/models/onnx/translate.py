"""Run through an ONNX graph's nodes, translating each into a trace."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import Any

import onnx
from onnx import helper
from torch import Tensor

from certmark_core.data.messages import printable
from certmark_core.graph import open_batch, whole_numbers
from certmark_core.graph.refusals import (
    MAX_NODES,
    UnsupportedVariantError,
    refusing,
    require_within,
    unsupported_operators,
)
from certmark_core.graph.trace import Operand, Trace, Value
from certmark_core.models.onnx import (
    onnx_arithmetic,
    onnx_layers,
    onnx_resampling,
    onnx_shapes,
    onnx_text,
)
from certmark_core.models.onnx.onnx_shapes import Context, is_whole
from certmark_core.models.onnx.other_models import refusal_of
from certmark_core.models.onnx.protobuf import REALS
from certmark_core.models.onnx.tensor_roles import BUFFERS, Role
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError

TRANSLATIONS = onnx_resampling.TABLE | onnx_arithmetic.TABLE | onnx_layers.TABLE | onnx_shapes.TABLE
TRANSLATIONS |= onnx_text.TABLE

# The newest is the last whose changes to these operators are checked by the tests.
OPSETS = range(7, 30)
_STANDARD = ("", "ai.onnx")
_TESTS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN")

# Where an open batch's size may end up: the position of each operator's shape.
_SHAPE_AT = {"Reshape": 1, "Expand": 1, "Tile": 1, "ConstantOfShape": 0, "Resize": 3}
_MOVES = "Shape Identity Gather Slice Split Squeeze Unsqueeze Reshape Expand Abs"
_ON_SIZES: dict[str, open_batch.Rule] = {
    **dict.fromkeys(_MOVES.split(), open_batch.moved),
    **dict.fromkeys(("Cast", "CastLike", "Floor", "Ceil"), open_batch.converted),
    "Concat": open_batch.joined,
    "Where": open_batch.chosen,
    "Mul": open_batch.product,
    "Div": open_batch.quotient,
    "Equal": open_batch.compared,
}


def opset_of(model: onnx.ModelProto) -> int:
    versions = {entry.version for entry in model.opset_import if entry.domain in _STANDARD}
    if len(versions) != 1 or not versions <= set(OPSETS):
        raise InputError(
            "unsupported_opset",
            f"The model's opset is {printable(sorted(versions) or 'missing')}.",
            f"Convert it to one from {OPSETS[0]} to {OPSETS[-1]}, with "
            "`onnx.version_converter.convert_version(onnx.load(path), 17)`.",
        )
    return int(versions.pop())


def needed_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on, but for Constants. Refuses unknown operators."""
    return to_translate(model, nodes_behind(model, [each.name for each in model.graph.output]))


def nodes_behind(model: onnx.ModelProto, names: Iterable[str]) -> list[onnx.NodeProto]:
    """In order, the nodes that these values depend on."""
    needed, nodes = set(names), []
    for node in reversed(sorted_nodes(model)):
        if needed.intersection(node.output):
            needed.update(name for name in node.input if name)
            nodes.append(node)
    return nodes[::-1]


def to_translate(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Without the Constants, which are stored tensors. Refuses unknown operators."""
    if missing := unknown_operators(model, nodes):
        raise refusal_of(missing)
    return [node for node in nodes if node.op_type != "Constant"]


def sorted_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Each node after those that it reads, since the runtime sorts them too.

    A sorted file keeps its order.
    """
    require_within(len(model.graph.node), MAX_NODES, "operators")
    _require_single_names(model.graph)
    nodes = list(model.graph.node)
    places = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    reads = {
        at: [places[name] for name in node.input if name in places] for at, node in enumerate(nodes)
    }
    if all(source < at for at, sources in reads.items() for source in sources):
        return nodes
    return [nodes[at] for at in TopologicalSorter(reads).static_order()]


def producers_of(model: onnx.ModelProto) -> dict[str, onnx.NodeProto]:
    """The node that yields each value, in a graph that has no cycle."""
    return {name: node for node in sorted_nodes(model) for name in node.output if name}


def operator_of(node: onnx.NodeProto) -> str:
    """Its name, after its domain unless that is the standard one."""
    return str(node.op_type) if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    attrs = {each.name: _attribute(each) for each in node.attribute}
    if len(attrs) < len(node.attribute):
        raise ValueError(f"a {node.op_type} gives one attribute twice")
    return attrs


def unknown_operators(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> list[str]:
    redefined = {function.name for function in model.functions if function.domain in _STANDARD}
    return sorted({operator_of(node) for node in nodes} - ({"Constant", *TRANSLATIONS} - redefined))


def _require_single_names(graph: onnx.GraphProto) -> None:
    """Where a name has two meanings, a runtime may take the one that we do not."""
    if graph.sparse_initializer:
        raise unsupported_operators(["sparse initializers"])
    given = {each.name for each in (*graph.input, *graph.initializer)}
    made = Counter(name for node in graph.node for name in node.output if name)
    if doubled := [name for name, count in made.items() if count + (name in given) > 1]:
        raise ValueError(f"{doubled[0]} is defined twice")


class Scope:
    """The values of one translation, by the file's names."""

    def __init__(
        self, trace: Trace, tensors: Mapping[str, Tensor], roles: Mapping[str, Role]
    ) -> None:
        self.trace = trace
        self.repairs: list[Notice] = []
        self.operands: dict[str, Operand] = {}
        self._left_out: dict[str, str] = {}
        # The values that the file holds as integers or truths.
        self._integers: set[str] = set()
        for name, tensor in tensors.items():
            if roles[name] is Role.WEIGHT:
                self.define(name, trace.weight(name, tensor))
            else:
                self.define(name, trace.buffer(name, tensor) if roles[name] in BUFFERS else tensor)

    def define(self, name: str, operand: Operand, *, is_integer: bool = False) -> None:
        if name in self.operands:
            raise ValueError(f"{name} is defined twice")
        if is_whole(operand) or (is_integer and isinstance(operand, Value)):
            if isinstance(operand, Value) and not whole_numbers.is_whole(self.trace, operand):
                raise UnsupportedVariantError("integers that may not stay whole and below 2²⁴")
            self._integers.add(name)
        self.operands[name] = operand

    def get(self, name: str) -> Operand:
        if name in self._left_out:
            with refusing(self._left_out[name]):
                raise UnsupportedVariantError("a second output")
        if name not in self.operands:
            raise LookupError(f"the tensor {name} is missing")
        return self.operands[name]

    def run(self, nodes: Sequence[onnx.NodeProto], opset: int) -> None:
        for node in nodes:
            with refusing(node.op_type):
                inputs = [self.get(name) if name else None for name in node.input]
                attrs = {each.name: _attribute(each) for each in node.attribute}
                integers = [name in self._integers for name in node.input]
                context = Context(self.trace, opset, len(node.output), self.repairs, integers)
                step = self.trace.begin(node.op_type)
                result = TRANSLATIONS[node.op_type](context, *inputs, **attrs)
                if node.op_type in onnx_arithmetic.TABLE:
                    result = onnx_arithmetic.in_operands_type(inputs[0], result)
                results = result if isinstance(result, list) else [result]
                step.record(_computed_with(node.op_type, inputs, results[0]), results)
                is_integer = _gives_integers(node.op_type, attrs, integers)
                for name, operand in zip(node.output, results, strict=False):
                    if name:
                        self.define(name, operand, is_integer=is_integer)
                self._left_out |= dict.fromkeys(node.output[len(results) :], node.op_type)


def _gives_integers(op_type: str, attrs: Mapping[str, Any], integers: Sequence[bool]) -> bool:
    """Whether a result that is no constant has a type other than real numbers."""
    if op_type == "Cast":
        return attrs["to"] not in REALS
    return op_type in _TESTS or integers[op_type in ("Where", "CastLike")]


def _computed_with(op_type: str, inputs: Sequence[Any], result: Operand) -> Sequence[Any]:
    """The operands that may not hold an open batch's size."""
    operands = [each for at, each in enumerate(inputs) if at != _SHAPE_AT.get(op_type)]
    if isinstance(result, Tensor) and op_type in _ON_SIZES:
        return _ON_SIZES[op_type](operands, result)
    return operands


def _attribute(attribute: onnx.AttributeProto) -> Any:
    content = helper.get_attribute_value(attribute)
    return content.decode() if isinstance(content, bytes) else content
