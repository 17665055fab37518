import math

import numpy as np
import pytest
import torch
from scipy import stats

from certmark_core.graph.graph import INPUT
from certmark_core.graph.survey import Survey
from certmark_core.noise.gaussian import Gaussian
from certmark_core.noise.mollifier import Mollifier
from certmark_core.smoothing import activations
from certmark_core.smoothing.counting import Trial
from certmark_core.smoothing.lanes import Lanes
from certmark_core.smoothing.sampler import Draws
from certmark_core.smoothing.selection import Selection
from support.small_networks import Builder, dense, examples

# The draws are seeded. A right sampler would fail one of these tests about once in two hundred.
LEVEL = 1e-4


def moved(graph, noise=None, inputs=6, patterns=None):
    """The names of the tensors whose noise goes to their layers' outputs."""
    selection, x = Selection.of(graph, patterns), examples(graph, 1)[0]
    noise = noise or Gaussian(0.1, 2, selection.dimension)
    left = activations.move_noise(graph, Survey.of(graph, x), selection, inputs, noise).selection
    return selection.tensors.keys() - left.tensors.keys()


def test_only_normal_noise_on_wide_selected_layers_is_moved():
    graph = dense(0, inputs=300, widths=(400, 400))
    d = Selection.of(graph).dimension
    assert moved(graph) == moved(graph, Mollifier.with_std(0.1, 2, d)) == {"w0", "w2"}
    assert moved(graph, Gaussian(0.1, math.inf, d)) == {"w0", "w2"}
    assert moved(graph, patterns=["w2", "w3"]) == {"w2"}
    assert not moved(graph, inputs=400)
    assert not moved(graph, Gaussian(1e-6, 2, d))
    for norm in (1, 3, math.inf):
        assert not moved(graph, Mollifier.with_std(0.1, norm, d))


def test_a_weight_that_is_used_twice_keeps_its_noise():
    b = Builder(0, (400,))
    first = b.linear(INPUT, 400)
    assert not moved(b.head(b.op("linear", b.op("relu", first), "w0", None)))


def tokens():
    """Two rows for each input, and a weight that is stored transposed."""
    b = Builder(0, (2, 6))
    weight = b.op("permute", b.tensor(6, 3), dims=[1, 0])
    return b.head(b.op("tanh", b.op("linear", INPUT, weight, b.tensor(3))))


@pytest.mark.parametrize("family", [Gaussian, Mollifier])
@pytest.mark.parametrize("graph", [dense(0, inputs=6, widths=(5,)), tokens()])
def test_margins_have_the_joint_law_of_noise_on_the_weights(graph, family, monkeypatch):
    """With so few weights, the mollifier's scale varies enough to show that layers share it."""
    monkeypatch.setattr(activations, "_LEAST_SAVING_NANOSECONDS", -math.inf)
    trial = Trial(graph, Selection.of(graph), *examples(graph, 2))
    noise = family.with_std(0.7, 2, trial.selection.dimension)
    assert len(moved(graph, noise, inputs=2)) == 2

    quick = trial.margins(Draws(noise, 1, "test", range(3000)))
    plain = np.array(
        Lanes(trial.selection).map(
            Draws(noise, 2, "test", range(3000)), lambda _, noisy: trial.margins_at(noisy)
        )
    )
    for direction in ([1, 0], [0, 1], [1, 1], [1, -1]):
        assert stats.ks_2samp(quick @ direction, plain @ direction).pvalue > LEVEL
    both = [np.bincount((each > 0) @ [1, 2]) for each in (quick, plain)]
    assert stats.chi2_contingency(both).pvalue > LEVEL


def test_equal_triggers_get_equal_noise_and_a_linear_margin_has_its_exact_spread():
    b = Builder(0, (20_000,))
    b.op("linear", INPUT, b.tensor(2, 20_000, scale=0.01), None)
    graph, x = b.graph(), examples(b.graph(), 2)[0][[0, 1, 0]]
    assert moved(graph, inputs=3) == {"w0"}
    trial = Trial(graph, Selection.of(graph), x, torch.tensor([0, 0, 0]))
    found = trial.margins(Draws(Gaussian(0.1, 2, 40_000), 1, "test", range(2000)))

    np.testing.assert_allclose(found[:, 0], found[:, 2], atol=1e-4)
    for weights in ([1, 0, 0], [0, 1, 0], [1, -1, 0]):
        mean = trial.margins_at({}) @ weights
        std = 0.1 * math.sqrt(2) * np.linalg.norm(weights @ x.numpy())
        assert stats.kstest(found @ weights, stats.norm(mean, std).cdf).pvalue > LEVEL


def test_a_row_that_is_not_finite_makes_no_hit():
    graph = dense(0, inputs=300, widths=(400,))
    x, y = examples(graph, 4)
    x[1, 7] = math.inf
    noise = Gaussian(0.001, 2, Selection.of(graph).dimension)
    assert moved(graph, noise, inputs=4) == {"w0"}
    hits = Trial(graph, Selection.of(graph), x, y).count(Draws(noise, 0, "test", range(5))).hits
    assert hits[:2] == (5, 0)
