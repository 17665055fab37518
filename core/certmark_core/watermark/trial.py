"""Pair a model with its triggers, once they are known to fit."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from certmark_core.data.dataset import Dataset
from certmark_core.graph.feeding import examples_for
from certmark_core.graph.graph import Graph
from certmark_core.graph.paths import read_elements
from certmark_core.schemas.commitment import Commitment
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.watermark import MAX_TRIGGERS, Subject
from certmark_core.smoothing.counting import Control, Trial
from certmark_core.smoothing.selection import Selection


def make_trial(
    graph: Graph,
    triggers: Dataset,
    device: torch.device,
    parameters: Sequence[str] | None = None,
    control: Dataset | None = None,
) -> Trial:
    if len(triggers) > MAX_TRIGGERS:
        raise InputError(
            "too_many_triggers",
            f"The trigger set has {len(triggers):,} inputs, and the limit is {MAX_TRIGGERS:,}.",
            "Check that this is the trigger set and not the training data.",
        )
    x, y = examples_for(graph, triggers, slice(None), device)
    if graph.tokens:
        graph.tokens.require_whole(triggers.x, max(graph.lengths))
    graph = graph.sized_for(x).to(device)
    return Trial(
        graph,
        Selection.of(graph, parameters),
        x,
        y,
        None if control is None else Control(control, int(np.bincount(triggers.y).argmax())),
    )


def describe(trial: Trial, hits: Tensor, commitment: Commitment | None, norm: float) -> Subject:
    """`hits` marks the triggers that the model, as it is, gives their label."""
    graph, chosen = trial.graph, trial.selection.tensors
    return Subject(
        dimension=trial.selection.dimension,
        weight_rms=trial.selection.unpadded_rms(read_elements(graph), norm),
        classes=graph.classes if commitment is None else commitment.classes,
        labels="uploaded" if commitment is None else "committed",
        commonest_label_share=int(trial.y.bincount().max()) / len(trial.y),
        trigger_accuracy=float(hits.double().mean()),
        perturbed=tuple(chosen),
        fixed=tuple(name for name in (*graph.weights, *graph.buffers) if name not in chosen),
    )
