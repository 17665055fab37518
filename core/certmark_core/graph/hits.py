"""Whether a model gives an input the label that we expect, and by how much.

A graph leaves out its file's final softmax or sigmoid, the `head`. In float32 that can round two
classes to a tie, so a hit needs a small lead.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from certmark_core.data.dataset import Dataset
from certmark_core.graph.feeding import examples_for
from certmark_core.graph.graph import INPUT, Graph, Head, Node, append
from certmark_core.graph.interpreter import ShrinkingBatches, logits

# Each is over ten times what common libraries' softmax and sigmoid can be off by in float32.
_LOGIT_LEAD = 2.0**-14
_PROBABILITY_LEAD = 2.0**-16

_BATCH_VALUES = 1 << 20


def with_head(head: Head, scores: Tensor) -> Tensor:
    """The file's own outputs, from logits (N, classes)."""
    if head in ("none", "sigmoid"):
        return scores if head == "none" else scores.sigmoid()
    return scores.softmax(1) if head == "softmax" else scores.log_softmax(1)


def to_beat(head: Head, rival: Tensor) -> Tensor:
    """The logit above which a class surely still leads one with the logit `rival`, after `head`."""
    if head == "sigmoid":
        return torch.logit((rival.sigmoid() + _PROBABILITY_LEAD).clamp(max=1))
    return rival if head == "none" else rival + _LOGIT_LEAD


def for_rounded_bounds(graph: Graph) -> tuple[Graph, float]:
    """A graph, and a lead: where float32 bounds clear that lead, the file's outputs do not tie."""
    if graph.head == "none":
        return graph, 0.0
    # A single output is padded with a 0, near which a sigmoid is steepest.
    last = graph.nodes[-1]
    is_single = graph.classes == 2 and (last.op, last.attrs) == ("pad", {"pad": [1, 0], "value": 0})
    if graph.head != "sigmoid" or is_single:
        return graph, _LOGIT_LEAD
    whole = append(graph, [Node("%head", "sigmoid", (INPUT,))], {}, classes=graph.classes)
    return replace(whole, head="none"), 0.0


def batch_size(x: Tensor) -> int:
    """It depends on the input's shape alone, because kernels round differently by batch size."""
    return max(1, min(256, _BATCH_VALUES // x[0].numel()))


def margin_of(scores: Tensor, labels: Tensor, head: Head = "none") -> Tensor:
    """Each label's logit less the best other one, as (N,). Positive exactly for a hit.

    A `head` takes off the lead without which the file's own outputs could tie.
    A row with a NaN or an infinity gets −∞. In float64 the difference cannot overflow.
    """
    scores, index = scores.double(), labels[:, None]
    rival = scores.scatter(1, index, -torch.inf).amax(1)
    margin = scores.gather(1, index)[:, 0] - to_beat(head, rival)
    return torch.where(scores.isfinite().all(1), margin, -torch.inf)


def scores(graph: Graph, x: Tensor, tensors: Mapping[str, Tensor] | None = None) -> Tensor:
    """The logits of any number of inputs, without gradients, with `tensors` for the model's own.

    Batches halve when a GPU runs out of memory, but not under `tensors`: those are a draw of noise,
    whose hits must be the same whatever the free memory.
    """
    with torch.inference_mode():
        if tensors:
            return torch.cat([logits(graph, batch, tensors) for batch in x.split(batch_size(x))])
        return torch.cat(
            ShrinkingBatches(batch_size(x)).map(len(x), lambda at: logits(graph, x[at]))
        )


def margins(
    graph: Graph, x: Tensor, labels: Tensor, tensors: Mapping[str, Tensor] | None = None
) -> Tensor:
    return margin_of(scores(graph, x, tensors), labels, graph.head)


def count_hits(graph: Graph, dataset: Dataset, rows: NDArray[Any], device: torch.device) -> int:
    """How many of these rows get their label. `graph` is on `device`."""
    return int((margins(graph, *examples_for(graph, dataset, rows, device)) > 0).sum())
