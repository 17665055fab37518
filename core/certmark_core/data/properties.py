"""A property: cases that must not happen, each a box of inputs and constraints on the outputs.

Numbers stay exact decimals. A proof takes them rounded outwards, so that a case can only grow, and
a counterexample is held against the decimals themselves.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from certmark_core.schemas.errors import InputError
from certmark_core.schemas.properties import PropertyInfo


class Constraint(NamedTuple):
    """Y[small] ≤ Y[large]. A side that is None is the `number`."""

    small: int | None
    large: int | None
    number: Decimal = Decimal(0)

    def is_met(self, y: Sequence[float]) -> bool:
        small, large = (self.number if at is None else y[at] for at in (self.small, self.large))
        # Python compares a float with a decimal exactly.
        return small <= large


Case = tuple[Constraint, ...]


@dataclass(frozen=True)
class Box:
    """The inputs from `lower` to `upper`, in row-major order, and the cases that are about them."""

    lower: Sequence[Decimal]
    upper: Sequence[Decimal]
    cases: Sequence[Case]

    @cached_property
    def outer(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The least float64 box that holds this one."""
        return _rounded(self.lower, -math.inf), _rounded(self.upper, math.inf)

    @cached_property
    def inner(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The largest float32 box inside this one. Its ends cross where there is none."""
        ends = []
        for numbers, toward in ((self.lower, math.inf), (self.upper, -math.inf)):
            wide = _rounded(numbers, toward)
            near = wide.astype(np.float32)
            is_outside = near < wide if toward > 0 else near > wide
            ends.append(np.where(is_outside, np.nextafter(near, np.float32(toward)), near))
        return ends[0], ends[1]

    def rows(self, outputs: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """C, d and each row's case. An output y that meets a case has C·y ≤ d in all its rows."""
        listed = [each for case in self.cases for each in case]
        C = np.zeros((len(listed), outputs))
        for row, (small, large, _) in zip(C, listed, strict=True):
            for at, sign in ((small, 1), (large, -1)):
                if at is not None:
                    row[at] += sign
        d = [number.copy_negate() if small is None else number for small, _, number in listed]
        case = np.repeat(np.arange(len(self.cases)), list(map(len, self.cases)))
        return C, _rounded(d, math.inf), case

    def is_met(self, y: Sequence[float]) -> bool:
        """Whether these outputs meet a case. Outputs that are not all finite meet none."""
        is_finite = all(map(math.isfinite, y))
        return is_finite and any(all(each.is_met(y) for each in case) for case in self.cases)


@dataclass(frozen=True)
class Property:
    """A box with very many constraints is in `boxes` several times, with some cases each time."""

    info: PropertyInfo
    boxes: Sequence[Box]

    def require_fit(self, input_shape: tuple[int, ...], outputs: int) -> None:
        ours, theirs = (self.info.inputs, self.info.outputs), (math.prod(input_shape), outputs)
        if ours != theirs:
            raise InputError(
                "wrong_property_size",
                f"The property declares {ours[0]:,} inputs and {ours[1]:,} outputs, but the model "
                f"has {theirs[0]:,} inputs and {theirs[1]:,} outputs.",
                "Declare an X_i for each value of one input, and a Y_j for each of its outputs.",
            )


def _rounded(numbers: Sequence[Decimal], toward: float) -> NDArray[Any]:
    """Each number if float64 holds it, and otherwise its neighbour on the side of `toward`."""
    near = [float(each) for each in numbers]
    small, large = (map(Decimal, near), numbers) if toward > 0 else (numbers, map(Decimal, near))
    is_short = [a < b for a, b in zip(small, large, strict=True)]
    return np.where(is_short, np.nextafter(near, toward), near)
