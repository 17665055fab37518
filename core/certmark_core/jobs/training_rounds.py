"""The rounds of every job that changes a model's weights.

A job alternates between two sorts of round. One shard trains for some seconds from the last
checkpoint. At each mark, several shards measure that checkpoint side by side.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from certmark_core.data.dataset import Dataset
from certmark_core.graph.graph import Graph
from certmark_core.jobs.protocol import (
    SHARD_SECONDS,
    SHARDS_PER_ROUND,
    Finished,
    Inputs,
    Json,
    Round,
)
from certmark_core.smoothing.margins import count_hits
from certmark_core.training.checkpoint import Checkpoint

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


@dataclass(frozen=True)
class Course:
    """`marks` are the rising step counts at which the model is measured. The last ends the job.

    `measure` takes the model on the job's device. Accuracy on `test` is measured at the marks in
    `tested`, or at all of them.
    """

    process: Process
    marks: Sequence[int]
    measure: Callable[[Graph], Json]
    test: Dataset | None = None
    tested: Collection[int] | None = None
    stage: str = "training"


@dataclass(frozen=True)
class Record:
    """One mark. `loss` is the mean since the mark before, and `figures` come from `measure`."""

    step: int
    loss: float
    accuracy: float | None
    figures: Json


@dataclass(frozen=True)
class Trained:
    """The last model, on the CPU, a record for each mark, and the last checkpoint."""

    graph: Graph
    records: Sequence[Record]
    checkpoint: Checkpoint


def advance_course(
    course: Course, inputs: Inputs, finished: Finished | None, context: Json | None = None
) -> Round | Trained:
    """The next round, or the end. Every round's state and shards carry `context` by that name."""
    state: Json = {"checkpoint": None, "step": 0, "loss_sum": 0.0, "records": []}
    discard = []
    if finished is not None:
        state = dict(finished.state)
        if "checkpoint" in finished.answers[0]:
            discard = [state["checkpoint"]] if state["checkpoint"] else []
            state |= finished.answers[0]
        else:
            state["records"] = [*state["records"], _gathered(state, finished.answers)]
    if len(state["records"]) == len(course.marks):
        last = _checkpoint(course, state, inputs)
        graph = last.applied_to(course.process.graph).to("cpu")
        return Trained(graph, _records(state["records"]), last)

    state["context"] = context
    step, mark = state["step"], course.marks[len(state["records"])]
    tasks = [{"until": mark}] if step < mark else [{}, *_test_ranges(course, mark)]
    shards = [{"checkpoint": state["checkpoint"], "context": context} | task for task in tasks]
    stage = f"{course.stage}: step {step:,} of {course.marks[-1]:,}"
    return Round(shards, state, 0.99 * step / course.marks[-1], stage, discard)


def run_course(course: Course, shard: Json, inputs: Inputs) -> Json:
    checkpoint = _checkpoint(course, shard, inputs)
    if "until" in shard:
        size = sum(weight.numel() for weight in checkpoint.weights.values())
        seconds = max(_TRAINING_SECONDS, size / _CHECKPOINT_WEIGHTS_PER_SECOND)
        reached = course.process.run(checkpoint, shard["until"], seconds)
        path = inputs.folder / "checkpoint.safetensors"
        reached.save(path)
        return {"checkpoint": inputs.keep(path), "step": reached.step, "loss_sum": reached.loss_sum}

    graph = checkpoint.applied_to(course.process.graph).to(inputs.device)
    if course.test is None or "start" not in shard:
        return {"figures": course.measure(graph)}
    # Evenly spread, since data sets are often sorted by class.
    count = min(len(course.test), MAX_TEST_ROWS)
    rows = np.arange(shard["start"], shard["stop"]) * len(course.test) // count
    return {"right": count_hits(graph, course.test, rows, inputs.device), "rows": len(rows)}


def _checkpoint(course: Course, holder: Json, inputs: Inputs) -> Checkpoint:
    if holder["checkpoint"] is None:
        return Checkpoint.start(course.process.graph)
    return Checkpoint.load(inputs.fetch(holder["checkpoint"]))


def _test_ranges(course: Course, mark: int) -> list[Json]:
    if course.test is None or (course.tested is not None and mark not in course.tested):
        return []
    count = min(len(course.test), MAX_TEST_ROWS)
    size = _TEST_VALUES_PER_SHARD // math.prod(course.process.graph.input_shape)
    size = max(size, math.ceil(count / (SHARDS_PER_ROUND - 1)))
    return [{"start": at, "stop": min(at + size, count)} for at in range(0, count, size)]


def _gathered(state: Json, answers: Sequence[Json]) -> Json:
    measured, *tests = answers
    rows = sum(test["rows"] for test in tests)
    accuracy = sum(test["right"] for test in tests) / rows if rows else None
    return {"step": state["step"], "loss_sum": state["loss_sum"], "accuracy": accuracy} | measured


def _records(stored: Sequence[Json]) -> list[Record]:
    records, step, loss_sum = [], 0, 0.0
    for each in stored:
        loss = (each["loss_sum"] - loss_sum) / max(1, each["step"] - step)
        step, loss_sum = each["step"], each["loss_sum"]
        records.append(Record(step, loss, each["accuracy"], each["figures"]))
    return records
