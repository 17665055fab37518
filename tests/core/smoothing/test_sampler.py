import math

import numpy as np
import pytest
import torch
from scipy import stats

from certmark_core.noise.gaussian import Gaussian
from certmark_core.noise.mollifier import Mollifier
from certmark_core.smoothing import batches, sampler
from support.devices import NEEDS_CUDA

# The draws are seeded. A right sampler would fail one of these tests about once in a hundred.
LEVEL = 1e-4


def in_lanes(noise, count):
    rows = np.empty((count, noise.dimension))
    for index, row in enumerate(rows):
        sampler.fill(noise, sampler.generator(5, "test", index), row)
    return rows


def in_batches(noise, count, device="cpu"):
    rows = torch.empty(count, noise.dimension, dtype=torch.float64, device=device)
    generator = torch.Generator(device)
    for index, row in enumerate(rows):
        batches.fill(sampler.Draws(noise, 5, "test", range(count)), index, row, generator)
    return rows.cpu().numpy()


def on_cuda(noise, count):
    return in_batches(noise, count, "cuda")


@pytest.fixture(params=[in_lanes, in_batches, pytest.param(on_cuda, marks=NEEDS_CUDA)])
def draws(request):
    return request.param


def lengths(rows, norm):
    largest = np.abs(rows).max(1)
    return largest * np.linalg.norm(rows / largest[:, None], norm, axis=1)


@pytest.mark.parametrize("norm", [1, 1.5, 2, 3, 50, 1e6, math.inf])
@pytest.mark.parametrize("d", [1, 2, 7])
@pytest.mark.slow
def test_mollifier_draws_have_the_length_direction_and_spread_of_the_density(draws, norm, d):
    noise = Mollifier(0.4, norm, d)
    rows = draws(noise, 4000)
    length = lengths(rows, norm)
    assert stats.kstest(length, stats.gamma(d, scale=0.4).cdf).pvalue > LEVEL
    assert stats.binomtest(int((rows > 0).sum()), rows.size).pvalue > LEVEL
    assert rows.std() == pytest.approx(noise.std, rel=0.07)  # Four standard errors at d = 1.
    if d > 1:
        # The direction is that of independent generalised normals, whatever the length.
        g = stats.gennorm(norm) if norm < 100 else stats.uniform(-1, 2)
        theirs = g.rvs((4000, d), random_state=0)
        ratios = [np.arctan2(each[:, 0], each[:, 1]) for each in (rows, theirs)]
        assert stats.ks_2samp(*ratios).pvalue > LEVEL
        assert stats.spearmanr(length, np.abs(np.sin(ratios[0]))).pvalue > LEVEL


@pytest.mark.parametrize("norm", [1, 2, 3, math.inf])
def test_the_norm_spans_all_weights_when_they_take_several_blocks(draws, norm):
    length = lengths(draws(Mollifier(1.0, norm, 20_000), 150), norm)
    assert stats.kstest(length, stats.gamma(20_000).cdf).pvalue > LEVEL


def test_gaussian_draws_are_normal(draws):
    assert stats.kstest(draws(Gaussian(0.3, 2, 50), 2000).ravel(), "norm", (0, 0.3)).pvalue > LEVEL


@pytest.mark.parametrize("q", [1, 2, 3, math.inf])
@pytest.mark.parametrize("normalised", [False, True])
def test_any_power_is_drawn_as_a_family_states_it(draws, q, normalised):
    family = type("Stated", (Gaussian,), {"power": q, "is_normalised": normalised})
    rows = draws(family(0.3, 2, 50), 200)
    if normalised:
        np.testing.assert_allclose(lengths(rows, q), 0.3)
    else:
        law = stats.uniform(-1, 2) if q == math.inf else stats.gennorm(q, scale=q ** (1 / q))
        assert stats.kstest(rows.ravel() / 0.3, law.cdf).pvalue > LEVEL


def test_every_part_of_the_key_changes_the_stream():
    keys = [(1, "a", 0), (1 + 2**32, "a", 0), (1 + 2**100, "a", 0), (1, "b", 0), (1, "a", 2**32)]
    assert len({sampler.generator(*key).random() for key in keys}) == len(keys)


@pytest.mark.parametrize(
    ("noise", "recorded"),
    [
        (Gaussian(1.0, 2, 9000), 2.138157999942),
        (Mollifier(1.0, 1, 9000), 3.445721941498),
        (Mollifier(1.0, 2, 9000), 203.9657307424),
        (Mollifier(1.0, 3, 9000), 750.9090304307),
        (Mollifier(1.0, math.inf, 9000), 5757.888843159),
    ],
)
def test_version_two_still_draws_what_issued_certificates_drew(noise, recorded):
    """If this fails, a seed has changed its meaning, and that needs a new sampler version."""
    assert sampler.VERSION == 2
    assert in_lanes(noise, 1)[0, -1] == pytest.approx(recorded, rel=1e-10)
