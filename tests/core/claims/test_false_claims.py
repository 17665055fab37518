import math
from fractions import Fraction

import pytest

from certmark_core.claims.ownership import false_claims
from certmark_core.noise.gaussian import Gaussian
from certmark_core.noise.mollifier import Mollifier


def test_thresholds_are_the_published_ones():
    assert false_claims.threshold(64, 10, 1e-6) == 27
    assert false_claims.threshold(100, 10, 1e-6) == 34


@pytest.mark.parametrize("matches", [0, 15, 27, 64])
def test_the_p_value_is_the_exact_tail_times_the_price_of_every_setting(matches):
    tail = Fraction(sum(math.comb(64, j) * 9 ** (64 - j) for j in range(matches, 65)), 10**64)
    expected = float(min(1, (1 + 4 * 2700) * tail))
    assert false_claims.p_value(matches, 64, 10) == pytest.approx(expected, rel=1e-10, abs=0)


def test_the_fewest_triggers_are_where_a_full_match_first_suffices():
    # 10,801 / 10¹¹ is below 1e-6, and 10,801 / 10¹⁰ is not.
    assert false_claims.fewest_triggers(10, 1e-6) == 11
    assert false_claims.threshold(10, 10, 1e-6) is None


@pytest.mark.parametrize(
    ("noise", "standard"),
    [
        (Gaussian(0.3, 7, 50), True),
        (Gaussian(0.301, 2, 50), False),
        (Gaussian(0.0001, 2, 50), True),
        (Gaussian(0.000099, 2, 50), False),
        (Gaussian(100, 2, 50), False),
        (Mollifier.with_std(0.37, 3, 166_406), True),
        (Mollifier.with_std(0.37, math.inf, 166_406), True),
        (Mollifier.with_std(0.37, 4, 166_406), False),
        (Mollifier(1.0, 2, 50), False),
    ],
)
def test_only_the_settings_paid_for_are_standard(noise, standard):
    assert false_claims.is_standard(noise) == standard


def test_the_smoothed_count_needs_sixty_four_draws():
    assert false_claims.smoothed_matches([192, 0, 1, 63]) == 2
    assert false_claims.smoothed_matches([193, 0, 0, 63]) == 0
