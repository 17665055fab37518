"""Whether a model gives an input the label that we expect, and by how much."""

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from certmark_core.data.dataset import Dataset
from certmark_core.data.layout import examples
from certmark_core.graph.graph import Graph, Head
from certmark_core.graph.heads import to_beat
from certmark_core.graph.interpreter import logits

_BATCH_VALUES = 1 << 20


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
    """The logits of any number of inputs, without gradients, with `tensors` for the model's own."""
    with torch.inference_mode():
        return torch.cat([logits(graph, batch, tensors) for batch in x.split(batch_size(x))])


def margins(
    graph: Graph, x: Tensor, labels: Tensor, tensors: Mapping[str, Tensor] | None = None
) -> Tensor:
    return margin_of(scores(graph, x, tensors), labels, graph.head)


def count_hits(graph: Graph, dataset: Dataset, rows: NDArray[Any], device: torch.device) -> int:
    """How many of these rows get their label. `graph` is on `device`."""
    return int((margins(graph, *examples(dataset, rows, graph.input_shape, device)) > 0).sum())
