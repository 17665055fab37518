"""Try one strength: repair the marked model, test it, and decide what comes next."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from certmark_core.claims.ownership.false_claims import two_digits
from certmark_core.data.dataset import Dataset
from certmark_core.fingerprint.key import Key
from certmark_core.fingerprint.marking import Anchor, marked_weights, trainable
from certmark_core.graph.feeding import (
    examples_for,
    input_values,
)
from certmark_core.graph.graph import Graph
from certmark_core.graph.hits import margin_of, scores
from certmark_core.jobs.fingerprint.notes import STRENGTHS, Notes, Tested, accuracy_field
from certmark_core.jobs.protocol import SHARDS_PER_ROUND, Inputs, JobKind, Outcome
from certmark_core.jobs.stages import as_course, side_by_side
from certmark_core.jobs.training_rounds import MAX_TEST_ROWS, Course, Trained
from certmark_core.robustness.marking_cost import input_cost
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.fingerprint import Fingerprint
from certmark_core.schemas.training import InputCost
from certmark_core.smoothing.selection import Selection
from certmark_core.training.loop import Checkpoint, Training
from certmark_core.training.recipe import Recipe, Task
from certmark_core.training.schedule import TEXT_BATCH_SIZE, Schedule, highest_rate, steps_per_epoch
from certmark_core.watermark.trial import make_trial
from certmark_core.watermark.trigger_losses import Embedding, plain

_STEPS, _BATCH_SIZE = 300, 32
# The learning rate, unless that is more than this share of the weights' root mean square.
_RATE, _RATE_SHARE = 1e-3, 0.02
_TRIGGER_WEIGHT, _TRIGGERS_PER_STEP = 0.5, 16
_TEST_VALUES_PER_SHARD = 1 << 20


def schedule_of(spec: Fingerprint, inputs: Inputs) -> Schedule:
    rows, graph = len(inputs.dataset("dataset")), inputs.model("model").graph
    rate = min(_RATE, _RATE_SHARE * Selection.of(graph).rms, highest_rate(graph))
    batch_size = TEXT_BATCH_SIZE if graph.tokens else _BATCH_SIZE
    return Schedule.of(
        spec,
        rows,
        epochs=_STEPS / steps_per_epoch(rows, spec.batch_size or batch_size),
        batch_size=batch_size,
        learning_rate=two_digits(rate),
        seed=inputs.seed,
    )


def _key(notes: Notes, inputs: Inputs) -> Key:
    if notes.is_rehearsal:
        return Key(hashlib.sha256(f"throwaway {inputs.seed}".encode()).digest())
    return Key.of(inputs.fingerprints.own().opening)


def _marked_graph(notes: Notes, inputs: Inputs) -> Graph:
    graph = inputs.model("model").graph
    weights = marked_weights(graph.weights, notes.marked, _key(notes, inputs), notes.strength)
    return replace(graph, weights=weights).to(inputs.device)


def _copy(notes: Notes, inputs: Inputs) -> Graph:
    if notes.repaired is None:
        return _marked_graph(notes, inputs)
    return Checkpoint.load(inputs.fetch(notes.repaired)).applied_to(inputs.model("model").graph)


def cost_of(spec: Fingerprint, notes: Notes, inputs: Inputs) -> InputCost | None:
    """Of the last copy that was tried, if the job has data."""
    if (field := accuracy_field(spec)) is None:
        return None
    original = inputs.model("model").graph
    return input_cost(original, _copy(notes, inputs), inputs.dataset(field), inputs.device)


def repair(spec: Fingerprint, notes: Notes, inputs: Inputs) -> JobKind[Fingerprint]:
    def conclude(trained: Trained) -> Outcome:
        Checkpoint.start(trained.graph).save(path := inputs.folder / "repaired.safetensors")
        # Each strength has a repair of its own, and one warning of a kind is enough.
        warnings = (
            *notes.warnings,
            *(each for each in trained.warnings if each not in notes.warnings),
        )
        changes = {"stage": "test", "repaired": inputs.keep(path), "warnings": warnings}
        return Outcome(notes.model_copy(update=changes))

    def plan() -> Course:
        graph, schedule = _marked_graph(notes, inputs), schedule_of(spec, inputs)
        recipe: Recipe = (task := Task(graph, spec.freeze_buffers))
        if spec.triggers is not None:
            trial = make_trial(graph, inputs.dataset("triggers"), inputs.device)
            recipe = Embedding(task, (trial.x, trial.y), plain, _TRIGGER_WEIGHT, _TRIGGERS_PER_STEP)
        training = Training(
            graph,
            inputs.dataset("dataset"),
            recipe,
            schedule,
            trainable(inputs.model("model")),
            after_step=Anchor(graph.weights, notes.marked, _key(notes, inputs)),
        )
        stage = f"repairing at strength {notes.strength:g}"
        return Course(training, [schedule.steps], lambda _: {}, conclude, stage=stage)

    return as_course(plan)


def _test_rows(spec: Fingerprint, inputs: Inputs) -> list[tuple[str, np.ndarray]]:
    """For each shard, a data set's field and some of its rows, spread evenly over it."""
    size, shards = input_values(inputs.model("model").graph), []
    for field in filter(None, (accuracy_field(spec), spec.triggers and "triggers")):
        count = min(total := len(inputs.dataset(field)), MAX_TEST_ROWS)
        parts = min(count, SHARDS_PER_ROUND, math.ceil(count * size / _TEST_VALUES_PER_SHARD))
        shards += [
            (field, rows) for rows in np.array_split(np.arange(count) * total // count, parts)
        ]
    return shards


def _compared(
    original: Graph, copy: Graph, data: Dataset, rows: np.ndarray, inputs: Inputs
) -> Tested:
    x, labels = examples_for(original, data, rows, inputs.device)
    before, after = scores(original.to(inputs.device), x), scores(copy.to(inputs.device), x)

    def right(found: Tensor) -> int:
        return int((margin_of(found, labels, original.head) > 0).sum())

    agreeing = int((before.argmax(1) == after.argmax(1)).sum())
    return Tested(
        rows=len(x), right_before=right(before), right_after=right(after), agreeing=agreeing
    )


def test(spec: Fingerprint, notes: Notes, inputs: Inputs) -> JobKind[Fingerprint]:
    def work(number: int) -> Tested:
        original, (field, rows) = inputs.model("model").graph, _test_rows(spec, inputs)[number]
        return _compared(original, _copy(notes, inputs), inputs.dataset(field), rows, inputs)

    def conclude(answers: Sequence[Tested]) -> Outcome:
        found = {"on_data": Tested(), "on_triggers": Tested()}
        for (field, _), answer in zip(_test_rows(spec, inputs), answers, strict=True):
            found["on_triggers" if field == "triggers" else "on_data"] += answer
        return Outcome(_next(spec, notes.model_copy(update={**found, "tries": notes.tries + 1})))

    name = f"testing strength {notes.strength:g}"
    return side_by_side(name, lambda: len(_test_rows(spec, inputs)), work, Tested, conclude)


def _next(spec: Fingerprint, notes: Notes) -> Notes:
    """Halve the range of strengths. A real key that costs too much steps down by one."""
    tests = notes.on_data, notes.on_triggers
    is_harmful = any(each.loses_more_than(spec.max_accuracy_loss) for each in tests)
    is_searching = spec.strength == "auto" and accuracy_field(spec) is not None
    if not notes.is_rehearsal and not (is_searching and is_harmful):
        warnings = (*notes.warnings, *[_fall(notes)] * is_harmful)
        return notes.model_copy(update={"stage": "write", "warnings": warnings})
    place = STRENGTHS.index(notes.strength)
    harmless, harmful = (place, notes.harmful)
    if is_harmful:
        harmless, harmful = min(notes.harmless, place - 1), place
    if harmful == 0:
        raise InputError(
            "too_small",
            f"Even a strength of {STRENGTHS[0]:g} costs more accuracy than `max_accuracy_loss`.",
            "Raise that, or set `strength`. "
            + (
                "If the repair itself does the harm, lower `learning_rate`, or leave out `dataset`."
                if spec.dataset
                else "Training data, as `dataset`, would let the copy be repaired."
            ),
        )
    is_rehearsal = harmful - harmless > 1
    strength = STRENGTHS[(harmless + harmful) // 2 if is_rehearsal else harmless]
    return notes.trying(
        spec, strength, is_rehearsal=is_rehearsal, harmless=harmless, harmful=harmful
    )


def _fall(notes: Notes) -> Notice:
    falls = (
        f"{what} from {each.share('right_before'):.1%} to {each.share('right_after'):.1%}"
        for what, each in (
            ("Accuracy went", notes.on_data),
            ("The triggers went", notes.on_triggers),
        )
        if each.rows
    )
    remedy = "Lower `strength`, or give training data as `dataset` and leave `strength` at `auto`."
    return Notice(code="accuracy_fell", message=f"{'. '.join(falls)}. {remedy}")
