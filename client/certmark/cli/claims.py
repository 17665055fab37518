"""What a result or a certificate proves, in a sentence."""

from decimal import ROUND_CEILING

from certmark_core.certificates.departures import basis_of
from certmark_core.certificates.wording import figure
from certmark_core.schemas.base import norm_name
from certmark_core.schemas.basis import Basis
from certmark_core.schemas.inputs import InputsResult
from certmark_core.schemas.ownership import OwnershipResult
from certmark_core.schemas.statement import INPUTS_CERTIFICATE, Statement
from certmark_core.schemas.watermark import WatermarkResult


def _model(basis: Basis | None) -> str:
    return (
        "the model as certmark read it" if basis and basis.departures else "the model as deployed"
    )


def _departures(basis: Basis | None) -> str:
    if basis is None or not basis.departures:
        return ""
    return f" What ships may differ: {'; '.join(each.message for each in basis.departures)}."


def watermark_claim(result: WatermarkResult) -> str:
    """What was proved, and about which model."""
    count, norm = len(result.triggers), norm_name(result.norm)
    if result.method == "approximate":
        return (
            f"Nothing is proved: to first order, half the triggers would survive a change of "
            f"{figure(result.median_radius)} in {norm}."
        )
    warned = {warning.code for warning in result.warnings}
    change = "any change to the weights"
    if "chosen_parameters" in warned:
        change = f"any change to {len(result.perturbed)} chosen tensor(s), and to no other,"
    claims = []
    if result.median_radius > 0:
        in_median = " in the median draw" if result.method == "certified_watermarks" else ""
        claims.append(
            f"keeps at least half of the {count} triggers{in_median} under {change} shorter than "
            f"{figure(result.median_radius)} in {norm}"
        )
    if result.ownership_radius:
        matches = f"{result.threshold} labels{' in the median draw' if result.noise else ''}"
        if not warned & {"uploaded_labels", "nonstandard_noise", "collapse"}:
            matches += f", enough to prove ownership at significance {result.significance:g},"
        claims.append(
            f"matches at least {matches} under {'any such change' if claims else change} shorter "
            f"than {figure(result.ownership_radius)} in {norm}"
        )
    if result.noise is None:
        model, lead = _model(result.basis), "With certainty"
    else:
        model = (
            f"the smoothed model (these weights under {result.noise} noise of "
            f"{figure(result.noise_std)} each, not the model as deployed)"
        )
        lead = f"Except with probability {result.alpha:g}"
    if not claims:
        return f"No radius is proved for half of the triggers, or for ownership, in {model}."
    if result.guarantee == "none":
        lead = "A replay proves nothing, but these counts would say that"
    caveat = "; but one class may explain that, so it shows no watermark" * result.collapsed
    return f"{lead}, {model} {', and '.join(claims)}{caveat}.{_departures(result.basis)}"


def inputs_claim(result: InputsResult) -> str:
    within = "" if result.input_range == "none" else ", within the input range"
    arithmetic = "exact arithmetic" if result.arithmetic == "real" else "float32"
    solved = result.certified_by_solver
    solver = f" Of those proofs, {solved:,} rest on a floating-point solver." if solved else ""
    return (
        f"With certainty, {_model(result.basis)} gets {result.counts['certified']:,} of these "
        f"{len(result.inputs):,} inputs right under any change of at most "
        f"{figure(result.epsilon, digits=6)} in {norm_name(result.norm)}{within}, in "
        f"{arithmetic}.{solver}{_departures(result.basis)}"
    )


def certificate_claim(statement: Statement) -> str:
    signed = statement.predicate | {"basis": basis_of(statement.predicate["model"]["read_as"])}
    if statement.predicate_type == INPUTS_CERTIFICATE:
        return inputs_claim(InputsResult.model_validate(signed, extra="ignore"))
    return watermark_claim(WatermarkResult.model_validate(signed, extra="ignore"))


def ownership_claim(result: OwnershipResult) -> str:
    found = f"The suspect matches {result.plain_matches} of {result.count} labels"
    if result.smoothed is not None:
        found += f", and {result.smoothed.matches} under noise"
    if result.p_value is None:
        return f"{found}. The service did not draw these labels, so there is no p-value."
    needed = f"{result.threshold} are needed" if result.threshold else "no number would be enough"
    word = "On the claimant's word alone: " * (result.answers_from == "claimant")
    return (
        f"{word}Watermark {'detected' if result.decision == 'detected' else 'not detected'}. "
        f"{found}; {needed} at significance {result.significance:g}. An innocent "
        f"model does as well with probability at most {figure(result.p_value, ROUND_CEILING)}. "
        "That is for one test, and this project has made "
        f"{result.trigger_sets} trigger set(s) and {result.tests} test(s)."
    )
