"""Each feature's mean, standard deviation and range over a data set. It needs NumPy alone."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

_BLOCK_VALUES = 1 << 22


def blocks(x: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """The rows of `x`, a few megabytes at a time."""
    size = max(1, _BLOCK_VALUES // x[0].size)
    return (x[start : start + size] for start in range(0, len(x), size))


@dataclass(frozen=True)
class Moments:
    """Four arrays, each shaped like one input. The variance divides by the number of rows."""

    mean: NDArray[np.float64]
    variance: NDArray[np.float64]
    low: NDArray[np.float64]
    high: NDArray[np.float64]

    @classmethod
    def of(cls, parts: Iterable[NDArray[Any]]) -> Self:
        """Rows are measured from the first, so a constant feature's variance is exactly 0."""
        count = 0
        for part in parts:
            if not count:
                first = low = high = part[0].astype(np.float64)
                total, squares = np.zeros_like(first), np.zeros_like(first)
            moved = part - first
            count, total, squares = (
                count + len(part),
                total + moved.sum(0),
                squares + (moved**2).sum(0),
            )
            low, high = np.minimum(low, part.min(0)), np.maximum(high, part.max(0))
        shift = total / count
        return cls(first + shift, np.maximum(squares / count - shift**2, 0), low, high)

    def normalisation(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Flat means and standard deviations, of an image's channels or else of the features."""
        if (axes := _pixel_axes(self.mean.shape)) is None:
            return self.mean.ravel(), np.sqrt(self.variance).ravel()
        mean = self.mean.mean(axes, keepdims=True)
        # The law of total variance, over the pixels of a channel.
        variance = (self.variance + (self.mean - mean) ** 2).mean(axes)
        is_constant = self.low.min(axes) == self.high.max(axes)
        return mean.ravel(), np.where(is_constant, 0, np.sqrt(variance)).ravel()

    @property
    def is_of_images(self) -> bool:
        return _pixel_axes(self.mean.shape) is not None


def _pixel_axes(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """The height and width of an image that has one or three channels, at a clear end."""
    if len(shape) != 3 or (shape[0] in (1, 3)) == (shape[2] in (1, 3)):
        return None
    axes = (1, 2) if shape[0] in (1, 3) else (0, 1)
    return axes if min(shape[axis] for axis in axes) > 1 else None
