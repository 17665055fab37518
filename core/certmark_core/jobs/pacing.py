"""Size shards by what their work costs on this machine. No count or proof depends on the size."""

import time
from collections.abc import Callable

from certmark_core.jobs.protocol import SHARD_SECONDS, SHARDS_PER_ROUND, Span
from certmark_core.noise.law import Noise
from certmark_core.smoothing.counting import Trial
from certmark_core.smoothing.sampler import Draws

_MOST_UNITS = 20_000
_TIMING_SECONDS = 0.03
_SURELY_SLOW_SECONDS = 10
# A job that takes under this share of a shard is not split, so a closer timing changes nothing.
_BRIEF_SHARE = 1 / 4
_TAPER_SHARDS = 8
_FEW_DRAWS = 16


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def units_per_shard(one_unit: Callable[[], object]) -> int:
    return max(1, min(_MOST_UNITS, int(SHARD_SECONDS / _seconds(one_unit))))


def draws_per_shard(trial: Trial, noise: Noise, needed: int = _MOST_UNITS) -> int:
    """How many draws fill a shard, in a job of up to `needed`. Timed draws are never counted."""
    runner = trial.runner(noise)

    def seconds_per_turn(turns: int) -> float:
        draws = Draws(noise, 0, "timing", range(turns * runner.turn))
        return _seconds(lambda: runner.run(draws)) / turns

    # The first turn also loads and compiles kernels.
    seconds = seconds_per_turn(1)
    is_brief = seconds * needed / runner.turn < _BRIEF_SHARE * SHARD_SECONDS
    if seconds < _SURELY_SLOW_SECONDS and not is_brief:
        seconds = seconds_per_turn(max(1, int(_TIMING_SECONDS / seconds)))
    turns = min(int(SHARD_SECONDS / seconds), _MOST_UNITS // runner.turn)
    return runner.turn * max(1, turns)


def tapering_range(start: int, stop: int, size: int) -> list[Span]:
    """One round of shards, whose last ones are shorter so that workers finish together.

    It may end short of `stop`.
    """
    stop = min(stop, start + size * (SHARDS_PER_ROUND - _TAPER_SHARDS))
    shards, least = [], max(size // 8, min(size, _FEW_DRAWS))
    while start < stop:
        length = min(size, max(least, (stop - start) // 3))
        # Whole multiples of a power of two keep every lane busy.
        length -= length % _FEW_DRAWS if _FEW_DRAWS < length < size else 0
        end = stop if stop - start < min(size, 2 * least) else min(stop, start + length)
        shards.append(Span(start=start, stop=end))
        start = end
    return shards
