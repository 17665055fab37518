"""Run a function of the noisy weights for many draws, on every core of a CPU.

Each lane is one thread that takes whole draws, with buffers of its own. No kernel is split
between threads, so a draw's arithmetic is the same however many cores there are.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from certmark_core.smoothing import sampler
from certmark_core.smoothing.sampler import Draws
from certmark_core.smoothing.selection import Selection

T = TypeVar("T")

# All lanes together may hold this many times the weights, within these limits.
_TIMES_THE_WEIGHTS, _LEAST_BYTES, _MOST_BYTES = 12, 640 << 20, 4 << 30


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Lanes:
    """Noise for the selected weights, and then float64 tensors c·Z of the shapes `normals`.

    There is a lane for each core, as far as memory allows when each needs `working_bytes` more.
    """

    def __init__(
        self,
        selection: Selection,
        normals: Mapping[str, tuple[int, int]] | None = None,
        working_bytes: int = 0,
    ) -> None:
        self._selection, self._normals = selection, normals or {}
        self._clean = torch.empty(selection.dimension)
        with one_thread():
            for name, view in self._views(self._clean).items():
                view.copy_(selection.tensors[name])
        budget = min(max(_TIMES_THE_WEIGHTS * self._clean.nbytes, _LEAST_BYTES), _MOST_BYTES)
        each = self._clean.nbytes + 8 * sum(map(math.prod, self._normals.values())) + working_bytes
        self.count = max(1, min(torch.get_num_threads(), budget // each))

    def _views(self, vector: Tensor) -> dict[str, Tensor]:
        """Tensors of four axes lie with their channels last, as convolutions read them."""
        views = self._selection.unflatten(vector)
        for name, view in views.items():
            if view.ndim == 4:
                outputs, channels, height, width = view.shape
                views[name] = view.view(outputs, height, width, channels).permute(0, 3, 1, 2)
        return views

    def map(self, draws: Draws, evaluate: Callable[[int, dict[str, Tensor]], T]) -> list[T]:
        """`evaluate(index, noisy tensors)` for each draw, in order. The tensors are then reused."""
        waiting, results = iter(draws.indices), {}

        def lane(_: int) -> None:
            torch.set_num_threads(1)
            noisy = torch.empty_like(self._clean)
            normals = {
                name: torch.empty(shape, dtype=torch.float64)
                for name, shape in self._normals.items()
            }
            tensors = self._views(noisy) | normals
            clean, out = self._clean.numpy(), noisy.numpy()
            flat_normals = [each.view(-1).numpy() for each in normals.values()]
            for index in waiting:
                draw = sampler.Draw(
                    draws.noise, sampler.generator(draws.seed, draws.purpose, index)
                )
                draw.add(clean, out)
                for values in flat_normals:
                    draw.fill(values)
                results[index] = evaluate(index, tensors)

        # Once glibc has taken back a block this large, it keeps smaller ones for reuse. Otherwise
        # every layer's output is fresh memory, and its page faults cost as much as its arithmetic.
        np.empty(30 << 20, np.uint8)
        lanes = min(self.count, len(draws.indices))
        with one_thread(), ThreadPoolExecutor(lanes) as pool:
            list(pool.map(lane, range(lanes)))
        return [results[index] for index in draws.indices]
