"""Hold the back-substitution of a deep ReLU network to a ration of work.

Only neurons that intervals leave unstable need a row, and how many those are is not known in
advance. So a network whose worst case is too dear may still be bounded, with the work counted as it
is done. A neuron that gets no row keeps its interval, which is sound.
"""

import torch
from torch import Tensor

from certmark_core.bounds.linear.backward import row_cost
from certmark_core.bounds.linear.network import Network

# Multiplications for one input, if no neuron is stable. In float64, about two minutes of one core.
MAX_WORK = 3 * 10**11
# What a network past that may spend on its rows. ResNet-20 takes 6·10¹¹ at l∞ radius 10⁻⁴.
RATION = 10**12
# The ration must hold a row for this share of the neurons, since intervals settle about the rest.
_LEAST_SHARE = 3 / 4
# The share of each later layer's rows that a neuron's first row, and its others, must spare.
_RESERVES = 1 / 4, _LEAST_SHARE
# Past this share of unstable neurons, intervals are so loose that nearly all of the next layer
# would need rows. Tightening the active neurons too is then cheaper.
_LOOSE = 1 / 3
# Once this share of a layer is unstable even after its rows, later rows would prove nothing.
_HOPELESS = 1 / 2


def layer_work(network: Network) -> dict[str, int]:
    """The multiplications of one row for each neuron, in each value that is refined."""
    return {name: network.size(name) * row_cost(network, name)[1] for name in network.loose}


def is_rationed(network: Network, rows: int) -> bool:
    """Whether so many `rows` for each neuron would pass the limit, and a ration would serve."""
    if not rows or any(node.op != "relu" for node in network.activations):
        return False
    work = sum(layer_work(network).values())
    return rows * work > MAX_WORK and _LEAST_SHARE * work <= RATION


class Ration:
    """The work that each of `count` inputs has left. No input's share depends on another's."""

    def __init__(self, network: Network, count: int) -> None:
        self._network, self._later = network, layer_work(network)
        self._left = torch.full((count,), RATION, device=network.blank.device)

    @torch.no_grad()
    def grant(self, name: str, lower: Tensor, upper: Tensor, rows: int) -> Tensor:
        """The neurons of `name` that get so many `rows` each, the most unstable first."""
        is_first = self._later.pop(name, None) is not None
        price = rows * row_cost(self._network, name)[1]
        spare = self._left - int(_RESERVES[not is_first] * sum(self._later.values()))
        gap = torch.minimum(-lower, upper).flatten(1).nan_to_num(0)
        is_loose = (is_first and bool(self._later)) & (
            (gap > 0).sum(1, keepdim=True) > _LOOSE * gap.shape[1]
        )
        wanted = (gap > 0) | (is_loose & (upper > 0).flatten(1))
        rank = gap.where(wanted, -torch.inf).argsort(descending=True, stable=True).argsort()
        granted = wanted & (rank < (spare // price)[:, None])
        self._left = self._left - price * granted.sum(1)
        return granted.view_as(lower)

    def review(self, lower: Tensor, upper: Tensor) -> None:
        """Spend no more on an input whose bounds have fallen apart."""
        unstable = ((lower < 0) & (upper > 0)).flatten(1)
        self._left = self._left.masked_fill(unstable.sum(1) > _HOPELESS * unstable.shape[1], 0)
