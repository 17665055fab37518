"""The secrets of a trigger set, each a function of the job's seed, so that none is redrawn."""

import hmac
import itertools

import numpy as np
from numpy.typing import NDArray

from certmark_core.statistics import ownership

_COUNT_STEP = 32


def secret(seed: int, purpose: str) -> bytes:
    """32 bytes that say nothing about the seed or about any other purpose's bytes."""
    return hmac.digest(seed.to_bytes(16), purpose.encode(), "sha256")


def draw_labels(seed: int, count: int, classes: int) -> NDArray[np.int64]:
    """Uniform and independent: taking 256 bits modulo `classes` leaves a bias below 2⁻²⁰⁰."""
    labels = [int.from_bytes(secret(seed, f"label/{row}")) % classes for row in range(count)]
    return np.array(labels, dtype=np.int64)


def default_count(classes: int, significance: float) -> int:
    """Enough triggers that the threshold is at most half way from chance to all of them."""
    return next(
        count
        for count in itertools.count(2 * _COUNT_STEP, _COUNT_STEP)
        if (ownership.threshold(count, classes, significance) or count)
        <= count * (1 + 1 / classes) / 2
    )
