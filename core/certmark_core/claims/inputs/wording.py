"""The input claim and its limits, in words."""

from collections.abc import Iterator

from certmark_core.certificates.formatting import figure, percent
from certmark_core.claims.departures import caveat, which_model
from certmark_core.claims.kinds import ARITHMETIC_LIMIT, FLOAT32_LIMIT, SIGNATURE_LIMIT, Summary
from certmark_core.schemas.base import norm_name
from certmark_core.schemas.inputs import CertifyInputs, InputsResult

_SOLVER_LIMIT = (
    "The proofs counted in `certified_by_solver` rest on a floating-point solver's verdict, with "
    "a margin of ten times its tolerance."
)


def limits(spec: CertifyInputs, result: InputsResult) -> Iterator[str]:
    rows = "the inputs of the named data set"
    if whole := result.coverage:
        rows = (
            f"{'a random' if spec.sample else 'the first'} {len(result.inputs):,} of the named "
            f"data set's {whole.rows:,} inputs, which hold {whole.classes_taken:,} of its "
            f"{whole.classes:,} classes"
        )
    yield f"It covers only {rows}, and only points within the stated input range."
    yield SIGNATURE_LIMIT
    yield FLOAT32_LIMIT if spec.arithmetic == "float32" else ARITHMETIC_LIMIT
    if result.certified_by_solver:
        yield _SOLVER_LIMIT


def sentence(result: InputsResult) -> str:
    within = "" if result.input_range == "none" else ", within the input range"
    arithmetic = "exact arithmetic" if result.arithmetic == "real" else "float32"
    solved = result.certified_by_solver
    solver = f" Of those proofs, {solved:,} rest on a floating-point solver." if solved else ""
    return (
        f"With certainty, {which_model(result.basis)} gets {result.counts['certified']:,} of these "
        f"{len(result.inputs):,} inputs right under any change of at most "
        f"{figure(result.epsilon, digits=6)} in {norm_name(result.norm)}{within}, in "
        f"{arithmetic}.{solver}{caveat(result.basis)}"
    )


def summary(result: InputsResult) -> Summary:
    counts = ", ".join(f"{count:,} {status}" for status, count in result.counts.items())
    return Summary(
        (f"{norm_name(result.norm)} radius", "certified accuracy"),
        [(figure(point.radius), percent(point.accuracy)) for point in result.curve],
        f"{counts}. The mean radius is {figure(result.mean_radius)}.",
    )
