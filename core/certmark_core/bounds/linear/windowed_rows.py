"""Linear functions of one value of the graph, each belonging to one input of the batch.

A neuron of a convolution sees a small window of each earlier map, so its row holds that window
alone. Rows turn dense when the window outgrows the map, or an operator mixes positions.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

Pair = tuple[int, int]
Shape = tuple[int, ...]

# Up to this many inputs, one product with all their vectors beats copying a vector for each row.
_FEW_INPUTS = 32


def _flat(tensor: Tensor) -> Tensor:
    """As (N, elements). A value may be one number for each input, with no axis of its own."""
    return tensor.flatten(1) if tensor.ndim > 1 else tensor[:, None]


@dataclass(frozen=True)
class Window:
    """A row that began at (y, x) has its top left corner at (y, x) · stride − margin."""

    stride: Pair = (1, 1)
    margin: Pair = (0, 0)

    def before(self, stride: Pair, padding: Pair) -> Self:
        """Where it lies before an operator that pads a map and then takes every few places."""
        (down, across), (top, left) = stride, padding
        return type(self)(
            (self.stride[0] * down, self.stride[1] * across),
            (self.margin[0] * down + top, self.margin[1] * across + left),
        )


@dataclass(frozen=True, eq=False)
class Origin:
    """For each row, its input (in rising order) and, for windows, the (y, x) where it began."""

    owner: Tensor
    place: tuple[Tensor, Tensor] | None = None
    cells: dict[object, Tensor] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Rows:
    """`weights` is (R, *shape), or (R, C, height, width) with a `window`.

    A window may overhang the map. What it holds there is ignored.
    """

    weights: Tensor
    shape: Shape
    origin: Origin
    window: Window | None = None

    def holding(self, weights: Tensor) -> Self:
        return replace(self, weights=weights)

    def take(self, values: Tensor) -> Tensor:
        """Each row's own part of `values` (N, *shape), laid out like `weights`."""
        owner = self.origin.owner
        if self.window is None:
            return values if len(values) == 1 else values.index_select(0, owner)
        first, last = int(owner[0]), int(owner[-1])
        table = F.pad(values[first : last + 1].flatten(2).transpose(1, 2), (0, 0, 0, 1))
        cells = self._cells() + ((owner - first) * table.shape[1])[:, None]
        taken = table.reshape(-1, self.shape[0]).index_select(0, cells.flatten())
        return taken.view(len(owner), *self.weights.shape[2:], -1).permute(0, 3, 1, 2)

    def times(self, values: Tensor) -> Self:
        return self.holding(self.weights * self.take(values))

    def dot(self, values: Tensor) -> Tensor:
        """Each row applied to its own input's `values` (N, *shape), as (R,)."""
        owner = self.origin.owner
        first, last = int(owner[0]), int(owner[-1])
        if self.window is not None or last - first >= _FEW_INPUTS:
            return _flat(self.weights * self.take(values)).sum(1)
        products = _flat(self.weights) @ _flat(values[first : last + 1]).T
        return products.gather(1, (owner - first)[:, None])[:, 0]

    def trimmed(self) -> Tensor:
        """`weights`, with zeros wherever a window overhangs."""
        if self.window is None:
            return self.weights
        inside = self._cells() < self.shape[1] * self.shape[2]
        return self.weights * inside.view(-1, 1, *self.weights.shape[2:])

    def dense(self) -> Self:
        if self.window is None:
            return self
        count, channels = self.weights.shape[:2]
        canvas = self.weights.new_zeros(count, channels, self.shape[1] * self.shape[2] + 1)
        cells = self._cells()[:, None].expand(-1, channels, -1)
        spread = canvas.scatter_add(2, cells, self.weights.flatten(2))[..., :-1]
        return replace(self, weights=spread.reshape(count, *self.shape), window=None)

    def plus(self, other: Self) -> Self:
        """The sum of two rows that reached one value by different paths."""
        if not (self.window and other.window and self.window.stride == other.window.stride):
            return self.dense().holding(self.dense().weights + other.dense().weights)
        parts = [(self.weights, self.window.margin), (other.weights, other.window.margin)]
        top, left = (max(margin[axis] for _, margin in parts) for axis in (0, 1))
        bottom, right = (
            max(weights.shape[2 + axis] - margin[axis] for weights, margin in parts)
            for axis in (0, 1)
        )
        one, two = (
            F.pad(w, (left - x, right + x - w.shape[3], top - y, bottom + y - w.shape[2]))
            for w, (y, x) in parts
        )
        return replace(self, weights=one + two, window=Window(self.window.stride, (top, left)))

    def _cells(self) -> Tensor:
        """(R, height · width) positions in the flattened map. Overhang is one past its end."""
        assert self.window is not None
        assert self.origin.place is not None
        size, (_, height, width) = self.weights.shape[2:], self.shape
        key = (self.window, size, height, width)
        if key not in self.origin.cells:
            y, x = (
                (place * self.window.stride[axis] - self.window.margin[axis])[:, None]
                + torch.arange(size[axis], device=place.device)
                for axis, place in enumerate(self.origin.place)
            )
            area = height * width
            y = (y * width).masked_fill((y < 0) | (y >= height), area)
            x = x.masked_fill((x < 0) | (x >= width), area)
            self.origin.cells[key] = (y[:, :, None] + x[:, None, :]).clamp_max(area).flatten(1)
        return self.origin.cells[key]
