"""CROWN with the slopes of its sigmoid and tanh lines tuned for each margin.

A line's offset is the extreme gap over the neuron's whole interval, so every slope is sound. The
search only chooses slopes, and the planes then come from an ordinary sweep.
"""

from dataclasses import replace

import torch
from torch import Tensor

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
    network: Network,
    x: Tensor,
    labels: Tensor,
    rivals: Tensor,
    ball: Ball,
    steps: int,
    rounding: float,
) -> Planes:
    """For one rival of each input, after `steps` of Adam on the bound of its margin."""
    turns = {
        node.name: x.new_zeros(2, len(x), *network.shapes[node.name], requires_grad=True)
        for node in network.activations
        if node.op in _CURVED
    }

    def planes(rounding: float) -> Planes:
        return planes_of(Sweep(network, x, ball, _CROWN, rounding, turns), x, labels, rivals)

    optimizer = torch.optim.Adam(turns.values(), _LEARNING_RATE, maximize=True)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.enable_grad():
            lowest(planes(0), ball).sum().backward(inputs=list(turns.values()))
        optimizer.step()
    return planes(rounding)


@torch.no_grad()
def tuned_planes(
    network: Network, x: Tensor, labels: Tensor, ball: Ball, steps: int, rounding: float
) -> Planes:
    """CROWN's planes, with each one that dips to 0 in the ball replaced by one tuned for it."""
    planes = planes_of(Sweep(network, x, ball, _CROWN, rounding), x, labels)
    slope, value = planes.slope.clone(), planes.value.clone()
    dipping = (lowest(planes, ball) <= 0).nonzero()
    for start in range(0, len(dipping), len(x)):
        row, column = dipping[start : start + len(x)].T
        rivals, own = planes.rivals[row, column, None], replace(ball, epsilon=ball.radii(x)[row])
        tuned = _tuned_plane(network, x[row], labels[row], rivals, own, steps, rounding)
        slope[row, column], value[row, column] = tuned.slope[:, 0], tuned.value[:, 0]
    return replace(planes, slope=slope, value=value)
