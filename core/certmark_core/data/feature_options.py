"""A model's options for its features, taken from a data set or from a small file that lists them.

The client does this, so it must not import torch. The service gets plain names and numbers, and a
certificate signs them like any that were typed.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from certmark_core.data import limits
from certmark_core.data.features import unlabelled_features
from certmark_core.data.members import suffix
from certmark_core.data.messages import listed, printable, quoted
from certmark_core.data.moments import Moments, blocks
from certmark_core.data.numbers import Mark, is_number, readings
from certmark_core.data.read_dataset import read_dataset
from certmark_core.data.table import LABEL_NAMES, Column, Table, column_key, read_table
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import MAX_FEATURE_NAMES, ModelOptions, Part

Options = dict[str, Any]
# For each heading of a feature file, its cells with their lines, in the features' order.
Cells = dict[str, list[tuple[int, str]]]

_FIELDS: dict[Part, tuple[str, ...]] = {
    "names": ("feature_names",),
    "range": ("input_range",),
    "normalisation": ("mean", "std"),
}
_OF_A_DATASET: tuple[Part, ...] = ("names",)
_TABLES = ("csv", "tsv", "txt")
_HEADINGS = {
    **dict.fromkeys(("name", "feature", "featurename", "column", "variable"), "name"),
    **dict.fromkeys(("mean",), "mean"),
    **dict.fromkeys(("std", "sd", "scale"), "std"),
    **dict.fromkeys(("low", "min"), "low"),
    **dict.fromkeys(("high", "max"), "high"),
}
# What else pandas' `describe` writes.
_IDLE_HEADINGS = ("count", "25%", "50%", "75%")
_LAYOUT = "Give it a row for each feature, under any of `name`, `mean`, `std`, `low` and `high`."


def with_features(
    options: ModelOptions,
    files: Sequence[NamedFile],
    take: Collection[Part] | None = None,
    data: DatasetOptions | None = None,
) -> ModelOptions:
    """`options`, with the parts in `take` filled in from `files`. An option that is set stays.

    By default a feature file gives all that it holds, and a data set, read with `data`, only its
    names. A model with named features has no range unless one is set or taken.
    """
    data = data or DatasetOptions()
    listing = _feature_file(files[0], data.label_column) if len(files) == 1 else None
    if listing is None:
        take = take or _OF_A_DATASET
        found = _of_dataset(*_names_and_values(files, data), take)
    else:
        found = _of_file(files[0].name, listing)
    for part in take or ():
        if not found.keys() & set(_FIELDS[part]):
            raise InputError(
                "no_such_part",
                f"{quoted(files[0].name)} gives no {part} for the features.",
                "Set `take` to what it is to give: any of `names`, `range` and `normalisation`. "
                f"Names come from a header of up to {MAX_FEATURE_NAMES:,} features.",
            )
    wanted = {field for part in take or _FIELDS for field in _FIELDS[part]}
    taken = {field: value for field, value in found.items() if field in wanted}
    given = options.model_dump(exclude_unset=True, exclude_none=True)
    if (names := options.feature_names) and names != tuple(found.get("feature_names", names)):
        raise InputError(
            "columns_differ",
            f"{quoted(files[0].name)} does not list the features as `feature_names` does.",
            "Leave `feature_names` out, and put the features in the model's order in that file.",
        )
    default = {"input_range": "none"} if "feature_names" in taken else {}
    return ModelOptions(**default | taken | given)


def _names_and_values(
    files: Sequence[NamedFile], options: DatasetOptions
) -> tuple[tuple[str, ...] | None, NDArray[Any]]:
    """Where no column is plainly the labels, all are features. The model checks their number."""
    try:
        data = read_dataset(files, options)
    except InputError as error:
        if error.code != "unclear_label_column" or suffix(files[0].name) not in _TABLES:
            raise
        table = read_table(files[0].path.read_bytes(), files[0].name, header=options.header)
        if files[1:] or not table.has_header or len(table.columns) > MAX_FEATURE_NAMES:
            raise
        return unlabelled_features(table, options)
    return data.info.feature_names, data.x


def _of_dataset(names: tuple[str, ...] | None, x: NDArray[Any], take: Collection[Part]) -> Options:
    found: Options = {"feature_names": names} if names else {}
    if set(take) == {"names"}:
        return found
    is_pixels = x.dtype == np.uint8
    moments = Moments.of(part / np.float32(255) if is_pixels else part for part in blocks(x))
    mean, std = moments.normalisation()
    ends = np.stack([moments.low.ravel(), moments.high.ravel()], 1)
    if moments.is_of_images or is_pixels:
        ends = np.array([0, 1] if is_pixels else [ends.min(), ends.max()])
    # A constant feature is divided by 1, as scikit-learn's scaler divides it.
    std = np.where(std > 0, std, 1)
    return found | {"mean": _short(mean), "std": _short(std), "input_range": _short(ends)}


def _short(values: NDArray[Any]) -> list[float]:
    """The fewest digits that give the same float32 numbers, which are what a model computes in."""
    return [float(str(value)) for value in values.astype(np.float32).ravel()]


def _feature_file(file: NamedFile, label: str | None) -> Cells | None:
    """The cells of a table whose headings are all a feature file's. None for any other file."""
    if file.path.stat().st_size > limits.TABLE_BYTES.most:
        return None
    try:
        table = read_table(file.path.read_bytes(), file.name, known=_HEADINGS)
    except InputError as error:
        if error.code == "no_data":
            raise
        return None  # Whatever else is wrong with it, the reader of data sets says.
    if not table.has_header:
        return None
    if (listing := next(_listings(table), None)) is not None:
        return listing
    # Read as data, a misspelt feature file would give its own headings as the features' names.
    others = [c.name for c in table.columns if c.key not in ("", *_HEADINGS, *_IDLE_HEADINGS)]
    has_labels = any(c.key in LABEL_NAMES or c.name == label for c in table.columns)
    if 2 * len(others) <= len(table.columns) and not has_labels:
        fault = f"has the unknown heading {listed(others)}" if others else "repeats a heading"
        raise InputError("bad_features", f"The feature file {quoted(file.name)} {fault}.", _LAYOUT)
    return None


def _listings(table: Table) -> Iterator[Cells]:
    """The table with a row for each feature, or with a column for each, where either fits."""
    first, *rest = columns = [column for column in table.columns if not column.empty]
    # pandas writes the features' names under no heading.
    down = {column: column.key or ("name" if column == first else "") for column in columns}
    if "name" in map(_HEADINGS.get, down.values()):
        # Beside the names, a column with no number holds units or remarks.
        down = {c: key for c, key in down.items() if key in _HEADINGS or _has_a_number(table, c)}
    if _are_headings(list(down.values())):
        rows = list(table.rows())
        lines = [[(row.line, row.cells[column.index]) for row in rows] for column in down]
        yield _by_heading(list(down.values()), lines)
    elif table.count <= len(_HEADINGS):
        rows = list(table.rows())
        if _are_headings(across := ["name", *(column_key(row.cells[first.index]) for row in rows)]):
            names = [(table.first_line - 1, column.name) for column in rest]
            lines = [[(row.line, row.cells[column.index]) for column in rest] for row in rows]
            yield _by_heading(across, [names, *lines])


def _has_a_number(table: Table, column: Column) -> bool:
    return any(is_number(row.cells[column.index]) for row in table.rows())


def _are_headings(keys: Sequence[str]) -> bool:
    known = [_HEADINGS[key] for key in keys if key in _HEADINGS]
    is_all_known = all(key in _HEADINGS or key in _IDLE_HEADINGS for key in keys)
    return is_all_known and 0 < len(known) == len(set(known))


def _by_heading(keys: Sequence[str], lines: Sequence[list[tuple[int, str]]]) -> Cells:
    return {_HEADINGS[k]: cells for k, cells in zip(keys, lines, strict=True) if k in _HEADINGS}


def _of_file(file: str, cells: Cells) -> Options:
    names = [name for _, name in cells.get("name", ())]
    # A summary of a whole table describes its labels too. `y` may well be a feature.
    labels = {at for at, name in enumerate(names) if column_key(name) in set(LABEL_NAMES) - {"y"}}
    cells = {key: [c for at, c in enumerate(row) if at not in labels] for key, row in cells.items()}
    names = [printable(name, 100) for _, name in cells.pop("name", ())]
    numbers = _numbers(file, cells)
    found: Options = {key: numbers[key] for key in ("mean", "std") if key in numbers}
    if names[1:] and column_key(names[-1]) in ("total", "sum") and _ends_in_sums(numbers):
        cause = f"The last row of {quoted(file)} adds up the others, so it seems to be no feature."
        raise InputError("bad_features", cause, "Remove it.")
    if "std" in found:
        found["std"] = [each or 1.0 for each in found["std"]]
    if ("low" in numbers) != ("high" in numbers):
        raise InputError("bad_features", f"{quoted(file)} has only one end of a range.", _LAYOUT)
    if "low" in numbers:
        pairs = zip(numbers["low"], numbers["high"], strict=True)
        found["input_range"] = [end for pair in pairs for end in pair]
    # pandas numbers the rows that have no names.
    are_names = names != [str(at) for at in range(len(names))]
    if are_names and len(names) <= MAX_FEATURE_NAMES:
        found["feature_names"] = names
    return found


def _ends_in_sums(numbers: dict[str, list[float]]) -> bool:
    """A feature may be a total too, but standard deviations and extremes do not add up."""
    are_sums = (np.isclose(row[-1], sum(row[:-1])) for row in numbers.values())
    return bool(numbers.keys() - {"mean"}) and all(are_sums)


def _numbers(file: str, cells: Cells) -> dict[str, list[float]]:
    """All under one decimal mark: the only one that fits, or a point where both do."""
    read = {key: [readings(cell) for _, cell in row] for key, row in cells.items()}
    marks: list[Mark] = [
        mark
        for mark in get_args(Mark)
        if all(mark in each for row in read.values() for each in row)
    ]
    for key, row in cells.items():
        for (line, cell), found in zip(row, read[key], strict=True):
            place = f"Line {line} of {quoted(file)} has {quoted(cell) if cell else 'nothing'}"
            if not found:
                raise InputError("not_a_number", f"{place} as a `{key}`.", "Write a number there.")
            if len(marks) == 2 and "," in cell:
                cause = f"{place}, where the comma could be for decimals or for thousands."
                raise InputError("ambiguous_number", cause, "Write decimals with a point.")
    if not marks:
        cause = f"{quoted(file)} has both decimal points and decimal commas."
        raise InputError("not_a_number", cause, "Use one decimal mark throughout.")
    return {key: [each[marks[0]] for each in row] for key, row in read.items()}
