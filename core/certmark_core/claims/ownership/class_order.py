"""The ownership test for a suspect whose classes may stand in another order.

Under any one order that is fixed in advance, an innocent suspect still matches Binomial(m, 1/K). So
the best of the K! orders costs a factor of K!. Asking for it is a choice too, and pays as the
second value of a reading option does.
"""

import math
from collections.abc import Sequence

import numpy as np
import scipy

from certmark_core.claims.ownership.reading_price import SHARE

# With more, no p-value could pay for the orders.
MOST_CLASSES = 150


def best_order(answers: Sequence[int | None], labels: Sequence[int], classes: int) -> list[int]:
    """For each of our classes, a different one of the suspect's first K, for the most matches."""
    counts = np.zeros((classes, classes))
    for answer, label in zip(answers, labels, strict=True):
        if answer is not None and answer < classes:
            counts[label, answer] += 1
    # Among equal orders, the one that moves fewest classes.
    counts += np.eye(classes) / (2 * classes)
    return list(map(int, scipy.optimize.linear_sum_assignment(counts, maximize=True)[1]))


def reordered(labels: Sequence[int], order: Sequence[int] | None) -> list[int]:
    """The labels as the suspect would number them."""
    return [order[label] for label in labels] if order else list(labels)


def log10_price(order: Sequence[int] | None) -> float:
    return math.log10(SHARE) + math.lgamma(len(order) + 1) / math.log(10) if order else 0.0
