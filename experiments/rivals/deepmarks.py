"""DeepMarks (Chen et al. 2019): fine-tune until a secret projection of one layer spells a code.

Chosen here: the largest layer, 31 bits, and a penalty that counts as much as the task. The paper's
codes also resist collusion, which no attack here tries, so this one is plain random signs.
"""

import torch
import torch.nn.functional as F

from certmark_core.graph.graph import Graph
from certmark_core.training.recipe import Task
from experiments.rivals.bench import Bench, Test

BITS = 31


def mark(bench: Bench) -> tuple[Graph, Test]:
    layer, task = bench.largest_layer, Task(bench.graph)
    projection = bench.secret(BITS, bench.graph.weights[layer][0].numel())
    code, basis = bench.secret(BITS).sign(), torch.linalg.qr(bench.secret(BITS, BITS)).Q

    def spelt(tensors):
        return projection @ tensors[layer].mean(0).flatten()

    def test(suspect: Graph) -> float:
        return float(((basis.T @ spelt(suspect.weights)).sign() == code).float().mean())

    def loss(step):
        return task(step) + F.mse_loss(spelt(step.tensors), basis @ code)

    return bench.trained(bench.graph, loss), test
