"""The certificate that a fingerprint outlasts every change within a radius.

Pipelines read certificates, so it never names the recipient.
"""

import math
from decimal import ROUND_CEILING
from typing import Literal

from certmark_core.certificates.envelope import expect, parse
from certmark_core.certificates.formatting import exact, figure, figure_beside, percent
from certmark_core.claims.fingerprint.figures import VIEWS, Figures
from certmark_core.claims.kinds import (
    SIGNATURE_LIMIT,
    Certificate,
    Cited,
    Condition,
    Json,
    Summary,
    short_of,
)
from certmark_core.schemas.base import norm_name
from certmark_core.schemas.fingerprint import (
    CertifiedFingerprint,
    CertifyFingerprint,
    FingerprintRequirement,
)
from certmark_core.schemas.spec import Verdict
from certmark_core.schemas.statement import FINGERPRINT_CERTIFICATE, Provenance

LIMITS = (
    "A radius is a distance, and says nothing of what removal costs. Whoever has the original, or "
    "a model close to it, can estimate the key and subtract it.",
    "Only the `values` view is certified: the marked tensors under their own names and shapes. "
    "Renaming or reordering them, and distilling into a new network, are not covered.",
    "The radius is for a trace at this serial number, which an import may raise. For quantised "
    "weights, it measures the change to their real values.",
    "Nothing shows that a marked tensor matters to the model's answers.",
    "The sums behind the radius need the key, so they are the service's word.",
    SIGNATURE_LIMIT,
)

# Another format may store a few numbers more, such as shapes or step counters.
_MOST_ADDED_SHARE = 0.01


class Drafted(CertifiedFingerprint):
    """`digest` is that of the fingerprint's commitment."""

    digest: str | None
    settings: CertifyFingerprint
    limits: tuple[str, ...] = LIMITS
    versions: dict[str, str]
    device: Literal["cpu"] = "cpu"
    precision: str = "float64 sums of the stored values"


class FingerprintCertificate(Drafted, Provenance):
    """The predicate of a signed certificate."""


def verdict_of(
    require: FingerprintRequirement | None, radius: float, relative_radius: float
) -> Verdict | None:
    if require is None:
        return None
    if require.relative_radius is not None:
        return "pass" if relative_radius > require.relative_radius else "fail"
    return "pass" if radius > (require.radius or 0) else "fail"


def has_added_weights(result: CertifiedFingerprint) -> bool:
    return (result.added_weights or 0) > _MOST_ADDED_SHARE * (result.dimension or 0)


class FingerprintClaim(
    Certificate[CertifyFingerprint, CertifiedFingerprint, FingerprintCertificate]
):
    uri, name, command = FINGERPRINT_CERTIFICATE, "fingerprint", "certify-fingerprint"
    spec, result, signed = CertifyFingerprint, CertifiedFingerprint, FingerprintCertificate
    example_requirement, runs_model = "relative_radius = 0.02", False

    def recheck(self, predicate: Json) -> str:
        signed = parse(FingerprintCertificate, predicate)
        asked = signed.settings
        expect(
            (signed.norm, signed.significance, signed.views)
            == (asked.norm, asked.significance, VIEWS)
            and asked.fingerprint in (None, signed.fingerprint),
            "It does not answer its own settings.",
        )
        if signed.sums is None or signed.serial is None or not any(signed.sums.key_sizes):
            is_empty = (signed.score, signed.radius, signed.relative_radius) == (None, 0, 0)
            expect(is_empty, "It has figures, and no sums that they could follow from.")
        else:
            found = Figures.of(signed.sums, signed.serial, asked.significance, asked.norm)
            for name, value in vars(found).items():
                holds = math.isclose(getattr(signed, name) or 0, value, rel_tol=1e-11)
                expect(holds, f"Its {name} does not follow from its sums, which give {value:g}.")
        expect(
            signed.verdict == verdict_of(asked.require, signed.radius, signed.relative_radius),
            "Its verdict does not follow from its radius.",
        )
        return "the score, the threshold, the radius and the verdict follow from the signed sums"

    def fingerprints(self, predicate: Json) -> list[Cited]:
        if predicate["sums"] is None:
            return []
        return [(predicate["fingerprint"], predicate["serial"], predicate["digest"])]

    def sentence(self, result: CertifiedFingerprint) -> str:
        if result.score is None:
            return "The model is no unaltered copy with this fingerprint, so it was not measured."
        if result.radius == 0:
            return (
                f"The model scores {figure(result.score)}, and the fingerprint needs more than "
                f"{figure(result.threshold, ROUND_CEILING)}, so nothing is proved."
            )
        return (
            f"With certainty, the fingerprint is still detected after any change of less than "
            f"{figure(result.radius)} in {norm_name(result.norm)} to the marked weights. Those are "
            f"{result.dimension:,} numbers as the file stores them, and "
            f"{percent(result.marked_share)} of all in its tensors. The significance is "
            f"{result.significance:g}."
        )

    def conditions(self, spec: CertifyFingerprint, result: CertifiedFingerprint) -> list[Condition]:
        if (require := spec.require) is None:
            return []
        asked, reach, unit = require.radius or 0, result.radius, ""
        if require.relative_radius is not None:
            asked, reach = 100 * require.relative_radius, 100 * result.relative_radius
            unit = "% of the weights' size"
        required = (
            f"The fingerprint must still be detected after any change of up to {exact(asked)}"
            f"{unit}, in {norm_name(result.norm)}."
        )
        reached = figure_beside(reach, asked) + unit
        if verdict_of(require, result.radius, result.relative_radius) == "pass":
            return [Condition(required, f"This holds for changes shorter than {reached}.", "met")]
        return [short_of(required, reached if reach else None)]

    def summary(self, result: CertifiedFingerprint) -> Summary:
        row = [figure(result.score), figure(result.threshold, ROUND_CEILING)]
        row += [figure(result.radius), figure(result.relative_radius)]
        headings = "score", "threshold", f"{norm_name(result.norm)} radius", "relative"
        return Summary(headings, [row], f"Fingerprint: {result.fingerprint or '-'}")

    def required(self, spec: CertifyFingerprint) -> str:
        assert spec.require is not None
        [(name, value)] = spec.require.model_dump(exclude_none=True).items()
        return f"{norm_name(spec.norm)} {name.replace('_', ' ')} over {value:g}"

    def proved(self, signed: FingerprintCertificate) -> str:
        if signed.score is None:
            return "not an issued copy"
        return f"{figure(signed.radius)}, relative {figure(signed.relative_radius)}"

    def objections(self, signed: FingerprintCertificate) -> list[str]:
        """A pattern in tensors that the model hardly uses can have any radius."""
        found = []
        if signed.parameters is not None and signed.settings.parameters is None:
            found.append(
                "It cannot pass, since only some of the weights are marked. To accept that, put "
                f"`parameters = {list(signed.parameters)}` in the check."
            )
        if has_added_weights(signed):
            found.append(
                f"It cannot pass, since the model stores {signed.added_weights:,} more unmarked "
                "numbers than the issued copy, and might compute with those."
            )
        return found

    def is_final(self, result: Json) -> bool:
        """An import can turn an unknown model into an issued copy."""
        return result["score"] is not None

    def for_pipeline(self, result: Json) -> Json:
        return result
