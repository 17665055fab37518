"""Why a model scores badly on its own data: try each usual mistake, and see which one mends it."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from certmark_core.graph.graph import Graph
from certmark_core.schemas.base import Notice
from certmark_core.schemas.models import ModelOptions
from certmark_core.smoothing.margins import scores

_NORMALISATIONS: tuple[tuple[Sequence[float], Sequence[float]], ...] = (
    ((0.0,), (1.0,)),
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet
    ((0.1307,), (0.3081,)),  # MNIST
    ((0.5,), (0.5,)),
    ((0.0,), (0.00392157,)),  # Pixels from 0 to 255.
    ((0.0,), (255.0,)),
)
_CLEAR_GAIN = 0.1
_GOOD_ENOUGH = 0.9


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


def _variants(x: Tensor, options: ModelOptions) -> Iterator[tuple[str, str, Tensor]]:
    """(code, what to do, the inputs that have the same effect on the model as it was read)."""
    if (axis := _channel_axis(x)) is not None:
        yield (
            "channel_order",
            "with red and blue swapped: save the data as BGR or RGB",
            x.flip(axis),
        )
    own = [_along_channels(values, x) for values in (options.mean or [0], options.std or [1])]
    for means, stds in _NORMALISATIONS:
        mean, std = _along_channels(means, x), _along_channels(stds, x)
        if not (mean is None or std is None or own[0] is None or own[1] is None):
            listed = [",".join(f"{value:g}" for value in values) for values in (means, stds)]
            remedy = f"when uploaded with `mean` {listed[0]} and `std` {listed[1]}"
            yield "normalisation", remedy, (x - mean) / std * own[1] + own[0]


def _renumbered_accuracy(answers: Tensor, y: Tensor) -> float:
    """Match answers to labels on one half of the rows and score the other, so chance stays low."""
    given, ours = (np.unique(t.cpu().numpy(), return_inverse=True)[1] for t in (answers, y))
    order = np.random.default_rng(0).permutation(len(ours))
    fit, held = order[::2], order[1::2]
    confusion = np.zeros((given.max() + 1, ours.max() + 1))
    np.add.at(confusion, (given[fit], ours[fit]), 1)
    rows, columns = linear_sum_assignment(confusion, maximize=True)
    renumbered = np.full(len(confusion), -1)
    renumbered[rows] = columns
    return float((renumbered[given[held]] == ours[held]).sum() / max(1, len(held)))


def diagnose(
    graph: Graph, options: ModelOptions, x: Tensor, y: Tensor, accuracy: float
) -> tuple[Notice, ...]:
    """The likely cause of a low `accuracy`, judged on the sample (x, y)."""
    if accuracy >= _GOOD_ENOUGH:
        return ()
    answers = scores(graph, x).argmax(1)
    trials = [
        (float((scores(graph, changed).argmax(1) == y).double().mean()), code, remedy)
        for code, remedy, changed in _variants(x, options)
    ]
    reorder = "with its classes renumbered: label the data in the order of the model's outputs"
    trials.append((_renumbered_accuracy(answers, y), "class_order", reorder))
    best, code, remedy = max(trials, key=lambda trial: trial[0])

    chance = 1 / graph.classes
    if best > max(float((answers == y).double().mean()), chance) + _CLEAR_GAIN:
        message = f"On {len(y)} of these inputs the model gets {best:.0%} right {remedy}."
        return (Notice(code=code, message=message),)
    if accuracy < chance + _CLEAR_GAIN:
        message = (
            f"Accuracy is near chance ({chance:.1%}), and no usual mistake explains it by itself. "
            "Check the normalisation (`mean`, `std`), the channel order, the class order and the "
            "`activation`, and that the model was trained on data like this."
        )
        return (Notice(code="near_chance", message=message),)
    return ()
