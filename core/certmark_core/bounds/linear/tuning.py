"""CROWN with the slopes of its sigmoid and tanh lines tuned for each margin.

A line's offset is the extreme gap over the neuron's whole interval, so every slope is sound. The
search only chooses slopes, and the planes then come from an ordinary sweep.
"""

from dataclasses import replace

import torch
from torch import Tensor

from certmark_core.bounds.box import Box
from certmark_core.bounds.linear.ball import Ball
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.linear.planes import METHODS, Planes, lowest, planes_of
from certmark_core.bounds.linear.sweep import Sweep

_CURVED = ("sigmoid", "tanh")
_CROWN = METHODS["crown"]
_LEARNING_RATE = 0.02


def is_tunable(network: Network) -> bool:
    return any(node.op in _CURVED for node in network.activations)


def _tuned_plane(
    first: Sweep, row: Tensor, x: Tensor, labels: Tensor, rivals: Tensor, steps: int
) -> Planes:
    """For the inputs `row` of the `first` sweep, each against one rival, after `steps` of Adam."""
    network, ball = first.network, first.ball.of(row)
    turns = {
        node.name: x.new_zeros(2, len(x), *network.shapes[node.name], requires_grad=True)
        for node in network.activations
        if node.op in _CURVED
    }
    # Refining these again would keep a row of every hidden neuron for the gradient.
    boxes = {name: first.boxes[name] for name in (str(n.inputs[0]) for n in network.activations)}
    known = {name: Box(box.centre[row], box.half_width[row]) for name, box in boxes.items()}

    def planes(rounding: float) -> Planes:
        sweep = Sweep(network, x, ball, _CROWN, rounding, turns, known)
        return planes_of(sweep, x, labels, rivals)

    optimizer = torch.optim.Adam(turns.values(), _LEARNING_RATE, maximize=True)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.enable_grad():
            lowest(planes(0), ball).sum().backward(inputs=list(turns.values()))
        optimizer.step()
    return planes(first.rounding)


@torch.no_grad()
def tuned_planes(
    network: Network, x: Tensor, labels: Tensor, ball: Ball, steps: int, rounding: float
) -> Planes:
    """CROWN's planes. Each that dips to 0 in the ball gives way to a tuned one that dips less."""
    first = Sweep(network, x, ball, _CROWN, rounding)
    planes = planes_of(first, x, labels)
    slope, value, floor = planes.slope.clone(), planes.value.clone(), lowest(planes, ball)
    dipping = (floor <= 0).nonzero()
    for start in range(0, len(dipping), len(x)):
        row, column = dipping[start : start + len(x)].T
        rivals = planes.rivals[row, column, None]
        tuned = _tuned_plane(first, row, x[row], labels[row], rivals, steps)
        higher = lowest(tuned, ball.of(row))[:, 0] > floor[row, column]
        place = row[higher], column[higher]
        slope[place], value[place] = tuned.slope[higher, 0], tuned.value[higher, 0]
    return replace(planes, slope=slope, value=value)
