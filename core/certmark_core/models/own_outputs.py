"""A model as a function to its file's own outputs, which is what a property is about."""

from dataclasses import replace

from certmark_core.graph.feeding import require_numbers
from certmark_core.graph.graph import INPUT, Node, append
from certmark_core.models.model import Model
from certmark_core.models.single_output import TWO_CLASSES
from certmark_core.schemas.errors import InputError

# What a classifier's reading says of the steps that are undone here.
_UNDONE = (
    "softmax_removed",
    "sigmoid_removed",
    "single_logit",
    "single_probability",
    "output_stated",
    "output_overridden",
)


def with_own_outputs(model: Model) -> Model:
    """A final softmax or sigmoid is put back, and a single output is single again."""
    graph, info = model.graph, model.info
    require_numbers(graph)
    if any(repair.code == "label_read" for repair in info.repairs):
        raise InputError(
            "label_output",
            "The model's answer is a label, and a property is about real outputs.",
            "Export it with its scores as its only output.",
        )
    if graph.nodes[-1].name == TWO_CLASSES:
        graph = replace(graph, nodes=graph.nodes[:-1], classes=1)
    if info.library:  # Its head is the pipeline's, and the network itself gives logits.
        graph = replace(graph, head="none")
    if graph.head != "none":
        head = Node("%head", graph.head, (INPUT,), {} if graph.head == "sigmoid" else {"dim": 1})
        graph = append(replace(graph, head="none"), [head], {}, classes=graph.classes)
    repairs = tuple(repair for repair in info.repairs if repair.code not in _UNDONE)
    return Model(graph, info.model_copy(update={"classes": graph.classes, "repairs": repairs}))
