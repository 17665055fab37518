"""An interval for every element of a tensor."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Box:
    """Every tensor within `half_width` of `centre`, element by element. Both have one shape.

    NaN in either says that nothing is known of that element, not even that it is finite.
    """

    centre: Tensor
    half_width: Tensor

    @classmethod
    def around(cls, centre: Tensor, half_width: Tensor | float) -> Self:
        """`half_width` is broadcast, so one number takes no memory."""
        width = torch.as_tensor(half_width, dtype=centre.dtype, device=centre.device)
        return cls(centre, width.expand(centre.shape))

    @classmethod
    def between(cls, lower: Tensor, upper: Tensor) -> Self:
        return cls((upper + lower) / 2, (upper - lower) / 2)

    @property
    def lower(self) -> Tensor:
        return self.centre - self.half_width

    @property
    def upper(self) -> Tensor:
        return self.centre + self.half_width


# A plain tensor is known exactly.
Enclosure = Box | Tensor


def as_box(value: Enclosure) -> Box:
    return value if isinstance(value, Box) else Box.around(value, 0.0)


def centre_of(value: Enclosure) -> Tensor:
    return value.centre if isinstance(value, Box) else value


def magnitude(value: Enclosure) -> Tensor:
    """The largest absolute value that each element can take."""
    return value.centre.abs() + value.half_width if isinstance(value, Box) else value.abs()
