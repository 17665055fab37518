"""Read a table as people and spreadsheets save it: find its separator, header and columns.

The client reads a suspect's answers with this, so it must not import torch, NumPy or Pillow.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from certmark_core.data import limits
from certmark_core.data.members import IMAGE_SUFFIXES, suffix
from certmark_core.data.messages import Report, listed, printable, quoted
from certmark_core.data.numbers import is_number
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError

LABEL_NAMES = ("label", "labels", "target", "class", "classid", "classlabel", "labelid", "y")

# A tie goes to the earlier one, since `1,5;2,5` has decimal commas.
_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}

_SAMPLE_ROWS = 100
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_SEP_LINE = re.compile(r'"?sep=([\t;|, ])"?[\t;|, ]*(?:\r\n|\r|\n)', re.IGNORECASE)
_HEAD_ROWS = 30
_INDEX_NAME = re.compile(r"id|idx|index|#|unnamed:\d+")
_SAVE_AS_UTF8 = "Save it as UTF-8, which a spreadsheet calls “CSV UTF-8”."


class Row(NamedTuple):
    """`line` is where the row starts in the file, counting from 1."""

    line: int
    cells: list[str]


@dataclass(frozen=True)
class Delimited:
    """Text that is split anew on each pass, since its cells would take ten times the memory.

    `start` is the offset past a `sep=` line. Unless it `has_quoting`, a quote is plain text.
    """

    name: str
    text: str
    separator: str = ","
    start: int = 0
    has_quoting: bool = True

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

        reader = csv.reader(
            lines(),
            delimiter=self.separator,
            skipinitialspace=True,
            strict=True,
            quoting=csv.QUOTE_MINIMAL if self.has_quoting else csv.QUOTE_NONE,
        )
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


@dataclass(frozen=True)
class Column:
    """`index` is its place in `Row.cells`. `name` is empty where the header gives none."""

    index: int
    name: str
    empty: bool

    @property
    def key(self) -> str:
        return column_key(self.name)

    @property
    def title(self) -> str:
        """Its name, or else its number from 1, as an option gives it."""
        return self.name or str(self.index + 1)

    @property
    def label(self) -> str:
        """The column, for a message."""
        return f"column {quoted(self.name)}" if self.name else f"column {self.index + 1}"


@dataclass(frozen=True)
class Table:
    """`columns` leaves out those with neither a name nor a value. There is at least one row."""

    source: Delimited
    columns: tuple[Column, ...]
    has_header: bool
    first_line: int
    count: int
    repairs: tuple[Notice, ...]

    def rows(self) -> Iterator[Row]:
        """The rows below the header. Each has a cell, perhaps empty, for every column."""
        return (row for row in self.source.rows() if row.line >= self.first_line)

    def find_column(self, wanted: str, option: str) -> Column:
        """The column that an option means. A name in the header comes before a number."""
        ends = {"first": self.columns[:1], "last": self.columns[-1:]}
        found = (
            [column for column in self.columns if column.name == wanted]
            or [
                column for column in self.columns if column.key and column.key == column_key(wanted)
            ]
            or [column for column in self.columns if str(column.index + 1) == wanted]
            or ends.get(wanted.lower(), ())
        )
        if len(found) != 1:
            raise InputError(
                "unknown_column",
                f"`{option}` has {quoted(wanted)}, which is not one column of "
                f"{quoted(self.source.name)}.",
                f"Choose among {listed(column.title for column in self.columns)}.",
            )
        return found[0]

    def named_label_column(self, columns: Sequence[Column]) -> Column | None:
        """The one of `columns` whose name says that it holds the labels."""
        found = [column for column in columns if column.key in LABEL_NAMES]
        # Beside a clearer name, or beside `x`, `y` is a coordinate.
        if len(found) > 1 or (len(columns) > 2 and any(column.key == "x" for column in columns)):
            found = [column for column in found if column.key != "y"]
        if len(found) > 1:
            raise self.unclear_labels(found)
        return found[0] if found else None

    def is_index(self, column: Column) -> bool:
        """Whether the header marks it as row numbers or ids. pandas leaves the index unnamed."""
        unnamed_first = self.has_header and not column.name and column == self.columns[0]
        return unnamed_first or bool(_INDEX_NAME.fullmatch(column.key))

    def unclear_labels(self, candidates: Sequence[Column]) -> InputError:
        row = next(self.rows())
        examples = " and ".join(
            f"{quoted(row.cells[c.index])} in {c.label}" for c in candidates[:2]
        )
        return InputError(
            "unclear_label_column",
            f"It is not clear which column holds the labels. {self.source.place(row.line)} has "
            f"{examples or 'nothing that could be one'}.",
            "Set `label_column` to its name, its number from 1, `first` or `last`.",
        )


def column_key(name: str) -> str:
    """`Class ID`, `class_id` and `class-id` are the same name: `classid`."""
    return re.sub(r"[\s_-]+", "", name.casefold())


def read_table(
    data: bytes, name: str, *, known: Collection[str] = (), header: bool | None = None
) -> Table:
    """Read UTF-8 delimited text, which the user calls `name`.

    `known` are column names that mark a row as the header. Failing those, the header is the last
    row of words above the first row with a number or an image's name. `header` overrides both.
    """
    source = _read_delimited(data, name)
    head = list(islice(source.rows(), _HEAD_ROWS))
    if not head:
        raise _no_rows(name)
    start, has_header = _find_start(source, head, {column_key(word) for word in known}, header)
    report = Report()
    if source.separator != ",":
        report.repair("separator", f"Read cells as separated by {_SEPARATORS[source.separator]}.")
    titles = [next(filter(None, row.cells)) for row in head[:start]]
    report.skipped("title_rows", "the lines above the table", titles)
    if not has_header and header is None:
        report.repair("no_header", f"Found no header, so line {head[start].line} is data.")
    names = list(head[start].cells) if has_header else []
    # `np.savetxt` starts its header with `# `.
    if names[:1] == ["#"] and source.separator == " ":
        del names[0]
    elif names:
        names[0] = names[0].removeprefix("# ")
    first_line = head[start].line + has_header
    columns, count = _survey(source, names, first_line)
    if len(columns) <= columns[-1].index:
        report.repair("empty_columns", "Ignored columns that have neither a name nor values.")
    return Table(source, columns, has_header, first_line, count, tuple(report.repairs))


def decoded(data: bytes, name: str) -> str:
    """The text of a UTF-8 file, which the user calls `name`."""
    limits.TABLE_BYTES.require(len(data), quoted(name))
    limits.ROWS.require(data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n"), quoted(name))
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"Line {line} of {quoted(name)} is not UTF-8 text."
        raise InputError("not_utf8", cause, _SAVE_AS_UTF8) from error
    if (nul := data.find(b"\0")) >= 0:
        place = Delimited(name, text).place(data.count(b"\n", 0, nul) + 1)
        cause = f"{place} holds a NUL character, as UTF-16 text and binary files do."
        raise InputError("not_utf8", cause, _SAVE_AS_UTF8)
    return text


def _read_delimited(data: bytes, name: str) -> Delimited:
    source = Delimited(name, decoded(data, name))
    if declared := _SEP_LINE.match(source.text):
        return replace(source, separator=declared[1], start=declared.end())
    if _is_unquoted(tabbed := replace(source, separator="\t")):
        return replace(tabbed, has_quoting=False)
    fits = {mark: _fit(replace(source, separator=mark)) for mark in _SEPARATORS if mark != " "}
    if not any(fits.values()):
        fits = {",": 0, " ": _fit(replace(source, separator=" "))}
    return replace(source, separator=max(fits, key=fits.__getitem__))


def _is_unquoted(tabbed: Delimited) -> bool:
    """Tab-separated texts are often saved with no quoting, and then each line is one whole row."""
    if '"' not in tabbed.text or "\t" not in tabbed.text:
        return False
    lines = (match.group() for match in _LINE.finditer(tabbed.text))
    widths = Counter(line.count("\t") for line in lines if line.strip())
    try:
        return len(widths) == 1 and sum(1 for _ in tabbed.rows()) != widths.total()
    except InputError as error:
        return error.code == "bad_quotes"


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


def _find_start(
    source: Delimited, head: Sequence[Row], known: set[str], header: bool | None
) -> tuple[int, bool]:
    """Which of the first rows begins the table, and whether it is a header."""
    filled = [[cell for cell in row.cells if cell] for row in head]
    values = [[cell for cell in cells if _is_value(cell)] for cells in filled]
    width = Counter(map(len, reversed(filled))).most_common(1)[0][0]
    # A title, or a pair such as `Rows,150`, is narrower than the table and starts with a word.
    narrow = [len(cells) < min(width, 3) and not _is_value(cells[0]) for cells in filled]
    # With no header to follow, `id,` among two columns is a row that lacks its value.
    titles = [
        narrow[n] and not values[n] and (width > 2 or len(row.cells) < width)
        for n, row in enumerate(head)
    ]
    first = titles.index(False)
    if header is False:
        return first, False

    named = []
    for n, cells in enumerate(filled):
        hits = sum(column_key(cell.removeprefix("# ")) in known for cell in cells)
        if hits and (not values[n] or _count_up(values[n])):
            named.append((-hits, -len(cells), n))
        elif _is_value(cells[0]) or len(values[n]) > 1:
            break
    if named:
        return min(named)[2], True
    if header:
        return narrow.index(False), True

    data = next((n for n in range(len(head)) if values[n] and not narrow[n]), None)
    # A header may have group names above it. More full rows of words than that are data.
    few_above = data and not narrow[data - 1] and narrow[:data].count(False) <= 2
    if data and few_above and not _recurs(head[data - 1], head[data:]):
        return data - 1, True
    if len(filled[first]) > 2 and _count_up(filled[first], starts=(0,)):
        raise InputError(
            "unclear_header",
            f"{source.place(head[first].line)} counts 0, 1, 2…, so it could be a header or data.",
            "Set `header` to true or false.",
        )
    return first, False


def _recurs(top: Row, below: Sequence[Row]) -> bool:
    """Whether a word in `top` comes again in its column, as a label does and a heading does not."""
    return any(a and a == b for row in below for a, b in zip(top.cells, row.cells, strict=False))


def _is_value(cell: str) -> bool:
    return is_number(cell) or suffix(cell) in IMAGE_SUFFIXES


def _count_up(cells: list[str], starts: Collection[int] = (0, 1)) -> bool:
    """Whether they are the numbers that pandas gives to columns with no names."""
    return len(cells) > 1 and any(
        all(cell == str(number) for number, cell in enumerate(cells, start)) for start in starts
    )


def _survey(source: Delimited, names: list[str], first_line: int) -> tuple[tuple[Column, ...], int]:
    """The columns and the number of rows. A row with a cell too many or too few is refused."""
    width, count = len(names), 0
    unused = set(range(width))
    shortest: Row | None = None
    for row in source.rows():
        if row.line < first_line:
            continue
        if not width:
            width, unused = len(row.cells), set(range(len(row.cells)))
        if any(row.cells[width:]):
            raise _ragged(source, row, width)
        unused -= {index for index in unused if index < len(row.cells) and row.cells[index]}
        if shortest is None or len(row.cells) < len(shortest.cells):
            shortest = row
        count += 1
    if shortest is None:
        raise _no_rows(source.name)
    columns = tuple(
        Column(index, name, index in unused)
        for index, name in enumerate(names or [""] * width)
        if name or index not in unused
    )
    if len(shortest.cells) <= columns[-1].index:
        raise _ragged(source, shortest, columns[-1].index + 1)
    return columns, count


def _ragged(source: Delimited, row: Row, width: int) -> InputError:
    return InputError(
        "ragged_table",
        f"{source.place(row.line)}, {quoted(source.separator.join(row.cells))}, does not have "
        f"{width:,} cells like the top of the table, but {len(row.cells):,}.",
        "Give every row one cell for each column, and quote any cell that holds the separator.",
    )


def _no_rows(name: str) -> InputError:
    return InputError(
        "no_data", f"{quoted(name)} has no rows of data.", "Save it again with its rows."
    )
