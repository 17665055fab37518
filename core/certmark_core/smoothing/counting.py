"""Count the triggers that hit under noise."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from certmark_core.data.dataset import Dataset
from certmark_core.graph.feeding import inputs_for
from certmark_core.graph.graph import Graph
from certmark_core.graph.hits import margin_of, margins
from certmark_core.graph.prepared import PreparedGraph, cached_batch_size, fits_one_batch
from certmark_core.graph.survey import Survey
from certmark_core.noise.law import Noise
from certmark_core.schemas.errors import InputError
from certmark_core.smoothing import activations
from certmark_core.smoothing.batches import Batches, free_bytes
from certmark_core.smoothing.cross_check import require_plain_agrees
from certmark_core.smoothing.lanes import Lanes, one_thread
from certmark_core.smoothing.sampler import Draws
from certmark_core.smoothing.selection import Selection
from certmark_core.statistics import Counts, Floats

_CONTROL_ROWS_PER_DRAW = 32
# A full batch on a GPU can be more draws than the whole job takes.
_BATCHED_TURN = 8
# Noise of this share of a job's is lost in rounding.
_NEXT_TO_NONE = 2.0**-40

# For each draw: the triggers' margins, and the control's landings if there is one.
Rows = list[tuple[Floats, tuple[int, int] | None]]


class Control:
    """Ordinary inputs whose true class is not `label`. Successive draws walk through them all."""

    def __init__(self, dataset: Dataset, label: int) -> None:
        self._x, self._label = dataset.x, label
        self._rows = np.flatnonzero(dataset.y != label)
        if len(self._rows) == 0:
            raise InputError(
                "control_has_one_class",
                "Every input of the control data set has the triggers' commonest label.",
                "Use ordinary data from the other classes.",
            )
        self.turns = math.ceil(len(self._rows) / _CONTROL_ROWS_PER_DRAW)

    def landings(
        self, graph: Graph, turn: int, tensors: dict[str, Tensor], device: torch.device
    ) -> tuple[int, int]:
        """How many of this turn's inputs land on the label, and how many there are."""
        # A stride, not a block: data sets are often sorted by class.
        rows = self._rows[turn % self.turns :: self.turns]
        x = inputs_for(graph, self._x[rows]).to(device)
        labels = torch.full((len(x),), self._label, device=device)
        return int((margins(graph, x, labels, tensors) > 0).sum()), len(x)


@dataclass(frozen=True)
class Trial:
    """A model with its triggers (x, y), all on one device.

    If its weights have noise on them already, `clean` holds them as they were.
    """

    graph: Graph
    selection: Selection
    x: Tensor
    y: Tensor
    control: Control | None = None
    clean: Selection | None = None

    def rows(self, chosen: slice | Tensor) -> "Trial":
        return replace(self, x=self.x[chosen], y=self.y[chosen])

    def margins(self, draws: Draws) -> Floats:
        """(draws, triggers), positive for a hit."""
        return np.stack([found for found, _ in self.runner(draws.noise).run(draws)])

    def with_weights(self, noisy: dict[str, Tensor]) -> "Trial":
        graph = replace(self.graph, weights={**self.graph.weights, **noisy})
        return replace(self, graph=graph, selection=Selection(noisy), clean=self.selection)

    def margins_as_drawn(self, noise: Noise) -> Floats:
        """The margins with no further noise, by the very path that counts draws of `noise`."""
        still = Draws(replace(noise, sigma=noise.sigma * _NEXT_TO_NONE), 0, "still", range(1))
        return self.runner(noise).run(still)[0][0]

    def margins_at(self, tensors: dict[str, Tensor]) -> Floats:
        return margins(self.graph, self.x, self.y, tensors).cpu().numpy()

    def landings_at(self, turn: int, tensors: dict[str, Tensor]) -> tuple[int, int]:
        if self.control is None:
            return 0, 0
        return self.control.landings(self.graph, turn, tensors, self.x.device)

    def count(self, draws: Draws) -> Counts:
        """Every trigger sees the same draws, and no draw is skipped. One is cross-checked."""
        rows = self.runner(draws.noise, checked=True).run(draws)
        hit = np.stack([found > 0 for found, _ in rows])
        landed, tried = np.sum([landings or (0, 0) for _, landings in rows], axis=0).tolist()
        return Counts(
            hits=hit.sum(0).tolist(),
            histogram=np.bincount(hit.sum(1), minlength=len(self.y) + 1).tolist(),
            control_landed=landed,
            control_tried=tried,
        )

    def runner(self, noise: Noise, checked: bool = False) -> "Runner":
        """If `checked`, one draw of each run is held against the plain interpreter."""
        if self.x.is_cuda:
            return in_batches(self, free_bytes(self.x.device), checked)
        return in_lanes(self, noise, checked)


@dataclass(frozen=True)
class Runner:
    """A trial made ready for draws of one noise. It works on `width` of them at a time.

    A `turn` is enough draws to tell its speed from.
    """

    run: Callable[[Draws], Rows]
    width: int
    turn: int


def in_batches(trial: Trial, free: int, checked: bool = False) -> Runner:
    batches = Batches(trial.graph, trial.selection, trial.x, trial.y, free)
    also = None if trial.control is None else trial.landings_at
    turn = min(batches.count, _BATCHED_TURN)
    return Runner(lambda draws: batches.map(draws, also, checked), batches.count, turn)


def in_lanes(trial: Trial, noise: Noise, checked: bool = False) -> Runner:
    count, moved = len(trial.x), activations.MovedNoise(trial.graph, trial.selection, {})
    roots: dict[int, Tensor] = {}
    with one_thread():
        survey = Survey.of(trial.graph, trial.x)
        # A control's inputs need noisy weights.
        if trial.control is None and fits_one_batch(survey, count):
            moved = activations.move_noise(
                trial.graph, survey, trial.clean or trial.selection, count, noise
            )
        batch = count if moved.normals else cached_batch_size(trial.graph, survey, count)
        changing = [*moved.selection.tensors, *moved.normals]
        prepared = PreparedGraph(
            moved.graph, survey, trial.x, changing, batch, activations.noting(roots)
        )
    control_rows = 0 if trial.control is None else _CONTROL_ROWS_PER_DRAW
    working_bytes = prepared.working_bytes + 4 * control_rows * survey.peak
    left = Selection({name: trial.selection.tensors[name] for name in moved.selection.tensors})
    lanes = Lanes(left, moved.normals, working_bytes)

    def run(draws: Draws) -> Rows:
        def evaluate(index: int, noisy: dict[str, Tensor]) -> tuple[Floats, tuple[int, int] | None]:
            found = prepared(noisy)
            if checked and index == draws.indices[0]:
                used = {id(noisy[name]): roots[id(noisy[name])] for name in moved.normals}
                require_plain_agrees(moved.graph, trial.x, noisy, found, len(draws.indices), used)
            margin = margin_of(found, trial.y, trial.graph.head)
            return margin.numpy(), trial.landings_at(index, noisy)

        return lanes.map(draws, evaluate)

    return Runner(run, lanes.count, lanes.count)
