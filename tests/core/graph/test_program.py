import pytest
import torch

from certmark_core.graph import kernels
from certmark_core.graph.graph import INPUT
from certmark_core.graph.interpreter import logits
from certmark_core.graph.program import Program
from certmark_core.graph.survey import Survey
from support.small_networks import NETWORKS, Builder, examples
from support.watermarks import cifar_like


def shared_values(seed):
    """Values that must not be overwritten or folded away, because something else reads them."""
    b = Builder(seed, (2, 6, 6))
    x = b.conv(INPUT, 2, 3, padding=1)
    x = b.op("add", b.op("add", b.batch_norm(x), b.op("relu", x)), INPUT)
    narrow = b.conv(x, 1, 1)
    return b.head(b.op("add", b.op("add", narrow, x), b.op("add", x, x)))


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
def test_a_program_gives_the_interpreters_logits_call_after_call(network, chosen, batch):
    graph = network(0)
    x, names = examples(graph, 70)[0], list(graph.weights)[chosen]
    program = Program(graph, Survey.of(graph, x), x, names, batch, {})
    for seed in (1, 2):
        tensors = shifted(graph, names, seed)
        found, wanted = program(tensors), logits(graph, x, tensors)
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
    Program(graph, Survey.of(graph, x), x, graph.weights, 24, {})(graph.weights)
    assert not unused


@pytest.mark.parametrize("layer", ["w0", "w6", "w12", "w14"])
def test_no_kernel_hides_a_nan(layer):
    graph = cifar_like(0)
    x, spoilt = examples(graph, 70)[0], graph.weights[layer].clone()
    spoilt.view(-1)[0] = torch.nan
    assert Program(graph, Survey.of(graph, x), x, [layer], 24, {})({layer: spoilt}).isnan().all()
