"""Refuse a file whose values ONNX Runtime's optimiser would take to have other shapes than theirs.

It believes the shapes that a file notes in `value_info`, and those that ONNX infers, which for a
few operators are not the ones that run. It folds them into the graph as constants.
"""

from collections.abc import Callable, Sequence

import onnx
from onnx import TensorProto, helper, numpy_helper, shape_inference

from certmark_core.data.messages import printable, shape_text
from certmark_core.graph.refusals import MAX_RANK
from certmark_core.graph.trace import Operand, Trace, Value
from certmark_core.graph.whole_numbers import is_whole
from certmark_core.models.onnx.fusions import misrun

# The optimiser replaces or drops these by their first operand's shape.
_BY_SHAPE = ("Shape", "Expand")
_DROP_NOTES = "Drop such notes with `del model.graph.value_info[:]`, and save it again."


def require_believed_shapes(
    graph: onnx.GraphProto,
    nodes: Sequence[onnx.NodeProto],
    opset: int,
    trace: Trace,
    value: Callable[[str], Operand],
) -> None:
    """`value` gives each of the file's names its operand in `trace`."""
    behind = {node.input[0] for node in nodes if node.op_type in _BY_SHAPE}
    for node in reversed(nodes):
        if behind.intersection(node.output):
            behind.update(filter(None, node.input))
    read = {name for node in nodes for name in node.input}
    for noted in (*graph.value_info, *graph.output):
        if noted.name not in read:
            continue
        shape = value(noted.name).shape
        wrong = _wrong_sizes(noted.type, shape)
        # Tools that open a size leave a 0, or the old batch, which is harmless until it is read.
        is_leftover = all(at == 0 or size == 0 for at, size in wrong.items())
        if wrong and (noted.name in behind or not is_leftover):
            raise misrun(
                f"notes another shape for {printable(noted.name)} than its own, "
                f"{shape_text(shape)}",
                _DROP_NOTES,
            )
    for node in nodes:
        if names := [name for name in node.output if name in behind]:
            inferred = _inferred(node, opset, trace, value)
            if any(n in inferred and _wrong_sizes(inferred[n], value(n).shape) for n in names):
                raise misrun(
                    f"asks for a shape after a {node.op_type} whose inferred shape is not its own",
                    "Export it with fixed sizes, or at opset 22 or later if that is a pool with "
                    "`ceil_mode`. Give a Resize its sizes in place of scales.",
                )


def _wrong_sizes(believed: onnx.TypeProto, shape: Sequence[int]) -> dict[int, int]:
    """By axis. Another number of axes counts as a wrong size at axis −1."""
    if not believed.tensor_type.HasField("shape"):
        return {}
    if len(sizes := believed.tensor_type.shape.dim) != len(shape):
        return {-1: -1}
    return {
        at: size.dim_value
        for at, size in enumerate(sizes)
        if size.HasField("dim_value") and 0 <= size.dim_value != shape[at]
    }


def _inferred(
    node: onnx.NodeProto, opset: int, trace: Trace, value: Callable[[str], Operand]
) -> dict[str, onnx.TypeProto]:
    """What ONNX infers for one node from its operands' true shapes and its small constants."""
    types, constants = {}, {}
    for name in filter(None, node.input):
        if isinstance(operand := value(name), Value):
            kind: int = TensorProto.INT64 if is_whole(trace, operand) else TensorProto.FLOAT
        else:
            operand = operand.float() if operand.is_floating_point() else operand
            kind = helper.np_dtype_to_tensor_dtype(operand.new_empty(0).numpy().dtype)
            if operand.numel() <= 2 * MAX_RANK:
                constants[name] = numpy_helper.from_array(operand.numpy(), name)
        types[name] = helper.make_tensor_type_proto(kind, list(operand.shape))
    try:
        schema = onnx.defs.get_schema(node.op_type, opset)
        opsets = [helper.make_opsetid("", opset)]
        return shape_inference.infer_node_outputs(schema, node, types, constants, None, opsets)
    except (onnx.defs.SchemaError, onnx.checker.ValidationError, shape_inference.InferenceError):
        return {}  # Nothing is inferred, so nothing is folded.
