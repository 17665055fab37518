"""The rounds of every job that changes a model's weights.

A job alternates between two sorts of round. One shard trains for some seconds from the last
checkpoint. At each mark, several shards measure that checkpoint side by side.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from certmark_core.data.dataset import Dataset
from certmark_core.graph.feeding import input_values
from certmark_core.graph.graph import Graph
from certmark_core.graph.hits import count_hits
from certmark_core.jobs.protocol import (
    SHARD_SECONDS,
    SHARDS_PER_ROUND,
    Finished,
    Inputs,
    JobKind,
    Json,
    Outcome,
    Round,
    Span,
    Spec,
    typed_kind,
)
from certmark_core.schemas.base import Notice, Schema
from certmark_core.training.loop import Checkpoint

Context = TypeVar("Context", bound=Schema)
Measures = Mapping[str, bool | int | float | None]

MAX_TEST_ROWS = 10_000

_TRAINING_SECONDS = 2 * SHARD_SECONDS
_TEST_VALUES_PER_SHARD = 1 << 21
# A large model's checkpoint takes long to store, so its shards train for longer.
_CHECKPOINT_WEIGHTS_PER_SECOND = 1e6


class Process(Protocol):
    """A `Training`, or any other way of changing weights step by step."""

    @property
    def graph(self) -> Graph:
        """The model at step 0, on the job's device."""

    def run(self, start: Checkpoint, until: int, seconds: float) -> Checkpoint: ...


class MarkRecord(Schema):
    """What was measured at one mark. `loss_sum` adds up every step so far."""

    step: int
    loss_sum: float
    accuracy: float | None
    figures: Measures


@dataclass(frozen=True)
class Trained:
    """The last model, on the CPU, a record for each mark, and the last checkpoint."""

    graph: Graph
    records: Sequence[MarkRecord]
    checkpoint: Checkpoint

    @property
    def warnings(self) -> tuple[Notice, ...]:
        if self.checkpoint.parts.normalised == 1:
            return ()
        message = (
            "The GPU ran out of memory, so BatchNorm took its statistics over parts of each "
            "batch. Small parts can cost accuracy. Use a GPU with more free memory, or set "
            "`freeze_buffers`."
        )
        return (Notice(code="batch_norm_split", message=message),)

    def mean_losses(self) -> list[float]:
        """For each mark after the first, over the steps since the mark before."""
        return [(b.loss_sum - a.loss_sum) / (b.step - a.step) for a, b in pairwise(self.records)]


@dataclass(frozen=True)
class Course:
    """`marks` are the step counts, rising from 0, at which the model is measured.

    `measure` takes the model on the job's device. Accuracy on `test` is measured at the marks in
    `tested`, or at all of them. After the last mark, `conclude` ends the job.
    """

    process: Process
    marks: Sequence[int]
    measure: Callable[[Graph], Measures]
    conclude: Callable[[Trained], Outcome]
    test: Dataset | None = None
    tested: Collection[int] | None = None
    stage: str = "training"


class Reached(Schema):
    """Where training stands. `checkpoint` is a kept file's key, or None before the first step."""

    checkpoint: str | None
    step: int
    loss_sum: float


class CourseState(Reached):
    context: Json
    records: list[MarkRecord]


class MeasureShard(Schema):
    checkpoint: str | None
    context: Json


class TrainShard(MeasureShard):
    """Train for some seconds, but not past the step `until`."""

    until: int


class AccuracyShard(MeasureShard, Span):
    """Classify a span of the test rows."""


class Measured(Schema):
    figures: Measures


class Classified(Schema):
    right: int
    rows: int


CourseShard = TrainShard | AccuracyShard | MeasureShard
CourseAnswer = Reached | Classified | Measured


def course_kind(
    context: type[Context],
    begin: Callable[[Spec, Inputs], Context],
    plan: Callable[[Spec, Context, Inputs], Course],
) -> JobKind[Spec]:
    """`begin` checks the job, and makes once the choices on which all its shards must agree.

    Those are the `context`, from which `plan` builds the course again for every call.
    """

    def advance(
        spec: Spec, inputs: Inputs, finished: Finished[CourseState, CourseAnswer] | None
    ) -> Round[CourseState, CourseShard] | Outcome:
        discard = []
        if finished is None:
            chosen = begin(spec, inputs).model_dump(mode="json")
            state = CourseState(context=chosen, checkpoint=None, step=0, loss_sum=0, records=[])
        elif isinstance(reached := finished.answers[0], Reached):
            discard = [finished.state.checkpoint] if finished.state.checkpoint else []
            state = finished.state.model_copy(update=dict(reached))
        else:
            state = _with_record(finished)
        course = plan(spec, context.model_validate(state.context), inputs)
        if len(state.records) == len(course.marks):
            last = _checkpoint(course, state.checkpoint, inputs)
            graph = last.applied_to(course.process.graph).to("cpu")
            return course.conclude(Trained(graph, state.records, last))
        stage = f"{course.stage}: step {state.step:,} of {course.marks[-1]:,}"
        progress = 0.99 * state.step / course.marks[-1]
        return Round(_shards(course, state), state, progress, stage, discard)

    def run(spec: Spec, shard: CourseShard, inputs: Inputs) -> CourseAnswer:
        return _run(plan(spec, context.model_validate(shard.context), inputs), shard, inputs)

    return typed_kind(advance, run)


def _with_record(finished: Finished[CourseState, CourseAnswer]) -> CourseState:
    state, tests = finished.state, finished.answers_of(Classified)
    [measured] = finished.answers_of(Measured)
    rows = sum(test.rows for test in tests)
    accuracy = sum(test.right for test in tests) / rows if rows else None
    record = MarkRecord(
        step=state.step, loss_sum=state.loss_sum, accuracy=accuracy, **dict(measured)
    )
    return state.model_copy(update={"records": [*state.records, record]})


def _shards(course: Course, state: CourseState) -> list[CourseShard]:
    measure = MeasureShard(checkpoint=state.checkpoint, context=state.context)
    if state.step < (mark := course.marks[len(state.records)]):
        return [TrainShard(**dict(measure), until=mark)]
    if course.test is None or (course.tested is not None and mark not in course.tested):
        return [measure]
    count = min(len(course.test), MAX_TEST_ROWS)
    size = _TEST_VALUES_PER_SHARD // input_values(course.process.graph)
    spans = Span.split(0, count, max(size, math.ceil(count / (SHARDS_PER_ROUND - 1))))
    return [measure, *(AccuracyShard(**dict(measure), **dict(span)) for span in spans)]


def _run(course: Course, shard: CourseShard, inputs: Inputs) -> CourseAnswer:
    checkpoint = _checkpoint(course, shard.checkpoint, inputs)
    if isinstance(shard, TrainShard):
        size = sum(weight.numel() for weight in checkpoint.weights.values())
        seconds = max(_TRAINING_SECONDS, size / _CHECKPOINT_WEIGHTS_PER_SECOND)
        reached = course.process.run(checkpoint, shard.until, seconds)
        reached.save(path := inputs.folder / "checkpoint.safetensors")
        return Reached(checkpoint=inputs.keep(path), step=reached.step, loss_sum=reached.loss_sum)

    graph = checkpoint.applied_to(course.process.graph).to(inputs.device)
    if course.test is None or not isinstance(shard, AccuracyShard):
        return Measured(figures=course.measure(graph))
    rows = _test_rows(course.test)[shard.start : shard.stop]
    return Classified(right=count_hits(graph, course.test, rows, inputs.device), rows=len(rows))


def _test_rows(test: Dataset) -> NDArray[np.int64]:
    """Evenly spread, since data sets are often sorted by class."""
    count = min(len(test), MAX_TEST_ROWS)
    return np.arange(count) * len(test) // count


def accuracy_of(graph: Graph, test: Dataset, inputs: Inputs) -> float:
    """As a course measures it, but in one call. `graph` is on the job's device."""
    rows, size = _test_rows(test), max(1, _TEST_VALUES_PER_SHARD // input_values(graph))
    parts = (rows[start : start + size] for start in range(0, len(rows), size))
    return sum(count_hits(graph, test, part, inputs.device) for part in parts) / len(rows)


def _checkpoint(course: Course, key: str | None, inputs: Inputs) -> Checkpoint:
    if key is None:
        return Checkpoint.start(course.process.graph)
    return Checkpoint.load(inputs.fetch(key))
