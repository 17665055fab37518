"""Exact draws of each noise family, in float64.

Draw i depends on (seed, purpose, i) alone. Any change to what it yields needs a new VERSION, and
so does a change to which weights get which of its values.
"""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from certmark_core.schemas.errors import InputError
from certmark_core.smoothing import ziggurat
from certmark_core.statistics.confidence import Floats
from certmark_core.statistics.noise import Gaussian, Noise

VERSION = 2


@dataclass(frozen=True)
class Draws:
    """A range of one stream of draws."""

    noise: Noise
    seed: int
    purpose: str
    indices: range


def require_version(version: int) -> None:
    if version != VERSION:
        raise InputError(
            "unknown_sampler",
            f"The job needs sampler version {version}, and this worker has version {VERSION}.",
            "Give the `sampler` that the certificate states, or upgrade the workers.",
        )


def generator(seed: int, purpose: str, index: int) -> np.random.Generator:
    """The stream of one draw, keyed with 256 bits."""
    key = hashlib.sha256(f"certmark/1/{seed}/{purpose}/{index}".encode()).digest()
    return np.random.Generator(np.random.SFC64(int.from_bytes(key)))


def power_of(noise: Noise) -> float:
    """Every draw is a scale times independent values of density ∝ exp(−|x|^q / q). This is q."""
    return 2.0 if isinstance(noise, Gaussian) else noise.norm


def is_normalised(noise: Noise) -> bool:
    """Whether the scale is divided by the q-norm of all the values."""
    return power_of(noise) not in (1, 2, math.inf)


def draw_scale(noise: Noise, rng: np.random.Generator) -> float:
    d = noise.dimension
    if isinstance(noise, Gaussian) or noise.norm == 1:
        return noise.sigma
    if noise.norm == 2:
        # exp(−‖ε‖₂) is a mixture of normals whose variance is χ²(d + 1).
        return noise.sigma * math.sqrt(rng.chisquare(d + 1))
    return noise.sigma * rng.gamma(d + 1 if noise.norm == math.inf else d)


class Draw:
    """One draw: a scale times a stream of values, of which each call takes the next ones."""

    def __init__(self, noise: Noise, rng: np.random.Generator) -> None:
        self._words = rng.bit_generator.random_raw((4, ziggurat.STREAMS + 1))
        self._layers = ziggurat.layers(power_of(noise))
        self._scale = draw_scale(noise, rng)
        if is_normalised(noise):
            # Making the values twice is about as quick as storing them, and takes no memory.
            self._scale /= ziggurat.length(self._words.copy(), self._layers, noise.dimension)

    def fill(self, out: Floats) -> None:
        ziggurat.fill(self._words, self._layers, self._scale, out)

    def add(self, clean: NDArray[np.float32], out: NDArray[np.float32]) -> None:
        ziggurat.add(self._words, self._layers, self._scale, clean, out)


def fill(noise: Noise, rng: np.random.Generator, out: Floats) -> None:
    """Overwrite `out`, of length `noise.dimension`, with one draw."""
    Draw(noise, rng).fill(out)
