"""A suspect's answers from a file: JSON as the API takes it, or a table of `id` and `label`."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from certmark_core.data.table import Column, Table, read_table
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.ownership import Prediction

_ID_NAMES = ("id", "trigger", "file", "filename", "image", "index")
_LABEL_NAMES = ("label", "answer", "prediction", "class")
_JSON_FORM = 'Write a list such as [{"id": 0, "label": 7}, {"id": 1, "label": null}].'

# Where an answer stands in the file, its id, and its label.
_Entry = tuple[str, Any, Any]


def read_predictions(path: Path) -> list[Prediction]:
    entries = _from_json(path) if path.suffix.lower() == ".json" else _from_table(path)
    predictions = [_prediction(*entry) for entry in entries]
    if all(prediction.label is None for prediction in predictions):
        raise InputError(
            "no_answers", "Every label of the answers is empty.", "Fill in what the suspect said."
        )
    return predictions


def _prediction(place: str, name: Any, label: Any) -> Prediction:
    if _plain(name) is None:
        raise InputError(
            "missing_id", f"{place} of the answers has no id.", "Give it its trigger's."
        )
    try:
        return Prediction(id=_plain(name), label=_plain(label))
    except ValidationError as error:
        raise InputError(
            "unclear_answers",
            f"{place} of the answers has a `{error.errors()[0]['loc'][0]}` that cannot be read.",
            "Give one whole number, or one name with no tab or line break in it.",
        ) from error


def _plain(value: Any) -> Any:
    """A data frame with an empty cell in a column writes that column as 7.0 and NaN."""
    if value == "" or (isinstance(value, float) and math.isnan(value)):
        return None
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _from_json(path: Path) -> Iterator[_Entry]:
    try:
        entries = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError("bad_json", f"The answers are not JSON: {error}.", _JSON_FORM) from error
    if not isinstance(entries, list):
        raise InputError("unclear_answers", "The answers are not a list.", _JSON_FORM)
    for number, entry in enumerate(entries, 1):
        if not (isinstance(entry, dict) and {"id", "label"} <= entry.keys()):
            cause = f"Entry {number} of the answers lacks its `id` or its `label`."
            raise InputError("unclear_answers", cause, _JSON_FORM)
        yield f"Entry {number}", entry["id"], entry["label"]


def _from_table(path: Path) -> Iterator[_Entry]:
    table = read_table(path.read_bytes(), path.name, known=_ID_NAMES + _LABEL_NAMES)
    ids, labels = _column(table, _ID_NAMES, 0), _column(table, _LABEL_NAMES, 1)
    for row in table.rows():
        yield f"Line {row.line}", row.cells[ids.index], row.cells[labels.index]


def _column(table: Table, names: tuple[str, ...], position: int) -> Column:
    """The column with the first of `names` that any has; by position where there is no header."""
    if not table.has_header and len(table.columns) == 2:
        return table.columns[position]
    for name in names:
        found = [column for column in table.columns if column.key == name]
        if len(found) == 1:
            return found[0]
        if found:
            break
    raise InputError(
        "unclear_answers",
        f"The answers do not have exactly one `{names[0]}` column.",
        "Head the columns `id` and `label`, as in the exported answers.csv.",
    )
