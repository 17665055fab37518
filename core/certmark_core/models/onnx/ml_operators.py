"""Spell scikit-learn's `ai.onnx.ml` operators with standard ones.

They hold their numbers in attributes. Each such list becomes a tensor, named after the node's last
output and the attribute, so that it is counted, trained and written back like any other.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import Tensor

from certmark_core.graph.refusals import UnsupportedVariantError, refusing
from certmark_core.graph.trace import Operand
from certmark_core.models.onnx.labels import LINEAR
from certmark_core.models.onnx.translate import attributes_of, operator_of

SCALER = "ai.onnx.ml.Scaler"

_LISTS = {SCALER: ("offset", "scale"), LINEAR: ("coefficients", "intercepts")}
# For a file that names no standard operator, and so need not name their version.
_ANY_OPSET = 13


def held_lists(model: onnx.ModelProto) -> dict[str, onnx.AttributeProto]:
    """By the name of the tensor that each becomes. Changing one changes `model`."""
    return {
        _name(node, attribute.name): attribute
        for node in model.graph.node
        for attribute in node.attribute
        if attribute.name in _LISTS.get(operator_of(node), ())
    }


def replace_lists(model: onnx.ModelProto, tensors: Mapping[str, Tensor]) -> list[str]:
    """Put those of `tensors` that came from attributes back there, and name them."""
    held = {name: each for name, each in held_lists(model).items() if name in tensors}
    for name, attribute in held.items():
        attribute.floats[:] = tensors[name].flatten().tolist()
    return list(held)


def in_standard_operators(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same function. A linear model is spelt out only where its raw scores are read."""
    if not held_lists(model):
        return model
    if any(function.domain == "ai.onnx.ml" for function in model.functions):
        raise UnsupportedVariantError("its own definition of a standard operator")
    spelt = onnx.ModelProto()
    spelt.CopyFrom(model)
    del spelt.graph.node[:]
    for node in model.graph.node:
        with refusing(node.op_type):
            spelt.graph.node.extend(_spelt_out(node, spelt.graph))
    if all(node.domain == "ai.onnx.ml" for node in model.graph.node):
        del spelt.opset_import[:]
        spelt.opset_import.append(helper.make_opsetid("", _ANY_OPSET))
    return spelt


def _spelt_out(node: onnx.NodeProto, graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    kind = operator_of(node)
    attrs = attributes_of(node) if kind in _LISTS else {}
    if not attrs or attrs.get("post_transform", "NONE") != "NONE":
        yield node
        return
    first, second = (np.array(attrs[each], np.float32) for each in _LISTS[kind])
    (x,), y, names = node.input, node.output[-1], [_name(node, each) for each in _LISTS[kind]]
    if kind == LINEAR and len(second) < 2:
        raise UnsupportedVariantError("one row of coefficients")
    first = first.reshape(len(second), -1) if kind == LINEAR else first.reshape(second.shape)
    graph.initializer.extend(map(numpy_helper.from_array, (first, second), names))
    if kind == LINEAR:
        yield helper.make_node("Gemm", [x, *names], [y], transB=1)
    else:
        yield helper.make_node("Sub", [x, names[0]], [f"{y}.centred"], doc_string=SCALER)
        yield helper.make_node("Mul", [f"{y}.centred", names[1]], [y])


def require_scaled_rows(nodes: Sequence[onnx.NodeProto], value: Callable[[str], Operand]) -> None:
    """A Scaler does not broadcast, so it is spelt out rightly only for rows of its own length."""
    for node in nodes:
        if node.doc_string == SCALER:
            shape = value(node.input[0]).shape
            if len(shape) > 2 or shape != value(node.output[0]).shape:
                with refusing("Scaler"):
                    raise UnsupportedVariantError("anything but rows of its own length")


def _name(node: onnx.NodeProto, attribute: str) -> str:
    return f"{node.output[-1]}.{attribute}"
