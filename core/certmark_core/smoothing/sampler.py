"""Exact draws of each noise family, in float64.

Draw i depends on (seed, purpose, i) alone. Any change to what it yields needs a new VERSION.
"""

import hashlib
import math
from collections.abc import Iterator

import numpy as np

from certmark_core.schemas.errors import InputError
from certmark_core.smoothing.normals import fill_normal
from certmark_core.statistics.confidence import Floats
from certmark_core.statistics.noise import Gaussian, Noise

VERSION = 1

# Temporaries are this long, so that they stay in cache and none is the size of the weights.
_BLOCK = 1 << 13


def require_version(version: int) -> None:
    if version != VERSION:
        raise InputError(
            "unknown_sampler",
            f"The job needs sampler version {version}, and this worker has version {VERSION}.",
            "Give the `sampler` that the certificate states, or upgrade the workers.",
        )


def generator(seed: int, purpose: str, index: int) -> np.random.Generator:
    """The stream of one draw, keyed with 256 bits."""
    key = hashlib.sha256(f"certmark/{VERSION}/{seed}/{purpose}/{index}".encode()).digest()
    return np.random.Generator(np.random.SFC64(int.from_bytes(key)))


def fill(noise: Noise, rng: np.random.Generator, out: Floats) -> float:
    """Overwrite `out`, of length `noise.dimension`, and return c: the draw is c·out."""
    d = noise.dimension
    if isinstance(noise, Gaussian):
        fill_normal(rng, out)
        return noise.sigma
    if noise.norm == 2:
        # exp(−‖ε‖₂) is a mixture of normals whose variance is χ²(d + 1).
        fill_normal(rng, out)
        return noise.sigma * math.sqrt(rng.chisquare(d + 1))
    if noise.norm == 1:
        # The difference of two exponentials is Laplace.
        rng.standard_exponential(out=out)
        for block in _blocks(out):
            block -= rng.standard_exponential(len(block))
        return noise.sigma

    rng.random(out=out)
    out -= 0.5
    if noise.norm == math.inf:
        return noise.sigma * 2 * rng.gamma(d + 1)
    # Uniform · Gamma(1 + 1/q)^(1/q) has density ∝ exp(−|g|^q), and does not underflow.
    for block in _blocks(out):
        block *= rng.standard_gamma(1 + 1 / noise.norm, len(block)) ** (1 / noise.norm)
    return noise.sigma * rng.gamma(d) / _length(out, noise.norm)


def _blocks(values: Floats) -> Iterator[Floats]:
    return (values[start : start + _BLOCK] for start in range(0, len(values), _BLOCK))


def _length(values: Floats, norm: float) -> float:
    largest = max(values.max(), -values.min())
    total = sum(((np.abs(block) / largest) ** norm).sum() for block in _blocks(values))
    return float(largest * total ** (1 / norm))
