"""Stored inputs as one graph takes them: texts through its tokenizer, and numbers in its shape."""

import math
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from certmark_core.data import layout
from certmark_core.data.dataset import Dataset
from certmark_core.graph.graph import Graph
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError

# A text is about as much work as an image of this many values.
_TEXT_VALUES = 1 << 13


def inputs_for(graph: Graph, x: NDArray[Any]) -> Tensor:
    """Rows of `Dataset.x`, on the CPU. Token ids come in rows of one of the graph's `lengths`."""
    if graph.tokens is None:
        return layout.model_inputs(x, graph.input_shape)
    return torch.from_numpy(graph.tokens.rows(x, list(graph.lengths)))


def examples_for(
    graph: Graph, dataset: Dataset, rows: slice | NDArray[Any], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Some rows' inputs and labels, on `device`."""
    x = inputs_for(graph, dataset.x[rows])
    return x.to(device), torch.tensor(dataset.y[rows], device=device)


def require_fit_for(graph: Graph, dataset: Dataset) -> tuple[Notice, ...]:
    """Refuse data whose inputs or labels the model cannot take, and warn of doubtful fits."""
    if graph.tokens is None:
        return layout.require_fit(dataset, graph.input_shape, graph.classes)
    graph.tokens.require_fit(dataset.x, max(graph.lengths))
    doubts = layout.require_labels(dataset, graph.classes)
    if dataset.x.ndim == 2 and (dataset.x[:, -1] == graph.tokens.pad).any():
        message = (
            "Some rows end with the padding's id, and no `attention_mask` hides it, so the model "
            "reads it as text. Save the tokenizer's `input_ids` and `attention_mask` together."
        )
        doubts += (Notice(code="unmasked_padding", message=message),)
    return doubts


def input_values(graph: Graph) -> int:
    """The size of one input, by which shards are cut."""
    return _TEXT_VALUES if graph.tokens else math.prod(graph.input_shape)


def require_numbers(graph: Graph) -> None:
    """Refuse a text model, for work that moves inputs by small amounts."""
    if graph.tokens is not None:
        raise InputError(
            "takes_text",
            "The model takes text, which cannot be changed by a small amount as numbers can.",
            "Its ownership can be certified, with triggers or with a fingerprint.",
        )
