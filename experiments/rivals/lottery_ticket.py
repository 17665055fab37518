"""NO-stealing-LTH (Chen et al. 2021): write a bit pattern into the mask of a pruned network.

Chosen here: one round of pruning by magnitude in place of many with rewinding, half of the largest
layer, and 21×21 random bits in place of a QR code with its error correction. The mask is only held
while the owner trains, so a thief's training fills the zeros in.
"""

import torch
import torch.nn.functional as F

from certmark_core.graph.graph import Graph
from certmark_core.training.recipe import Task
from experiments.rivals.bench import Bench, Test

SIDE = 21


def mark(bench: Bench) -> tuple[Graph, Test]:
    layer = bench.largest_layer
    sizes = bench.graph.weights[layer].flatten(1).abs()
    mask = sizes > sizes.median()
    bits = bench.secret(*(min(SIDE, size) for size in mask.shape)) > 0
    likeness = F.conv2d(2.0 * mask[None] - 1, 2.0 * bits[None, None] - 1)[0]
    row, column = divmod(int(likeness.argmax()), likeness.shape[1])
    place = slice(row, row + bits.shape[0]), slice(column, column + bits.shape[1])
    mask[place] = bits

    @torch.no_grad()
    def prune(weights):
        weights[layer].mul_(mask.view_as(weights[layer]))

    def test(suspect: Graph) -> float:
        return float(((suspect.weights[layer].flatten(1)[place] != 0) == bits).float().mean())

    return bench.trained(bench.graph, Task(bench.graph), after_step=prune), test
