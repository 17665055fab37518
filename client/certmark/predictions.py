"""A suspect's answers from a file: JSON as the API takes it, or a table of `id` and `label`."""

from pathlib import Path

from pydantic import TypeAdapter

from certmark_core.data.table import Column, Table, column_key, read_table
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.ownership import Prediction

_ID_NAMES = ("id", "trigger", "file", "filename", "image", "index")
_LABEL_NAMES = ("label", "answer", "prediction", "class")


def read_predictions(path: Path) -> list[Prediction]:
    if path.suffix.lower() == ".json":
        return TypeAdapter(list[Prediction]).validate_json(path.read_text(encoding="utf-8-sig"))
    table = read_table(path.read_bytes(), path.name, known=_ID_NAMES + _LABEL_NAMES)
    ids, labels = _column(table, _ID_NAMES, 0), _column(table, _LABEL_NAMES, 1)
    predictions = []
    for row in table.rows():
        name, label = row.cells[ids.index], row.cells[labels.index]
        if not name:
            raise InputError(
                "missing_id", f"Line {row.line} of the answers has no id.", "Give it its trigger's."
            )
        predictions.append(Prediction(id=name, label=label or None))
    if all(prediction.label is None for prediction in predictions):
        raise InputError(
            "no_answers", "Every label of the answers is empty.", "Fill in what the suspect said."
        )
    return predictions


def _column(table: Table, names: tuple[str, ...], position: int) -> Column:
    """The column with the first of `names` that any has; by position where there is no header."""
    if not table.has_header and len(table.columns) == 2:
        return table.columns[position]
    for name in names:
        found = [column for column in table.columns if column_key(column.name) == name]
        if len(found) == 1:
            return found[0]
        if found:
            break
    raise InputError(
        "unclear_answers",
        f"The answers do not have exactly one `{names[0]}` column.",
        "Head the columns `id` and `label`, as in the exported answers.csv.",
    )
