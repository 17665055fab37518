"""CROWN with the slopes of its sigmoid and tanh lines tuned to push each plane away.

A line's offset is the extreme gap over the neuron's whole interval, so every slope is sound. The
search only chooses slopes, and the planes then come from an ordinary forward pass.
"""

import torch
from torch import Tensor

from certmark_core.bounds.linear.forward import ForwardPass
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.linear.planes import MARGIN, Planes, margin_columns, planes_of
from certmark_core.bounds.regions import Box, Region
from certmark_core.robustness.plane_distance import signed_distance

_CURVED = ("sigmoid", "tanh")
_LEARNING_RATE = 0.03


def is_tunable(network: Network) -> bool:
    return any(node.op in _CURVED for node in network.activations)


def _tuned_plane(first: ForwardPass, row: Tensor, columns: Tensor, steps: int) -> Planes:
    """For the inputs `row` of the `first` pass, each against one rival, after `steps` of Adam."""
    network, region = first.network, first.region.of(row)
    turns = {
        node.name: region.x.new_zeros(2, len(row), *network.shapes[node.name], requires_grad=True)
        for node in network.activations
        if node.op in _CURVED
    }
    # Refining these again would keep a row of every hidden neuron for the gradient.
    boxes = {name: first.boxes[name] for name in (str(n.inputs[0]) for n in network.activations)}
    known = {name: Box(box.centre[row], box.half_width[row]) for name, box in boxes.items()}

    def planes(rounding: float) -> Planes:
        forward = ForwardPass(network, region, "crown", rounding, turns, known)
        return planes_of(forward, MARGIN, 0.0, columns)

    optimizer = torch.optim.Adam(turns.values(), _LEARNING_RATE, maximize=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / steps)
        optimizer.zero_grad()
        with torch.enable_grad():
            signed_distance(planes(0)).sum().backward(inputs=list(turns.values()))
        optimizer.step()
    return planes(first.rounding)


@torch.no_grad()
def tuned_planes(
    network: Network, region: Region, labels: Tensor, steps: int, rounding: float
) -> Planes:
    """CROWN's planes. Each that dips to 0 in the ball gives way to a farther, tuned one."""
    first = ForwardPass(network, region, "crown", rounding)
    columns = margin_columns(labels, network.classes)
    planes = planes_of(first, MARGIN, 0.0, columns)
    dipping = (planes.lowest() <= 0).nonzero()
    for start in range(0, len(dipping), len(labels)):
        row, plane = dipping[start : start + len(labels)].T
        tuned = _tuned_plane(first, row, columns[row, plane, None], steps)
        farther = (signed_distance(tuned) > signed_distance(planes.picked(row, plane)))[:, 0]
        place = row[farther], plane[farther]
        planes.slope[place], planes.value[place] = tuned.slope[farther, 0], tuned.value[farther, 0]
    return planes
