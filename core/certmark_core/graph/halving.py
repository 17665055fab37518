"""Work through a range in batches, which halve whenever a GPU runs out of memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

T = TypeVar("T")


@dataclass
class Halving:
    """Batches of at most `size`. Once smaller, they stay so."""

    size: int

    def map(self, count: int, work: Callable[[slice], T]) -> list[T]:
        """`work` on consecutive slices of range(count). A failed call must be safe to repeat."""
        results, start = [], 0
        while length := min(self.size, count - start):
            try:
                results.append(work(slice(start, start + length)))
                start += length
            except torch.OutOfMemoryError:
                if length == 1:
                    raise
                self.size = length // 2
        return results
