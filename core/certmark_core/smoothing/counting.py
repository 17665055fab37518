"""Count the triggers that hit under noise."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from certmark_core.data.dataset import Dataset
from certmark_core.data.layout import model_inputs
from certmark_core.graph.graph import Graph
from certmark_core.schemas.errors import InputError
from certmark_core.smoothing.lanes import Draws, map_draws
from certmark_core.smoothing.margins import margins
from certmark_core.smoothing.weights import Selection
from certmark_core.statistics.confidence import Floats
from certmark_core.statistics.counts import Counts

_CONTROL_ROWS_PER_DRAW = 32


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
        x = model_inputs(self._x[rows], graph.input_shape).to(device)
        labels = torch.full((len(x),), self._label, device=device)
        return int((margins(graph, x, labels, tensors) > 0).sum()), len(x)


@dataclass(frozen=True)
class Trial:
    """A model with its triggers (x, y), all on one device."""

    graph: Graph
    selection: Selection
    x: Tensor
    y: Tensor
    control: Control | None = None

    def rows(self, chosen: slice | Tensor) -> "Trial":
        return replace(self, x=self.x[chosen], y=self.y[chosen])

    def margins(self, draws: Draws) -> Floats:
        """(draws, triggers), positive for a hit."""
        return np.stack(map_draws(self.selection, draws, lambda _, noisy: self.margins_at(noisy)))

    def margins_at(self, tensors: dict[str, Tensor]) -> Floats:
        return margins(self.graph, self.x, self.y, tensors).cpu().numpy()

    def landings_at(self, turn: int, tensors: dict[str, Tensor]) -> tuple[int, int]:
        if self.control is None:
            return 0, 0
        return self.control.landings(self.graph, turn, tensors, self.x.device)

    def count(self, draws: Draws) -> Counts:
        """Every trigger sees the same draws, and no draw is skipped."""
        rows = map_draws(
            self.selection,
            draws,
            lambda index, noisy: (self.margins_at(noisy) > 0, self.landings_at(index, noisy)),
        )
        hit = np.stack([hits for hits, _ in rows])
        landed, tried = np.sum([landings for _, landings in rows], axis=0).tolist()
        return Counts(
            hits=hit.sum(0).tolist(),
            histogram=np.bincount(hit.sum(1), minlength=len(self.y) + 1).tolist(),
            control_landed=landed,
            control_tried=tried,
        )
