"""The `train_robust` job: train a model to keep its answers when its inputs move."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from certmark_core.bounds.linear.ball import Ball
from certmark_core.data.dataset import Dataset
from certmark_core.data.layout import model_inputs
from certmark_core.graph.graph import Graph
from certmark_core.jobs.protocol import Finished, Inputs, JobKind, Json, Outcome, Round
from certmark_core.jobs.training_rounds import Course, Record, advance_course, run_course
from certmark_core.jobs.training_start import (
    fit_warnings,
    prepare_start,
    starting_graph,
    trained_product,
)
from certmark_core.robustness.recipes import defaults
from certmark_core.robustness.recipes.probe import Probe, probe_size
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.train_robust import RobustPoint, TrainRobust, TrainRobustResult
from certmark_core.training.loop import USUAL_REMEDY, Training
from certmark_core.training.recipe import Task
from certmark_core.training.schedule import Schedule

_HISTORY_POINTS = 10
_VALUES_PER_CHECK = 1 << 20
_NEAR_CHANCE = 0.02


@dataclass(frozen=True)
class _Plan:
    course: Course
    probe: Probe
    schedule: Schedule


def advance(spec: TrainRobust, inputs: Inputs, finished: Finished | None) -> Round | Outcome:
    start = prepare_start(spec, inputs) if finished is None else finished.state["context"]
    graph = starting_graph(start, inputs)
    if finished is None:
        fit_warnings(spec, graph, inputs)
        _require_in_range(spec, graph, inputs)
    plan = _plan(spec, graph, inputs)
    step = advance_course(plan.course, inputs, finished, start)
    if isinstance(step, Round):
        return step
    history = tuple(_point(plan, record) for record in step.records)
    result = TrainRobustResult(
        **dict(plan.probe.used),
        **dict(plan.schedule.used),
        accuracy_on="test_dataset" if spec.test_dataset else "dataset",
        probe_size=plan.probe.size,
        history=history,
        warnings=(*_warnings(spec, history, plan.probe.data), *fit_warnings(spec, graph, inputs)),
    )
    return Outcome(result, products={"model": trained_product(start, step.graph, inputs)})


def run(spec: TrainRobust, shard: Json, inputs: Inputs) -> Json:
    graph = starting_graph(shard["context"], inputs)
    return run_course(_plan(spec, graph, inputs).course, shard, inputs)


def _ball(spec: TrainRobust, inputs: Inputs) -> Ball:
    options = inputs.model_source("model")[1] if spec.model else spec.new_model_options
    return Ball.within(options.input_range, spec.norm, spec.epsilon)


def _require_in_range(spec: TrainRobust, graph: Graph, inputs: Inputs) -> None:
    ball, size = _ball(spec, inputs), max(1, _VALUES_PER_CHECK // math.prod(graph.input_shape))
    for field in ("dataset", "test_dataset") if spec.test_dataset else ("dataset",):
        data = inputs.dataset(field)
        for start in range(0, len(data), size):
            x = model_inputs(data.x[start : start + size], graph.input_shape)
            if len(outside := (~ball.in_range(x)).nonzero()):
                row = int(outside[0])
                where = "upload the model with" if spec.model else "give"
                raise InputError(
                    "outside_input_range",
                    f"Row {start + row} of `{field}` (counting from 0) leaves the model's input "
                    f"range: its values run from {x[row].min():.9g} to {x[row].max():.9g}.",
                    f"Upload the data before normalisation, or {where} an `input_range` that "
                    "holds it, or `none`.",
                )


def _plan(spec: TrainRobust, graph: Graph, inputs: Inputs) -> _Plan:
    data, ball = inputs.dataset("dataset"), _ball(spec, inputs)
    test = inputs.dataset("test_dataset") if spec.test_dataset else data
    schedule = defaults.choose_schedule(spec, len(data), inputs.seed)
    used = defaults.choose_recipe(spec, graph, min(len(data), schedule.batch_size))
    recipe = defaults.make_recipe(used, Task(graph, spec.freeze_buffers), ball)
    remedy = USUAL_REMEDY
    if used.bounds is not None:
        remedy += " Bounds overflow in a deep network: lower `epsilon`, or use the recipe `at`."
    probe = Probe(test, probe_size(graph, used, len(test)), used, ball, inputs.device)
    marks = {schedule.steps * at // _HISTORY_POINTS for at in range(_HISTORY_POINTS + 1)}
    training = Training(graph, data, recipe, schedule, remedy=remedy)
    return _Plan(Course(training, sorted(marks), probe.measure, test), probe, schedule)


def _point(plan: _Plan, record: Record) -> RobustPoint:
    used = plan.probe.used
    ball = defaults.make_threat(used, plan.probe.ball).at(record.step / plan.schedule.steps)
    return RobustPoint(
        epoch=record.step / plan.schedule.steps_per_epoch,
        epsilon=0.0 if used.ramp is None else float(ball.epsilon),
        loss=record.loss if record.step else None,
        accuracy=record.accuracy,
        **record.figures,
    )


def _warnings(
    spec: TrainRobust, history: tuple[RobustPoint, ...], test: Dataset
) -> Iterator[Notice]:
    last, commonest = history[-1], np.bincount(test.y).max() / len(test)
    if last.accuracy <= commonest + _NEAR_CHANCE:
        yield Notice(
            code="near_chance",
            message=f"Accuracy is {last.accuracy:.1%}, and always answering the commonest class "
            f"gets {commonest:.1%}. Lower `epsilon`, or train for more `epochs`.",
        )
    before, after = (
        math.inf if point.probe_loss is None else point.probe_loss for point in (history[0], last)
    )
    if after >= before:
        yield Notice(
            code="loss_did_not_fall",
            message="The recipe's loss on the probe is no lower than before training. Lower "
            "`learning_rate` or `epsilon`, or train for more `epochs`.",
        )
    if last.certified_accuracy == 0:
        yield Notice(
            code="nothing_certified",
            message="The recipe's bounds prove no input of the probe at `epsilon`. Lower it, "
            "train for more `epochs`, or use a shallower model.",
        )
    if spec.test_dataset is None:
        yield Notice(
            code="no_test_data",
            message="`history` was measured on the training data. Give `test_dataset` for fair "
            "figures.",
        )


KIND = JobKind(TrainRobust, advance, run)
