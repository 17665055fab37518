"""A data set from a table: one row for each input, with its features and its label."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark_core.data import limits
from certmark_core.data.class_numbers import column_labels
from certmark_core.data.dataset import Dataset
from certmark_core.data.members import IMAGE_SUFFIXES, Member, suffix
from certmark_core.data.messages import Report, listed, printable, quoted, require_only, shape_text
from certmark_core.data.numbers import Mark, is_number, readings
from certmark_core.data.table import LABEL_NAMES, Column, Row, Table, read_table
from certmark_core.data.texts import TEXT_NAMES, read_text_table
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.models import MAX_FEATURE_NAMES

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_DIGIT = re.compile(r"\d")
_PLAIN = {"point": re.compile(r"[0-9eE.+-]*"), "comma": re.compile(r"[0-9eE,+-]*")}


def read_features(member: Member, options: DatasetOptions, report: Report) -> Dataset:
    require_only(options, set(DatasetOptions.model_fields) - {"resize"}, "a table of features")
    known = [*LABEL_NAMES, *TEXT_NAMES, *filter(None, (options.label_column, options.text_column))]
    table = read_table(
        member.read(limits.TABLE_BYTES), member.name, known=known, header=options.header
    )
    report.repairs += table.repairs
    if (texts := read_text_table(table, options, report)) is not None:
        return texts
    label, features = _choose_columns(table, options, report)
    mark = options.decimal or _decimal_mark(table, features)
    if mark == "comma":
        report.repair("decimal_comma", "Read commas in numbers as decimal marks.")

    x = np.empty((table.count, len(features)), np.float32)
    lines, cells = [], []
    for number, row in enumerate(table.rows()):
        x[number] = _row_values(table, row, features, mark, chosen=options.decimal is not None)
        lines.append(row.line)
        cells.append(row.cells[label.index])
    labels = column_labels(table, lines, cells, options.header, report, mark)
    names = tuple(printable(column.name, 100) for column in features[: MAX_FEATURE_NAMES + 1])
    keep_names = table.has_header and len(names) <= MAX_FEATURE_NAMES
    if table.has_header and (options.image_shape or not keep_names):
        why = "are read as images" if keep_names else f"number over {MAX_FEATURE_NAMES:,}"
        message = f"The table's features {why}, so they are taken in their order and not by name."
        report.warn("names_dropped", message)
    stored = _as_pixels(table, x, lines, features) if options.pixels else x
    if options.image_shape:
        return Dataset.of("csv", _as_images(stored, options.image_shape), labels, report)
    return Dataset.of("csv", stored, labels, report, names if keep_names else None)


def unlabelled_features(
    table: Table, options: DatasetOptions
) -> tuple[tuple[str, ...], NDArray[np.float32]]:
    """The names and the values of a table that has a header, and no labels."""
    ignored = {table.find_column(name, "ignore_columns") for name in options.ignore_columns or ()}
    columns = [c for c in table.columns if not (c in ignored or c.empty or table.is_index(c))]
    columns = _without_words(table, columns, Report())
    mark, chosen = options.decimal or _decimal_mark(table, columns), options.decimal is not None
    x = [_row_values(table, row, columns, mark, chosen=chosen) for row in table.rows()]
    return tuple(printable(column.name, 100) for column in columns), np.array(x, np.float32)


def _as_pixels(
    table: Table, x: NDArray[np.float32], lines: Sequence[int], features: Sequence[Column]
) -> NDArray[np.uint8]:
    pixels = x.clip(0, 255).astype(np.uint8)
    if (is_other := pixels != x).any():
        row, column = divmod(int(is_other.argmax()), x.shape[1])
        raise InputError(
            "not_a_pixel",
            f"{table.source.place(lines[row])} has {x[row, column]:g} in "
            f"{features[column].label}, where a whole number from 0 to 255 belongs.",
            "Leave `pixels` out if the values are already as the model takes them.",
        )
    return pixels


def _as_images(x: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    if math.prod(shape) != x.shape[1]:
        raise InputError(
            "shape_mismatch",
            f"An image of {shape_text(shape)} has {math.prod(shape):,} values, and each row of the "
            f"table has {x.shape[1]:,} beside its label.",
            "Correct `image_shape`, or name any other columns in `ignore_columns`.",
        )
    return x.reshape(len(x), *shape)


def _choose_columns(
    table: Table, options: DatasetOptions, report: Report
) -> tuple[Column, list[Column]]:
    """The column of labels, and those of features."""
    ignored = {table.find_column(name, "ignore_columns") for name in options.ignore_columns or ()}
    columns = [column for column in table.columns if column not in ignored]
    if options.label_column:
        label = table.find_column(options.label_column, "label_column")
    else:
        ends = [column for column in columns if not column.empty and not table.is_index(column)]
        label = table.named_label_column(columns) or _label_at_an_end(table, ends, report)
    columns = [column for column in columns if column != label]
    empty = {column for column in columns if column.empty}
    indexes = {column for column in columns if table.is_index(column)} - empty
    if not table.has_header and len(columns) > 1 and _counts_rows(table, columns[0]):
        indexes.add(columns[0])
    report.skipped("empty_columns", "empty columns", [c.title for c in columns if c in empty])
    report.skipped("index_column", "index columns", [c.title for c in columns if c in indexes])
    features = [column for column in columns if column not in empty and column not in indexes]
    if table.has_header:
        features = _without_words(table, features, report)
    if not features:
        raise InputError(
            "no_data",
            f"{quoted(table.source.name)} has labels but no column of features.",
            "Add the features, or upload the images that it labels together with it.",
        )
    return label, features


def _without_words(table: Table, columns: list[Column], report: Report) -> list[Column]:
    """Leave out columns with no digit, such as remarks. Any other may hold a mistyped number."""
    words = set(columns)
    for row in table.rows():
        words = {column for column in words if not _DIGIT.search(row.cells[column.index])}
        if not words:
            return columns
    names = listed(column.title for column in columns if column in words)
    report.warn(
        "text_columns",
        f"Ignored columns that hold only words: {names}. If the model takes one as a feature, "
        "write it as the numbers that the model was trained on.",
    )
    return [column for column in columns if column not in words]


def _label_at_an_end(table: Table, columns: Sequence[Column], report: Report) -> Column:
    """The first column or the last, if only one of them can be labels.

    Under a header, a column of whole numbers is not enough: it may be a feature that counts
    something, in a table that has no labels.
    """
    ends = list(dict.fromkeys([*columns[:1], *columns[-1:]]))
    seen: dict[Column, set[str]] = {column: set() for column in ends}
    for row in table.rows():
        for column, cells in seen.items():
            cells.add(row.cells[column.index])
    named = [column for column in ends if not any(map(is_number, seen[column]))]
    # One stray value must not hand the choice to the other end.
    whole = [
        column
        for column in ends
        if column not in named
        and all(
            min(readings(cell).values(), key=abs, default=0.0).is_integer() for cell in seen[column]
        )
    ]
    # Words that repeat are no ids, and they cannot be features.
    found = [column for column in named if len(seen[column]) < table.count] or [*named, *whole]
    if len(found) != 1 or (table.has_header and found == whole):
        raise table.unclear_labels(ends)
    report.repair("label_column", f"Read {found[0].label} as the labels.")
    return found[0]


def _counts_rows(table: Table, column: Column) -> bool:
    """Whether it is the first column, and numbers the rows from 0 or from 1."""
    return (
        column == table.columns[0]
        and table.count > 2
        and any(
            all(row.cells[column.index] == str(n) for n, row in enumerate(table.rows(), start))
            for start in (0, 1)
        )
    )


def _decimal_mark(table: Table, features: Sequence[Column]) -> Mark:
    """The mark of the first number that can be read in only one way."""
    text = table.source.text
    if table.source.separator == "," and '"' not in text:
        return "point"
    doubt = None
    for row in table.rows():
        joined = "".join(row.cells)
        if "." not in joined and "," not in joined:
            continue
        for column in features:
            found = readings(row.cells[column.index])
            if len(found) == 1:
                return next(iter(found))
            if doubt is None and len(set(found.values())) == 2:
                doubt = row, column
    # Where a point marks thousands, spreadsheets separate cells with semicolons or tabs.
    if doubt and table.source.separator not in ", ":
        raise _ambiguous(table, *doubt)
    return "point"


def _row_values(
    table: Table, row: Row, features: Sequence[Column], mark: Mark, *, chosen: bool
) -> NDArray[np.float64]:
    """`chosen` says that the user gave `mark`. Only then is `1,234` ever read as thousands."""
    cells = [row.cells[column.index] for column in features]
    if _PLAIN[mark].fullmatch("".join(cells)):
        plain = cells if mark == "point" else [cell.replace(",", ".") for cell in cells]
        with suppress(ValueError):
            values = np.array(plain, np.float64)
            if np.abs(values).max() <= _FLOAT32_MAX:
                return values
    values = np.empty(len(cells))
    for number, (column, cell) in enumerate(zip(features, cells, strict=True)):
        found = readings(cell)
        if mark not in found or abs(found[mark]) > _FLOAT32_MAX:
            raise _not_a_number(table, row, column, mark)
        if not chosen and abs(found[mark]) > min(map(abs, found.values())):
            raise _ambiguous(table, row, column)
        values[number] = found[mark]
    return values


def _holding(table: Table, row: Row, column: Column) -> str:
    cell = quoted(row.cells[column.index]) if row.cells[column.index] else "nothing"
    return f"{table.source.place(row.line)} has {cell} in {column.label}"


def _ambiguous(table: Table, row: Row, column: Column) -> InputError:
    return InputError(
        "ambiguous_number",
        f"{_holding(table, row, column)}, where the mark could be for decimals or for thousands.",
        "Set `decimal` to `point` or `comma`, whichever marks the decimals.",
    )


def _not_a_number(table: Table, row: Row, column: Column, mark: Mark) -> InputError:
    cell, holding = row.cells[column.index], _holding(table, row, column)
    if is_number(cell) and mark not in readings(cell):
        cause = f"{holding}, but the table's decimal mark is a {mark}."
        return InputError("not_a_number", cause, "Use one decimal mark throughout.")
    remedy = (
        "Upload the images together with this table."
        if suffix(cell) in IMAGE_SUFFIXES
        else "Write a plain number there or remove the row. If the column is not a feature, name "
        "it in `ignore_columns`."
    )
    return InputError("not_a_number", f"{holding}, where a finite float32 number belongs.", remedy)
