"""The report on one certificate, and the comparison of several. Each is one page of HTML."""

from collections.abc import Sequence

from certmark_app.pages.attacks import trails
from certmark_app.pages.chart import axis_for
from certmark_app.pages.proofs import read_proof
from certmark_app.pages.rendering import render
from certmark_core.certificates.watermark import WatermarkCertificate
from certmark_core.schemas.attack import AttackResult
from certmark_core.schemas.base import norm_name
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.views import CertificateView

MOST_ATTACKS = 8
MOST_COMPARED = 6


def render_report(certificate: CertificateView, attacks: Sequence[AttackResult] | None) -> str:
    """`attacks` are those on the certificate's model and triggers, newest first, or None if the
    reader may not see them.
    """
    proof = read_proof(certificate)
    if certificate.revoked is not None:
        return render("revoked.html", id=proof.id, c=proof.signed, revoked=certificate.revoked)
    signed, marks = proof.signed, [proof.target.radius] if proof.target else []
    values: dict[str, object] = {"proof": proof, "c": signed}
    if not isinstance(signed, WatermarkCertificate):
        axis = axis_for([proof.levels], [*marks, signed.epsilon])
        return render("inputs.html", axis=axis, **values)
    shown = trails(signed, attacks or ())[:MOST_ATTACKS]
    marks += [signed.ownership_radius or 0, *(trail.steps[-1][0] for trail in shown)]
    axis = axis_for([proof.levels], marks)
    values |= {
        "hides_attacks": attacks is None,
        "has_more_attacks": len(attacks or ()) > len(shown),
    }
    return render("watermark.html", axis=axis, trails=shown, **values)


def render_comparison(certificates: Sequence[CertificateView]) -> str:
    """Refuses curves that no longer count, or whose radii do not measure the same thing."""
    if revoked := [each.id for each in certificates if each.revoked is not None]:
        cause = f"{revoked[0]} was revoked, so its curve proves nothing."
        raise InputError("not_comparable", cause, "Leave it out.")
    proofs = [read_proof(certificate) for certificate in certificates]
    measures = {
        f"{'weights' if proof.is_watermark else 'inputs'} in {norm_name(proof.signed.norm)}"
        for proof in proofs
    }
    if len(measures) > 1:
        listed = " and to ".join(sorted(measures))
        raise InputError(
            "not_comparable",
            f"These radii measure different things: changes to {listed}.",
            "Choose certificates of one kind and one norm.",
        )
    axis = axis_for([proof.levels for proof in proofs])
    return render("comparison.html", proofs=proofs, axis=axis)
