"""The best order of a suspect's classes, and what it costs."""

import itertools
import math

import numpy as np
import pytest

from certmark_core.claims.ownership import class_order, false_claims


def matches(answers, labels, order):
    return false_claims.count_matches(answers, class_order.reordered(labels, order))


@pytest.mark.parametrize("seed", range(20))
def test_the_best_order_is_the_best_of_all_by_enumeration(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(5, size=20).tolist()
    answers = [None if each == 6 else each for each in rng.integers(7, size=20).tolist()]
    best = max(matches(answers, labels, order) for order in itertools.permutations(range(5)))
    assert matches(answers, labels, class_order.best_order(answers, labels, 5)) == best


@pytest.mark.parametrize("classes", [2, 10, 100])
def test_the_price_is_every_order_and_the_choice_to_ask(classes):
    wanted = math.log10(64 * math.factorial(classes))
    assert class_order.log10_price(range(classes)) == pytest.approx(wanted)


def test_innocent_answers_reach_a_level_no_more_often_than_stated():
    """The factors for noise and for the choice are taken off, so that K! alone is on trial."""
    classes, count, draws, level = 4, 24, 10_000, 0.05
    rng = np.random.default_rng(0)
    answers = rng.integers(classes, size=count).tolist()
    found = [
        matches(answers, labels, class_order.best_order(answers, labels, classes))
        for labels in rng.integers(classes, size=(draws, count)).tolist()
    ]

    def accused(price):
        # No noise settings, and so a factor of 1.
        return (false_claims.p_value(found, count, classes, price, settings=0) <= level).mean()

    assert 0.005 < accused(class_order.log10_price(range(classes)) - math.log10(64)) <= level
    assert accused(0) > 5 * level
