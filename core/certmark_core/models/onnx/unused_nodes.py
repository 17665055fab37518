"""The nodes of an ONNX file that its scores do not need, which ONNX Runtime runs all the same.

One can fail at some inputs and so leave them unanswered, or change a tensor that the scores read.
None that the reader would accept among the needed ones can do either.
"""

import onnx
from onnx import helper, numpy_helper

from certmark_core.models.onnx.labels import Labels
from certmark_core.models.onnx.protobuf import stored_tensors
from certmark_core.models.onnx.translate import (
    nodes_behind,
    operator_of,
    sorted_nodes,
    to_translate,
)
from certmark_core.schemas.base import Notice

# These sum scores up, and no number makes them fail.
_SUMMARIES = ("ArgMax", "ai.onnx.ml.ZipMap")
_NORMALISER = "ai.onnx.ml.Normalizer"


def running_nodes(model: onnx.ModelProto, labels: Labels | None) -> list[onnx.NodeProto]:
    """All that are to be translated, needed or not. `model` has the scores as its output.

    The steps from the scores to a label are left out, since `labels_of` has read those.
    """
    left_out, nodes = _choosing(model, labels) if labels else set(), []
    for node in sorted_nodes(model):
        kind = operator_of(node)
        is_copy = kind == "Identity" and left_out.issuperset(node.input)
        if kind in _SUMMARIES or is_copy or left_out.intersection(node.output):
            left_out.update(node.output)
        elif kind == _NORMALISER:  # It keeps the shape, and nothing reads these nodes' numbers.
            nodes.append(helper.make_node("Identity", node.input, node.output))
        else:
            nodes.append(node)
    return to_translate(model, nodes)


def _choosing(model: onnx.ModelProto, labels: Labels) -> set[str]:
    """The values between the scores and the label, but for a Reshape that may not always fit."""
    stored = stored_tensors(model.graph)

    def always_fits(shape: str) -> bool:
        is_inline = shape in stored and not stored[shape].external_data
        return is_inline and bool((abs(numpy_helper.to_array(stored[shape])) <= 1).all())

    scoring = nodes_behind(model, [model.graph.output[0].name])
    nodes = nodes_behind(model, [labels.output])
    safe = [n for n in nodes if n.op_type != "Reshape" or always_fits(n.input[-1])]
    return _outputs(safe) - _outputs(scoring)


def _outputs(nodes: list[onnx.NodeProto]) -> set[str]:
    return {name for node in nodes for name in node.output if name}


def unread(cause: str) -> Notice:
    return Notice(
        code="unused_nodes",
        message=f"The runtime also runs nodes that the scores do not need. {cause} To drop them, "
        "use `onnx.utils.extract_model(path, new_path, [input_name], [output_name])`.",
    )
