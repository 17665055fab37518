"""Reports and comparisons of certificates as HTML, and what a browser may do with the pages."""

import base64
import hashlib
import math
import re
import shlex
from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from pathlib import Path

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from certmark_app.pages.chart import axis_for, points_on, tags
from certmark_core.certificates.formatting import counted, exact, figure, percent, visible
from certmark_core.claims.registry import certificate_kind
from certmark_core.schemas.attack import AttackResult
from certmark_core.schemas.base import norm_name
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.folders import is_folder
from certmark_core.schemas.statement import UploadRecord
from certmark_core.schemas.views import CertificateView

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

_LETTERS = "ABCDEFGH"

MOST_ATTACKS = len(_LETTERS)
MOST_COMPARED = 6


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
    "LETTERS": _LETTERS,
}
_TEMPLATES.filters |= {
    "number": _number,
    "exact": exact,
    "grouped": "{:,}".format,
    "counted": counted,
    "percent": lambda share: percent(share).replace(".0%", "%"),
    "odds": _odds,
    "norm": lambda norm: norm_name(norm).replace("l", "ℓ"),  # A plain l looks like a 1.
    "sentences": re.compile(r"(?<=\.) (?=[A-Z])").split,
    "script_norms": partial(re.compile(r"(?<=\bin )l(?=\d|∞)").sub, "ℓ"),
    "called": _title,
    "time": _time,
    "shell": shlex.quote,
}


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(values, now=datetime.now(UTC))


def _stored_paths(model: UploadRecord) -> list[str]:
    """What `--model` takes within the folder that `certmark download` fills, if that is sure."""
    names = [file.name for file in model.files]
    if is_folder(names):
        return [""]
    return [] if any(re.search(r"^\.|[/\\:,]", name) for name in names) else names


def render_report(
    certificate: CertificateView, attacks: Sequence[AttackResult] | None, *, has_model: bool = False
) -> str:
    """`attacks` are those on what was certified, newest first, or None if they are hidden.

    `has_model` says that the reader can download the certified model.
    """
    kind = certificate_kind(certificate)
    signed = kind.read(certificate.predicate)
    if certificate.revoked is not None:
        return render("revoked.html", id=certificate.id, c=signed, revoked=certificate.revoked)
    axis, trails, points = None, kind.trails(signed, attacks or ())[:MOST_ATTACKS], []
    if curve := kind.curve(signed):
        marks = [*curve.marks, *(distance or 0 for trail in trails for distance, _ in trail.steps)]
        # The first mark may be all that was proved, so the axis must not hide it either.
        shown = [curve.levels, np.array(curve.marks[:1])]
        axis = axis_for(shown, [*marks, curve.target.radius if curve.target else 0])
        for letter, (distance, step) in zip(_LETTERS, (t.worst for t in trails), strict=False):
            if distance is not None:
                points.append((axis.x(distance), axis.y(step.trigger_accuracy or 0), letter))
    return render(
        f"{kind.name}/report.html",
        id=certificate.id,
        c=signed,
        conditions=kind.conditions(signed.settings, signed),
        sentence=kind.sentence(signed),
        runs_model=kind.runs_model,
        curve=curve,
        axis=axis,
        trails=trails,
        tags=tags(points),
        hides_attacks=attacks is None,
        has_more_attacks=len(attacks or ()) > len(trails),
        stored_paths=_stored_paths(signed.model) if has_model else (),
    )


def render_comparison(certificates: Sequence[CertificateView]) -> str:
    """Refuses curves that no longer count, or whose radii do not measure the same thing."""
    rows = []
    for each in certificates:
        kind = certificate_kind(each)
        curve = kind.curve(signed := kind.read(each.predicate))
        if each.revoked is not None or curve is None:
            why = "was revoked, so its curve proves nothing" if each.revoked else "has no curve"
            raise InputError("not_comparable", f"{each.id} {why}.", "Leave it out.")
        rows.append((each.id, signed, curve))
    if len(measures := {curve.measure for *_, curve in rows}) > 1:
        listed = " and to ".join(sorted(measures))
        raise InputError(
            "not_comparable",
            f"These radii measure different things: changes to {listed}.",
            "Choose certificates of one kind, one norm and one unit.",
        )
    axis = axis_for(curves := [curve.levels for *_, curve in rows])
    discs = points_on(axis, curves)
    return render("comparison.html", rows=rows, axis=axis, discs=discs, kind=kind.name)
