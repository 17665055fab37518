"""Why a model scores badly on its own data: try each usual mistake, and see which one mends it."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from certmark_core.graph.graph import Graph
from certmark_core.graph.hits import scores
from certmark_core.models.model import normalisation_of
from certmark_core.schemas.base import Notice

_NORMALISATIONS: tuple[tuple[Sequence[float], Sequence[float]], ...] = (
    ((0.0,), (1.0,)),
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet
    ((0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)),  # CIFAR-10
    ((0.1307,), (0.3081,)),  # MNIST
    ((0.5,), (0.5,)),
    ((0.0,), (0.00392157,)),  # Pixels from 0 to 255.
    ((0.0,), (255.0,)),
)
_LEAST_GAIN = 0.05
_NEAR_CHANCE = 0.1
_LUCK = 3  # Standard deviations.
GOOD_ENOUGH = 0.9
_MOST_TRIGGERS = 400


def _channel_axis(x: Tensor) -> int | None:
    return next((axis for axis in (1, 3) if x.ndim == 4 and x.shape[axis] == 3), None)


def _along_channels(values: Sequence[float], x: Tensor) -> Tensor | None:
    """`values` shaped to broadcast over `x`, if they are one number or one per colour."""
    shape, axis = [1] * x.ndim, _channel_axis(x)
    if len(values) == 3 and axis is not None:
        shape[axis] = 3
    elif len(values) != 1:
        return None
    return torch.tensor(values, device=x.device).reshape(shape)


def _variants(x: Tensor, graph: Graph) -> Iterator[tuple[str, str, Tensor]]:
    """(code, what to do, the inputs that have the same effect on the model as it was read)."""
    if graph.tokens:
        return
    if (axis := _channel_axis(x)) is not None:
        remedy = "with red and blue swapped: reverse the order of the data's channels"
        yield "channel_order", remedy, x.flip(axis)
    if axis == 1:
        remedy = "with each input read pixel by pixel: save the data as height × width × 3"
        yield "channel_order", remedy, x.reshape(len(x), *x.shape[2:], 3).permute(0, 3, 1, 2)
    elif x[0].numel() == max(x.shape[1:]) and x[0].numel() % 3 == 0:
        remedy = "with each image flattened pixel by pixel: save the data as such flat rows"
        yield "channel_order", remedy, x.reshape(len(x), 3, -1).mT.reshape(x.shape)
    yield from _normalisations(x, graph)


def _normalisations(x: Tensor, graph: Graph) -> Iterator[tuple[str, str, Tensor]]:
    own = [_along_channels(values, x) for values in normalisation_of(graph)]
    for means, stds in _NORMALISATIONS:
        mean, std = _along_channels(means, x), _along_channels(stds, x)
        if not (mean is None or std is None or own[0] is None or own[1] is None):
            listed = [",".join(f"{value:g}" for value in values) for values in (means, stds)]
            remedy = (
                f"when uploaded with `mean` {listed[0]} and `std` {listed[1]}: similar values "
                "score alike, so give those that it was trained with"
            )
            yield "normalisation", remedy, (x - mean) / std * own[1] + own[0]


def _renumbered(answers: Tensor, y: Tensor) -> Tensor:
    """Each half of the answers, renumbered to match the labels of the other, so luck gains none."""
    given = np.unique(answers.cpu().numpy(), return_inverse=True)[1]
    labels, ours = np.unique(y.cpu().numpy(), return_inverse=True)
    order = np.random.default_rng(0).permutation(len(ours))
    renumbered = np.empty(len(ours), np.int64)
    for fit, held in ((order[::2], order[1::2]), (order[1::2], order[::2])):
        confusion = np.zeros((given.max() + 1, len(labels)))
        np.add.at(confusion, (given[fit], ours[fit]), 1)
        rows, columns = linear_sum_assignment(confusion, maximize=True)
        label_of = np.full(len(confusion), -1)
        label_of[rows] = labels[columns]
        renumbered[held] = label_of[given[held]]
    return torch.from_numpy(renumbered).to(y.device)


def _beats(hits: Tensor, others: Tensor) -> bool:
    """A sign test over the inputs on which the two differ."""
    won, lost = int((hits & ~others).sum()), int((others & ~hits).sum())
    return won - lost > max(_LEAST_GAIN * len(hits), _LUCK * math.sqrt(won + lost))


def normalisation_of_triggers(graph: Graph, x: Tensor, y: Tensor) -> Notice | None:
    """A usual normalisation under which the model knows its triggers (x, y), if there is one.

    An ownership test charges for it as for any other, so finding it here gains a claimant nothing.
    """
    if graph.tokens:
        return None
    x, y = x[:_MOST_TRIGGERS], y[:_MOST_TRIGGERS]
    before = int((scores(graph, x).argmax(1) == y).sum())
    trials = [
        (scores(graph, changed).argmax(1) == y, remedy)
        for _, remedy, changed in _normalisations(x, graph)
    ]
    if not trials:
        return None
    hits, remedy = max(trials, key=lambda trial: int(trial[0].sum()))
    after = int(hits.sum())
    # Among several normalisations, one may gain a few triggers by luck.
    is_mended = after >= GOOD_ENOUGH * len(y) and after - before > max(7, _LEAST_GAIN * len(y))
    if not (is_mended and _beats(hits, y == y.bincount().argmax())):
        return None
    return Notice(
        code="normalisation",
        message=f"The model seems to be read with the wrong normalisation. It gives {before} of "
        f"{len(y)} triggers their labels, and {after} {remedy}.",
    )


def diagnose(graph: Graph, x: Tensor, y: Tensor, accuracy: float) -> tuple[Notice, ...]:
    """The likely cause of a low `accuracy`, judged on the sample (x, y)."""
    if accuracy >= GOOD_ENOUGH:
        return ()
    answers = scores(graph, x).argmax(1)
    trials = [
        (scores(graph, changed).argmax(1) == y, code, remedy)
        for code, remedy, changed in _variants(x, graph)
    ]
    reorder = "with its classes renumbered: label the data in the order of the model's outputs"
    trials.append((_renumbered(answers, y) == y, "class_order", reorder))
    hits, code, remedy = max(trials, key=lambda trial: int(trial[0].sum()))

    # A change that makes the model give one answer to everything can hit the commonest label.
    if _beats(hits, answers == y) and _beats(hits, y == y.bincount().argmax()):
        share = float(hits.double().mean())
        message = f"On {len(y)} of these inputs the model gets {share:.0%} right {remedy}."
        return (Notice(code=code, message=message),)
    chance = 1 / graph.classes
    if accuracy < chance + _NEAR_CHANCE:
        usual = "normalisation (`mean`, `std`), the channel order, the `activation`"
        message = (
            f"Accuracy is near chance ({chance:.1%}), and no usual mistake explains it by itself. "
            f"Check the {'tokenizer' if graph.tokens else usual} and the class order, and that the "
            "model was trained on data like this."
        )
        return (Notice(code="near_chance", message=message),)
    return ()
