"""How fast each input's margins change with the weights: the norms of their gradients.

Rows of a batch are independent, so one backward pass gives every input's gradient at a layer's
output, and its gradient for the layer's weight follows from that and the layer's input. For a
linear layer it is an outer product, whose norm is the product of two norms, and is never formed.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from certmark_core.graph.graph import Graph, Node
from certmark_core.graph.interpreter import interpret
from certmark_core.graph.kernels import patches
from certmark_core.graph.survey import Survey, sole_weights, use_counts
from certmark_core.graph.values import RULES
from certmark_core.smoothing.weights import Selection

_BATCH_VALUES = 1 << 23

# From the gradient at a layer's output, each input's gradient norm for one of its tensors.
Part = Callable[[Tensor], Tensor]


def _lengths(rows: Tensor, norm: float) -> Tensor:
    """Of each row, in float64. A row that is not finite gets infinity."""
    rows = rows.flatten(1)
    if norm in (1, 2):
        lengths: Tensor = torch.linalg.vector_norm(rows, norm, 1).double()
        if 1e-15 < lengths.min() <= lengths.max() < math.inf:
            return lengths
    # Divide by the largest entry first, or its powers underflow.
    largest = rows.abs().amax(1).clamp(min=torch.finfo(rows.dtype).tiny)
    shares: Tensor = torch.linalg.vector_norm(rows / largest[:, None], norm, 1)
    return (largest.double() * shares).nan_to_num(math.inf, math.inf)


def _layers(graph: Graph, survey: Survey, selection: Selection) -> dict[str, list[str | None]]:
    """For each layer that `_weight_part` knows, its selected, unshared weight and bias."""
    uses, sole, found = use_counts(graph.nodes), sole_weights(graph), {}
    unshared = {name for name in selection.tensors if uses[name] == 1}
    for node in graph.nodes:
        if node.name in survey.varying and (
            (node.op == "linear" and len(survey.shapes[node.name]) == 2)
            or (node.op == "convolution" and len(survey.shapes[node.name]) == 4)
            or node.op == "batch_norm"
        ):
            names = sole.get(node.name, node.inputs[1]), node.inputs[2]
            found[node.name] = [name if name in unshared else None for name in names]
    return {name: tensors for name, tensors in found.items() if any(tensors)}


def _weight_part(node: Node, operands: list[Tensor], norm: float) -> Part:
    x = operands[0].detach()
    if node.op == "linear":
        length = _lengths(x, norm)
        return lambda g: _lengths(g, norm) * length
    if node.op == "batch_norm":
        standard = RULES[node.op](x, None, None, *operands[3:], **node.attrs)
        return lambda g: _lengths(_by_channel(g * standard).sum(2), norm)
    window = {key: node.attrs[key] for key in ("stride", "padding", "dilation")}
    groups = node.attrs["groups"]
    seen = patches(x, kernel=operands[1].shape[2:], **window).flatten(1, 2)
    seen = seen.unflatten(2, (groups, -1)).transpose(1, 2)
    return lambda g: _lengths(_by_channel(g).unflatten(1, (groups, -1)) @ seen, norm)


def _by_channel(values: Tensor) -> Tensor:
    return values.reshape(*values.shape[:2], -1)


def margin_steepness(
    graph: Graph, selection: Selection, x: Tensor, classes: Tensor, norm: float
) -> Tensor:
    """‖∇_w (logit of classes[i, 0] − logit of classes[i, j])‖ for j ≥ 1, as (N, rivals)."""
    survey = Survey.of(graph, x)
    layers = _layers(graph, survey, selection)
    rest = selection.tensors.keys() - {name for names in layers.values() for name in names}
    # Autograd sums the gradients of the other tensors over a batch, so they need batches of one.
    size = 1 if rest else max(1, _BATCH_VALUES // _held(graph, survey))
    return torch.cat(
        [
            _batch(graph, layers, sorted(rest), inputs, top, norm)
            for inputs, top in zip(x.split(size), classes.split(size), strict=True)
        ]
    )


def _held(graph: Graph, survey: Survey) -> int:
    """About how many numbers a backward pass holds for each input."""
    held = sum(map(survey.size, survey.varying))
    for node in graph.nodes:
        if node.op == "convolution":
            outputs, *patch = survey.shapes[node.inputs[1]]
            places = survey.size(node.name) // outputs
            held += math.prod(patch) * (places * node.attrs["groups"] + outputs)
    return held


@torch.enable_grad()
def _batch(
    graph: Graph,
    layers: dict[str, list[str | None]],
    rest: list[str],
    x: Tensor,
    classes: Tensor,
    norm: float,
) -> Tensor:
    leaves = {name: graph.weights[name].detach().requires_grad_() for name in rest}
    parts: list[tuple[Tensor, Part]] = [
        (leaf, lambda g: _lengths(g.reshape(1, -1), norm)) for leaf in leaves.values()
    ]

    def watched(*operands: Any, node: Node) -> Tensor:
        out = RULES[node.op](*operands, **node.attrs).requires_grad_()
        weight, bias = layers[node.name]
        if weight:
            parts.append((out, _weight_part(node, list(operands), norm)))
        if bias:
            parts.append((out, lambda g: _lengths(_by_channel(g).sum(2), norm)))
        return out

    nodes = [
        replace(node, op="watched", attrs={"node": node}) if node.name in layers else node
        for node in graph.nodes
    ]
    watching = replace(graph, nodes=tuple(nodes))
    top: Tensor = interpret(watching, RULES | {"watched": watched}, x, leaves).gather(1, classes)
    steepness = top.new_zeros(len(x), top.shape[1] - 1, dtype=torch.float64)
    for rival in range(steepness.shape[1] if top.requires_grad else 0):
        gradients = torch.autograd.grad(
            (top[:, 0] - top[:, rival + 1]).sum(),
            [value for value, _ in parts],
            retain_graph=True,
            materialize_grads=True,
        )
        lengths = [part(g) for (_, part), g in zip(parts, gradients, strict=True)]
        steepness[:, rival] = _lengths(torch.stack(lengths, 1), norm)
    return steepness
