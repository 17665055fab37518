"""The rank of a true key among its rivals."""

import hashlib
import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from certmark_core.claims.scores import ranking
from certmark_core.claims.scores.evidence import p_among_marks
from certmark_core.schemas.scores import Wave

RNG = np.random.default_rng(0)
# Clusters, as classes are, so that a slow wave follows any classifier's scores by itself.
CENTRES = 2 * RNG.normal(size=(3, 6))
POINTS = CENTRES[np.arange(150) % 3] + RNG.normal(size=(150, 6))
LOGITS = POINTS @ CENTRES.T / 10


def wave(frequency):
    return Wave(amplitude=0.05, frequency=frequency, target_class=0, classes=3, probes=150)


def p_of(secret, frequency, scores, rivals):
    found = ranking.rank(secret, wave(frequency), POINTS, scores, rivals)
    return ranking.p_value(found.rivals_as_high(), rivals)


@pytest.mark.slow
@pytest.mark.parametrize("frequency", [0.05, 1])
def test_an_innocent_models_p_value_is_uniform_over_thousands_of_secrets(frequency):
    draws = 4000
    found = np.array([p_of(at.to_bytes(32), frequency, LOGITS, 99) for at in range(draws)])
    for level in (0.01, 0.05, 0.5):
        assert stats.binomtest(int((found <= level).sum()), draws, level).pvalue > 1e-3


@pytest.mark.slow
def test_drawing_marks_until_one_is_lucky_accuses_no_more_often_than_stated():
    """Paying only for the marks so far would accuse in about a quarter of the trials."""
    trials, level, secrets = 500, 0.1, (at.to_bytes(32) for at in itertools.count())

    def is_accepted(number):
        result = SimpleNamespace(p_value=p_of(next(secrets), 1, LOGITS, 99), mark_number=number)
        return p_among_marks(result) <= level

    accused = sum(any(map(is_accepted, range(1, 11))) for _ in range(trials))
    assert accused > 0
    assert stats.binomtest(accused, trials, level, "greater").pvalue > 1e-3


def test_the_papers_wave_is_ranked_first_as_logits_or_as_probabilities():
    directions, phases = ranking.key_block(b"secret", 0, 6)
    a = np.cos(POINTS @ directions[0] + phases[0])[:, None]
    shares = np.exp(3 * LOGITS) / np.exp(3 * LOGITS).sum(1, keepdims=True)
    served = (shares + 0.05 * np.hstack([1 + a, (1 - a) / 2, (1 - a) / 2])) / 1.1
    assert p_of(b"secret", 1, served, 999) == p_of(b"secret", 1, np.log(served) + 7, 999) == 1e-3
    assert p_of(b"another", 1, served, 999) > 1e-2


@pytest.mark.parametrize("value", [0.0, 1 / 3, math.nan, math.inf])
def test_scores_that_never_vary_accuse_nobody(value):
    assert p_of(b"secret", 1, np.full((150, 3), value), 99) == 1


def test_a_secrets_key_is_the_one_that_its_definition_gives():
    stream = hashlib.shake_256(b"certmark scores 0 secret").digest(6)
    phase, *axes = (
        (int.from_bytes(stream[at : at + 2], "little", signed=True) + 0.5) / 32768
        for at in (0, 2, 4)
    )
    directions, phases = ranking.key_block(b"secret", 0, 2)
    assert phases[0] == pytest.approx(math.pi * phase)
    assert directions[0] == pytest.approx(np.divide(axes, math.hypot(*axes)))
