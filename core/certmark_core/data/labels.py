"""Class numbers from labels as people store them: numbers, one-hot rows or names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark_core.data import limits
from certmark_core.data.messages import shape_text
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError

# Says where a row's label stands, in words that can open a sentence: "Line 7 of `a.csv`".
Place = Callable[[int], str]


@dataclass(frozen=True)
class Labels:
    y: NDArray[np.int64]
    classes: int
    names: tuple[str, ...] | None = None
    repairs: tuple[Notice, ...] = ()


def labels_from_numbers(values: NDArray[Any], place: Place) -> Labels:
    """Class numbers, shaped `N` or `N×1`, or one-hot rows, shaped `N×classes`."""
    if values.size != len(values):
        return _from_one_hot(values, place)
    values = values.reshape(-1)
    with np.errstate(invalid="ignore"):
        valid = (values >= 0) & (values < limits.CLASSES.most) & (values % 1 == 0)
    if not valid.all():
        row = int(valid.argmin())
        raise InputError(
            "bad_label",
            f"{place(row)} has the label {values[row]}, which is not a class number.",
            f"Number the classes from 0 as the model does, and below {limits.CLASSES.most:,}.",
        )
    y = values.astype(np.int64)
    return Labels(y, int(y.max()) + 1)


def _from_one_hot(values: NDArray[Any], place: Place) -> Labels:
    remedy = "Give one class number for each input, or rows with a single 1 among zeros."
    if values.ndim != 2:
        raise InputError("bad_label", f"The labels are shaped {shape_text(values.shape)}.", remedy)
    limits.CLASSES.require(values.shape[1], "The width of the one-hot labels")
    valid = (np.count_nonzero(values, axis=1) == 1) & (values.max(axis=1) == 1)
    if not valid.all():
        raise InputError(
            "bad_label",
            f"{place(int(valid.argmin()))} has {values.shape[1]} labels, which are not one-hot.",
            remedy,
        )
    notice = Notice(code="one_hot_labels", message="One-hot labels were read as class numbers.")
    return Labels(values.argmax(axis=1).astype(np.int64), values.shape[1], repairs=(notice,))
