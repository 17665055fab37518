import random

import pytest
import torch

from certmark_core.graph.graph import INPUT
from certmark_core.graph.operators import OPERATORS, RULES, mixed_axes
from certmark_core.graph.trace import _plain_shape
from support.small_networks import NETWORKS, examples


def sizes(rng, rank):
    return tuple(rng.choices([0, 1, 2, 3, 5], [1, 8, 8, 8, 8], k=rank))


def often(rng, fitting):
    return fitting if rng.random() < 0.85 else sizes(rng, rng.randrange(4))


def elementwise(rng):
    op = rng.choice(["relu", "tanh", "add", "div", "maximum"])
    return op, [sizes(rng, rng.randrange(4)) for _ in range(1 + (op not in ("relu", "tanh")))], {}


def linear(rng):
    x, outputs = sizes(rng, rng.randrange(4)), sizes(rng, 1)
    bias = rng.choice([None, often(rng, outputs)])
    return "linear", [x, often(rng, (*outputs, *x[-1:])), bias], {}


def convolution(rng):
    x, outputs = (*sizes(rng, 2), rng.randrange(1, 9), rng.randrange(1, 9)), sizes(rng, 1)
    attrs = {
        name: rng.choices([-1, 0, 1, 2, 3], [1, 2, 12, 8, 4], k=rng.choice([2] * 20 + [1]))
        for name in ("stride", "padding", "dilation")
    }
    weight, bias = often(rng, (*outputs, x[1], *sizes(rng, 2))), often(rng, outputs)
    return "convolution", [x, weight, bias], attrs | {"groups": rng.choice([1] * 9 + [2])}


@pytest.mark.parametrize("case", [elementwise, linear, convolution])
def test_a_record_states_a_shape_only_where_pytorch_gives_the_same(case):
    rng, stated = random.Random(0), 0
    for op, shapes, attrs in (case(rng) for _ in range(1500)):
        if (shape := _plain_shape(OPERATORS[op], shapes, attrs)) is not None:
            blanks = [None if each is None else torch.zeros(each) for each in shapes]
            assert RULES[op](*blanks, **attrs).shape == shape
            stated += 1
    assert 100 < stated < 1400


@pytest.mark.parametrize("network", NETWORKS.values())
def test_along_any_axis_that_a_record_leaves_out_slices_are_treated_alike(network):
    """Then reversing the operands along that axis reverses the result."""
    graph = network(0)
    values = {**graph.tensors, INPUT: examples(graph, 3)[0]}
    for node in graph.nodes:
        record, operands = OPERATORS[node.op], [values.get(name) for name in node.inputs]
        result = values[node.name] = record.rule(*operands, **node.attrs)
        rank = operands[0].ndim
        if record.across is None or node.op == "expand" or (len(operands) > 1 and record.aligned):
            continue
        for axis in set(range(-rank, 0)) - mixed_axes(node.op, node.attrs, 0, rank):
            flipped = record.rule(operands[0].flip(axis), *operands[1:], **node.attrs)
            torch.testing.assert_close(flipped, result.flip(axis))
