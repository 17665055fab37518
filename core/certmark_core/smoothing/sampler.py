"""Exact draws of any noise family, in float64.

Draw i depends on (seed, purpose, i) alone. Any change to what it yields needs a new VERSION, and
so does a change to which weights get which of its values.
"""

import hashlib
from dataclasses import dataclass
from functools import partial

import numpy as np

from certmark_core.noise.law import Noise
from certmark_core.schemas.errors import InputError
from certmark_core.statistics import Floats

VERSION = 2


@dataclass(frozen=True)
class Draws:
    """A range of one stream of draws."""

    noise: Noise
    seed: int
    purpose: str
    indices: range


class UnknownSamplerError(InputError):
    def __init__(self, version: int) -> None:
        super().__init__(
            "unknown_sampler",
            f"The job needs sampler version {version}, and this worker has version {VERSION}.",
            "Give the `sampler` that the certificate states, or upgrade the workers.",
        )
        self.version = version


def require_version(version: int) -> None:
    if version != VERSION:
        raise UnknownSamplerError(version)


def generator(seed: int, purpose: str, index: int) -> np.random.Generator:
    """The stream of one draw, keyed with 256 bits."""
    key = hashlib.sha256(f"certmark/1/{seed}/{purpose}/{index}".encode()).digest()
    return np.random.Generator(np.random.SFC64(int.from_bytes(key)))


class Draw:
    """One draw on the CPU: a scale times a stream of values. Each call takes the next values.

    `fill(out)` writes them, and `add(clean, out)` writes their sums with `clean` as float32.
    """

    def __init__(self, noise: Noise, rng: np.random.Generator) -> None:
        from certmark_core.smoothing import ziggurat  # Numba is slow to import.

        words = rng.bit_generator.random_raw((4, ziggurat.STREAMS + 1))
        layers, scale = ziggurat.layers(noise.power), noise.draw_scale(rng)
        if noise.is_normalised:
            # Making the values twice is about as quick as storing them, and takes no memory.
            scale /= ziggurat.length(words.copy(), layers, noise.dimension)
        self.fill = partial(ziggurat.fill, words, layers, scale)
        self.add = partial(ziggurat.add, words, layers, scale)


def fill(noise: Noise, rng: np.random.Generator, out: Floats) -> None:
    """Overwrite `out`, of length `noise.dimension`, with one draw."""
    Draw(noise, rng).fill(out)
