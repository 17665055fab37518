"""No graph lets one input's logits depend on another input, however it was built."""

import math
import random

import pytest
import torch

from certmark_core.graph import canonical, shaping
from certmark_core.graph.batching import batched_graph, batched_nodes
from certmark_core.graph.graph import Graph
from certmark_core.graph.independence import single_example
from certmark_core.graph.interpreter import logits
from certmark_core.graph.trace import Trace
from certmark_core.schemas.errors import InputError


def faint_mean(t, x):
    # Far too faint for any numerical check to see.
    return t.add("add", x, canonical.scaled(t, canonical.reduce(t, "mean", x, [0], True), 1e-30))


CHEATS = {
    "faint mean": faint_mean,
    "softmax": lambda t, x: t.add("softmax", x, dim=0),
    "reversal": lambda t, x: shaping.narrow(t, x, 0, None, None, -1),
    "gram matrix": lambda t, x: canonical.matmul(t, x, shaping.transpose(t, x)),
    "square transpose": lambda t, x: t.add("add", x, shaping.transpose(t, x)),
    "interleaving": lambda t, x: t.add(
        "add", x, shaping.reshape(t, shaping.transpose(t, x), x.shape)
    ),
    "split batch": lambda t, x: shaping.reshape(t, x, (2, 8)),
    "left product": lambda t, x: canonical.matmul(t, t.weight("w", torch.eye(4)), x),
    "bias by position": lambda t, x: t.add("add", x, torch.arange(4.0)[:, None]),
    "weight by position": lambda t, x: t.add("add", x, t.weight("w", torch.eye(4))),
    "token turned across": lambda t, x: t.add(
        "add", x, shaping.transpose(t, shaping.expand(t, t.weight("w", torch.eye(4)[0]), (4, 4)))
    ),
    "input as weight": lambda t, x: t.add("linear", x, x, None),
    "layer norm": lambda t, x: t.add("layer_norm", x, None, None, shape=[4, 4], eps=1e-5),
    "shift": lambda t, x: shaping.pad(t, x, [(1, -1), (0, 0)]),
}


@pytest.mark.parametrize("name", CHEATS)
def test_a_graph_that_acts_across_its_batch_is_refused(name):
    trace = Trace((4, 4), batch=4)
    output = CHEATS[name](trace, trace.input)

    with pytest.raises(InputError) as refusal:
        batched_graph(trace, output)

    assert refusal.value.code == "batch_dependent"


def test_a_mean_over_a_batch_of_one_never_sees_the_other_inputs():
    trace = Trace((1, 4), batch=1)
    output = trace.add("add", trace.input, canonical.reduce(trace, "mean", trace.input, [0], True))
    x = torch.arange(12.0).reshape(3, 4)

    assert torch.equal(logits(batched_graph(trace, output), x), 2 * x)


def random_step(trace, x, rng):
    dim = rng.randrange(x.ndim)
    match rng.randrange(9):
        case 0 | 1:
            sizes, left = [], math.prod(x.shape)
            for _ in range(rng.randrange(4)):
                sizes.append(rng.choice([d for d in range(1, 13) if left % d == 0]))
                left //= sizes[-1]
            return shaping.reshape(trace, x, [*sizes, left])
        case 2 | 3:
            return shaping.permute(trace, x, rng.sample(range(x.ndim), x.ndim))
        case 4:
            return trace.add("softmax", x, dim=dim)
        case 5:
            return trace.add("mul", x, canonical.reduce(trace, "sum", x, [dim], True))
        case 6:
            return shaping.cat(trace, [torch.ones(x.shape), x], dim)
        case 7:
            return canonical.matmul(trace, x, torch.randn(x.shape[-1], 2))
    return trace.add("add", x, torch.randn(x.shape[dim], *[1] * (x.ndim - dim - 1)))


def test_every_accepted_random_graph_gives_each_input_its_own_answer():
    rng, accepted, refused = random.Random(0), 0, 0
    torch.manual_seed(0)
    for _ in range(400):
        batch = rng.choice([1, 2, 3])
        trace = Trace((batch, 2, 6), batch)
        value = trace.input
        for _ in range(rng.randrange(1, 6)):
            value = random_step(trace, value, rng)
        value = trace.add("tanh", value)
        x = torch.randn(batch, 2, 6)
        as_written = Graph(tuple(trace.needed_for(value)), (2, 6), 0, {}, {}, trace.constants)
        try:
            single, output = single_example(trace, value)
        except InputError:
            refused += 1
            continue
        nodes = batched_nodes(single, output, (2, 6), (math.prod(output.shape),))
        graph = Graph(tuple(nodes), (2, 6), 0, {}, {}, single.constants)

        together = logits(graph, x)

        torch.testing.assert_close(together, torch.cat([logits(graph, row[None]) for row in x]))
        # The batch may end on any axis of the original, so compare the numbers as a multiset.
        expected = logits(as_written, x).flatten().sort().values
        torch.testing.assert_close(together.flatten().sort().values, expected)
        accepted += 1
    assert accepted > 200
    assert refused > 50
