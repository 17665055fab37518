"""Run a function of the noisy weights for many draws, on every core.

Each lane is one thread that takes whole draws, with buffers of its own. No kernel is split
between threads, so a draw's arithmetic is the same however many cores there are.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from certmark_core.smoothing import sampler
from certmark_core.smoothing.weights import Selection
from certmark_core.statistics.noise import Noise

T = TypeVar("T")

_BUFFER_BYTES = 2 << 30
_BYTES_PER_WEIGHT = 8 + 4


@dataclass(frozen=True)
class Draws:
    """A range of one stream of draws."""

    noise: Noise
    seed: int
    purpose: str
    indices: range


def lane_count(dimension: int) -> int:
    return max(1, min(torch.get_num_threads(), _BUFFER_BYTES // (_BYTES_PER_WEIGHT * dimension)))


def map_draws(
    selection: Selection, draws: Draws, evaluate: Callable[[int, dict[str, Tensor]], T]
) -> list[T]:
    """`evaluate(index, noisy weights)` for each draw, in order. The weights are then reused."""
    flat = selection.flatten()
    clean = flat.cpu().numpy()

    def lane(indices: range) -> dict[int, T]:
        torch.set_num_threads(1)
        noise, noisy = np.empty(len(clean), np.float64), torch.empty(len(clean))
        on_device = noisy.to(flat.device)
        weights = selection.unflatten(on_device)
        done = {}
        for index in indices:
            rng = sampler.generator(draws.seed, draws.purpose, index)
            noise *= sampler.fill(draws.noise, rng, noise)
            # The sum is taken in float64 and rounded once. Overflow gives infinity, and a miss.
            with np.errstate(over="ignore"):
                np.add(noise, clean, out=noisy.numpy(), casting="same_kind")
            on_device.copy_(noisy)
            done[index] = evaluate(index, weights)
        return done

    threads = torch.get_num_threads()
    lanes = min(lane_count(len(clean)), len(draws.indices))
    try:
        with ThreadPoolExecutor(lanes) as pool:
            shares = pool.map(lane, [draws.indices[k::lanes] for k in range(lanes)])
            results = {index: value for share in shares for index, value in share.items()}
    finally:
        torch.set_num_threads(threads)
    return [results[index] for index in draws.indices]
