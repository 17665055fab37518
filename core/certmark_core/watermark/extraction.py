"""Extraction: a thief who has only a model's answers trains a new network on them."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from certmark_core.data.dataset import Dataset
from certmark_core.graph.feeding import inputs_for
from certmark_core.graph.graph import Graph
from certmark_core.training.loop import Training
from certmark_core.training.recipe import Step, Task, cross_entropy
from certmark_core.training.schedule import Schedule

_ANSWERS = "%answers"


@dataclass(frozen=True)
class _Imitation:
    """A step's `y` are rows of `data`. The victim is asked for each row once, as a thief would."""

    student: Task
    victim: Graph
    data: Dataset
    labels_only: bool

    def __call__(self, step: Step) -> Tensor:
        answers = step.tensors[_ANSWERS]
        if len(new := step.y[answers[step.y].sum(1) == 0]):
            x = inputs_for(self.victim, self.data.x[new.cpu().numpy()]).to(new.device)
            with torch.no_grad():
                answers[new] = _as_probabilities(step.parts.logits(self.victim, x, {}))
        wanted = answers[step.y]
        found = self.student.logits(step)
        return cross_entropy(found, wanted.argmax(1) if self.labels_only else wanted)


def _as_probabilities(scores: Tensor) -> Tensor:
    """Some files give probabilities without a final softmax."""
    are_shares = (scores >= 0).all(1) & ((scores.sum(1) - 1).abs() < 1e-3)
    return torch.where(are_shares[:, None], scores, scores.softmax(1))


def extraction(
    student: Graph, victim: Graph, data: Dataset, schedule: Schedule, *, labels_only: bool
) -> Training:
    """The data's own labels play no part. Both graphs are on the training's device."""
    return Training(
        student,
        replace(data, y=np.arange(len(data))),
        _Imitation(Task(student), victim, data, labels_only),
        schedule,
        recipe_buffers={_ANSWERS: torch.zeros(len(data), victim.classes)},
    )
