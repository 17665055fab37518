import copy
import math
import random

import pytest
import torch
from torch import nn

from certmark_core.graph import kernels, rewriting
from certmark_core.graph.graph import INPUT
from certmark_core.graph.interpreter import logits
from certmark_core.graph.prepared import PreparedGraph
from certmark_core.graph.survey import Survey
from support.model_files import capture
from support.random_graphs import random_graph
from support.small_networks import NETWORKS, Builder, examples
from support.watermarks import cifar_like


def shared_values(seed):
    """Values that must not be overwritten or folded away, because something else reads them."""
    b = Builder(seed, (2, 6, 6))
    x = b.conv(INPUT, 2, 3, padding=1)
    x = b.op("add", b.op("add", b.batch_norm(x), b.op("relu", x)), INPUT)
    narrow = b.conv(x, 1, 1)
    return b.head(b.op("add", b.op("add", narrow, x), b.op("add", x, x)))


def tangled(seed):
    """Nodes that read any earlier values, so that a wrong overwrite is seen by some later one."""
    b, rng, values = Builder(seed, (2, 4, 4)), random.Random(seed), [INPUT]
    steps = [
        lambda x, _: b.conv(x, 2, 3, padding=1),
        lambda x, y: b.op("add", b.conv(x, 2, 3, padding=1), y),
        lambda x, y: b.op("add", x, y),
        lambda x, _: b.op("relu", x),
        lambda x, _: b.batch_norm(x),
        lambda x, _: b.op("permute", x, dims=[0, 1, 3, 2]),
    ]
    for step in rng.choices(steps, k=12):
        values.append(step(*rng.choices(values[-3:], k=2)))
    unread = [name for name in values if all(name not in node.inputs for node in b.nodes)]
    return b.head(b.op("cat", *unread, dim=1))


def thin(seed):
    """Axes of length one leave a tensor's layout in doubt, and groups take other kernels."""
    rng = random.Random(seed)
    b, x = Builder(seed, tuple(rng.choices([1, 1, 2, 4], k=3))), INPUT
    for _ in range(3):
        x = b.op("permute", x, dims=[0, *rng.sample([1, 2, 3], 3)])
        channels, kernel = rng.choice([1, 2, 16]), rng.choice([1, 3])
        groups = rng.choice([1, math.gcd(channels, b.shape(x)[0])])
        window = kernel, [rng.choice([1, 1 + (size > 2)]) for size in b.shape(x)[1:]], kernel // 2
        x = b.op("add", b.conv(x, channels, *window), b.conv(x, channels, *window, groups=groups))
    return b.head(x)


def shifted(graph, names, seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: tensor * (1 + 0.1 * torch.rand(tensor.shape, generator=generator))
        for name, tensor in graph.weights.items()
        if name in names and tensor.is_floating_point()
    }


@pytest.mark.parametrize("batch", [70, 24])
@pytest.mark.parametrize("chosen", [slice(None), slice(-2, None), slice(2, 3)])
@pytest.mark.parametrize("network", [*NETWORKS.values(), cifar_like, shared_values])
def test_a_prepared_graph_gives_the_interpreters_logits_call_after_call(network, chosen, batch):
    assert_matches(network(0), chosen, 70, batch)


@pytest.mark.parametrize("network", [random_graph, tangled, thin])
def test_rewriting_keeps_the_logits_of_graphs_of_random_structure(network, monkeypatch):
    monkeypatch.setattr(rewriting, "_LEAST_FOR_ONEDNN", 0)
    for seed in range(100):
        assert_matches(network(seed), slice(seed % 3, None), 5, batch=2 + seed % 4)


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((1, 40, 3), {"kernel_size": 3, "stride": (1, 2), "padding": (1, 0)}),
        ((1, 5, 5), {"kernel_size": (1, 4), "stride": (1, 2)}),
        ((1, 16, 2), {"kernel_size": (7, 3), "stride": (1, 2), "padding": (0, 1)}),
        ((14, 9, 1), {"kernel_size": (2, 1), "stride": (1, 2), "padding": 1, "dilation": 2}),
        ((3, 5, 1), {"kernel_size": (3, 2), "stride": (1, 2), "padding": 3, "dilation": (1, 2)}),
    ],
)
def test_windows_that_onednn_gets_wrong_give_what_float64_does(shape, window, monkeypatch):
    monkeypatch.setattr(rewriting, "_LEAST_FOR_ONEDNN", 0)
    monkeypatch.setattr(rewriting, "_MOST_IN_PATCH", 0)
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(shape[0], 16, **window), nn.Flatten())
    graph, x = capture(module, shape), torch.randn(5, *shape)
    wanted = copy.deepcopy(module).double()(x.double()).float()
    weight = graph.weights["0.weight"]
    last = {"0.weight": torch.empty_like(weight, memory_format=torch.channels_last).copy_(weight)}
    torch.testing.assert_close(logits(graph, x, last), wanted)
    for batch in (2, 5):
        found = PreparedGraph(graph, Survey.of(graph, x), x, last, batch, {})(last)
        torch.testing.assert_close(found, wanted)


def assert_matches(graph, chosen, inputs, batch):
    x, names = examples(graph, inputs)[0], list(graph.weights)[chosen]
    prepared = PreparedGraph(graph, Survey.of(graph, x), x, names, batch, {})
    for seed in (1, 2):
        tensors = shifted(graph, names, seed)
        found, wanted = prepared(tensors), logits(graph, x, tensors)
        # Float32 sums in another order.
        torch.testing.assert_close(found, wanted, rtol=0, atol=2e-5 * float(wanted.abs().max()))


@pytest.mark.skipif(not kernels.HAS_ONEDNN, reason="needs oneDNN")
def test_the_large_network_reaches_every_quicker_kernel(monkeypatch):
    unused = kernels.KERNELS.keys() - kernels.RULES.keys()
    for op in list(unused):

        def noted(*operands, op=op, rule=kernels.KERNELS[op], **attrs):
            unused.discard(op)
            return rule(*operands, **attrs)

        monkeypatch.setitem(kernels.KERNELS, op, noted)
    graph = cifar_like(0)
    x = examples(graph, 70)[0]
    PreparedGraph(graph, Survey.of(graph, x), x, graph.weights, 24, {})(graph.weights)
    assert not unused


@pytest.mark.parametrize("layer", ["w0", "w6", "w8", "w15", "w17"])
def test_no_kernel_hides_a_nan(layer):
    graph = cifar_like(0)
    x, spoilt = examples(graph, 70)[0], graph.weights[layer].clone()
    spoilt.view(-1)[0] = torch.nan
    assert (
        PreparedGraph(graph, Survey.of(graph, x), x, [layer], 24, {})({layer: spoilt}).isnan().all()
    )
