"""The space that triggers are drawn in: values from 0 to 1, as pictures where inputs are such."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from certmark_core.data.dataset import Dataset
from certmark_core.schemas.models import ModelOptions
from certmark_core.statistics import Floats

_CHANNELS = (1, 3)
_LEAST_SIDE = 4
_LEAST_FLAT_SIDE = 8


@dataclass(frozen=True)
class Canvas:
    """Inputs of `shape` whose features run from `low` to `high`, stored as pixels or as floats."""

    shape: tuple[int, ...]
    low: Floats
    high: Floats
    as_pixels: bool

    @classmethod
    def like(cls, dataset: Dataset) -> Self:
        x = dataset.x
        if x.dtype == np.uint8:
            return cls(x.shape[1:], np.zeros(()), np.full((), 255.0), True)
        # A picture has one range, even where a corner is always dark. A table has one per column.
        axis = None if x.ndim > 2 or _picture(x.shape[1:]) else 0
        low, high = (np.asarray(end, np.float64) for end in (x.min(axis), x.max(axis)))
        return cls(x.shape[1:], low, high, False)

    @classmethod
    def for_model(cls, shape: tuple[int, ...], options: ModelOptions) -> Self:
        ends = np.array((0, 1) if options.input_range == "none" else options.input_range, float)
        if ends.tolist() == [0, 1] and len(shape) > 1 and _picture(shape):
            return cls(shape, np.zeros(()), np.full((), 255.0), True)
        low, high = (end.reshape(shape if len(end) > 1 else ()) for end in (ends[::2], ends[1::2]))
        return cls(shape, low, high, False)

    @property
    def picture(self) -> tuple[int, int, int] | None:
        """(height, width, channels), unless the inputs are not pictures."""
        return _picture(self.shape)

    @property
    def size(self) -> tuple[int, int, int]:
        """The shape to draw in. Other inputs are one row of features."""
        return self.picture or (1, math.prod(self.shape), 1)

    @property
    def _channels_first(self) -> bool:
        return len(self.shape) == 3 and self.shape != self.picture

    def unit(self, x: NDArray[Any]) -> Floats:
        """Stored rows as (n, *size) from 0 to 1."""
        span = np.where(self.high > self.low, self.high - self.low, 1)
        scaled = (x - self.low) / span
        if self.picture and self._channels_first:
            scaled = np.moveaxis(scaled, 1, -1)
        return np.asarray(scaled).reshape(len(x), *self.size)

    def stored(self, unit: Floats) -> NDArray[Any]:
        """The inverse of `unit`, clipped to the range."""
        if self.picture and self._channels_first:
            unit = np.moveaxis(unit, -1, 1)
        x = self.low + unit.clip(0, 1).reshape(len(unit), *self.shape) * (self.high - self.low)
        return np.asarray(x.round().astype(np.uint8) if self.as_pixels else x.astype(np.float32))


def _picture(shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    if len(shape) == 3 and shape[2] in _CHANNELS and min(shape[:2]) >= _LEAST_SIDE:
        return shape[0], shape[1], shape[2]
    if len(shape) == 3 and shape[0] in _CHANNELS and min(shape[1:]) >= _LEAST_SIDE:
        return shape[1], shape[2], shape[0]
    if len(shape) == 2 and min(shape) >= _LEAST_SIDE:
        return shape[0], shape[1], 1
    side = math.isqrt(max(shape))
    if side * side == math.prod(shape) and side >= _LEAST_FLAT_SIDE:
        return side, side, 1
    return None
