"""Two estimates of a trigger's radius that need no sampling. Neither is a proof.

The first-order one needs the norm of each margin's gradient in the weights.
Rows of a batch are independent, so one backward pass gives every input's gradient at a layer's
output, and its gradient for the layer's weight follows from that and the layer's input. For a
linear layer it is an outer product, whose norm is the product of two norms, and is never formed.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from scipy.special import gammaln
from torch import Tensor

from certmark_core.bounds.regions import dual_exponent, length
from certmark_core.graph.graph import Graph, Node
from certmark_core.graph.hits import margin_of, scores
from certmark_core.graph.interpreter import ShrinkingBatches, interpret, logits
from certmark_core.graph.kernels import patches
from certmark_core.graph.operators import OPERATORS, RULES
from certmark_core.graph.survey import Survey, sole_weights, use_counts
from certmark_core.smoothing.counting import Trial
from certmark_core.smoothing.selection import Selection
from certmark_core.statistics import Floats

# Each rival class costs a backward pass, so beyond this many only the closest are tried.
MOST_RIVALS = 16

_UNREACHABLE = 1e12
_LOG10_NEGLIGIBLE = -100

_BATCH_VALUES = 1 << 23

# From the gradient at a layer's output, each input's gradient norm for one of its tensors.
Part = Callable[[Tensor], Tensor]


def log10_gradient_factor(sigma: float, dimension: int) -> float:
    """log₁₀(ω_d·σ^(d−1)), the factor of the gradient in equation 22 of Ren et al."""
    log_volume = dimension / 2 * math.log(math.pi) - float(gammaln(dimension / 2 + 1))
    return (log_volume + (dimension - 1) * math.log(sigma)) / math.log(10)


def published_radii(trial: Trial, sigma: float, a: float) -> Floats:
    """σ(ĝ_y − ĝ_runner-up)/2, where ĝ = f − ω_d·σ^(d−1)·a·∇f and f is the softmax output."""
    count = len(trial.x)
    parts = ShrinkingBatches(count).map(count, lambda at: _published(trial.rows(at), sigma, a))
    return torch.cat(parts).cpu().numpy()


def _published(trial: Trial, sigma: float, a: float) -> Tensor:
    weights = trial.selection.tensors
    log10_factor = log10_gradient_factor(sigma, trial.selection.dimension)

    def softmax(tensors: dict[str, Tensor]) -> Tensor:
        return logits(trial.graph, trial.x, tensors).double().softmax(1)

    if log10_factor < _LOG10_NEGLIGIBLE:
        smoothed = softmax(weights)
    else:
        ones = {name: torch.ones_like(tensor) for name, tensor in weights.items()}
        f, slope = torch.func.jvp(softmax, (weights,), (ones,))[:2]
        slope = a * slope
        # A correction of 1 already takes ĝ to an end of [0, 1].
        size = 10 ** (slope.abs().log10() + log10_factor).clamp(max=0)
        smoothed = (f - slope.sign() * size).clamp(0, 1)
    return sigma * margin_of(smoothed, trial.y).clamp(min=0) / 2


def first_order_radii(trial: Trial, norm: float) -> Floats:
    """For each trigger, the least margin / ‖∇_w margin‖ in the dual norm; 0 for a miss."""
    dual = dual_exponent(norm)
    found = scores(trial.graph, trial.x)
    hit = margin_of(found, trial.y) > 0
    radii = found.new_zeros(len(hit), dtype=torch.float64)
    if hit.any():
        # The label has the largest logit, so the rest of the top are its closest rivals.
        top, classes = found[hit].double().topk(min(trial.graph.classes, MOST_RIVALS + 1))
        steepness = margin_steepness(trial.graph, trial.selection, trial.x[hit], classes, dual)
        radii[hit] = ((top[:, :1] - top[:, 1:]) / steepness).amin(1).clamp(max=_UNREACHABLE)
    return radii.cpu().numpy()


def _lengths(rows: Tensor, norm: float) -> Tensor:
    """Of each row, in float64. A row that is not finite gets infinity."""
    rows = rows.flatten(1)
    if norm in (1, 2):
        # One pass is quicker, and right unless a power left the range of float32.
        lengths: Tensor = torch.linalg.vector_norm(rows, norm, 1).double()
        if 1e-15 < lengths.min() <= lengths.max() < math.inf:
            return lengths
    return length(rows, norm).double().nan_to_num(math.inf, math.inf)


def _linear_part(node: Node, norm: float, x: Tensor, *_: Tensor) -> Part:
    of_input = _lengths(x, norm)
    return lambda g: _lengths(g, norm) * of_input


def _batch_norm_part(node: Node, norm: float, x: Tensor, *parameters: Tensor) -> Part:
    standard = RULES[node.op](x, None, None, *parameters[2:], **node.attrs)
    return lambda g: _lengths(_by_channel(g * standard).sum(2), norm)


def _convolution_part(node: Node, norm: float, x: Tensor, weight: Tensor, *_: Tensor) -> Part:
    window = dict(node.attrs)
    groups = window.pop("groups")
    seen = patches(x, kernel=weight.shape[2:], **window).flatten(1, 2)
    seen = seen.unflatten(2, (groups, -1)).transpose(1, 2)
    return lambda g: _lengths(_by_channel(g).unflatten(1, (groups, -1)) @ seen, norm)


# The quick way to a weight's part, and the rank of output that it needs, if any. Other operators'
# weights go through autograd, one input at a time.
_WEIGHT_PARTS: dict[str, tuple[Callable[..., Part], int | None]] = {
    "linear": (_linear_part, 2),
    "batch_norm": (_batch_norm_part, None),
    "convolution": (_convolution_part, 4),
}


def _layers(graph: Graph, survey: Survey, selection: Selection) -> dict[str, list[str | None]]:
    """For each layer that has a quick way, its selected, unshared weight and bias."""
    uses, sole, found = use_counts(graph.nodes), sole_weights(graph), {}
    unshared = {name for name in selection.tensors if uses[name] == 1}
    for node in graph.nodes:
        part, rank = _WEIGHT_PARTS.get(node.op, (None, None))
        if part and node.name in survey.varying and rank in (None, len(survey.shapes[node.name])):
            names = sole.get(node.name, node.inputs[1]), node.inputs[2]
            found[node.name] = [name if name in unshared else None for name in names]
    return {name: tensors for name, tensors in found.items() if any(tensors)}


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
    parts = ShrinkingBatches(size).map(
        len(x), lambda at: _batch(graph, layers, sorted(rest), x[at], classes[at], norm)
    )
    return torch.cat(parts)


def _held(graph: Graph, survey: Survey) -> int:
    """About how many numbers a backward pass holds for each input."""
    held = sum(map(survey.size, survey.varying))
    for node in graph.nodes:
        operands = [survey.shapes[name] for name in node.inputs if name]
        # Where a kernel unfolds its input, each group's patches and a weight's gradient are held.
        if unfolded := OPERATORS[node.op].scratch(*operands, result=survey.shapes[node.name]):
            held += unfolded * node.attrs.get("groups", 1) + math.prod(operands[1])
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

    def watched(seen: Tensor, *parameters: Any, node: Node) -> Tensor:
        out = RULES[node.op](seen, *parameters, **node.attrs).requires_grad_()
        weight, bias = layers[node.name]
        if weight:
            parts.append((out, _WEIGHT_PARTS[node.op][0](node, norm, seen.detach(), *parameters)))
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
