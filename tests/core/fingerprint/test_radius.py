"""The radius, against attackers who have the key."""

import math

import numpy as np
import pytest
from scipy.optimize import minimize

from certmark_core.claims.fingerprint.figures import log10_p, radius, threshold
from certmark_core.schemas.fingerprint import Sums

NORMS = [1, 1.5, 2, 3, math.inf]


def marked(size, strength, seed):
    rng = np.random.default_rng(seed)
    units = rng.binomial(8, 0.5, size) - 4
    k = units / 2**0.5
    w = rng.normal(size=size) + strength * k
    return w, k, Sums(product=w @ k, squares=w @ w, key_sizes=np.bincount(abs(units), minlength=5))


def score(w, k):
    return w @ k / np.linalg.norm(w)


def worst_move(w, k, least, size, norm):
    """Frank and Wolfe's steps on ⟨v, k⟩ − T‖v‖₂ over the ball. It is concave, so corners win."""
    move = np.zeros_like(w)
    for _ in range(50):
        slope = least * (w + move) / np.linalg.norm(w + move) - k
        if norm == 1:
            move = np.sign(slope) * (np.arange(len(w)) == abs(slope).argmax())
        else:
            move = np.sign(slope) * abs(slope) ** (1 / (norm - 1))
        move *= size / np.linalg.norm(move, norm)
    return move


def test_the_threshold_is_where_the_p_value_meets_the_significance():
    assert threshold(1, 1e-6) == pytest.approx(math.sqrt(2 * math.log(32e6)))
    assert log10_p(-threshold(40, 1e-4), 40) == pytest.approx(-4)
    assert log10_p(1000, 1) == pytest.approx(math.log10(32) - 500_000 / math.log(10))
    # Eight views of every recipient that there will ever be, and both signs.
    spent = sum(16 * math.exp(-(threshold(i, 1e-3) ** 2) / 2) for i in range(1, 20_000))
    assert 0.999e-3 < spent < 1e-3


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("size", "strength"), [(300, 1.0), (5000, 0.3), (100_000, 0.05)])
def test_no_move_inside_the_radius_removes_the_mark_and_in_l2_one_just_outside_does(
    size, strength, norm
):
    w, k, sums = marked(size, strength, seed=size)
    found = radius(sums, least := threshold(1, 1e-6), norm)
    assert found > 0
    assert score(w + worst_move(w, k, least, 0.999999 * found, norm), k) >= least
    if norm == 2:
        assert score(w + worst_move(w, k, least, 1.0001 * found, norm), k) < least


def shortest_removal(w, k, least, norm):
    """By a general optimiser, from several starts. The last variable bounds the move's size."""

    def within(v):
        return v[-1] - abs(v[:-1]) if norm == math.inf else v[-1] - np.linalg.norm(v[:-1], norm)

    limits = [{"type": "ineq", "fun": f} for f in (within, lambda v: least - score(w + v[:-1], k))]
    starts = [np.append(np.random.default_rng(s).normal(size=len(w)) - k, 5) for s in range(4)]
    ends = [
        minimize(lambda v: v[-1], start, constraints=limits, tol=1e-12).x[:-1] for start in starts
    ]
    return min(np.linalg.norm(end, norm) for end in ends if score(w + end, k) < least + 1e-7)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("seed", [0, 1])
def test_radii_agree_with_an_optimiser(norm, seed):
    w, k, sums = marked(10, 2.5, seed)
    found, shortest = radius(sums, 1.0, norm), shortest_removal(w, k, 1.0, norm)
    assert found <= shortest + 1e-6
    # Exact in l2. In the other norms it gives away a little, and most on so short a vector.
    assert found >= shortest * (1 - 1e-5 if norm == 2 else 0.5)


def test_nothing_is_proved_outside_the_cone_or_for_a_key_that_is_too_short():
    w, k, sums = marked(1000, 0.3, 0)
    assert radius(sums, score(w, k), 2) == 0
    assert radius(sums.model_copy(update={"product": -sums.product}), 3, 2) == 0
    assert radius(marked(20, 100, 0)[2], 5.88, 2) == 0
    assert radius(Sums(product=0, squares=0, key_sizes=(1, 9, 0, 0, 0)), 1, 1) == 0
