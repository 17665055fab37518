"""One row of the speed table, and the timing behind most of them."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Figure:
    """`runs` holds the measurements that `value` comes from."""

    name: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None
    runs: Mapping[str, Any] = field(default_factory=dict)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleaved(
    contenders: Mapping[str, Callable[[], object]], runs: int
) -> dict[str, list[float]]:
    """The seconds of each run of each contender. They take turns, so that drift hits all alike."""
    turns = [{name: seconds(work) for name, work in contenders.items()} for _ in range(runs)]
    return {name: [turn[name] for turn in turns] for name in contenders}


def ratio(
    name: str, runs: Mapping[str, list[float]], over: str, under: str, **target: Any
) -> Figure:
    """The median, over the turns, of one contender's seconds divided by another's."""
    each = [a / b for a, b in zip(runs[over], runs[under], strict=True)]
    kept = {over: runs[over], under: runs[under]}
    return Figure(name, statistics.median(each), "×", runs=kept, **target)
