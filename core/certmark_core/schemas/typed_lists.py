"""Lists of numbers and of names as people type them into a form or a flag."""

import csv
import re


def _split(value: object, separators: str) -> object:
    # A form field arrives as a list of its occurrences.
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = ",".join(value)
    if not isinstance(value, str):
        return value
    if ";" in value and "," in value:
        raise ValueError("write decimals with a point, and separate the numbers with commas")
    return [item for item in re.split(separators, value.strip("()[] ")) if item]


def split_numbers(value: object) -> object:
    """`0.5,0.5`, `(0.5, 0.5)`, `0.5; 0.5` and `0.5 0.5` are the same list."""
    return _split(value, r"[,;\s]+")


def split_shape(value: object) -> object:
    """As `split_numbers`, and `3x32x32` too."""
    return _split(value, r"[,;\sxX×]+")


def split_range(value: object) -> object:
    """As `split_numbers`, or the word `none`. The ends must come in rising pairs."""
    ends = split_numbers(value)
    if not isinstance(ends, list | tuple):
        return ends
    if len(ends) == 1 and str(ends[0]).lower() == "none":
        return "none"
    try:
        pairs = [(float(low), float(high)) for low, high in zip(ends[::2], ends[1::2], strict=True)]
    except (TypeError, ValueError):
        pairs = []
    if not pairs or any(low > high for low, high in pairs):
        raise ValueError("give `low,high` with low ≤ high, one such pair per feature, or `none`")
    return ends


def split_names(value: object) -> object:
    """Text is one row of CSV, so that a name in quotation marks may hold a comma."""
    if not isinstance(value, str):
        return value
    try:
        return [name.strip() for name in next(csv.reader([value], skipinitialspace=True), [])]
    except csv.Error:
        raise ValueError("give the names on one line, with commas between them") from None
