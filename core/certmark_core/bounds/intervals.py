"""Bound a model's margins over a box of inputs, of weights, or of both.

`INTERVAL_RULES` enclose the model in real arithmetic. `FLOAT32_RULES` also enclose every float32
evaluation of it, and must themselves be run in float64. `interval_radii` searches for the
largest l∞ box of weights in which they still prove each trigger.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from certmark_core.bounds.fusing import fused
from certmark_core.bounds.input_rules import INPUT_RULES
from certmark_core.bounds.interval_rules import INTERVAL_RULES, Rule, add, product
from certmark_core.bounds.merging import merged_roundings
from certmark_core.bounds.regions import Box, Enclosure, as_box, centre_of
from certmark_core.bounds.rounding import ERRORS
from certmark_core.graph.graph import INPUT, Graph, Node
from certmark_core.graph.hits import for_rounded_bounds
from certmark_core.graph.interpreter import Rules, ShrinkingBatches, interpret, require_rules
from certmark_core.graph.operators import OPERATORS
from certmark_core.graph.survey import Survey
from certmark_core.smoothing.selection import Selection
from certmark_core.statistics import Floats

SMALLEST_RADIUS, LARGEST_RADIUS = 1e-15, 1e6
_RELATIVE_TOLERANCE = 1e-4
_BATCH_VALUES = 1 << 20


def _with_rounding(op: str) -> Rule:
    rule, error = INTERVAL_RULES[op], ERRORS[op]

    def apply(*operands: Enclosure | None, merged: int = 0, **attrs: Any) -> Box:
        exact, more = as_box(rule(*operands, **attrs)), {"merged": merged} if merged else {}
        return Box(exact.centre, exact.half_width + error(exact, *operands, **attrs, **more))

    return apply


FLOAT32_RULES: dict[str, Rule] = {
    op: rule if OPERATORS[op].moves else _with_rounding(op) for op, rule in INTERVAL_RULES.items()
}


def require_interval_rules(
    graph: Graph,
    remedy: str = "Use a method that samples noise, such as `mollifier`, which takes any model.",
) -> None:
    require_rules(graph, INTERVAL_RULES, "Interval arithmetic", remedy)


def margin_bounds(
    graph: Graph,
    x: Enclosure,
    labels: Tensor,
    tensors: Mapping[str, Enclosure] | None = None,
    *,
    rounding: bool = False,
) -> Tensor:
    """Lower bounds (N, classes) on the label's logit less each other one, and 0 at the label.

    They hold for every input in `x` and all tensors in `tensors`, and are differentiable. Their
    negatives are worst-case logits for a cross-entropy. NaN proves nothing. With `rounding` they
    hold for float32 evaluation too, and the graph, `x` and `tensors` must be float64.
    Without it, a box of inputs gets the wider table `INPUT_RULES`.
    """
    if rounding and centre_of(x).dtype != torch.float64:
        raise ValueError("a bound that clears float32 rounding must be computed in float64")
    rules = FLOAT32_RULES if rounding else INTERVAL_RULES
    if rounding:
        graph = _with_merged_roundings(graph, centre_of(x))
    elif isinstance(x, Box):
        graph, rules = fused(graph), INPUT_RULES
    return _margins(graph, rules, x, labels, tensors or {})


def _margins(
    graph: Graph, rules: Rules, x: Enclosure, labels: Tensor, tensors: Mapping[str, Enclosure]
) -> Tensor:
    """With `FLOAT32_RULES`, the graph must come from `_with_merged_roundings`."""
    at = _last_linear(graph)
    if at is None:
        bounds = _unfolded(interpret(graph, rules, x, tensors), labels)
    else:
        handover = Node(graph.nodes[at].name, "operands", graph.nodes[at].inputs)
        body = replace(graph, nodes=(*graph.nodes[:at], handover))
        operands = interpret(body, {**rules, "operands": lambda *each: each}, x, tensors)
        if centre_of(operands[1]).shape[:-1] == (graph.classes,):
            bounds = _folded(*operands, labels=labels, rounding=rules is FLOAT32_RULES)
        else:
            bounds = _unfolded(rules["linear"](*operands), labels)
    return bounds.scatter(1, labels[:, None], 0.0)


def _with_merged_roundings(graph: Graph, x: Tensor) -> Graph:
    """Each count becomes an attribute, which only `FLOAT32_RULES` take."""
    survey = Survey.of(graph, x)
    counts = merged_roundings(graph.nodes, survey.shapes, survey.varying)
    nodes = (
        replace(n, attrs={**n.attrs, "merged": counts[n.name]}) if n.name in counts else n
        for n in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


def least_margin(bounds: Tensor, labels: Tensor) -> Tensor:
    """The least of each row of `margin_bounds`, as (N,). It is positive only for a proved hit."""
    least = bounds.scatter(1, labels[:, None], torch.inf).amin(1)
    return torch.where(bounds.isfinite().all(1), least, -torch.inf)


def _last_linear(graph: Graph) -> int | None:
    """The place of the linear layer that gives the logits, reshaped at most, if there is one."""
    places = {node.name: at for at, node in enumerate(graph.nodes)}
    node = graph.nodes[-1]
    while node.op == "reshape" and node.inputs[0] in places:
        node = graph.nodes[places[str(node.inputs[0])]]
    return places[node.name] if node.op == "linear" else None


def _unfolded(scores: Enclosure, labels: Tensor) -> Tensor:
    box = as_box(INTERVAL_RULES["reshape"](scores, shape=(len(labels), -1)))
    return box.lower.gather(1, labels[:, None]) - box.upper


def _folded(
    x: Enclosure, weight: Enclosure, bias: Enclosure | None, *, labels: Tensor, rounding: bool
) -> Tensor:
    """Bound each margin through the difference of two rows, in which most of x's width cancels."""
    x = INTERVAL_RULES["reshape"](x, shape=(len(labels), -1))
    margins = product(_row_by_row, x, _differences(weight, labels))
    if bias is not None:
        margins = add(margins, _differences(bias, labels))
    bounds = as_box(margins).lower
    if not rounding:
        return bounds
    # The model rounds each logit on its own, so those errors do not cancel.
    error = ERRORS["linear"](margins, x, weight, bias)
    return bounds - error - error.gather(1, labels[:, None])


def _row_by_row(x: Tensor, rows: Tensor) -> Tensor:
    return (rows @ x[:, :, None])[:, :, 0]


def _differences(rows: Enclosure, labels: Tensor) -> Enclosure:
    """For each input, its label's row less every row: (N, classes, ...)."""
    centre = centre_of(rows)[labels][:, None] - centre_of(rows)
    if not isinstance(rows, Box):
        return centre
    return Box(centre, rows.half_width[labels][:, None] + rows.half_width)


@torch.no_grad()
def interval_radii(graph: Graph, selection: Selection, x: Tensor, y: Tensor) -> Floats:
    """For each trigger, a radius e at which it is proved to hit, or 0.

    The trigger hits, in real arithmetic and in float32, whenever each selected weight moves by at
    most e and every other tensor stays. No radius exceeds LARGEST_RADIUS.
    """
    require_interval_rules(graph)
    graph, lead = for_rounded_bounds(graph)
    size = _batch_size(graph.to(x.device), x[:1].float())
    exact = _with_merged_roundings(graph.to(x.device, torch.float64), x[:1].double())
    y = y.to(x.device)
    centres = {name: each.to(x.device, torch.float64) for name, each in selection.tensors.items()}

    def proved(rows: Tensor, radius: float) -> Tensor:
        boxes = {name: Box.around(centre, radius) for name, centre in centres.items()}
        bounds = _margins(exact, FLOAT32_RULES, x[rows].double(), y[rows], boxes)
        return least_margin(bounds, y[rows]) > lead

    radii = torch.zeros(len(x), dtype=torch.float64, device=x.device)

    def search(part: slice) -> None:
        """A search that ran out of memory leaves only proved radii, and is done again."""
        batch = torch.arange(part.start, part.stop, device=x.device)
        hits = batch[proved(batch, SMALLEST_RADIUS)]
        # Triggers with the same bracket share a pass. The lower end is always one that was proved.
        brackets = [(hits, SMALLEST_RADIUS, LARGEST_RADIUS)]
        while brackets:
            rows, low, high = brackets.pop()
            radii[rows] = low
            if len(rows) and high > low * (1 + _RELATIVE_TOLERANCE):
                middle = math.sqrt(low * high)
                passed = proved(rows, middle)
                brackets += [(rows[passed], middle, high), (rows[~passed], low, middle)]

    ShrinkingBatches(size).map(len(x), search)
    return radii.cpu().numpy()


def _batch_size(graph: Graph, example: Tensor) -> int:
    """As many triggers as keep the largest value within _BATCH_VALUES, and at least one."""
    survey = Survey.of(graph, example)
    # Folding the margins copies the last layer's weight for each trigger.
    weights = [node.inputs[1] for node in graph.nodes if node.op == "linear"]
    folded = [name for name in weights if survey.shapes[name][0] == graph.classes]
    values = [INPUT, *(node.name for node in graph.nodes), *folded]
    return max(1, _BATCH_VALUES // max(map(survey.size, values)))
