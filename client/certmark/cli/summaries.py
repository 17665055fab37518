"""Each kind of result, for a person to read."""

from decimal import ROUND_CEILING

from certmark.cli.output import figure, notices, percent, say, table
from certmark_core.schemas.attack import AttackResult
from certmark_core.schemas.base import norm_name
from certmark_core.schemas.embed import EmbedResult
from certmark_core.schemas.inputs import InputsResult
from certmark_core.schemas.inspection import InspectionResult
from certmark_core.schemas.ownership import OwnershipResult
from certmark_core.schemas.statement import INPUTS_CERTIFICATE, Statement
from certmark_core.schemas.train_robust import TrainRobustResult
from certmark_core.schemas.triggers import TriggersResult
from certmark_core.schemas.watermark import WatermarkResult


def watermark_claim(result: WatermarkResult) -> str:
    """One sentence: what was proved, and about which model."""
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
        model, lead = "the model as deployed", "With certainty"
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
    return f"{lead}, {model} {', and '.join(claims)}{caveat}."


def inputs_claim(result: InputsResult) -> str:
    within = "" if result.input_range == "none" else ", within the input range"
    solved = result.certified_by_solver
    return (
        f"With certainty, the model as deployed gets {result.counts['certified']:,} of these "
        f"{len(result.inputs):,} inputs right under any change of at most "
        f"{figure(result.epsilon, digits=6)} in {norm_name(result.norm)}{within}."
    ) + (f" Of those proofs, {solved:,} rest on a floating-point solver." if solved else "")


def certificate_claim(statement: Statement) -> str:
    if statement.predicate_type == INPUTS_CERTIFICATE:
        return inputs_claim(InputsResult.model_validate(statement.predicate, extra="ignore"))
    return watermark_claim(WatermarkResult.model_validate(statement.predicate, extra="ignore"))


def watermark(result: WatermarkResult) -> None:
    accuracy = "estimated accuracy" if result.guarantee == "none" else "certified accuracy"
    table(
        (f"{norm_name(result.norm)} radius", "relative radius", accuracy, "by the published bound"),
        (
            (
                figure(p.radius),
                figure(p.relative_radius),
                *map(percent, (p.accuracy, p.published_accuracy)),
            )
            for p in result.curve
        ),
    )
    draws = f", {result.samples:,} draws" if result.samples else ""
    say(f"Method {result.method}, {result.dimension:,} weights{draws}.")
    say(watermark_claim(result), "bold")


def inputs(result: InputsResult) -> None:
    table(
        (f"{norm_name(result.norm)} radius", "certified accuracy"),
        ((figure(point.radius), percent(point.accuracy)) for point in result.curve),
    )
    counts = ", ".join(f"{count:,} {status}" for status, count in result.counts.items())
    say(f"{counts}. The mean radius is {figure(result.mean_radius)}.")
    say(inputs_claim(result), "bold")


def triggers(result: TriggersResult) -> None:
    say(
        f"Made {result.count} `{result.scheme}` triggers for {result.classes} classes, as "
        f"{result.dataset}. The service drew the labels and signed a commitment to them; "
        f"{result.threshold} matches prove ownership."
    )


def embedding(result: EmbedResult) -> None:
    table(
        ("", "before", "after"),
        [
            ("accuracy", percent(result.accuracy_before), percent(result.accuracy_after)),
            ("triggers", percent(result.trigger_accuracy_before), percent(result.trigger_accuracy)),
        ],
    )
    say(f"Embedded with the `{result.recipe}` recipe in {result.steps:,} steps, as {result.model}.")


def robust_training(result: TrainRobustResult) -> None:
    points = [point.model_dump() for point in result.history]
    table(
        [name.replace("_", " ") for name in points[0]],
        ([figure(value) for value in point.values()] for point in points),
    )
    say(f"Trained with the `{result.recipe}` recipe in {result.steps:,} steps, as {result.model}.")


def attack(result: AttackResult) -> None:
    places = {None: "-", True: "inside", False: "outside"}
    fields = ("epoch", "iteration", "sparsity", "bits")
    table(
        (
            *fields,
            "accuracy",
            "triggers",
            f"{norm_name(result.norm)} moved",
            "certified",
            "so it is",
        ),
        (
            (
                *(figure(getattr(step, field)) for field in fields),
                percent(step.test_accuracy),
                percent(step.trigger_accuracy),
                f"{step.distance:.3g}",
                figure(step.certified_radius),
                places[step.inside_certificate],
            )
            for step in result.steps
        ),
    )
    say(f"The model after `{result.attack}` is {result.model}.")


def ownership_claim(result: OwnershipResult) -> str:
    found = f"The suspect matches {result.plain_matches} of {result.count} labels"
    if result.smoothed is not None:
        found += f", and {result.smoothed.matches} under noise"
    if result.p_value is None:
        return f"{found}. The service did not draw these labels, so there is no p-value."
    return (
        f"Watermark {'detected' if result.decision == 'detected' else 'not detected'}. {found}; "
        f"{result.threshold} are needed at significance {result.significance:g}. An innocent "
        f"model does as well with probability at most {figure(result.p_value, ROUND_CEILING)}. "
        "That is for one test, and this project has made "
        f"{result.trigger_sets} trigger set(s) and {result.tests} test(s)."
    )


def ownership(result: OwnershipResult) -> None:
    say(ownership_claim(result), "bold")


def _shape(sizes: tuple[int, ...]) -> str:
    return "×".join(map(str, sizes))


def inspection(result: InspectionResult) -> None:
    model, data = result.model, result.dataset
    say(
        f"Model: {model.format}{f' as {model.architecture}' if model.architecture else ''}, from "
        f"{_shape(model.input_shape)} to {model.classes} classes, with {model.dimension:,} weights."
    )
    tensors = [(name, _shape(shape) or "1", "weight") for name, shape in model.weights.items()]
    tensors += [(name, _shape(shape) or "1", "fixed") for name, shape in model.buffers.items()]
    table(("tensor", "shape", "counts as"), tensors, right=False)
    table(
        ("job", "method", "supported"),
        ((m.kind, m.method, f"no: {m.obstacle}" if m.obstacle else "yes") for m in result.methods),
        right=False,
    )
    notices("Assumed", model.assumptions)
    notices("Repaired", model.repairs)
    notices("Warning", model.warnings)
    if data is not None:
        say(
            f"Data: {data.format}, {data.count:,} inputs of {_shape(data.shape)} {data.dtype}, "
            f"in {data.classes} classes."
        )
        notices("Repaired", data.repairs)
        notices("Warning", data.warnings)
        say(
            f"Accuracy: {percent(result.accuracy)}, {result.correct:,} of {result.tried:,}.", "bold"
        )
