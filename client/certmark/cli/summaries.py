"""Each kind of result, for a person to read."""

from certmark.cli.output import notices, say, table
from certmark_core.certificates.formatting import figure, percent
from certmark_core.claims.ownership import evidence
from certmark_core.claims.registry import AnyCertificate
from certmark_core.data.messages import shape_text
from certmark_core.schemas.attack import AttackResult
from certmark_core.schemas.base import Schema, norm_name
from certmark_core.schemas.embed import EmbedResult
from certmark_core.schemas.inspection import InspectionResult
from certmark_core.schemas.ownership import OwnershipResult
from certmark_core.schemas.train_robust import TrainRobustResult
from certmark_core.schemas.triggers import TriggersResult


def certified(kind: AnyCertificate, result: Schema) -> None:
    summary = kind.summary(result)
    table(summary.headings, summary.rows)
    say(summary.line)
    say(kind.sentence(result), "bold")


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


def ownership(result: OwnershipResult) -> None:
    say(evidence.sentence(result), "bold")


def inspection(result: InspectionResult) -> None:
    model, data = result.model, result.dataset
    say(
        f"Model: {model.format}{f' as {model.architecture}' if model.architecture else ''}, from "
        f"{shape_text(model.input_shape)} to {model.classes} classes, "
        f"with {model.dimension:,} weights."
    )
    tensors = [(name, shape_text(shape or (1,)), "weight") for name, shape in model.weights.items()]
    tensors += [(name, shape_text(shape or (1,)), "fixed") for name, shape in model.buffers.items()]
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
            f"Data: {data.format}, {data.count:,} inputs of {shape_text(data.shape)} {data.dtype}, "
            f"in {data.classes} classes."
        )
        notices("Repaired", data.repairs)
        notices("Warning", data.warnings)
        say(
            f"Accuracy: {percent(result.accuracy)}, {result.correct:,} of {result.tried:,}.", "bold"
        )
