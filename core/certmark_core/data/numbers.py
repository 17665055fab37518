"""Numbers as they are written in tables, with a decimal point or a decimal comma."""

import re
import unicodedata
from typing import Literal

Mark = Literal["point", "comma"]


def _pattern(mark: str, thousands: str) -> re.Pattern[str]:
    whole = (
        rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?P<gap>[{thousands} '’])[0-9]{{3}}(?:(?P=gap)[0-9]{{3}})*)"
    )
    return re.compile(rf"[+-]?(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?")


_PATTERNS: dict[Mark, re.Pattern[str]] = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}


def readings(cell: str) -> dict[Mark, float]:
    """The cell's value under each decimal mark that makes it a number. `1,234` has two."""
    if not cell.isascii():
        # Only forms that keep their meaning: full normalisation would turn 10² into 102.
        cell = "".join(_plain(character) for character in cell)
    found = {}
    for mark, pattern in _PATTERNS.items():
        if match := pattern.fullmatch(cell):
            digits = cell.replace(match["gap"], "") if match["gap"] else cell
            found[mark] = float(digits.replace(",", "."))
    return found


def is_number(cell: str) -> bool:
    return bool(readings(cell))


def whole_number(cell: str, mark: Mark | None = None) -> int | None:
    """The value of `3`, `3.0`, `3,0` or `3e0`, or else None. `3.000` needs `mark` to be read."""
    found = readings(cell)
    values = {found[mark]} if mark and mark in found else set(found.values())
    value = values.pop() if len(values) == 1 else None
    return int(value) if value is not None and value.is_integer() else None


def _plain(character: str) -> str:
    if unicodedata.decomposition(character).startswith(("<wide>", "<noBreak>")):
        return unicodedata.normalize("NFKC", character)
    return "-" if character == "\N{MINUS SIGN}" else character
