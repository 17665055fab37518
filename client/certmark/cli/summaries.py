"""Each kind of result, for a person to read."""

from collections.abc import Callable, Sequence
from decimal import ROUND_CEILING
from functools import partial

from certmark.cli.output import notices, say, table
from certmark.client import Client
from certmark_core.certificates.formatting import figure, percent
from certmark_core.claims.fingerprint.evidence import sentence as trace_sentence
from certmark_core.claims.ownership import evidence
from certmark_core.claims.registry import AnyCertificate
from certmark_core.claims.scores.evidence import price_of_mark
from certmark_core.claims.scores.evidence import sentence as scores_sentence
from certmark_core.data.messages import shape_text
from certmark_core.schemas.attack import AttackResult, AttackStep
from certmark_core.schemas.base import Schema, norm_name
from certmark_core.schemas.embed import EmbedResult
from certmark_core.schemas.fingerprint import FingerprintResult, Match, TraceResult
from certmark_core.schemas.inspection import InspectionResult
from certmark_core.schemas.ownership import OwnershipResult
from certmark_core.schemas.scores import (
    DEFAULT_SIGNIFICANCE,
    RIVAL_KEYS,
    MarkScoresResult,
    ScoresResult,
)
from certmark_core.schemas.spec import JobSpec
from certmark_core.schemas.train_robust import TrainRobustResult
from certmark_core.schemas.triggers import TriggersResult

_RUNNERS_UP = 3
_SUITED = {
    "bounds": "For its inputs, bounds suit this model. They are the default of `certify-inputs`, "
    "and need no smoothing where it is deployed.",
    "smoothing": "For its inputs, smoothing suits this model, since bounds prove little or nothing "
    "of it. Use `train-robust --recipe gaussian`, and then `certify-inputs --method smoothing`.",
}


def requirement(kind: AnyCertificate, spec: JobSpec, result: Schema) -> None:
    for each in kind.conditions(spec, result):
        say(f"Required: {each.required}")
        style = "bold green" if each.status == "met" else "bold red"
        say(f"{each.status.capitalize()}: {each.proved}", style)


def certified(kind: AnyCertificate, result: Schema, spec: JobSpec | None = None) -> None:
    if spec is not None:
        requirement(kind, spec, result)
    summary = kind.summary(result)
    say(kind.sentence(result))
    if summary.rows and (spec is None or kind.is_table_apt(spec)):
        table(summary.headings, summary.rows)
    say(summary.line)


def name_of_made(client: Client, result: Schema) -> None:
    made = dict(result).get("model")
    if isinstance(made, str) and (name := client.model(made).name):
        say(f"The new model is named {name}. Commands take that in place of a file.")


def fingerprint(result: FingerprintResult) -> None:
    rows = [
        ("accuracy", result.accuracy_before, result.accuracy_after),
        ("triggers", result.trigger_accuracy_before, result.trigger_accuracy),
    ]
    if rows := [row for row in rows if row[1] is not None]:
        table(("", "original", "copy"), ((name, *map(percent, shares)) for name, *shares in rows))
    if result.agreement is not None:
        say(f"The two give the same class for {percent(result.agreement)} of the inputs.")
    if result.input_cost is not None:
        say(result.input_cost.sentence)
    say(f"Made the copy {result.model}, with {result.fingerprint} at strength {result.strength:g}.")
    say(
        f"It scores {figure(result.score)} where {figure(result.threshold, ROUND_CEILING)} is "
        f"needed, and no change of less than {figure(result.radius)} in l2 can remove the mark.",
        "bold",
    )


def matches(found: Sequence[Match]) -> None:
    table(
        ("recipient", "view", "score", "needed", "log10 p", "decision"),
        (
            (
                m.recipient,
                m.view,
                f"{m.score:.1f}",
                f"{m.threshold:.1f}",
                f"{m.log10_p:.1f}",
                m.decision,
            )
            for m in found
        ),
    )


def trace(result: TraceResult) -> None:
    named = [match for match in result.matches if match.decision == "detected"]
    matches(result.matches[: len(named) + _RUNNERS_UP])
    say(trace_sentence(named, len(result.matches), result.significance, result.traces), "bold")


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
    if result.input_cost is not None:
        say(result.input_cost.sentence)
    say(f"Embedded with the `{result.recipe}` recipe in {result.steps:,} steps, as {result.model}.")


def robust_training(result: TrainRobustResult) -> None:
    points = [point.model_dump() for point in result.history]
    table(
        [name.replace("_", " ") for name in points[0]],
        ([figure(value) for value in point.values()] for point in points),
    )
    say(f"Trained with the `{result.recipe}` recipe in {result.steps:,} steps, as {result.model}.")
    if result.noise_std is not None:
        say(f"Certify it with `--method smoothing --noise-std {result.noise_std:g} --norm 2`.")


def attack(result: AttackResult) -> None:
    places = {None: "-", True: "inside", False: "outside"}
    own = " on the attacker's data" * (result.accuracy_on == "dataset")
    columns: dict[str, Callable[[AttackStep], str]] = {
        **{
            field: partial(lambda name, step: figure(getattr(step, name)), field)
            for field in ("epoch", "iteration", "sparsity", "bits", "amount")
        },
        f"accuracy{own}": lambda step: percent(step.test_accuracy),
        "triggers": lambda step: percent(step.trigger_accuracy),
        "score": lambda step: figure(step.score),
        f"{norm_name(result.norm)} moved": lambda step: (
            "-" if step.distance is None else f"{step.distance:.3g}"
        ),
        "certified": lambda step: figure(step.certified_radius),
        "so it is": lambda step: places[step.inside_certificate],
    }
    table(list(columns), ([cell(step) for cell in columns.values()] for step in result.steps))
    if result.certified is not None and result.certified.radius_name == "radius":
        say("The certified radius is the fingerprint's, and says nothing about triggers.")
    if result.attack == "extract":
        say("Test the student with `verify-ownership`, `trace` or `verify-scores`.")
    elif result.threshold is not None:
        say(
            f"The score began at {figure(result.before.score)}, and a detection needs "
            f"{figure(result.threshold, ROUND_CEILING)}. `trace` has further views."
        )
    say(f"The model after `{result.attack}` is {result.model}.")


def ownership(result: OwnershipResult) -> None:
    say(evidence.sentence(result), "bold")


def score_mark(result: MarkScoresResult) -> None:
    say(
        f"Put a wave of amplitude {result.amplitude:g} and frequency {result.frequency:g} in the "
        f"scores, as {result.model}. It leaves the class of {percent(result.agreement)} of the "
        f"{result.probes:,} probes as it was."
    )
    say(f"The mark is {result.mark}. `verify-scores --mark` takes that, or its file.", "bold")
    _say_price_of_mark(result.mark_number or 1)


def _say_price_of_mark(number: int) -> None:
    if (least := price_of_mark(number) / (RIVAL_KEYS + 1)) > DEFAULT_SIGNIFICANCE:
        say(
            f"This is mark {number:,} of its project, and a checker pays for the earlier ones. Its "
            f"evidence can show no less than p = {least:.2g}, and `check-claim` asks for "
            f"{DEFAULT_SIGNIFICANCE:g} by default. Make the mark that you will serve in a new "
            "project, or with a new CERTMARK_DATA.",
            "bold yellow",
        )


def extraction(result: ScoresResult) -> None:
    say(scores_sentence(result), "bold")
    _say_price_of_mark(result.mark_number)


def inspection(result: InspectionResult) -> None:
    model, data = result.model, result.dataset
    network, takes = model.architecture or model.library, shape_text(model.input_shape)
    say(
        f"Model: {model.format}{f' as {network}' if network else ''}, from "
        f"{f'texts of up to {takes} tokens' if model.takes_text else takes} "
        f"to {model.classes} classes, "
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
    if result.input_method:
        say(_SUITED[result.input_method])
    notices("Assumed", model.assumptions)
    notices("Repaired", model.repairs)
    notices("Warning", model.warnings)
    if data is not None:
        held = f"inputs of {shape_text(data.shape)} {data.dtype}" if data.shape else "texts"
        say(f"Data: {data.format}, {data.count:,} {held}, in {data.classes} classes.")
        notices("Repaired", data.repairs)
        notices("Warning", data.warnings)
        say(
            f"Accuracy: {percent(result.accuracy)}, {result.correct:,} of {result.tried:,}.", "bold"
        )
