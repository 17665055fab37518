"""Class numbers from labels as people store them: numbers, one-hot rows or names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark_core.data import limits
from certmark_core.data.messages import Report, listed, printable, quoted, shape_text
from certmark_core.data.numbers import Mark, is_number, whole_number
from certmark_core.data.table import Table
from certmark_core.schemas.errors import InputError

# Says where a row's label stands, in words that can open a sentence: "Line 7 of `a.csv`".
Place = Callable[[int], str]

_NO_LABEL = re.compile(r"|[-–—?]|nan?|n/a|<na>|null|#n/a|#[\w/]+[!?]", re.IGNORECASE)
_MARKUP = re.compile(r"</?[a-z][^<>]*>|&nbsp;")
_TOTALS = ("total", "totals", "grand total", "sum")
_FEWEST_ROWS_FOR_RARITY = 10
_SIGNS = (-1, 1)


@dataclass(frozen=True)
class Labels:
    y: NDArray[np.int64]
    classes: int
    names: tuple[str, ...] | None = None


def labels_from_numbers(values: NDArray[Any], place: Place, report: Report) -> Labels:
    """Class numbers, shaped `N` or `N×1`, or one-hot rows, shaped `N×classes`."""
    if values.size != len(values):
        return _from_one_hot(values, place, report)
    numbers = values.reshape(-1).astype(np.float64)
    if np.array_equal(np.unique(numbers), _SIGNS):
        return _from_signs(numbers > 0, report)
    valid = (numbers >= 0) & (numbers < limits.CLASSES.most) & (numbers == np.floor(numbers))
    if not valid.all():
        row = int(valid.argmin())
        raise _not_a_class(place(row), str(values.flat[row]))
    return Labels(numbers.astype(np.int64), int(numbers.max()) + 1)


def labels_from_text(
    cells: Sequence[str], place: Place, report: Report, mark: Mark | None = None
) -> Labels:
    """Cells that are all class numbers, or all class names."""
    first_rows: dict[str, int] = {}
    for row, cell in enumerate(cells):
        first_rows.setdefault(cell, row)
    limits.CLASSES.require(len(first_rows), "The number of different labels")
    for cell, row in first_rows.items():
        if _NO_LABEL.fullmatch(cell) or (cell.casefold() in _TOTALS and row == len(cells) - 1):
            cause = f"{place(row)} has {quoted(cell) if cell else 'nothing'} for a label."
            raise InputError("bad_label", cause, "Give the row its class, or remove it.")
    if not any(is_number(cell) for cell in first_rows):
        _require_distinct_names(first_rows, place)
        names = [unicodedata.normalize("NFC", cell) for cell in cells]
        return labels_from_names(names, set(names), report)
    if {whole_number(cell, mark) for cell in first_rows} == set(_SIGNS):
        is_positive = {cell: whole_number(cell, mark) == 1 for cell in first_rows}
        return _from_signs(np.array([is_positive[cell] for cell in cells]), report)
    numbers = {}
    for cell, row in first_rows.items():
        number = whole_number(cell, mark)
        if number is None or not 0 <= number < limits.CLASSES.most:
            raise _not_a_class(place(row), cell)
        numbers[cell] = number
    return Labels(np.array([numbers[cell] for cell in cells], np.int64), max(numbers.values()) + 1)


def column_labels(
    table: Table,
    lines: Sequence[int],
    cells: Sequence[str],
    header: bool | None,
    report: Report,
    mark: Mark | None = None,
) -> Labels:
    """The labels in `cells`, which stand on `lines`. `header` is the user's option."""
    labels = labels_from_text(cells, lambda row: table.source.place(lines[row]), report, mark)
    if labels.names and header is None and not table.has_header:
        # A header of numbers, such as wavelengths, shows only in its name for the labels.
        once = [cell for cell, count in Counter(cells).items() if count == 1]
        if once == [cells[0]] and len(cells) >= _FEWEST_ROWS_FOR_RARITY:
            raise InputError(
                "unclear_header",
                f"{table.source.place(lines[0])} alone has the label {quoted(cells[0])}, so it "
                "could be a header or data.",
                "Set `header` to true or false.",
            )
    return labels


def labels_from_names(names: Sequence[str], classes: Collection[str], report: Report) -> Labels:
    """Number `classes` in code point order, as torchvision's ImageFolder and scikit-learn do."""
    limits.CLASSES.require(len(classes), "The number of class names")
    numbers = {name: number for number, name in enumerate(sorted(classes))}
    report.repair(
        "class_names", f"Classes were numbered from 0 in sorted order: {listed(numbers)}."
    )
    y = np.array([numbers[name] for name in names], np.int64)
    return Labels(y, len(numbers), tuple(printable(name, 100) for name in numbers))


def _from_signs(is_positive: NDArray[np.bool_], report: Report) -> Labels:
    """−1 and 1 are the usual names of a linear classifier's two classes."""
    report.repair("class_names", "The labels -1 and 1 were read as the classes 0 and 1.")
    return Labels(is_positive.astype(np.int64), 2, tuple(map(str, _SIGNS)))


def _not_a_class(place: str, label: str) -> InputError:
    return InputError(
        "bad_label",
        f"{place} has the label {quoted(label)}, which is not a class number.",
        f"Number the classes as the model does, from 0 to at most {limits.CLASSES.most - 1:,}, "
        "or give every label as a name.",
    )


def _require_distinct_names(first_rows: dict[str, int], place: Place) -> None:
    """A second spelling would be one more class, and would shift the numbers of the others."""
    spellings: dict[str, str] = {}
    for cell, row in first_rows.items():
        if any(unicodedata.category(character) == "Cc" for character in cell):
            cause = f"{place(row)} has a control character in the label {quoted(cell)}."
            raise InputError("bad_label", cause, "Remove it.")
        name = unicodedata.normalize("NFC", cell)
        visible = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", cell)))
        plain = " ".join(_MARKUP.sub("", visible).casefold().split())
        other = spellings.setdefault(plain.strip(".,;:*_`'\"") or plain, name)
        if other != name:
            raise InputError(
                "bad_label",
                f"{place(row)} has the label {quoted(cell)}, and an earlier row {quoted(other)}.",
                "Spell them alike if they are one class, or label by number if they are two.",
            )


def _from_one_hot(values: NDArray[Any], place: Place, report: Report) -> Labels:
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
    report.repair("one_hot_labels", "One-hot labels were read as class numbers.")
    return Labels(values.argmax(axis=1).astype(np.int64), values.shape[1])
