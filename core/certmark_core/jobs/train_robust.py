"""The `train_robust` job: train a model to keep its answers when its inputs move."""

import math
from collections.abc import Iterator

import numpy as np

from certmark_core.bounds.regions import Ball
from certmark_core.data.dataset import Dataset
from certmark_core.graph.feeding import require_numbers
from certmark_core.jobs.input_rows import first_outside_range
from certmark_core.jobs.protocol import Inputs, Outcome
from certmark_core.jobs.training_rounds import Course, Trained, course_kind
from certmark_core.jobs.training_start import NewModel, begin_training, fit_warnings
from certmark_core.robustness import robust_recipes
from certmark_core.robustness.probe import Probe, probe_size
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.train_robust import RobustPoint, TrainRobust, TrainRobustResult
from certmark_core.training.loop import USUAL_REMEDY, Training
from certmark_core.training.recipe import Task
from certmark_core.training.schedule import Schedule

_HISTORY_POINTS = 10
_NEAR_CHANCE = 0.02


def _ball(spec: TrainRobust, inputs: Inputs) -> Ball:
    options = inputs.model_source("model")[1] if spec.model else spec.new_model_options
    return Ball.within(options.input_range, spec.norm, spec.epsilon)


def _begin(spec: TrainRobust, inputs: Inputs) -> NewModel:
    new = begin_training(spec, inputs)
    graph, ball = new.starting_graph(inputs), _ball(spec, inputs)
    require_numbers(graph)
    for field in ("dataset", "test_dataset") if spec.test_dataset else ("dataset",):
        data = inputs.dataset(field)
        if outside := first_outside_range(ball, data, np.arange(len(data)), graph.input_shape):
            (row, x), where = outside, "upload the model with" if spec.model else "give"
            raise InputError(
                "outside_input_range",
                f"Row {row} of `{field}` (counting from 0) leaves the model's input range: its "
                f"values run from {x.min():.9g} to {x.max():.9g}.",
                f"Upload the data before normalisation, or {where} an `input_range` that holds "
                "it, or `none`.",
            )
    return new


def _plan(spec: TrainRobust, new: NewModel, inputs: Inputs) -> Course:
    graph, data, ball = new.starting_graph(inputs), inputs.dataset("dataset"), _ball(spec, inputs)
    test = inputs.dataset("test_dataset") if spec.test_dataset else data
    schedule = robust_recipes.choose_schedule(spec, len(data), inputs.seed)
    used = robust_recipes.choose_recipe(spec, graph, min(len(data), schedule.batch_size))
    recipe = robust_recipes.make_recipe(used, Task(graph, spec.freeze_buffers), ball)
    remedy = USUAL_REMEDY
    if used.bounds is not None:
        remedy += " Bounds overflow in a deep network: lower `epsilon`, or use the recipe `at`."
    probe = Probe(test, probe_size(graph, used, len(test)), used, ball, inputs.device)

    def conclude(trained: Trained) -> Outcome:
        history = tuple(_history(probe, schedule, trained))
        result = TrainRobustResult(
            **dict(used),
            **dict(schedule.used),
            accuracy_on="test_dataset" if spec.test_dataset else "dataset",
            probe_size=probe.size,
            history=history,
            warnings=(
                *_warnings(spec, history, test),
                *trained.warnings,
                *fit_warnings(spec, graph, inputs),
            ),
        )
        return new.outcome(result, trained.graph, inputs)

    marks = {schedule.steps * at // _HISTORY_POINTS for at in range(_HISTORY_POINTS + 1)}
    training = Training(graph, data, recipe, schedule, remedy=remedy)
    return Course(training, sorted(marks), probe.measure, conclude, test)


def _history(probe: Probe, schedule: Schedule, trained: Trained) -> Iterator[RobustPoint]:
    for record, loss in zip(trained.records, [None, *trained.mean_losses()], strict=True):
        ball = robust_recipes.make_threat(probe.used, probe.ball).at(record.step / schedule.steps)
        yield RobustPoint(
            epoch=record.step / schedule.steps_per_epoch,
            epsilon=0.0 if probe.used.ramp is None else float(ball.epsilon),
            loss=loss,
            accuracy=record.accuracy,
            **record.figures,
        )


def _warnings(
    spec: TrainRobust, history: tuple[RobustPoint, ...], test: Dataset
) -> Iterator[Notice]:
    last, commonest = history[-1], np.bincount(test.y).max() / len(test)
    accuracy = last.accuracy if last.noisy_accuracy is None else last.noisy_accuracy
    size = "`noise_std`" if spec.recipe == "gaussian" else "`epsilon`"
    if accuracy <= commonest + _NEAR_CHANCE:
        yield Notice(
            code="near_chance",
            message=f"Accuracy is {accuracy:.1%}, and always answering the commonest class "
            f"gets {commonest:.1%}. Lower {size}, or train for more `epochs`.",
        )
    before, after = (
        math.inf if point.probe_loss is None else point.probe_loss for point in (history[0], last)
    )
    if after >= before:
        yield Notice(
            code="loss_did_not_fall",
            message="The recipe's loss on the probe is no lower than before training. Lower "
            f"`learning_rate` or {size}, or train for more `epochs`.",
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


KIND = course_kind(NewModel, _begin, _plan)
