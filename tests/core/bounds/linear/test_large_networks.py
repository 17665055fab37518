"""What lets deep and wide networks fit: a ration of work, and values that are dropped early."""

import math

import pytest
import torch

from certmark_core.bounds.linear import backward, cost, forward, ration
from certmark_core.bounds.linear.forward import ROUNDING, ForwardPass
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.linear.planes import margin_planes
from certmark_core.bounds.regions import Ball, Region
from certmark_core.graph.graph import INPUT
from certmark_core.robustness.input_attacks import pgd
from certmark_core.schemas.errors import InputError
from support.small_networks import Builder, dense, dense_rows, examples, margins_at


def deep(seed):
    return dense(seed, widths=(24,) * 7).to("cpu", torch.float64)


def limit_to(share, network, monkeypatch):
    limit = int(share * sum(ration.layer_work(network).values()))
    monkeypatch.setattr(ration, "MAX_WORK", 0)
    monkeypatch.setattr(ration, "RATION", limit)
    return limit


@pytest.mark.parametrize("norm", [2, math.inf])
@pytest.mark.parametrize("method", ["crown", "fastlin", "ibp_linear"])
def test_rationed_planes_hold_and_no_input_passes_the_limit(method, norm, monkeypatch):
    graph = deep(0)
    (x, labels), network, spent = examples(graph, 16), Network(graph), torch.zeros(16).long()
    ball = Ball(norm, torch.tensor([0.003, 0.03, 0.1, 0.5]).double().repeat(4))
    limit, x = limit_to(0.8, network, monkeypatch), x.double()

    def counted(self, name, wanted, *ends, screening=False):
        rows = 1 if screening else self.method.rows
        spent.add_(wanted.sum(1) * rows * backward.row_cost(network, name)[1])
        return refined(self, name, wanted, *ends, screening=screening)

    refined = ForwardPass._refined
    monkeypatch.setattr(ForwardPass, "_refined", counted)
    planes = margin_planes(network, Region(x, ball), labels, method, ROUNDING["real"])

    assert limit / 4 < spent.max() <= limit
    for seed in range(3):
        point = pgd(graph, x, labels, ball, steps=10, generator=torch.Generator().manual_seed(seed))
        assert (planes.at(point) <= margins_at(graph, point, labels)).all()
    alone = margin_planes(network, Region(x, ball).of(slice(2, 3)), labels[2:3], method, 2.0**-10)
    torch.testing.assert_close(alone.value[0], planes.value[2])


def test_a_ration_that_suffices_loses_nothing(monkeypatch):
    graph = deep(1)
    (x, labels), network = examples(graph, 30), Network(graph)
    question = network, Region(x.double(), Ball(math.inf, 0.01)), labels
    whole, cheap = (margin_planes(*question, each).lowest() for each in ("crown", "crown_ibp"))

    limit_to(3, network, monkeypatch)
    rationed = margin_planes(*question, "crown").lowest()

    assert (whole - rationed).mean() < 1e-3 * (whole - cheap).mean()


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize(("start", "end", "step"), [(0, None, 2), (1, 8, 3), (2, 7, 1)])
def test_a_window_survives_a_subsampling_shortcut(dim, start, end, step, monkeypatch):
    b = Builder(0, (1, 11, 11))
    x = b.op("slice", b.op("relu", b.conv(INPUT, 2, 2)), dim=dim, start=start, end=end, step=step)
    source = b.conv(b.op("pad", x, pad=[1, 0, 0, 1, 2, 1], value=0.5), 2, 2, padding=1)
    graph = b.head(b.op("relu", source)).to("cpu", torch.float64)
    x, labels = examples(graph, 2)
    question = Region(x.double(), Ball(math.inf, 0.1)), labels, "crown"
    assert backward.row_cost(Network(graph), source)[0] < 11 * 11
    windowed = margin_planes(Network(graph), *question)

    monkeypatch.setattr(forward, "unit_rows", dense_rows)
    torch.testing.assert_close(windowed.value, margin_planes(Network(graph), *question).value)


def test_values_that_only_affine_nodes_read_are_dropped_and_not_counted():
    b = Builder(0, (1, 8, 8))
    x = first = b.conv(INPUT, 4, 3, padding=1)
    for _ in range(6):
        x = b.batch_norm(x)
    network = Network(b.head(b.op("relu", x)))
    region = Region(torch.rand(1, 1, 8, 8), Ball(math.inf, 0.01))

    boxes = ForwardPass(network, region, "crown").boxes

    assert first not in boxes
    assert x in boxes
    assert cost.elements(network) < 4 * sum(map(network.size, network.shapes)) / 2


@pytest.mark.parametrize("shortcut", [False, True])
def test_intervals_need_no_room_for_slopes_unless_a_path_meets_no_activation(shortcut, monkeypatch):
    b = Builder(0, (200,))
    hidden = b.op("relu", b.linear(INPUT, 2))
    graph = b.head(b.op("add", hidden, b.linear(INPUT, 2)) if shortcut else hidden)
    (x, labels), network = examples(graph, 2), Network(graph)
    monkeypatch.setattr(cost, "MAX_ELEMENTS", 5 * 200)

    planes = margin_planes(network, Region(x, Ball(2, 0.1)), labels, "ibp")

    assert planes.slope.any() == shortcut
    if shortcut:
        with pytest.raises(InputError, match="would hold"):
            cost.affordable(network, "best")
    else:
        assert cost.affordable(network, "best") == ["ibp"]
        assert planes.slope.untyped_storage().nbytes() == 4
