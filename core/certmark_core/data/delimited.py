"""Delimited text as rows of cells: the encoding, the separator and the line numbers."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from certmark_core.data import limits
from certmark_core.data.messages import printable, quoted
from certmark_core.schemas.errors import InputError

# A tie goes to the earlier one, since `1,5;2,5` has decimal commas.
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}

_SAMPLE_ROWS = 100
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_SEP_LINE = re.compile(r'"?sep=([\t;|, ])"?[\t;|, ]*(?:\r\n|\r|\n)', re.IGNORECASE)
_SAVE_AS_UTF8 = "Save it as UTF-8, which a spreadsheet calls “CSV UTF-8”."


class Row(NamedTuple):
    """`line` is where the row starts in the file, counting from 1."""

    line: int
    cells: list[str]


@dataclass(frozen=True)
class Delimited:
    """Only the text is kept: as separate strings, its cells would be ten times the size."""

    name: str
    text: str
    separator: str = ","
    start: int = 0

    def place(self, line: int) -> str:
        return f"Line {line} of {quoted(self.name)}"

    def rows(self) -> Iterator[Row]:
        """The rows that are not empty, with the space around each cell removed."""
        skipped = 1 if self.start else 0
        line, row_start, position = skipped + 1, self.start, self.start

        def lines() -> Iterator[str]:
            nonlocal position
            for match in _LINE.finditer(self.text, self.start):
                position = match.end()
                if position - row_start > limits.ROW_LENGTH.most:
                    raise limits.ROW_LENGTH.refusal(self.place(line))
                yield match.group()

        reader = csv.reader(lines(), delimiter=self.separator, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                if len(cells) > limits.COLUMNS.most:
                    raise limits.COLUMNS.refusal(self.place(line))
                cells = list(map(str.strip, cells))
                if any(cells):
                    yield Row(line, cells)
                line, row_start = skipped + reader.line_num + 1, position
        except csv.Error as error:
            raise InputError(
                "bad_quotes",
                f"{self.place(line)} cannot be split into cells: {printable(str(error))}.",
                "Close each quotation mark right before the next separator.",
            ) from error


def read_delimited(data: bytes, name: str) -> Delimited:
    limits.TABLE_BYTES.require(len(data), quoted(name))
    limits.ROWS.require(data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n"), quoted(name))
    try:
        source = Delimited(name, data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"Line {line} of {quoted(name)} is not UTF-8 text."
        raise InputError("not_utf8", cause, _SAVE_AS_UTF8) from error
    if (nul := data.find(b"\0")) >= 0:
        place = source.place(data.count(b"\n", 0, nul) + 1)
        cause = f"{place} holds a NUL character, as UTF-16 text and binary files do."
        raise InputError("not_utf8", cause, _SAVE_AS_UTF8)
    if declared := _SEP_LINE.match(source.text):
        return replace(source, separator=declared[1], start=declared.end())
    fits = {mark: _fit(replace(source, separator=mark)) for mark in SEPARATORS if mark != " "}
    if not any(fits.values()):
        fits = {",": 0, " ": _fit(replace(source, separator=" "))}
    return replace(source, separator=max(fits, key=fits.__getitem__))


def _fit(source: Delimited) -> int:
    """How many of the first rows this separator splits into one same number of cells."""
    widths = []
    try:
        for row in islice(source.rows(), _SAMPLE_ROWS):
            widths.append(len(row.cells))
    except InputError as error:
        # Quotes look wrong under the wrong separator. Under the right one they are met again.
        if error.code != "bad_quotes":
            raise
    split = Counter(width for width in widths if width > 1)
    # A lone comma in a title does not split the rows below it.
    return max(split.values()) if split and max(widths[-2:]) > 1 else 0
