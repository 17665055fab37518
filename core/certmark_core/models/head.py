"""Give a model a new last layer, for another number of classes."""

import math
from collections import Counter
from dataclasses import replace

import torch

from certmark_core.graph.graph import Graph, Node
from certmark_core.graph.interpreter import logits
from certmark_core.graph.refusals import MAX_STORED_ELEMENTS, require_within
from certmark_core.graph.values import ELEMENTWISE
from certmark_core.models.architectures.seeding import seeded
from certmark_core.models.single_output import TWO_CLASSES
from certmark_core.models.weights.limits import MAX_CLASSES
from certmark_core.schemas.errors import InputError

# What may stand between the last layer and the logits. None of it has a weight.
_AFTER_THE_HEAD = {"reshape", "mean", "adaptive_avg_pool2d", "avg_pool2d", *ELEMENTWISE}
_NEW_LOGITS = "%new_logits"


def check_classes(classes: int) -> None:
    if not 2 <= classes <= MAX_CLASSES:
        raise InputError(
            "bad_classes",
            f"A classifier needs from 2 to {MAX_CLASSES:,} classes, and the data has {classes:,}.",
            "Number the labels from 0, and use more than one.",
        )


def with_new_head(graph: Graph, classes: int, seed: int) -> Graph:
    """The last linear layer or 1×1 convolution, drawn afresh for `classes` under the same names.

    Its values are uniform within ±1/√fan_in, as PyTorch draws them. Other tensors are shared
    with `graph`, which is unchanged.
    """
    check_classes(classes)
    nodes = [node for node in graph.nodes if node.name != TWO_CLASSES]
    while len(nodes) > 1 and nodes[-1].op == "reshape" and nodes[-1].inputs[0] == nodes[-2].name:
        nodes.pop()
    class_axes = _head_tensors(graph, nodes)
    weight, axis = next(iter(class_axes.items()))
    fan_in = graph.weights[weight].numel() // graph.weights[weight].shape[axis]
    require_within(fan_in * classes, MAX_STORED_ELEMENTS, "elements in its last layer")
    weights = dict(graph.weights)
    with seeded(seed):
        for name, axis in class_axes.items():
            shape = list(weights[name].shape)
            shape[axis] = classes
            drawn = torch.empty(shape).uniform_(-1, 1) / math.sqrt(fan_in)
            weights[name] = drawn.to(weights[name])
    new = replace(graph, nodes=tuple(nodes), classes=classes, weights=weights)
    try:
        with torch.no_grad():
            scores = logits(new, weights[weight].new_zeros(1, *graph.input_shape))
    except RuntimeError as error:
        raise _no_head("what follows it is made for the old number of classes") from error
    if scores.numel() != classes:
        raise _no_head("its outputs are not the model's classes")
    if scores.dim() == 2:
        return new
    flat = Node(_NEW_LOGITS, "reshape", (nodes[-1].name,), {"shape": [-1, classes]})
    return replace(new, nodes=(*nodes, flat))


def _head_tensors(graph: Graph, nodes: list[Node]) -> dict[str, int]:
    """The last layer's weight and then its bias, each with the axis that runs over the classes."""
    by_name = {node.name: node for node in nodes}
    head = nodes[-1]
    while head.op in _AFTER_THE_HEAD and len(head.inputs) == 1 and head.inputs[0] in by_name:
        head = by_name[head.inputs[0]]
    if head.op not in ("linear", "convolution"):
        raise _no_head(f"the model ends in {head.op}")
    _, weight, bias = head.inputs
    axis, operands = 0, [weight]
    if (view := by_name.get(str(weight))) and view.op == "permute":
        weight, axis = view.inputs[0], view.attrs["dims"][0]
        operands.append(weight)
    class_axes = {str(weight): axis} | ({bias: 0} if bias else {})
    if not class_axes.keys() <= graph.weights.keys():
        raise _no_head("its weights are computed, or fixed in the file")
    if math.prod(graph.weights[str(weight)].shape[2:]) != 1 or head.attrs.get("groups", 1) != 1:
        raise _no_head("it is a convolution, but not a plain 1×1 one")
    uses = Counter(name for node in nodes for name in node.inputs if name)
    if any(uses[name] > 1 for name in (*operands, bias) if name):
        raise _no_head("it shares its weights with another layer")
    return class_axes


def _no_head(why: str) -> InputError:
    return InputError(
        "no_last_layer",
        f"The last layer cannot be replaced: {why}.",
        "Give the model its new last layer in your own code, and upload that.",
    )
