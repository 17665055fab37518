"""The nodes of an ONNX file that its scores do not need, which ONNX Runtime runs all the same.

One can fail at some inputs and so leave them unanswered, or change a tensor that the scores read.
None that the reader would accept among the needed ones can do either.
"""

from collections.abc import Mapping

import onnx
from onnx import helper, numpy_helper

from certmark_core.graph.refusals import UnsupportedVariantError
from certmark_core.models.onnx.labels import LINEAR, LOOKUP, Labels
from certmark_core.models.onnx.protobuf import stored_tensors
from certmark_core.models.onnx.translate import (
    nodes_behind,
    operator_of,
    sorted_nodes,
    to_translate,
)
from certmark_core.schemas.base import Notice

# These sum scores up, and no number makes them fail.
_SUMMARIES = ("ArgMax", "ai.onnx.ml.ZipMap", "ai.onnx.ml.LabelEncoder")
_NORMALISER = "ai.onnx.ml.Normalizer"

Stored = Mapping[str, onnx.TensorProto]


def running_nodes(model: onnx.ModelProto, labels: Labels | None) -> list[onnx.NodeProto]:
    """All that are to be translated, needed or not. `model` has the scores as its output.

    The steps from the scores to a label are left out, since `labels_of` has read those.
    """
    stored = stored_tensors(model.graph)
    left_out, nodes = _choosing(model, labels, stored) if labels else set(), []
    for node in sorted_nodes(model):
        kind = operator_of(node)
        is_copy = _only_picks(node, stored) and (kind == LOOKUP or node.input[0] in left_out)
        if kind in _SUMMARIES or is_copy or left_out.intersection(node.output):
            left_out.update(node.output)
        elif left_out.intersection(node.input):
            raise UnsupportedVariantError(f"{kind} after a step that picks classes")
        elif kind == _NORMALISER:  # It keeps the shape, and nothing reads these nodes' numbers.
            nodes.append(helper.make_node("Identity", node.input, node.output))
        else:
            nodes.append(node)
    return to_translate(model, nodes)


def has_unread_steps(model: onnx.ModelProto) -> bool:
    """Whether `running_nodes` leaves any out, whose shapes then only the runtime checks."""
    return any(operator_of(node) in (*_SUMMARIES, LINEAR, LOOKUP) for node in model.graph.node)


def _only_picks(node: onnx.NodeProto, stored: Stored) -> bool:
    """Whether it copies elements from fixed places, so that no number can make it fail."""
    kind, settings = operator_of(node), [stored.get(name) for name in node.input[1:] if name]
    inline = [each for each in settings if each is not None and not each.external_data]
    if kind not in ("Identity", "Slice", "Reshape", LOOKUP) or len(inline) < len(settings):
        return False
    # Any other shape may fit some batches and not others.
    return kind != "Reshape" or all((abs(numpy_helper.to_array(s)) <= 1).all() for s in inline)


def _choosing(model: onnx.ModelProto, labels: Labels, stored: Stored) -> set[str]:
    """The values between the scores and the label, but for a Reshape that may not always fit."""
    scoring = nodes_behind(model, [model.graph.output[0].name])
    nodes = nodes_behind(model, [labels.output])
    safe = [node for node in nodes if node.op_type != "Reshape" or _only_picks(node, stored)]
    return _outputs(safe) - _outputs(scoring) - stored.keys()


def _outputs(nodes: list[onnx.NodeProto]) -> set[str]:
    return {name for node in nodes for name in node.output if name}


def unread(cause: str) -> Notice:
    return Notice(
        code="unused_nodes",
        message=f"The runtime also runs nodes that the scores do not need. {cause} To drop them, "
        "use `onnx.utils.extract_model(path, new_path, [input_name], [output_name])`, with the "
        "output that gives the answer: the label if there is one, or else the first.",
    )
