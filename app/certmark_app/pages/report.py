"""The report on one certificate, and the comparison of several. Each is one page of HTML."""

from collections.abc import Sequence

from certmark_app.pages.chart import axis_for
from certmark_app.pages.rendering import render
from certmark_core.claims.registry import certificate_kind
from certmark_core.schemas.attack import AttackResult
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.views import CertificateView

MOST_ATTACKS = 8
MOST_COMPARED = 6


def render_report(certificate: CertificateView, attacks: Sequence[AttackResult] | None) -> str:
    """`attacks` are those on what was certified, newest first, or None if they are hidden."""
    kind = certificate_kind(certificate)
    signed = kind.read(certificate.predicate)
    if certificate.revoked is not None:
        return render("revoked.html", id=certificate.id, c=signed, revoked=certificate.revoked)
    axis, trails = None, kind.trails(signed, attacks or ())[:MOST_ATTACKS]
    if curve := kind.curve(signed):
        marks = [*curve.marks, *(trail.steps[-1][0] for trail in trails)]
        axis = axis_for([curve.levels], [*marks, curve.target.radius if curve.target else 0])
    return render(
        f"{kind.name}/report.html",
        id=certificate.id,
        c=signed,
        sentence=kind.sentence(signed),
        curve=curve,
        axis=axis,
        trails=trails,
        hides_attacks=attacks is None,
        has_more_attacks=len(attacks or ()) > len(trails),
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
            "Choose certificates of one kind and one norm.",
        )
    axis = axis_for([curve.levels for *_, curve in rows])
    return render("comparison.html", rows=rows, axis=axis, kind=kind.name)
