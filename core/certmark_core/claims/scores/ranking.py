"""The keys of a mark in the scores, and the exact test: rank the true key among its rivals.

Each probe has k coordinates u, which are fixed before any key. A key is a unit vector g and a phase
φ, and its wave is cos(f·⟨u, g⟩ + φ). Key 0 is the true one, and all keys have the same law. For a
suspect that was made without the secret, they are therefore interchangeable, whatever the suspect
does and however slow the wave. So if n of N rivals score as high as key 0, p = (n + 1)/(N + 1).
"""

import hashlib
import math
from typing import NamedTuple

import numpy as np
import scipy

from certmark_core.schemas.scores import RIVAL_KEYS, Wave
from certmark_core.statistics import Floats, log_probabilities

# Far more than float32 moves a score by. A rival that is so close counts as high.
TIE = 1e-4

_KEYS_PER_BLOCK = 1000


def key_block(secret: bytes, block: int, axes: int) -> tuple[Floats, Floats]:
    """A thousand directions (keys, axes), and their phases. They never change for one secret."""
    stream = hashlib.shake_256(b"certmark scores %d " % block + secret)
    drawn = np.frombuffer(stream.digest(2 * _KEYS_PER_BLOCK * (axes + 1)), "<i2")
    uniform = (drawn.reshape(_KEYS_PER_BLOCK, -1) + 0.5) / 2**15
    directions = uniform[:, 1:] / np.linalg.norm(uniform[:, 1:], axis=1, keepdims=True)
    return directions, math.pi * uniform[:, 0]


def _signal(scores: Floats, target: int) -> Floats:
    """The rank of the target's probability among the probes that get the same class, about 0.

    Ranks within a class leave out most of what any good classifier's scores have in common.
    """
    shares, signal = log_probabilities(scores), np.zeros(len(scores))
    answers = shares.argmax(1)
    for answer in np.unique(answers):
        alike = answers == answer
        signal[alike] = (scipy.stats.rankdata(shares[alike, target]) - 0.5) / alike.sum() - 0.5
    return signal / max(float(np.linalg.norm(signal)), 1e-9)


class Ranking(NamedTuple):
    """Each key's correlation with the suspect. The first is the true key's."""

    scores: Floats

    def rivals_as_high(self, tie: float = TIE) -> int:
        return int(np.count_nonzero(~(self.scores[1:] < self.scores[0] - tie)))


def p_value(rivals_as_high: int, rivals: int) -> float:
    return (rivals_as_high + 1) / (rivals + 1)


def rank(
    secret: bytes, wave: Wave, coordinates: Floats, scores: Floats, rivals: int = RIVAL_KEYS
) -> Ranking:
    """`scores` are the suspect's logits or probabilities, with a row for each of `coordinates`."""
    signal = _signal(scores, wave.target_class).astype(np.float32)
    scaled, found = (wave.frequency * coordinates.T).astype(np.float32), []
    for block in range(rivals // _KEYS_PER_BLOCK + 1):
        directions, phases = (
            each.astype(np.float32)[: rivals + 1] for each in key_block(secret, block, len(scaled))
        )
        waves = np.cos(directions @ scaled + phases[:, None])
        waves -= waves.mean(1, keepdims=True)
        found.append(waves @ signal / np.sqrt(np.vecdot(waves, waves) + 1e-3))
    return Ranking(np.concatenate(found)[: rivals + 1].astype(np.float64))
