import json
import math
from typing import get_args

import mpmath
import numpy as np
import pytest
from scipy import stats
from scipy.integrate import quad

from certmark_core.noise.families import FAMILIES, SAMPLING_METHODS, proof_of
from certmark_core.noise.gaussian import Gaussian
from certmark_core.noise.mollifier import Mollifier
from certmark_core.schemas.watermark import Method
from certmark_core.smoothing import sampler

NORMS = [1, 1.5, 2, 3, 8, math.inf]


def test_each_method_of_the_schema_has_its_family_and_proof():
    assert {
        "mollifier": (Mollifier, "per_trigger"),
        "randomized_smoothing": (Gaussian, "per_trigger"),
        "certified_watermarks": (Gaussian, "median_draw"),
    } == SAMPLING_METHODS
    assert {name for name in get_args(Method) if not proof_of(name)} == {"approximate", "interval"}
    assert all(family.family == name for name, family in FAMILIES.items())


def test_formulas_match_the_reference(shared):
    rows = json.loads((shared / "reference" / "mollifier-radii.json").read_text())
    assert len(rows) == 45
    for row in rows:
        noise = Mollifier(1.0, float(row["norm"]), row["dimension"])
        names = ("published", "logarithmic", "fisher", "spherical")
        expected = {name: row[name] for name in names if row[name] is not None}
        # The reference's own log-gammas lose seven digits at eleven million weights.
        assert noise.radii(row["p_lower"]) == pytest.approx(expected, rel=1e-7)
        assert noise.radius(row["p_lower"]) == pytest.approx(max(expected.values()), rel=1e-7)
        assert noise.std == pytest.approx(row["noise_std"], rel=1e-7)


@pytest.mark.parametrize("d", [2, 9, 20_000, 166_406, 10**9])
@pytest.mark.parametrize("q", [1.01, 1.5, 2, 3, 1000])
def test_fisher_radius_lies_just_below_its_value_at_fifty_digits(d, q):
    with mpmath.workdps(50):
        a, b = 1 / mpmath.mpf(q), (d - 1) / mpmath.mpf(q)
        information = mpmath.beta(2 - a, b) / mpmath.beta(a, b)
        exact = mpmath.asin(0.75) / mpmath.sqrt(information) * d ** min(0, a - 0.5)
    assert 1 - 2e-9 < Mollifier(1.0, q, d).radii(0.875)["fisher"] / exact < 1 - 5e-10


@pytest.mark.parametrize("family", [Gaussian, Mollifier])
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("d", [1, 2, 1000])
def test_nothing_is_proved_at_one_half_or_below(family, norm, d):
    assert family(1.0, norm, d).radius([0.0, 0.2, 0.5]).tolist() == [0, 0, 0]


def dual(norm):
    return math.inf if norm == 1 else 1 / (1 - 1 / norm)


def directions(d):
    """Gradients of a linear margin: along one axis, along the diagonal, and at random."""
    return [np.eye(d)[0], np.ones(d), np.random.default_rng(d).normal(size=d)]


@pytest.mark.parametrize("family", [Gaussian, Mollifier])
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("d", [1, 2, 5, 40])
def test_the_worst_certified_move_keeps_a_linear_model_above_one_half(family, norm, d):
    """The margin m + g·ε loses r‖g‖_* at worst, and the noise is symmetric about 0.

    So the true hit probability stays at ½ or more exactly when r‖g‖_* ≤ m.
    """
    noise, rng, count = family(0.7, norm, d), np.random.default_rng(1), 8_000
    draws = np.empty((count, d))
    for draw in draws:
        sampler.fill(noise, rng, draw)
    for g in directions(d):
        for margin in np.quantile(draws @ g, [0.6, 0.9, 0.99]):
            hits = int((margin + draws @ g > 0).sum())
            p_lower = stats.beta.ppf(1e-5, hits, count - hits + 1)
            assert noise.radius(p_lower) * np.linalg.norm(g, dual(norm)) <= margin


def hit_probability_in_the_plane(noise, g, margin):
    """P(margin + g·ε > 0) for two weights, by integrating the density in polar coordinates."""
    if isinstance(noise, Gaussian):
        return stats.norm.cdf(margin / noise.sigma / np.linalg.norm(g))

    def beyond(angle, level):
        # Along one ray the density is exp(−rate·t), and t·exp(−rate·t) integrates in closed form.
        ray = np.array([math.cos(angle), math.sin(angle)])
        rate, speed = np.linalg.norm(ray, noise.norm) / noise.sigma, g @ ray
        start = rate * level / speed if speed > 0 else 700
        return (1 + start) * math.exp(-min(start, 700)) / rate**2

    middle = math.atan2(g[1], g[0])
    ends = middle - math.pi / 2, middle + math.pi / 2
    corners = [k * math.pi / 4 for k in range(-8, 9) if ends[0] < k * math.pi / 4 < ends[1]]
    far, half = (quad(beyond, *ends, (v,), points=corners, epsabs=1e-13)[0] for v in (margin, 0))
    return 1 - far / half / 2


@pytest.mark.parametrize("family", [Gaussian, Mollifier])
@pytest.mark.parametrize("norm", NORMS)
def test_with_two_weights_the_radius_holds_exactly_and_twice_it_does_not(family, norm):
    noise, margins_left = family(0.7, norm, 2), {1: [], 2: []}
    for g in directions(2):
        for margin in np.linalg.norm(g) * np.array([0.1, 1, 3]):
            radius = noise.radius(hit_probability_in_the_plane(noise, g, margin))
            for times, left in margins_left.items():
                left.append(margin - times * radius * np.linalg.norm(g, dual(norm)))
    assert min(margins_left[1]) > -1e-7  # The integral's error.
    assert min(margins_left[2]) < -0.01
