import math
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from scipy import stats

from certmark_core.graph.graph import INPUT, Graph, Node
from certmark_core.graph.hits import margin_of
from certmark_core.noise.gaussian import Gaussian
from certmark_core.noise.mollifier import Mollifier
from certmark_core.schemas.errors import InputError
from certmark_core.smoothing import sampler
from certmark_core.smoothing.counting import Trial
from certmark_core.smoothing.lanes import Lanes
from certmark_core.smoothing.sampler import Draws
from certmark_core.smoothing.selection import Selection
from support.small_networks import dense, examples
from support.watermarks import cifar_like


def linear(weight, bias):
    node = Node("%out", "linear", (INPUT, "w", "b"))
    return Graph((node,), (weight.shape[1],), len(bias), {"w": weight, "b": bias})


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def trial():
    graph = linear(torch.tensor([[1.0, 0.0], [0.0, 1.0]]), torch.zeros(2))
    x = torch.tensor([[2.0, 0.0], [0.5, 1.0], [2.0, 0.0]])
    return Trial(graph, Selection.of(graph), x, torch.tensor([0, 1, 1]))


def test_hit_rates_of_a_linear_model_follow_the_normal_law(trial):
    counts = trial.count(Draws(Gaussian(0.5, 2, 6), 1, "test", range(4000)))
    for hits, margin, x in zip(counts.hits, (2, 0.5, -2), trial.x, strict=True):
        p = stats.norm.cdf(margin / (0.5 * math.sqrt(2 * (float(x @ x) + 1))))
        assert stats.binomtest(hits, 4000, p).pvalue > 1e-4
    # The first and last triggers differ only in label, and see the same draws.
    assert counts.hits[0] + counts.hits[2] == 4000
    assert counts.histogram[0] == counts.histogram[3] == 0


def wide_trial():
    graph = dense(0, inputs=300, widths=(400,))
    return Trial(graph, Selection.of(graph), *examples(graph, 20))


def deep_trial():
    graph = cifar_like(0)
    return Trial(graph, Selection.of(graph), *examples(graph, 70))


@pytest.mark.parametrize("norm", [2, 3])
@pytest.mark.parametrize("make", [wide_trial, deep_trial])
def test_margins_do_not_depend_on_shards_or_threads_to_the_last_bit(make, norm):
    trial = make()
    noise = Mollifier.with_std(0.05, norm, trial.selection.dimension)

    def margins(indices, count):
        with threads(count):
            found = trial.margins(Draws(noise, 9, "test", indices))
            assert torch.get_num_threads() == count
        return found

    whole = margins(range(12), 1)
    assert np.array_equal(whole, np.vstack([margins(range(5), 3), margins(range(5, 12), 2)]))
    assert len(np.unique(whole)) == whole.size


def test_noise_is_added_to_the_untouched_weights_in_float64_and_rounded_once():
    graph = linear(torch.randn(30, 100, generator=torch.Generator().manual_seed(0)), torch.ones(30))
    selection, noise = Selection.of(graph, ["w"]), Gaussian(0.1, 2, 3000)
    clean = graph.weights["w"].clone()
    noisy = Lanes(selection).map(Draws(noise, 3, "test", range(4)), lambda _, w: w["w"].clone())
    for index, weights in enumerate(noisy):
        sampler.fill(noise, sampler.generator(3, "test", index), drawn := np.empty(3000))
        assert torch.equal(
            weights, (clean.double() + torch.from_numpy(drawn).view(30, 100)).float()
        )
    assert torch.equal(graph.weights["w"], clean)


@pytest.mark.parametrize("norm", [1, 2, 3, math.inf])
def test_a_draw_allocates_nothing_the_size_of_the_weights(norm):
    out, noise = np.empty(1_000_000), Mollifier(1.0, norm, 1_000_000)
    sampler.fill(noise, sampler.generator(0, "warm", 0), out)
    tracemalloc.start()
    sampler.fill(noise, sampler.generator(0, "test", 0), out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out.nbytes / 10


def test_only_a_strictly_largest_finite_logit_hits():
    inf, nan = math.inf, math.nan
    rows = [[2, 1, 0], [1, 1, 0], [inf, 1, 0], [2, nan, 0], [2, -inf, 0], [3e38, -3e38, -3e38]]
    hits = margin_of(torch.tensor(rows), torch.zeros(6, dtype=torch.long)) > 0
    assert hits.tolist() == [True, False, False, False, False, True]


def test_a_pattern_that_matches_nothing_is_named(trial):
    with pytest.raises(InputError, match="'fc\\*' matches none"):
        Selection.of(trial.graph, ["w", "fc*"])


def test_lanes_are_as_many_as_the_cores_until_memory_runs_short():
    selection = Selection({"w": torch.zeros(1000)})
    with threads(64):
        assert Lanes(selection).count == 64
        assert 1 < Lanes(selection, working_bytes=100 << 20).count <= 10
        assert Lanes(selection, working_bytes=100 << 30).count == 1
