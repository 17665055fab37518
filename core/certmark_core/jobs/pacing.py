"""Size shards by what their work costs on this machine. No result depends on the size."""

import time
from collections.abc import Callable

from certmark_core.jobs.protocol import SHARD_SECONDS
from certmark_core.smoothing.counting import Trial
from certmark_core.smoothing.lanes import Draws, lane_count
from certmark_core.statistics.noise import Noise

_MOST_UNITS = 20_000


def units_per_shard(one_unit: Callable[[], object]) -> int:
    start = time.perf_counter()
    one_unit()
    return max(1, min(_MOST_UNITS, int(SHARD_SECONDS / (time.perf_counter() - start))))


def draws_per_shard(trial: Trial, noise: Noise) -> int:
    """Timed on draws that are never counted."""
    lanes = lane_count(noise.dimension)
    return lanes * units_per_shard(lambda: trial.count(Draws(noise, 0, "timing", range(lanes))))
