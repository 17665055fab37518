"""Which of a model's numbers count as "the weights" of a watermark certificate."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from certmark_core.data.messages import shape_text
from certmark_core.graph.graph import INPUT, Graph, Node
from certmark_core.graph.survey import downstream
from certmark_core.graph.values import RULES
from certmark_core.models.formats import list_text
from certmark_core.models.model import Model
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError

_LAYERS = {"linear": "linear layer", "convolution": "convolution", "matmul": "matrix product"}
# A layer's weights may be scaled or reordered by this many fixed numbers.
_FEW = 8
# Beyond a shift and a scale for each input feature, fixed numbers may be this share of the weights.
_FIXED_SHARE = 0.1
_REMEDY = (
    "Export the model with these as floating-point parameters. To certify the other weights "
    "alone, set `parameters`, such as to `*`: the claim then says so."
)


def without_unused(model: Model) -> Model:
    """Weights that no node reads become buffers: they are kept, and count for nothing."""
    graph = model.graph
    read = {name for node in graph.nodes for name in node.inputs}
    if not (unused := {name: t for name, t in graph.weights.items() if name not in read}):
        return model
    weights = {name: tensor for name, tensor in graph.weights.items() if name in read}
    message = f"The output does not depend on these, so they are not counted: {list_text(unused)}."
    graph = replace(graph, weights=weights, buffers={**graph.buffers, **unused})
    return model.revised(graph, Notice(code="unused_weights", message=message))


def require_counted(graph: Graph) -> tuple[Notice, ...]:
    """Refuse a model that holds weights outside `graph.weights`, and warn of lesser fixed ones."""
    varying, tensors = downstream(graph.nodes, [INPUT]), graph.tensors
    # For each value that does not depend on the input, the stored tensors that it comes from.
    sources: dict[str | None, set[str]] = {name: {name} for name in tensors}
    others: set[str] = set()
    for node in graph.nodes:
        fixed = {at: sources[name] for at, name in enumerate(node.inputs) if name in sources}
        if node.name not in varying:
            sources[node.name] = set().union(*fixed.values())
            continue
        for at, names in fixed.items():
            if node.op in _LAYERS:
                _require_layer_counted(graph, node, names, is_bias=at == 2)
            elif not (node.op == "batch_norm" and at >= 3):
                others |= names
    held = {
        name: tensors[name]
        for name in sorted(others - graph.weights.keys())
        if tensors[name].is_floating_point() and not name.startswith(f"{INPUT}.")
    }
    uneven = {name: tensor for name, tensor in held.items() if not _is_one_number(tensor)}
    count = sum(tensor.numel() for tensor in uneven.values())
    literals = len({float(held[name].flatten()[0]) for name in held.keys() - uneven.keys()})
    dimension = sum(tensor.numel() for tensor in graph.weights.values())
    if count + literals > 2 * math.prod(graph.input_shape) + _FIXED_SHARE * dimension + 2 * _FEW:
        raise InputError(
            "uncounted_weights",
            f"Beside its {dimension:,} weights, the model computes with {count + literals:,} "
            f"fixed numbers that no radius would cover: {_named(uneven or held)}.",
            _REMEDY,
        )
    if not uneven:
        return ()
    message = (
        f"The model also computes with {count:,} numbers that are not weights, and that the radii "
        f"hold fixed: {_named(uneven)}."
    )
    return (Notice(code="fixed_numbers", message=message),)


def _is_one_number(tensor: Tensor) -> bool:
    return bool((tensor == tensor.flatten()[0]).all())


def _named(tensors: dict[str, Tensor]) -> str:
    return list_text(
        f"a constant of {shape_text(tensor.shape)}" if name.startswith("%") else name
        for name, tensor in tensors.items()
    )


def _require_layer_counted(graph: Graph, layer: Node, names: set[str], *, is_bias: bool) -> None:
    """Refuse a layer whose matrix or bias, made from the tensors `names`, is not from weights."""
    fixed = {name: graph.tensors[name] for name in sorted(names - graph.weights.keys())}
    count = sum(1 if _is_one_number(tensor) else tensor.numel() for tensor in fixed.values())
    is_counted = len(fixed) < len(names)
    if count > (_FEW if is_counted else 1 if is_bias else 0):
        raise InputError(
            "uncounted_weights",
            f"The {'bias' if is_bias else 'matrix'} of a {_LAYERS[layer.op]} comes from integers, "
            f"buffers or plain attributes, which do not count as weights: {_named(fixed)}.",
            _REMEDY,
        )


def read_elements(graph: Graph) -> dict[str, Tensor]:
    """For each weight that reaches the layers only in part, such as by a slice: which elements do.

    An element does if some value that a node on the input's path reads has a gradient in it.
    """
    varying = downstream(graph.nodes, [INPUT])
    fixed = [node for node in graph.nodes if node.name not in varying]
    if all(node.op in ("reshape", "permute", "expand") for node in fixed):
        return {}
    entering = {name for node in graph.nodes if node.name in varying for name in node.inputs}
    weights = {
        name: tensor.detach().clone().requires_grad_()
        for name, tensor in graph.weights.items()
        if name not in entering
    }
    values: dict[str | None, Tensor] = {None: None, **graph.tensors, **weights}  # type: ignore[dict-item]
    generator = torch.Generator().manual_seed(0)
    with torch.enable_grad():
        for node in fixed:
            value = RULES[node.op](*[values[name] for name in node.inputs], **node.attrs)
            values[node.name] = value
            if node.name in entering and value.requires_grad:
                push = 1 + torch.rand(value.shape, generator=generator)
                value.backward(push.to(value), retain_graph=True)
    return {name: each.grad != 0 for name, each in weights.items() if each.grad is not None}
