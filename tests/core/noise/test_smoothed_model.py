"""The vote that is deployed, around models whose smoothed answers are known."""

from collections import Counter

import numpy as np
import pytest
from scipy import stats

from certmark import SmoothedModel


def scores(x):
    """Class 1 inside (−0.1, 0.1) and above 5, and otherwise class 0."""
    is_one = (abs(x[:, 0]) < 0.1) | (x[:, 0] > 5)
    return np.stack([~is_one, is_one], 1).astype(float)


def vote(model=scores, **settings):
    return SmoothedModel(model, 1.0, rng=np.random.default_rng(0), **settings)


def test_the_vote_gives_the_smoothed_answer_and_not_the_models_own():
    assert scores(np.zeros((1, 1))).argmax() == 1
    assert [vote(batch_size=7).predict([x]) for x in (0, 5, 8)] == [0, None, 1]
    assert vote(lambda x: x[:, 0] > 5).predict([8]) == 1


def test_answers_come_as_often_as_the_binomial_test_lets_them():
    smoothed, tries, p = vote(samples=20, alpha=0.2), 1000, stats.norm.cdf(0.1)
    answers = Counter(smoothed.predict([5.1]) for _ in range(tries))

    # At this level, the two-sided test needs 14 of 20 votes.
    for answer, share in ((1, p), (0, 1 - p)):
        assert stats.binomtest(answers[answer], tries, stats.binom.sf(13, 20, share)).pvalue > 1e-3


def test_scores_that_are_not_numbers_give_no_vote():
    assert vote(lambda x: np.full((len(x), 2), np.nan)).predict([0]) is None


def test_what_would_vote_wrongly_is_refused():
    with pytest.raises(ValueError, match="single output"):
        vote(lambda x: x).predict([0])
    with pytest.raises(ValueError, match="divide them by 255"):
        vote().predict(np.zeros(1, np.uint8))
    with pytest.raises(ValueError, match="under 11 `samples`"):
        vote(samples=10)
    assert vote(samples=11).predict([20]) == 1
