import pytest
from scipy.stats import binom

from certmark_core.statistics import looks, lower_bound


@pytest.mark.parametrize(("hits", "draws"), [(1, 10), (7, 10), (640, 1000), (10**6 - 3, 10**6)])
@pytest.mark.parametrize("alpha", [0.05, 1e-5, 1e-30])
def test_the_bound_is_where_that_many_hits_have_probability_alpha(hits, draws, alpha):
    p = float(lower_bound(hits, draws, alpha))
    assert binom.sf(hits - 1, draws, p) <= alpha
    assert binom.sf(hits - 1, draws, p + 1e-9) > alpha


def test_the_ends_have_closed_forms():
    assert lower_bound([0, 1000], 1000, 0.001).tolist() == pytest.approx([0, 0.001 ** (1 / 1000)])


def test_looks_double_up_to_the_samples():
    assert looks(1000, stop_early=True) == (62, 125, 250, 500, 1000)
    assert looks(1000, stop_early=False) == (1000,)
    assert looks(30, stop_early=True) == (30,)
