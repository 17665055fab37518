"""The softmax or sigmoid that a graph leaves out. In float32 it can round two classes to a tie."""

from dataclasses import replace

import torch
from torch import Tensor

from certmark_core.graph.edit import append
from certmark_core.graph.graph import INPUT, Graph, Head, Node

# Each is over ten times what common libraries' softmax and sigmoid can be off by in float32.
_LOGIT_LEAD = 2.0**-14
_PROBABILITY_LEAD = 2.0**-16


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
