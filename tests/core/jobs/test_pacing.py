from itertools import pairwise
from types import SimpleNamespace

import pytest

from certmark_core.jobs import pacing
from certmark_core.jobs.pacing import tapering_range
from certmark_core.jobs.protocol import SHARD_SECONDS, SHARDS_PER_ROUND
from certmark_core.smoothing.counting import Runner


@pytest.mark.parametrize("size", [1, 2, 7, 16, 30, 500, 20_000])
@pytest.mark.parametrize("count", [1, 15, 62, 1000, 12_345, 10_000_000])
def test_shards_join_up_with_no_draw_missed_or_repeated(size, count):
    shards = tapering_range(3, 3 + count, size)
    assert shards[0].start == 3
    assert all(first.stop == second.start for first, second in pairwise(shards))
    assert all(0 < shard.stop - shard.start <= size for shard in shards)
    assert min(count, 50 * size) <= shards[-1].stop - 3 <= count
    assert len(shards) <= SHARDS_PER_ROUND


def test_two_workers_finish_a_round_together():
    busy = [0, 0]
    for shard in tapering_range(0, 2500, 1000):
        busy[busy.index(min(busy))] += shard.stop - shard.start
    # Whole shards would give one of them 1,500.
    assert max(busy) <= 1250 * 1.06


@pytest.mark.parametrize(("needed", "timings"), [(100, 1), (10_000, 2)])
def test_timing_takes_few_draws_however_wide_a_batch_is(monkeypatch, needed, timings):
    timed, each = [], 2**-10
    runner = Runner(lambda draws: timed.append(len(draws.indices)), width=1024, turn=8)
    clock = SimpleNamespace(perf_counter=lambda: each * sum(timed))
    monkeypatch.setattr(pacing, "time", clock)

    size = pacing.draws_per_shard(SimpleNamespace(runner=lambda _: runner), None, needed)

    assert size * each == SHARD_SECONDS
    assert len(timed) == timings
    assert sum(timed) <= 32
