"""What is kept of a run of draws."""

from typing import Self

from pydantic import NonNegativeInt

from certmark_core.schemas.base import Schema


class Counts(Schema):
    """`hits[i]` draws hit trigger i, and in `histogram[j]` draws exactly j triggers hit."""

    hits: tuple[NonNegativeInt, ...]
    histogram: tuple[NonNegativeInt, ...]
    control_landed: NonNegativeInt = 0
    control_tried: NonNegativeInt = 0

    @classmethod
    def perfect(cls, triggers: int, draws: int) -> Self:
        """The counts of `draws` draws in which every trigger hit."""
        return cls(hits=(draws,) * triggers, histogram=(0,) * triggers + (draws,))

    @property
    def draws(self) -> int:
        return sum(self.histogram)

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            hits=tuple(map(sum, zip(self.hits, other.hits, strict=True))),
            histogram=tuple(map(sum, zip(self.histogram, other.histogram, strict=True))),
            control_landed=self.control_landed + other.control_landed,
            control_tried=self.control_tried + other.control_tried,
        )
