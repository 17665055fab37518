"""Figures and users' text as people get to see them, in a terminal or on a page."""

import math
import re
from decimal import ROUND_FLOOR, Context

# Control characters other than the line feed, and those that change the direction of writing.
_UNSEEN = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def figure(value: float | None, rounding: str = ROUND_FLOOR, digits: int = 3) -> str:
    """A few significant digits, rounded down, so that no radius shows too large."""
    if value is None:
        return "-"
    return f"{float(Context(digits, rounding).create_decimal(f'{value:.12e}')):g}"


def percent(value: float | None) -> str:
    """Rounded down, so that only all of them shows as 100%."""
    return "-" if value is None else f"{math.floor(value * 1000 + 1e-9) / 10:.1f}%"


def visible(text: str) -> str:
    """Spell out what a terminal or a browser would obey instead of showing."""
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text)
