"""How far the weights can move, in l∞, before intervals no longer prove a trigger."""

import math

import torch
from torch import Tensor

from certmark_core.bounds.intervals import least_margin, margin_bounds, require_interval_rules
from certmark_core.bounds.regions import Box
from certmark_core.graph.graph import INPUT, Graph
from certmark_core.graph.hits import for_rounded_bounds
from certmark_core.graph.survey import Survey
from certmark_core.smoothing.selection import Selection
from certmark_core.statistics import Floats

SMALLEST_RADIUS, LARGEST_RADIUS = 1e-15, 1e6
_RELATIVE_TOLERANCE = 1e-4
_BATCH_VALUES = 1 << 20


@torch.no_grad()
def interval_radii(graph: Graph, selection: Selection, x: Tensor, y: Tensor) -> Floats:
    """For each trigger, a radius e at which it is proved to hit, or 0.

    The trigger hits, in real arithmetic and in float32, whenever each selected weight moves by at
    most e and every other tensor stays. No radius exceeds LARGEST_RADIUS.
    """
    require_interval_rules(graph)
    graph, lead = for_rounded_bounds(graph)
    size = _batch_size(graph.to(x.device), x[:1].float())
    exact, y = graph.to(x.device, torch.float64), y.to(x.device)
    centres = {name: each.to(x.device, torch.float64) for name, each in selection.tensors.items()}

    def proved(rows: Tensor, radius: float) -> Tensor:
        boxes = {name: Box.around(centre, radius) for name, centre in centres.items()}
        bounds = margin_bounds(exact, x[rows].double(), y[rows], boxes, rounding=True)
        return least_margin(bounds, y[rows]) > lead

    radii = torch.zeros(len(x), dtype=torch.float64, device=x.device)
    for batch in torch.arange(len(x), device=x.device).split(size):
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
    return radii.cpu().numpy()


def _batch_size(graph: Graph, example: Tensor) -> int:
    """As many triggers as keep the largest value within _BATCH_VALUES, and at least one."""
    survey = Survey.of(graph, example)
    # Folding the margins copies the last layer's weight for each trigger.
    weights = [node.inputs[1] for node in graph.nodes if node.op == "linear"]
    folded = [name for name in weights if survey.shapes[name][0] == graph.classes]
    values = [INPUT, *(node.name for node in graph.nodes), *folded]
    return max(1, _BATCH_VALUES // max(map(survey.size, values)))
