"""The templates, how they write numbers, and what a browser may do with the pages."""

import base64
import hashlib
import math
import shlex
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from certmark_core.certificates.formatting import figure, percent, visible
from certmark_core.schemas.base import norm_name
from certmark_core.schemas.statement import UploadRecord

_HERE = Path(__file__).parent

CONSOLE = _HERE / "console"

_STYLE = "".join(
    path.read_text("utf-8") for path in (CONSOLE / "theme.css", _HERE / "templates" / "page.css")
)
_STYLE_HASH = f"'sha256-{base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()}'"
_NOTHING = "default-src 'none'; base-uri 'none'; form-action 'none'"

# A page has one style sheet, and can load and run nothing. It carries this when saved, too.
PAGE_POLICY = f"{_NOTHING}; style-src {_STYLE_HASH}"
# The console frames pages as blobs, which inherit its policy and so need their style listed.
CONSOLE_POLICY = (
    f"{_NOTHING}; style-src 'self' {_STYLE_HASH}; script-src 'self'; connect-src 'self'; "
    "img-src 'self'; frame-src blob:; require-trusted-types-for 'script'"
)


def _number(value: float, digits: int = 3) -> str:
    """Rounded down, and without an exponent unless that would take a long row of zeros."""
    shown = figure(value, digits=digits)
    return format(Decimal(shown), ",f") if 1e-9 <= value < 1e13 else shown


def _odds(probability: float) -> str:
    """Never rarer than it is."""
    return f"1 in {_number(math.floor(1 / probability * (1 + 1e-12)))}".replace(" ", "\N{NBSP}")


def _title(upload: UploadRecord) -> str:
    """Never one of a data set's several files, whose names could tell their labels."""
    is_plain = len(upload.files) == 1 or upload.id.startswith("model")
    return upload.name or (upload.files[0].name if is_plain else upload.id)


def _time(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def _finalize(value: object) -> object:
    return visible(value) if type(value) is str else value


_TEMPLATES = Environment(
    loader=FileSystemLoader(_HERE / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_finalize,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {
    "style": Markup(_STYLE),
    "icon": Markup((CONSOLE / "icon.svg").read_text("utf-8")),
    "policy": PAGE_POLICY,
}
_TEMPLATES.filters |= {
    "number": _number,
    "grouped": "{:,}".format,
    "percent": lambda share: percent(share).replace(".0%", "%"),
    "odds": _odds,
    "norm": lambda norm: norm_name(norm).replace("l", "ℓ"),  # A plain l looks like a 1.
    "called": _title,
    "time": _time,
    "shell": shlex.quote,
}


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(values, now=datetime.now(UTC))
