"""Float64 values with density ∝ exp(−|x|^q / q).

That is Laplace's law for q = 1, the normal one for q = 2, and uniform on (−1, 1) for q = ∞.
This is Marsaglia and Tsang's ziggurat, which is exact, tails included.

`words` holds the states of STREAMS + 1 SFC64 generators as its columns, and a call moves them on.
The first STREAMS take turns to give each value one word, in a loop that compiles to vector
instructions. That settles all but one value in 200, and the last generator finishes the rest.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numba import njit
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numpy.typing import NDArray
from scipy.special import gammaincc

from certmark_core.statistics import Floats

Word = np.uint64
Words = NDArray[Word]
State = tuple[Word, Word, Word, Word]
Compiled = TypeVar("Compiled")

STREAMS = 128

_MANTISSA = 2**52
_BITS = 10
# Values are made this many at a time, so that they never leave the first-level cache.
_BLOCK = 1024


class Layers(NamedTuple):
    """1,024 layers of equal area under the density. The lowest holds the tail beyond `edge`.

    Per layer: the step of x for each sign, the steps wholly under the curve, and the floor.
    """

    power: float
    edge: float
    steps: Floats
    inside: NDArray[np.int64]
    floors: Floats


def _stack(q: float, depth: float) -> tuple[list[float], list[float], float]:
    """Widths and floors upwards from the floor exp(−depth), and the height that they reach."""
    height, edge = math.exp(-depth), (q * depth) ** (1 / q)
    area = edge * height + q ** (1 / q) * math.gamma(1 + 1 / q) * float(gammaincc(1 / q, depth))
    widths, floors = [area / height], []
    while len(widths) < 2**_BITS and height < 1:
        floors.append(height)
        widths.append((-q * math.log(height)) ** (1 / q))
        height += area / widths[-1]
    return widths, floors, height


@lru_cache(maxsize=16)
def layers(power: float) -> Layers:
    if power == math.inf:
        return Layers(power, 1.0, np.empty(0), np.empty(0, np.int64), np.empty(0))
    # Bisect for the lowest floor from which the layers end at the density's peak.
    shallow, deep = 1.0, 20.0
    while shallow < (depth := (shallow + deep) / 2) < deep:
        shallow, deep = (depth, deep) if _stack(power, depth)[2] >= 1 else (shallow, depth)
    widths, floors, _ = _stack(power, deep)
    # Layer 0 is the lowest, as wide as if its tail were a rectangle. Layer 1 is the highest.
    outer = np.array([widths[0], *widths[:0:-1]])
    inner = np.array([widths[1], 0.0, *outer[1:-1]])
    return Layers(
        float(power),
        widths[1],
        np.concatenate([outer, -outer]) / _MANTISSA,
        (inner / outer * _MANTISSA).astype(np.int64),
        np.array([1.0, *reversed(floors)]),
    )


@njit(inline="always")
def _word(state: State) -> tuple[Word, State]:
    a, b, c, counter = state
    word = a + b + counter
    rotated = (c << Word(24)) | (c >> Word(40))
    return word, (b ^ (b >> Word(11)), c + (c << Word(3)), rotated + word, counter + Word(1))


@njit(cache=True)
def _uniform(state: State) -> tuple[float, State]:
    word, state = _word(state)
    return float(np.int64(word >> Word(11))) * 2.0**-53, state


@njit(cache=True)
def _raised(size: float, q: float) -> float:
    return size * size if q == 2 else size * size * size if q == 3 else size**q


@njit(cache=True)
def _tail(state: State, q: float, edge: float) -> tuple[float, State]:
    """The log-density is concave, so its tangent at the edge gives an exponential envelope."""
    slope = edge ** (q - 1)
    while True:
        first, state = _uniform(state)
        second, state = _uniform(state)
        beyond = -math.log1p(-first) / slope
        gap = (_raised(edge + beyond, q) - _raised(edge, q)) / q - slope * beyond
        if -math.log1p(-second) > gap:
            return edge + beyond, state


@njit(inline="always")
def _split(word: Word) -> tuple[Word, Word, np.int64]:
    """The low bits choose the layer, the next the sign, and the top 52 the step along the layer."""
    return word & Word(2**_BITS - 1), word & Word(2 ** (_BITS + 1) - 1), np.int64(word >> Word(12))


@njit(cache=True)
def _settled(word: Word, state: State, table: Layers) -> tuple[float, State]:
    """The value that starts from `word`, with any further words taken from `state`."""
    q, edge, step_sizes, inside, floors = table
    while True:
        layer, signed, steps = _split(word)
        x = steps * step_sizes[signed]
        if steps < inside[layer]:
            return x, state
        if layer == 0:
            size, state = _tail(state, q, edge)
            return math.copysign(size, x), state
        share, state = _uniform(state)
        floor, ceiling = floors[layer], floors[layer - Word(1)]
        if floor + share * (ceiling - floor) < math.exp(-_raised(abs(x), q) / q):
            return x, state
        word, state = _word(state)


@njit(cache=True)
def _next_words(words: Words, out: Words) -> None:
    """One block. A state gives several words between a load and a store."""
    a, b, c, counter = words[0], words[1], words[2], words[3]
    for at in range(STREAMS):
        state = a[at], b[at], c[at], counter[at]
        for turn in range(_BLOCK // STREAMS):
            out[turn * STREAMS + at], state = _word(state)
        a[at], b[at], c[at], counter[at] = state


@njit(cache=True)
def _fill_block(words: Words, table: Layers, raw: Words, out: Floats) -> None:
    """`raw` is room for a block of words."""
    _next_words(words, raw)
    if table.power == math.inf:
        for each in range(len(out)):
            out[each] = (np.int64(raw[each] >> Word(11)) - _MANTISSA + 0.5) / _MANTISSA
        return
    step_sizes, inside, at, count = table.steps, table.inside, Word(0), Word(len(out))
    state = words[0, -1], words[1, -1], words[2, -1], words[3, -1]
    while at < count:
        # The common case has a loop of its own, with no call in it, to stay in registers.
        while at < count:
            layer, signed, steps = _split(raw[at])
            if steps >= inside[layer]:
                break
            out[at] = steps * step_sizes[signed]
            at += Word(1)
        if at < count:
            out[at], state = _settled(raw[at], state, table)
            at += Word(1)
    words[0, -1], words[1, -1], words[2, -1], words[3, -1] = state


class _QuickCache(FunctionCache):  # type: ignore[misc]
    """Numba's cache, without first readying the whole compiler, which takes 0.4 s.

    Compiled code needs only Numba's allocator. After a miss, the compiler readies itself.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            rtsys.initialize(target_context)
            return self._load_overload(sig, target_context)
        except Exception:  # These are Numba's internals, which another version may change.
            return super().load_overload(sig, target_context)


def _entry_point(function: Compiled) -> Compiled:
    """`njit(nogil=True, cache=True)`, for the functions that Python calls."""
    compiled = njit(nogil=True, cache=True)(function)
    compiled._cache = _QuickCache(function)
    return cast(Compiled, compiled)


@_entry_point
def fill(words: Words, table: Layers, scale: float, out: Floats) -> None:
    """`scale·values`."""
    raw = np.empty(_BLOCK, Word)
    for start in range(0, len(out), _BLOCK):
        target = out[start : start + _BLOCK]
        _fill_block(words, table, raw, target)
        for at in range(len(target)):
            target[at] *= scale


@_entry_point
def add(
    words: Words, table: Layers, scale: float, clean: NDArray[np.float32], out: NDArray[np.float32]
) -> None:
    """`clean + scale·values`, summed in float64 and rounded once. Overflow gives infinity."""
    raw, block = np.empty(_BLOCK, Word), np.empty(_BLOCK)
    for start in range(0, len(out), _BLOCK):
        source, target = clean[start : start + _BLOCK], out[start : start + _BLOCK]
        _fill_block(words, table, raw, block[: len(target)])
        for at in range(len(target)):
            target[at] = source[at] + scale * block[at]


@_entry_point
def length(words: Words, table: Layers, count: int) -> float:
    """The q-norm of the next `count` values."""
    raw, block = np.empty(_BLOCK, Word), np.empty(_BLOCK)
    q, largest, total = table.power, 1e-300, 0.0
    for start in range(0, count, _BLOCK):
        values = block[: min(_BLOCK, count - start)]
        _fill_block(words, table, raw, values)
        for value in values:
            # Powers are of shares of the largest value so far, or they could all underflow.
            if abs(value) > largest:
                total, largest = total * _raised(largest / abs(value), q), abs(value)
            total += _raised(abs(value) / largest, q)
    return float(largest * total ** (1 / q))
