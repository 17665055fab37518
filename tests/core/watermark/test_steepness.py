import math

import pytest
import torch

from certmark_core.graph.graph import INPUT
from certmark_core.graph.interpreter import logits
from certmark_core.smoothing.selection import Selection
from certmark_core.watermark.approximation import margin_steepness
from support.small_networks import NETWORKS, Builder, examples
from support.watermarks import cifar_like


def tied(seed):
    b = Builder(seed, (5,))
    x = b.op("tanh", b.op("linear", b.op("tanh", b.linear(INPUT, 5)), "w0", None))
    return b.head(x)


def by_autograd(graph, selection, x, classes, norm):
    """One input and one rival at a time, in float64."""
    graph, flat = graph.to("cpu", torch.float64), selection.flatten().double().requires_grad_()
    found = torch.zeros(len(x), classes.shape[1] - 1, dtype=torch.float64)
    for row, (label, *rivals) in enumerate(classes):
        scores = logits(graph, x[row : row + 1].double(), selection.unflatten(flat))[0]
        for column, rival in enumerate(rivals):
            (gradient,) = torch.autograd.grad(
                scores[label] - scores[rival], flat, retain_graph=True
            )
            found[row, column] = torch.linalg.vector_norm(gradient, norm)
    return found


@pytest.mark.parametrize("norm", [1, 1.5, 2, math.inf])
@pytest.mark.parametrize("layers_only", [True, False])
@pytest.mark.parametrize("network", [*NETWORKS.values(), cifar_like, tied])
def test_steepness_is_the_norm_of_each_inputs_own_gradient(network, layers_only, norm):
    graph = network(0)
    statistics = {n for node in graph.nodes if node.op == "batch_norm" for n in node.inputs[3:]}
    layers = {
        name
        for node in graph.nodes
        if node.op in ("linear", "convolution", "batch_norm")
        for name in node.inputs[1:]
    }
    names = [
        name
        for name, tensor in graph.weights.items()
        if tensor.is_floating_point() and name not in statistics
        if name in layers or not layers_only
    ]
    selection, x = Selection.of(graph, names), examples(graph, 3)[0]
    classes = logits(graph, x).argsort(1, descending=True)
    torch.testing.assert_close(
        margin_steepness(graph, selection, x, classes, norm),
        by_autograd(graph, selection, x, classes, norm),
        rtol=1e-4,  # Float32 against float64.
        atol=0,
    )
