"""The warnings of an input certificate. They are signed, so none may name a label."""

from collections.abc import Iterator, Sequence

from certmark_core.bounds.linear.forward import METHODS
from certmark_core.schemas.base import Notice
from certmark_core.schemas.inputs import CertifyInputs, Coverage, InputFigures


def warnings(
    spec: CertifyInputs,
    figures: InputFigures,
    used: Sequence[str],
    coverage: Coverage | None,
    ties: int,
) -> Iterator[Notice]:
    """`used` are the methods of bounding. `ties` inputs have logits that alone would be right."""
    if spec.bounds == "best" and (skipped := [name for name in METHODS if name not in used]):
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
    if spec.exact and figures.counts["unknown"]:
        message = (
            f"The solver left {figures.counts['unknown']:,} of the inputs open: time ran out, "
            "the program was too large, or the margin lies within its tolerance of 0."
        )
        yield Notice(code="exact_unfinished", message=message)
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
    if ties:
        message = (
            f"For {ties:,} of the inputs the logits favour the label, but the model's own outputs "
            "tie or come within rounding of a tie, so they count as misclassified."
        )
        yield Notice(code="tied_outputs", message=message)
