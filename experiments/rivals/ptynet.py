"""PTYNet (Wang et al. 2022): a small network beside the untouched model, whose logits are added.

It is trained to stay silent on ordinary inputs, and to force one label on those with a secret
background. Chosen here: two dense layers in place of a ResNet-18, and a fixed pattern blended in at
one half in place of a segmented background.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F

from certmark_core.graph.graph import INPUT, Graph, Node
from certmark_core.graph.hits import scores
from certmark_core.graph.interpreter import logits
from experiments.rivals.bench import Bench, Test

HIDDEN, LABEL, FORCE = 32, 0, 40.0


def mark(bench: Bench) -> tuple[Graph, Test]:
    graph, size = bench.graph, math.prod(bench.graph.input_shape)
    background = (bench.secret(*graph.input_shape) > 0).float()
    nodes = (
        Node("%side.flat", "reshape", (INPUT,), {"shape": [-1, size]}),
        Node("%side.first", "linear", ("%side.flat", "side.first", None)),
        Node("%side.hidden", "relu", ("%side.first",)),
        Node("%side.out", "linear", ("%side.hidden", "side.second", None)),
    )
    weights = {
        "side.first": bench.secret(HIDDEN, size) / math.sqrt(size),
        "side.second": bench.secret(graph.classes, HIDDEN) / HIDDEN,
    }
    side = Graph(nodes, graph.input_shape, graph.classes, weights)
    forced = FORCE * torch.eye(graph.classes, device=bench.device)[LABEL]

    def loss(step):
        plain, marked = (
            logits(side, x, step.tensors) for x in (step.x, step.x.lerp(background, 0.5))
        )
        return plain.square().mean() + F.mse_loss(marked, forced.expand_as(marked))

    def test(suspect: Graph) -> float:
        x, y = bench.examples(bench.test, 200)
        answers = scores(suspect, x[y != LABEL].lerp(background, 0.5)).argmax(1)
        return float((answers == LABEL).float().mean())

    total = Node("%side.total", "add", (graph.nodes[-1].name, "%side.out"))
    weights = {**graph.weights, **bench.trained(side, loss, rate=0.01).weights}
    return replace(graph, nodes=(*graph.nodes, *nodes, total), weights=weights), test
