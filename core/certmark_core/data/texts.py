"""Labelled texts, from a table or from JSON Lines. Each job uses its own model's tokenizer."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark_core.data import limits
from certmark_core.data.class_numbers import Place, labels_from_text
from certmark_core.data.dataset import Dataset
from certmark_core.data.members import IMAGE_SUFFIXES, Member, suffix
from certmark_core.data.messages import Report, listed, printable, quoted, require_only
from certmark_core.data.numbers import is_number
from certmark_core.data.table import LABEL_NAMES, Table, column_key, decoded
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import InputError

TEXT_NAMES = ("text", "texts", "sentence", "review", "content", "message", "comment", "tweet")
JSON_SUFFIXES = ("jsonl", "ndjson", "json")

_LABEL_NAMES = (*LABEL_NAMES, "sentiment", "category", "intent", "polarity", "topic")
_ID = re.compile(r"([_ -](?i:id)|I[dD])$")
_OPTIONS = {"split", "text_column", "label_column", "ignore_columns"}


@dataclass(frozen=True)
class _Column:
    name: str
    cells: Sequence[str]

    @property
    def holds_words(self) -> bool:
        words = sum(not (is_number(c) or suffix(c) in IMAGE_SUFFIXES) for c in self.cells if c)
        return 2 * words > len(self.cells)

    @property
    def holds_numbers(self) -> bool:
        return 2 * sum(map(is_number, self.cells)) > len(self.cells)

    @property
    def is_named_text(self) -> bool:
        return column_key(self.name) in TEXT_NAMES

    @property
    def repeats(self) -> bool:
        return 2 * len(set(self.cells)) <= len(self.cells)


def read_text_table(table: Table, options: DatasetOptions, report: Report) -> Dataset | None:
    """None for a table of features: one that has a column of numbers beside its labels."""
    ignored = {table.find_column(name, "ignore_columns") for name in options.ignore_columns or ()}
    kept = [c for c in table.columns if not (c in ignored or c.empty or table.is_index(c))]
    if any(column.key in TEXT_NAMES for column in kept):
        kept = [column for column in kept if not _ID.search(column.name)]
    first = next(table.rows()).cells
    if not options.text_column and sum(is_number(first[c.index]) for c in kept) > 1:
        return None
    rows = list(table.rows())
    columns = {c: _Column(c.title, [row.cells[c.index] for row in rows]) for c in table.columns}
    text, label = (
        columns[table.find_column(name, option)] if (name := getattr(options, option)) else None
        for option in ("text_column", "label_column")
    )
    offered = [columns[column] for column in kept]
    label = label or _labels_among([each for each in offered if each is not text])
    others = [each for each in offered if each is not label]
    # Words that recur throughout are categories.
    texts = [c for c in others if c.holds_words and (c.is_named_text or not c.repeats)]
    if not (text or (texts and not any(each.holds_numbers for each in others))):
        return None
    require_only(options, {*_OPTIONS, "header"}, "a table of texts")
    return _dataset("csv", offered, text, label, lambda n: table.source.place(rows[n].line), report)


def read_json_lines(member: Member, options: DatasetOptions, report: Report) -> Dataset:
    require_only(options, _OPTIONS, "JSON Lines")
    places, records = zip(*_records(member), strict=True)
    names = list(dict.fromkeys(name for record in records for name in record))
    limits.TEXT_COLUMNS.require(len(names), quoted(member.name))
    columns = [_Column(name, [_cell(record.get(name)) for record in records]) for name in names]

    def named(option: str, wanted: str) -> _Column:
        found = [each for each in columns if column_key(each.name) == column_key(wanted)]
        if len(found) != 1:
            cause = f"`{option}` has {quoted(wanted)}, which is not one key of the records."
            raise InputError("unknown_column", cause, f"Choose among {listed(names)}.")
        return found[0]

    ignored = [named("ignore_columns", name) for name in options.ignore_columns or ()]
    text = named("text_column", options.text_column) if options.text_column else None
    label = named("label_column", options.label_column) if options.label_column else None
    offered = [each for each in columns if each not in ignored]
    label = label or _labels_among([each for each in offered if each is not text])
    return _dataset("jsonl", offered, text, label, places.__getitem__, report)


def _records(member: Member) -> list[tuple[str, dict[str, Any]]]:
    """Each record, with where it stands. A JSON array of records is taken too."""
    text, name = decoded(member.read(limits.TABLE_BYTES), member.name), quoted(member.name)
    is_array = text.lstrip().startswith("[")
    lines = [text] if is_array else text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    found: list[tuple[str, Any]] = []
    remedy = 'Write one record to a line, such as {"text": "a fine film", "label": 1}.'
    for number, line in enumerate(lines, 1):
        try:
            found += [(f"Line {number} of {name}", json.loads(line))] if line.strip() else []
        except (ValueError, RecursionError) as error:
            at = getattr(error, "lineno", 1) if is_array else number
            reason = printable(getattr(error, "msg", "too long or too deep"))
            cause = f"Line {at} of {name} is not JSON: {reason}."
            raise InputError("bad_json", cause, remedy) from error
    if is_array:
        found = [(f"Record {n} of {name}", each) for n, each in enumerate(found[0][1], 1)]
    limits.ROWS.require(len(found), name)
    if not found:
        raise InputError("no_data", f"{name} has no records.", remedy)
    if odd := next((place for place, each in found if not isinstance(each, dict)), None):
        raise InputError("bad_json", f"{odd} is not a record with named fields.", remedy)
    if len(found) == 1 and all(isinstance(each, dict | list) for each in found[0][1].values()):
        cause = f"{name} holds whole columns, and not a record for each row."
        raise InputError("bad_json", cause, 'Save it with `orient="records"` and `lines=True`.')
    return found


def _cell(value: object) -> str:
    """A list or a record in a field is neither a text nor a label."""
    return str(value).strip() if isinstance(value, str | int | float) else ""


def _labels_among(columns: Sequence[_Column]) -> _Column | None:
    """By name, or else the only column whose values recur, or the only one of numbers."""
    for names in (LABEL_NAMES, _LABEL_NAMES):
        if named := [each for each in columns if column_key(each.name) in names]:
            return named[0] if len(named) == 1 else None
    found = [each for each in columns if each.repeats]
    found = found if len(found) == 1 else [each for each in columns if not each.holds_words]
    return found[0] if len(found) == 1 and len(columns) <= 2 else None


def _dataset(
    format: str,
    columns: Sequence[_Column],
    text: _Column | None,
    label: _Column | None,
    place: Place,
    report: Report,
) -> Dataset:
    names = listed(each.name for each in columns)
    if label is None:
        cause = f"It is not clear which of {names} holds the labels."
        raise InputError("unclear_label_column", cause, "Set `label_column` to it.")
    words = [each for each in columns if each is not label and each.holds_words]
    found = [text] if text else [c for c in words if c.is_named_text] or words
    if len(found) != 1 or found[0] is label:
        raise InputError(
            "unclear_text_column",
            f"It is not clear which of {names} holds the texts.",
            "Set `text_column` to it. Each input is one text, so pairs cannot be read.",
        )
    unused = [each.name for each in columns if each is not label and each is not found[0]]
    report.skipped("ignored_columns", "columns that are neither the texts nor the labels", unused)
    labels = labels_from_text(label.cells, place, report)
    return Dataset.of(format, stored_texts(found[0].cells, place), labels, report)


def stored_texts(texts: Sequence[str], place: Place) -> NDArray[np.bytes_]:
    """As UTF-8. Each row takes the room of the longest."""
    encoded = []
    for row, text in enumerate(texts):
        encoded.append(text.encode(errors="replace"))
        if not text or "\0" in text or encoded[-1].decode() != text:
            cause = f"{place(row)} has no text, or has a NUL or half of a character in it."
            raise InputError("bad_text", cause, "Mend the row, or remove it.")
        limits.TEXT_BYTES.require(len(encoded[-1]), place(row))
    limits.DATA_BYTES.require(len(encoded) * max(map(len, encoded)), "The data set")
    return np.array(encoded, np.bytes_)
