"""The input claim, its limits and its warnings, in words."""

from collections.abc import Iterator, Sequence

from certmark_core.certificates.formatting import figure, percent
from certmark_core.claims.departures import caveat, which_model
from certmark_core.claims.inputs.figures import accuracy_at, required_radius
from certmark_core.claims.inputs.smoothed import shrinking, smoothing_limits
from certmark_core.claims.kinds import (
    ARITHMETIC_LIMIT,
    FLOAT32_LIMIT,
    READING_LIMIT,
    SIGNATURE_LIMIT,
    Condition,
    Summary,
    share_condition,
)
from certmark_core.schemas.base import Notice, norm_name
from certmark_core.schemas.inputs import (
    CertifyInputs,
    Coverage,
    InputFigures,
    InputsResult,
    full_radius,
)

_SOLVER_LIMIT = (
    "The proofs counted in `certified_by_solver` rest on a floating-point solver's verdict, with "
    "a margin of ten times its tolerance."
)

_SAMPLE_LIMIT = (
    "The whole data set's accuracy may be lower than the sample's. Any change to a file, an option "
    "or a setting may draw other rows, so whoever keeps the best of several tries can pass by luck."
)

# A curve misleads if this share of the inputs that are right have no radius at all.
_LOOSE_SHARE = 0.1


def unit_name(job: CertifyInputs | InputsResult) -> str | None:
    """What a radius counts, unless that is the input's own unit."""
    if isinstance(job.epsilon, tuple):
        return "shares of each feature's own epsilon"
    return "standard deviations" if job.unit else None


def limits(spec: CertifyInputs, result: InputsResult) -> Iterator[str]:
    rows = "the inputs of the named data set"
    if whole := result.coverage:
        rows = (
            f"{'a random' if spec.sample else 'the first'} {len(result.inputs):,} of the named "
            f"data set's {whole.rows:,} inputs, which hold {whole.classes_taken:,} of its "
            f"{whole.classes:,} classes"
        )
    yield f"It covers only {rows}, and only points within the stated input range."
    if spec.sample and whole:
        yield _SAMPLE_LIMIT
    if result.smoothing:
        yield from smoothing_limits(result.smoothing, result.norm)
    if result.unit:
        yield (
            "The standard deviations are those of the whole named data set: of each channel if it "
            "holds images, and otherwise of each feature."
        )
    if fixed := (result.widths or ()).count(0):
        yield f"It covers no change at all where the width is 0, as {fixed:,} of the widths are."
    yield READING_LIMIT
    yield SIGNATURE_LIMIT
    yield FLOAT32_LIMIT if spec.arithmetic == "float32" else ARITHMETIC_LIMIT
    if result.certified_by_solver:
        yield _SOLVER_LIMIT


def coverage_warnings(coverage: Coverage | None) -> Iterator[Notice]:
    if coverage is not None and coverage.is_easy:
        message = (
            "A model that gives one answer to everything would meet the requirement on the inputs "
            "taken, and not on the whole data set, so this cannot pass. Take a larger `sample`, "
            "or shuffle the data."
        )
        yield Notice(code="easy_subset", message=message)
    if coverage is not None and coverage.classes_taken < coverage.classes:
        message = (
            f"The inputs taken hold only {coverage.classes_taken:,} of the data set's "
            f"{coverage.classes:,} classes. `limit` takes the first rows, and `sample` random ones."
        )
        yield Notice(code="missing_classes", message=message)


def warnings(
    spec: CertifyInputs,
    figures: InputFigures,
    skipped: Sequence[str],
    coverage: Coverage | None,
    ties: int,
) -> Iterator[Notice]:
    """The result's warnings. They are signed, so none may name a label.

    `skipped` are the methods of bounding that were not used. For `ties` inputs the logits favour
    the label, but the model's own outputs tie.
    """
    if spec.bounds == "best" and skipped:
        message = (
            f"The model is too large for these bounds, so they were left out: {', '.join(skipped)}."
        )
        yield Notice(code="bounds_skipped", message=message)
    if figures.clean_accuracy == 0:
        message = "No input is classified correctly. Check the labels, `mean` and `std`."
        yield Notice(code="nothing_certified", message=message)
    elif figures.certified_accuracy == 0 and not (spec.search and figures.mean_radius):
        message = (
            "No input is certified at `epsilon`. Unless a model was trained for it, that is usual "
            "at all but small radii: `search` finds the radius that each input does have."
        )
        yield Notice(code="nothing_certified", message=message)
    elif (
        not spec.search and figures.curve[0].accuracy < (1 - _LOOSE_SHARE) * figures.clean_accuracy
    ):
        message = (
            f"The model gets {percent(figures.clean_accuracy)} of the inputs right, but the curve "
            f"starts at {percent(figures.curve[0].accuracy)}, because bounds for a large ball "
            "prove little about a small one. `search` finds the radius that each input does have."
        )
        yield Notice(code="loose_curve", message=message)
    if spec.exact and figures.counts["unknown"]:
        message = (
            f"The solver left {figures.counts['unknown']:,} of the inputs open: time ran out, "
            "the program was too large, or the margin lies within its tolerance of 0."
        )
        yield Notice(code="exact_unfinished", message=message)
    elif spec.branch and figures.counts["unknown"]:
        message = (
            f"Branch and bound left {figures.counts['unknown']:,} of the inputs open: time or room "
            "ran out, or the margin lies within rounding of 0."
        )
        yield Notice(code="branch_unfinished", message=message)
    yield from coverage_warnings(coverage)
    if ties:
        message = (
            f"For {ties:,} of the inputs the model's own outputs tie, or rounding decides "
            "whether the label wins, so they count as misclassified."
        )
        yield Notice(code="tied_outputs", message=message)


def units(spec: CertifyInputs) -> str:
    if (name := unit_name(spec)) is None:
        return (
            "the norm of the change to one input, before normalisation, in the units of its range"
        )
    return f"{name}; `widths` gives each channel's or feature's change before normalisation"


def _change(result: InputsResult) -> str:
    """How large a change is covered, in words that follow "any change of"."""
    if (widths := result.widths) is None:
        return (
            f"at most {figure(full_radius(result.epsilon), digits=6)} in {norm_name(result.norm)}"
        )
    if isinstance(result.epsilon, tuple):
        ends = dict.fromkeys(figure(each, digits=6) for each in (min(widths), max(widths)))
        size = f"each feature by at most its own epsilon ({' to '.join(ends)})"
    else:
        size = f"each feature by at most {figure(result.epsilon, digits=6)} standard deviations"
    fixed = widths.count(0)
    return size + (f", which allows none in {fixed:,} of the {len(widths):,}" if fixed else "")


def sentence(result: InputsResult) -> str:
    these = f"these {len(result.inputs):,} inputs" if result.inputs[1:] else "this 1 input"
    if smoothing := result.smoothing:
        return (
            f"Except with probability {smoothing.alpha:g}, the smoothed model gets "
            f"{result.counts['certified']:,} of {these} right "
            f"under any change of {_change(result)}. That model is a vote over copies of the "
            f"input with Gaussian noise of standard deviation {smoothing.noise_std:g}, and "
            f"nothing is proved of the model without it.{caveat(result.basis)}"
        )
    within = "" if result.input_range == "none" else ", within the input range"
    if not result.counts["certified"]:
        return (
            f"For {which_model(result.basis)}, no input is proved to keep its right answer under "
            f"every change of {_change(result)}{within}.{caveat(result.basis)}"
        )
    arithmetic = "exact arithmetic" if result.arithmetic == "real" else "float32"
    solved = result.certified_by_solver
    solver = f" Of those proofs, {solved:,} rest on a floating-point solver." if solved else ""
    return (
        f"With certainty, {which_model(result.basis)} gets {result.counts['certified']:,} of "
        f"{these} right under any change of {_change(result)}"
        f"{within}, in {arithmetic}.{solver}{caveat(result.basis)}"
    )


def summary(result: InputsResult) -> Summary:
    counts = ", ".join(f"{count:,} {status}" for status, count in result.counts.items())
    unit = unit_name(result)
    drawn = ""
    if result.smoothing:
        copies = sum(each.draws or 0 for each in result.inputs)
        drawn = f" It took {copies:,} noisy copies."
        drawn += shrinking(result.norm, result.smoothing.dimension)
    return Summary(
        (unit or f"{norm_name(result.norm)} radius", "certified accuracy"),
        [(figure(point.radius), percent(point.accuracy)) for point in result.curve],
        f"{counts}. The mean radius is {figure(result.mean_radius)}"
        f"{f', in {unit}' if unit else ''}.{drawn}",
    )


def required(spec: CertifyInputs) -> str:
    share = f"{spec.require.accuracy * 100:g}%" if spec.require else "nothing"
    if isinstance(spec.epsilon, tuple):
        return f"{share} at each feature's own epsilon"
    if spec.unit:
        return f"{share} at {required_radius(spec):g} standard deviations"
    smoothed = ", smoothed" if spec.method else ""
    return f"{share} at radius {required_radius(spec):g} in {norm_name(spec.norm)}{smoothed}"


def conditions(spec: CertifyInputs, result: InputsResult) -> list[Condition]:
    if spec.require is None:
        return []
    radius, count, lost = required_radius(spec), len(result.inputs), 0
    if not result.smoothing:
        # An attack looks within `epsilon`, and a near tie counts as wrong without being so.
        has_ties = any(warning.code == "tied_outputs" for warning in result.warnings)
        lost = result.counts["falsified"] * (radius == full_radius(spec.epsilon))
        lost += result.counts["misclassified"] * (not has_ties)
    size = f"{figure(radius, digits=6)} {unit_name(result) or f'in {norm_name(result.norm)}'}"
    if isinstance(result.epsilon, tuple):
        size = "each feature's own epsilon"
    claim = f"get the right answer under any change of up to {size}"
    claim += ", in the smoothed model" * bool(result.smoothing)
    held = round(accuracy_at(result.inputs, radius) * count)
    found = [share_condition(claim, "input", spec.require.accuracy, held, count, lost)]
    if result.coverage and result.coverage.is_easy:
        doubt = "A model that gives one answer to everything would pass on them."
        found.append(Condition("The inputs taken must be a fair test.", doubt, "not met"))
    return found
