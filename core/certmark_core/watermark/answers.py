"""A claimant's list of what a suspect said, as an answer to each trigger: a class, or None."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from certmark_core.data.numbers import readings
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.ownership import Prediction

_AROUND_THE_ROW = re.compile(r"^.*[/\\]|\.png$", re.IGNORECASE)
# What spreadsheets and data frames write for an empty cell, unless it is a class's name.
_NO_ANSWER = ("null", "none", "na", "n/a", "#n/a", "nan", "-")


def from_predictions(
    predictions: Sequence[Prediction], count: int, classes: int, class_names: Sequence[str] | None
) -> list[int | None]:
    """Every trigger must be answered exactly once, so that none can be left out or tried twice."""
    rows = [_row(prediction.id, count) for prediction in predictions]
    if doubled := sorted(row for row, times in Counter(rows).items() if times > 1):
        raise InputError(
            "doubled_answers",
            f"These triggers have more than one answer: {_some(doubled)}.",
            "Give the suspect's first answer to each trigger, once.",
        )
    if missing := sorted(set(range(count)) - set(rows)):
        raise InputError(
            "missing_answers",
            f"These triggers have no row among the answers: {_some(missing)}.",
            "List every trigger, with a null label where the suspect gave no answer.",
        )
    by_row = dict(zip(rows, predictions, strict=True))
    ordered = [by_row[row] for row in range(count)]
    return _one_way(ordered, classes, class_names or ()) or [
        _label(each, classes, class_names or ()) for each in ordered
    ]


def _one_way(
    predictions: Sequence[Prediction], classes: int, names: Sequence[str]
) -> list[int | None] | None:
    """The answers, if they can all be names or all be numbers, but not both.

    This decides for classes that are named 1, 2 and 3, where most single answers could be either.
    """
    texts = [None if each.label is None else str(each.label).strip() for each in predictions]
    given = {text for text in texts if text is not None}
    ways = {t: _named(t, names) for t in given}, {t: _numbers(t, classes) for t in given}
    answered = {t for t in given if t.lower() not in _NO_ANSWER or ways[0][t]}
    fitting = [way for way in ways if all(len(way[text]) == 1 for text in answered)]
    if len(fitting) != 1:
        return None
    return [min(fitting[0][text]) if text in answered else None for text in texts]


def _some(rows: Sequence[int]) -> str:
    return ", ".join(map(str, rows[:10])) + (f" and {len(rows) - 10} more" if rows[10:] else "")


def _numbers(text: str, limit: int) -> set[int]:
    """The whole numbers below `limit` that `text` can mean. `1.000` is one, or a thousand."""
    values = readings(text).values()
    return {int(value) for value in values if value.is_integer() and 0 <= value < limit}


def _named(text: str, names: Sequence[str]) -> set[int]:
    """The classes of this name. Case counts only where it tells two of them apart."""
    # macOS stores a folder's accents apart from their letters.
    text, *known = (unicodedata.normalize("NFC", each) for each in (text, *names))
    exact = {at for at, name in enumerate(known) if name == text}
    return exact or {at for at, name in enumerate(known) if name.casefold() == text.casefold()}


def _row(name: int | str, count: int) -> int:
    found = _numbers(_AROUND_THE_ROW.sub("", str(name).strip()), count)
    if len(found) != 1:
        raise InputError(
            "unknown_trigger",
            f"An answer has the id {name!r}, which is none of the {count} triggers.",
            f"Use the ids of the exported inputs, from 0 to {count - 1}.",
        )
    return found.pop()


def _label(prediction: Prediction, classes: int, names: Sequence[str]) -> int | None:
    if prediction.label is None:
        return None
    text = str(prediction.label).strip()
    meanings = _numbers(text, classes)
    if isinstance(prediction.label, str):
        meanings |= _named(text, names)
    if len(meanings) == 1:
        return meanings.pop()
    if meanings:
        raise InputError(
            "ambiguous_label",
            f"Trigger {prediction.id} has the answer {text!r}, which could mean any of the "
            f"classes {_some(sorted(meanings))}.",
            "Send each class's number as a JSON number.",
        )
    if text.lower() in _NO_ANSWER:
        return None
    raise InputError(
        "unknown_label",
        f"Trigger {prediction.id} has the answer {prediction.label!r}, which is not a class.",
        f"Use a number from 0 to {classes - 1}{' or a class name' if names else ''}, or null for "
        "an answer outside the classes.",
    )
