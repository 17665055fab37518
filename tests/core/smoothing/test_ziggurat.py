import math

import numpy as np
import pytest
from scipy import stats

from certmark_core.smoothing import ziggurat

# The values are seeded. A right sampler would fail one of these tests about once in a thousand.
LEVEL = 1e-4


def states():
    return np.random.SFC64(1).random_raw((4, ziggurat.STREAMS + 1))


def values(power, count):
    ziggurat.fill(states(), ziggurat.layers(power), 1.0, out := np.empty(count))
    return out


def test_the_streams_are_numpys_sfc64_taken_in_turn():
    words = []
    for state in states().T[:-1]:
        theirs = np.random.SFC64()
        theirs.state = theirs.state | {"state": {"state": state.copy()}}
        words.append(theirs.random_raw(40))
    uniform = (np.transpose(words).ravel() >> 11) * 2.0**-52 - 1 + 2.0**-53
    assert np.array_equal(values(math.inf, len(uniform)), uniform)


@pytest.mark.parametrize("q", [1, 1.5, 2, 3, 50])
def test_values_follow_the_density_in_every_layer_and_far_into_both_tails(q):
    law, found = stats.gennorm(q, scale=q ** (1 / q)), values(q, 8_000_000)
    # The tail's own sampler takes over at a chance of about 1e-4, or less for a large q.
    lower = np.concatenate([np.geomspace(2e-6, 1e-3, 12), np.linspace(2e-3, 0.499, 300)])
    chances = np.concatenate([[0], lower, 1 - lower[::-1], [1]])
    counts = np.histogram(found, law.ppf(chances))[0]
    expected = np.diff(chances) * len(found)
    assert stats.chisquare(counts, expected).pvalue > LEVEL
    tails = np.r_[0:9, -9:0]
    assert stats.chi2(18).sf(((counts - expected) ** 2 / expected)[tails].sum()) > LEVEL


@pytest.mark.parametrize("q", [1, 2, 3, 1e6])
def test_every_layer_has_the_same_area_and_the_lowest_includes_the_tail(q):
    table = ziggurat.layers(q)
    widths = table.steps[:1024] * 2.0**52
    law = stats.gennorm(q, scale=q ** (1 / q))
    lowest = table.edge * table.floors[-1] + law.sf(table.edge) / law.pdf(0)
    np.testing.assert_allclose(widths[1:] * -np.diff(table.floors), lowest, rtol=1e-8)


def test_normals_are_uncorrelated_within_and_between_streams():
    found = values(2, 1_000_000)
    for lag in (1, ziggurat.STREAMS, 1024):
        for each in (found, np.abs(found)):
            assert stats.pearsonr(each[lag:], each[:-lag]).pvalue > LEVEL
