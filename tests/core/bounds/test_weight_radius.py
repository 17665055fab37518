import json

import numpy as np
import pytest
import torch
from torch import nn

from certmark_core.bounds.intervals import LARGEST_RADIUS, interval_radii
from certmark_core.data.layout import model_inputs
from certmark_core.graph.graph import INPUT, Graph, Node
from certmark_core.graph.hits import margin_of
from certmark_core.graph.interpreter import logits
from certmark_core.models.read_model import read_model
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions
from certmark_core.smoothing.selection import Selection
from support.model_files import capture

FIRST = torch.tensor([0])


class Residual(nn.Module):
    """Twelve weights, so that every corner of their box can be tried."""

    def __init__(self, pool):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 1, (1, 3), padding=(0, 1)), nn.BatchNorm2d(1)
        self.pool, self.head = pool, nn.Linear(2, 2)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.2, 2)
        self.norm.weight.data.normal_()

    def forward(self, x):
        return self.head(self.pool(torch.relu(x + self.norm(self.conv(x)))).flatten(1))


def radii(graph, x, y, patterns=None):
    return interval_radii(graph, Selection.of(graph, patterns), x, y)


def linear_model(weight, bias, *later):
    nodes = (Node("%0", "linear", (INPUT, "w", None if later else "b")), *later)
    weights = {"w": torch.tensor(weight), "b": torch.tensor(bias)}
    return Graph(nodes, (len(weight[0]),), len(weight), weights)


def test_the_radii_of_the_robust_model_match_the_reference(shared):
    path = shared / "models/watermarked/robust.safetensors"
    graph = read_model([NamedFile(path.name, path)], ModelOptions(architecture="cnn")).graph
    triggers = np.load(shared / "models/watermarked/triggers.npz")
    reference = json.loads((shared / "reference/watermark.json").read_text())
    x, y = model_inputs(triggers["x"], graph.input_shape), torch.tensor(triggers["y"]).long()

    ratio = radii(graph, x, y) / reference["interval_radius_at_least"]

    # The reference uses the same formulas without rounding, and is good to 1e-6 in 0.03.
    assert ratio.min() > 0.999
    assert ratio.max() < 1.0001


@pytest.mark.parametrize("later", [(), (Node("%1", "add", ("%0", "b")),)])
def test_a_linear_model_gets_its_exact_radius_wherever_its_bias_is_added(later):
    graph = linear_model([[2.0, -1.0], [0.5, 1.0]], [1.0, 0.0], *later)
    x = torch.tensor([[1.0, -2.0]])

    # The margin is 6.5. Both rows move it by e·‖x‖₁, and both biases by e.
    for patterns, exact in ((None, 6.5 / 8), (["w"], 6.5 / 6), (["b"], 6.5 / 2)):
        assert 0.999 * exact < radii(graph, x, FIRST, patterns)[0] < exact


@pytest.mark.parametrize("pool", [nn.MaxPool2d(2), nn.AvgPool2d(2)])
@pytest.mark.parametrize("seed", range(3))
def test_no_corner_and_no_attack_beats_the_radius(pool, seed):
    torch.manual_seed(seed)
    graph = capture(Residual(pool), (1, 2, 4))
    selection, inputs = Selection.of(graph), torch.randn(4, 1, 2, 4)
    labels = logits(graph, inputs).argmax(1)
    corners = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * selection.dimension)

    for x, y, radius in zip(inputs, labels, radii(graph, inputs, labels), strict=True):

        def margins(changes, x=x, y=y):
            moved = selection.flatten() + changes
            scores = torch.vmap(lambda w: logits(graph, x[None], selection.unflatten(w))[0])(moved)
            return margin_of(scores, y.expand(len(scores)))

        assert margins(radius * corners).min() > 0
        # Tightness: a few times as far, some corner does lose the trigger.
        assert margins(4 * radius * corners).min() < 0
        points = radius * (2 * torch.rand(16, selection.dimension) - 1)
        for _ in range(20):
            found = margins(points.requires_grad_())
            assert found.min() > 0
            [slope] = torch.autograd.grad(found.sum(), points)
            points = (points.detach() - radius / 8 * slope.sign()).clamp(-radius, radius)


def test_a_margin_that_float32_rounds_away_proves_nothing():
    graph = linear_model([[1.0, 1.0], [1.0, 0.0]], [0.0, 0.0])
    x = torch.tensor([[1.0, 1e-8]])
    assert margin_of(logits(graph, x), FIRST) == 0
    assert margin_of(logits(graph.to("cpu", torch.float64), x.double()), FIRST) > 0

    assert radii(graph, x, FIRST) == [0]


def test_a_miss_a_tie_and_an_overflow_get_radius_zero():
    graph = linear_model([[1e20, 0.0], [0.0, 1e20]], [0.0, 0.0])
    x = torch.tensor([[0.0, 1.0], [1.0, 1.0], [1e20, 0.0], [1.0, 0.0]])

    assert (radii(graph, x, FIRST.expand(4)) > 0).tolist() == [False, False, False, True]


def test_weights_that_cannot_matter_get_a_finite_radius():
    graph = linear_model([[1.0], [2.0]], [1.0, 0.0])

    assert radii(graph, torch.zeros(1, 1), FIRST, ["w"]) == pytest.approx(LARGEST_RADIUS, rel=1e-3)


def test_an_operator_with_no_rule_is_named():
    graph = linear_model([[1.0], [2.0]], [1.0, 0.0], Node("%1", "softmax", ("%0",), {"dim": 1}))

    with pytest.raises(InputError, match="no rule for: softmax"):
        radii(graph, torch.ones(1, 1), FIRST)
