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


def exact(value: float) -> str:
    """A figure that a user typed, with all its digits."""
    return f"{value:.15g}"


def figure_beside(proved: float, required: float) -> str:
    """As `figure`, with enough digits to show above `required` if it is."""
    for digits in range(3, 13):
        shown = float(Context(digits, ROUND_FLOOR).create_decimal(f"{proved:.12e}"))
        if shown > required or proved <= required:
            return exact(shown)
    return repr(proved)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def percent(value: float | None) -> str:
    """Rounded down, so that only all of them shows as 100%."""
    return "-" if value is None else f"{math.floor(value * 1000 + 1e-9) / 10:.1f}%"


def visible(text: str) -> str:
    """Spell out what a terminal or a browser would obey instead of showing."""
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text)
