"""What a table's columns are for: the labels, or a mere index."""

import re
from collections import Counter
from collections.abc import Sequence

from certmark_core.data.labels import Labels, labels_from_text
from certmark_core.data.messages import listed, quoted
from certmark_core.data.numbers import Mark
from certmark_core.data.report import Report
from certmark_core.data.table import Column, Table, column_key
from certmark_core.schemas.errors import InputError

LABEL_NAMES = ("label", "labels", "target", "class", "classid", "classlabel", "labelid", "y")
CHOOSE_LABELS = "Set `label_column` to its name, its number from 1, `first` or `last`."

_INDEX_NAME = re.compile(r"id|idx|index|#|unnamed:\d+")
_FEWEST_ROWS_FOR_RARITY = 10


def find_column(table: Table, wanted: str, option: str) -> Column:
    """The column that an option means. A name in the header comes before a number."""
    ends = {"first": table.columns[:1], "last": table.columns[-1:]}
    found = (
        [column for column in table.columns if column.name == wanted]
        or [column for column in table.columns if column.key and column.key == column_key(wanted)]
        or [column for column in table.columns if str(column.index + 1) == wanted]
        or ends.get(wanted.lower(), ())
    )
    if len(found) != 1:
        names = [column.name or str(column.index + 1) for column in table.columns]
        raise InputError(
            "unknown_column",
            f"`{option}` has {quoted(wanted)}, which is not one column of "
            f"{quoted(table.source.name)}.",
            f"Choose among {listed(names)}.",
        )
    return found[0]


def named_label_column(table: Table, columns: Sequence[Column]) -> Column | None:
    """The one of `columns` whose name says that it holds the labels."""
    found = [column for column in columns if column.key in LABEL_NAMES]
    # Beside a clearer name, or beside `x`, `y` is a coordinate.
    if len(found) > 1 or (len(columns) > 2 and any(column.key == "x" for column in columns)):
        found = [column for column in found if column.key != "y"]
    if len(found) > 1:
        raise unclear_labels(table, found)
    return found[0] if found else None


def is_index(table: Table, column: Column) -> bool:
    """Whether the header marks it as row numbers or ids. pandas leaves the index unnamed."""
    unnamed_first = table.has_header and not column.name and column == table.columns[0]
    return unnamed_first or bool(_INDEX_NAME.fullmatch(column.key))


def unclear_labels(table: Table, candidates: Sequence[Column]) -> InputError:
    row = next(table.rows())
    examples = " and ".join(f"{quoted(row.cells[c.index])} in {c.label}" for c in candidates[:2])
    return InputError(
        "unclear_label_column",
        f"It is not clear which column holds the labels. {table.source.place(row.line)} has "
        f"{examples or 'nothing that could be one'}.",
        CHOOSE_LABELS,
    )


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
