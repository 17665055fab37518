"""CROWN with the slopes of its sigmoid and tanh lines tuned to push each plane away.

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
from certmark_core.robustness.envelope import signed_distance

_CURVED = ("sigmoid", "tanh")
_CROWN = METHODS["crown"]
_LEARNING_RATE = 0.03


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
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / steps)
        optimizer.zero_grad()
        with torch.enable_grad():
            signed_distance(planes(0), ball).sum().backward(inputs=list(turns.values()))
        optimizer.step()
    return planes(first.rounding)


@torch.no_grad()
def tuned_planes(
    network: Network, x: Tensor, labels: Tensor, ball: Ball, steps: int, rounding: float
) -> Planes:
    """CROWN's planes. Each that dips to 0 in the ball gives way to a farther, tuned one."""
    first = Sweep(network, x, ball, _CROWN, rounding)
    planes = planes_of(first, x, labels)
    slope, value = planes.slope.clone(), planes.value.clone()
    dipping = (lowest(planes, ball) <= 0).nonzero()
    for start in range(0, len(dipping), len(x)):
        row, column = dipping[start : start + len(x)].T
        rivals = planes.rivals[row, column, None]
        tuned = _tuned_plane(first, row, x[row], labels[row], rivals, steps)
        plain = replace(tuned, slope=slope[row, column, None], value=value[row, column, None])
        farther = (signed_distance(tuned, ball) > signed_distance(plain, ball))[:, 0]
        place = row[farther], column[farther]
        slope[place], value[place] = tuned.slope[farther, 0], tuned.value[farther, 0]
    return replace(planes, slope=slope, value=value)
