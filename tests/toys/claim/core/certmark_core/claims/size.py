"""The toy claim."""

from certmark_core.schemas.size import CertifySize, SizeResult

from certmark_core.certificates.envelope import expect, parse
from certmark_core.claims.kinds import SIGNATURE_LIMIT, Certificate, Summary
from certmark_core.schemas.statement import Provenance


class Drafted(SizeResult):
    settings: CertifySize
    limits: tuple[str, ...] = (SIGNATURE_LIMIT,)
    versions: dict[str, str]
    device: str = "cpu"
    precision: str = "whole numbers"


class SizeCertificate(Drafted, Provenance):
    pass


class SizeClaim(Certificate):
    uri, name, command = "urn:toy:size", "size", "certify-size"
    spec, result, signed = CertifySize, SizeResult, SizeCertificate
    example_requirement, runs_model = "most = 100", False

    def recheck(self, predicate):
        signed = parse(SizeCertificate, predicate)
        is_met = signed.weights <= signed.settings.require.most
        expect(signed.verdict == "fail" or is_met, "It has too many weights to pass.")
        return "the verdict follows from the count"

    def sentence(self, result):
        return f"The model has {result.weights} weights."

    def summary(self, result):
        return Summary(["weights"], [[str(result.weights)]], f"Note: {result.note}")

    def required(self, spec):
        return f"{spec.require.most} or fewer"

    def proved(self, signed):
        return f"exactly {signed.weights}"

    def for_pipeline(self, result):
        return {**result, "note": None}
