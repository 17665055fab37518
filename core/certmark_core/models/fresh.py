"""Newly drawn weights to train from: a whole model, or a last layer for other classes."""

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from certmark_core.data.limits import CLASSES
from certmark_core.data.messages import shape_text
from certmark_core.graph.graph import Graph, Node, at_each_length
from certmark_core.graph.interpreter import logits
from certmark_core.graph.operators import ELEMENTWISE, OPERATORS
from certmark_core.graph.refusals import MAX_STORED_ELEMENTS, require_within
from certmark_core.models.catalogue import CHOICES, PLAIN, architecture_named
from certmark_core.models.networks import flat_features, plain_network, seeded
from certmark_core.models.single_output import TWO_CLASSES
from certmark_core.models.weights.safetensors_file import save_safetensors
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions

MLP_HIDDEN = 1024
CNN_CHANNELS = (16, 32)
CNN_HIDDEN = 100

# What may stand between the last layer and the logits. None of it has a weight.
_AFTER_THE_HEAD = {"reshape", "mean", "adaptive_avg_pool2d", "avg_pool2d", *ELEMENTWISE}
_NEW_LOGITS = "%new_logits"


def fresh_model(
    options: ModelOptions, input_shape: tuple[int, ...], classes: int, seed: int, folder: Path
) -> tuple[list[NamedFile], ModelOptions]:
    """Safetensors in `folder`, and the options that read them.

    `input_shape` has its channels first, or none for a grey image. One in `options` overrides it.
    """
    name = options.architecture
    if name is None:
        raise InputError(
            "architecture_needed",
            "A new model needs an architecture.",
            f"Set `architecture` to {CHOICES}.",
        )
    _check_classes(classes)
    shape = options.input_shape or tuple(input_shape)
    if name != "mlp" and len(shape) == 2:
        shape = (1, *shape)
    if name in PLAIN:
        options = options.model_copy(update={"activation": options.activation or "relu"})
        module = _plain(options, shape, classes, seed)
    else:
        architecture = architecture_named(name)
        size = sum(weight.numel() for weight in architecture.outline(shape, classes).parameters())
        require_within(size, MAX_STORED_ELEMENTS, "elements")
        module = architecture.build(shape, classes, seed)
    file = NamedFile("model.safetensors", folder / "model.safetensors")
    save_safetensors(module.state_dict(), file.path)
    return [file], options.model_copy(update={"input_shape": shape, "checkpoint_key": None})


def _plain(options: ModelOptions, shape: tuple[int, ...], classes: int, seed: int) -> nn.Module:
    channels: tuple[int, ...] = ()
    widths = [math.prod(shape), MLP_HIDDEN, classes]
    if options.architecture == "cnn":
        channels = (shape[0], *CNN_CHANNELS)
        if len(shape) != 3 or not flat_features(channels, *shape[1:]):
            raise InputError(
                "bad_input_shape",
                f"A cnn takes images of 4×4 pixels or more, and an input is {shape_text(shape)}.",
                "Use `mlp`, or give `input_shape` as channels,height,width.",
            )
        widths = [flat_features(channels, *shape[1:]), CNN_HIDDEN, classes]
    require_within(widths[1] * (widths[0] + classes), MAX_STORED_ELEMENTS, "or more elements")
    with seeded(seed):
        return plain_network(channels, widths, options.activation or "relu")


def _check_classes(classes: int) -> None:
    if not 2 <= classes <= CLASSES.most:
        raise InputError(
            "bad_classes",
            f"A classifier needs from 2 to {CLASSES.most:,} classes, and the data has {classes:,}.",
            "Number the labels from 0, and use more than one.",
        )


def with_new_head(graph: Graph, classes: int, seed: int) -> Graph:
    """The last linear layer or 1×1 convolution, drawn afresh for `classes` under the same names.

    Its values are uniform within ±1/√fan_in, as PyTorch draws them. Other tensors are shared
    with `graph`, which is unchanged.
    """
    _check_classes(classes)
    return at_each_length(graph, lambda one: _with_new_head(one, classes, seed))


def _with_new_head(graph: Graph, classes: int, seed: int) -> Graph:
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


def redrawn(graph: Graph, seed: int) -> Graph:
    """The same network before any training: no weight and no running statistic is kept.

    Matrices and kernels are drawn as PyTorch draws a layer's. Gains are 1, and shifts 0.
    """
    gains, turned, buffers = set[str | None](), set[str | None](), dict(graph.buffers)
    for node in graph.nodes:
        if OPERATORS[node.op].normalises or node.op in ("mul", "div"):
            gains.update(node.inputs[:2])
        elif node.op in ("permute", "matmul"):
            turned.update(node.inputs)
        if node.op == "batch_norm":
            for name, value in zip(node.inputs[3:], (0, 1), strict=True):
                if name in buffers:
                    buffers[name] = torch.full_like(buffers[name], value)

    def drawn(name: str, weight: Tensor) -> Tensor:
        if weight.squeeze().ndim < 2 and (weight.ndim != 2 or name in gains):
            return torch.full_like(weight, name in gains)
        fan_in = weight.shape[0] if name in turned else weight[0].numel()
        return (torch.empty(weight.shape).uniform_(-1, 1) / math.sqrt(fan_in)).to(weight)

    with seeded(seed):
        weights = {name: drawn(name, weight) for name, weight in graph.weights.items()}
    return replace(graph, weights=weights, buffers=buffers)
