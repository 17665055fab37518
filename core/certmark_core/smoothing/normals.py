"""Standard normals in float64, several times as fast as NumPy's and from the same bits.

This is Marsaglia and Tsang's ziggurat over SFC64, compiled as one loop with no branch on the
sign. It is exact, tails included, and takes its bits as NumPy does, so NumPy can test it.
"""

import math

import numpy as np
from numba import njit
from numpy.typing import NDArray

from certmark_core.statistics.confidence import Floats

Word = np.uint64
State = tuple[Word, Word, Word, Word]

# 256 layers of equal area cover exp(−x²/2). The lowest holds the tail beyond this point.
_TAIL = 3.6541528853610088
_MANTISSA = 2.0**52


def _layers() -> tuple[Floats, NDArray[np.int64], Floats]:
    """Per layer: the step of x for each sign, the steps wholly under the curve, and the floor."""
    height = math.exp(-(_TAIL**2) / 2)
    area = _TAIL * height + math.sqrt(math.pi / 2) * math.erfc(_TAIL / math.sqrt(2))
    edges = [_TAIL]
    for _ in range(254):
        edges.append(math.sqrt(-2 * math.log(area / edges[-1] + math.exp(-(edges[-1] ** 2) / 2))))
    # Layer 0 is the lowest, as wide as if its tail were a rectangle. Layer 1 is the highest.
    outer = np.array([area / height, *reversed(edges)])
    inner = np.array([_TAIL, 0.0, *outer[1:-1]])
    floors = np.array([1.0, *np.exp(-(outer[1:] ** 2) / 2)])
    signed = np.concatenate([outer, -outer])
    return signed / _MANTISSA, (inner / outer * _MANTISSA).astype(np.int64), floors


_STEPS, _INSIDE, _FLOORS = _layers()


@njit(inline="always")
def _word(state: State) -> tuple[Word, State]:
    a, b, c, counter = state
    word = a + b + counter
    rotated = (c << Word(24)) | (c >> Word(40))
    return word, (b ^ (b >> Word(11)), c + (c << Word(3)), rotated + word, counter + Word(1))


@njit(inline="always")
def _uniform(state: State) -> tuple[float, State]:
    word, state = _word(state)
    return float(np.int64(word >> Word(11))) * 2.0**-53, state


@njit(inline="always")
def _tail(state: State) -> tuple[float, State]:
    while True:
        first, state = _uniform(state)
        second, state = _uniform(state)
        beyond = -math.log1p(-first) / _TAIL
        if -2 * math.log1p(-second) > beyond * beyond:
            return _TAIL + beyond, state


@njit(nogil=True, cache=True)
def _fill(words: NDArray[Word], out: Floats) -> None:
    state, filled = (words[0], words[1], words[2], words[3]), 0
    while filled < len(out):
        word, state = _word(state)
        # Eight bits choose the layer, one the sign, and 52 the place along the layer.
        layer, steps = word & Word(255), np.int64(word >> Word(9)) & (2**52 - 1)
        x = steps * _STEPS[word & Word(511)]
        if steps >= _INSIDE[layer]:
            if layer == 0:
                size, state = _tail(state)
                x = -size if (steps >> 8) & 1 else size
            else:
                share, state = _uniform(state)
                floor, ceiling = _FLOORS[layer], _FLOORS[np.int64(layer) - 1]
                if floor + share * (ceiling - floor) >= math.exp(-x * x / 2):
                    continue
        out[filled] = x
        filled += 1
    words[0], words[1], words[2], words[3] = state


def fill_normal(rng: np.random.Generator, out: Floats) -> None:
    """As `rng.standard_normal(out=out)`, which a generator other than SFC64's is left to."""
    if not isinstance(rng.bit_generator, np.random.SFC64):
        rng.standard_normal(out=out)
        return
    state = rng.bit_generator.state
    _fill(state["state"]["state"], out)
    rng.bit_generator.state = state
