"""The `embed` job: train a watermark into a model."""

from collections.abc import Iterator

import torch

from certmark_core.bounds.intervals import require_interval_rules
from certmark_core.claims.ownership.false_claims import two_digits
from certmark_core.graph.graph import Graph
from certmark_core.graph.hits import margins
from certmark_core.jobs.protocol import Inputs, Outcome
from certmark_core.jobs.training_rounds import Course, Measures, Trained, course_kind
from certmark_core.jobs.training_start import NewModel, begin_training, fit_warnings
from certmark_core.jobs.trigger_order import require_same_columns, require_same_order
from certmark_core.models.model import sizes_of
from certmark_core.robustness.marking_cost import cost_warnings, input_cost
from certmark_core.schemas.base import Notice
from certmark_core.schemas.embed import Embed, EmbedPoint, EmbedResult, RecipeUsed
from certmark_core.training.loop import USUAL_REMEDY, Training
from certmark_core.training.recipe import Task
from certmark_core.training.schedule import Schedule
from certmark_core.watermark import embed_settings
from certmark_core.watermark.trial import make_trial
from certmark_core.watermark.trigger_losses import LEAST_NOISE_SHARE, NOISE_SHARE, Embedding

_HISTORY_POINTS = 10
_NOTABLE_ACCURACY_LOSS = 0.05


def _plan(spec: Embed, new: NewModel, inputs: Inputs) -> Course:
    if not new.graph:
        require_same_order(inputs)
    graph, data = new.starting_graph(inputs), inputs.dataset("dataset")
    test = inputs.dataset("test_dataset") if spec.test_dataset else data
    for each in (data, test):
        require_same_columns(inputs, each)
    trial = make_trial(graph, inputs.dataset("triggers"), inputs.device)
    used = embed_settings.choose_recipe(spec, graph, len(trial.y))
    schedule = embed_settings.choose_schedule(spec, graph, used.recipe, len(data), inputs.seed)
    remedy = USUAL_REMEDY
    if used.noise_std is not None:
        remedy += " If it happens again, lower `noise_std`."
    if used.recipe == "interval":
        require_interval_rules(graph, "Use the recipe `noise`, which takes any model.")
        remedy += " Intervals overflow in a deep network: use the recipe `noise` for one."
    recipe = Embedding(
        Task(graph, spec.freeze_buffers),
        (trial.x, trial.y),
        embed_settings.trigger_loss(spec, used, graph, schedule.steps),
        spec.trigger_weight,
        used.trigger_batch_size,
    )

    def measure(model: Graph) -> Measures:
        return {"trigger_accuracy": float((margins(model, trial.x, trial.y) > 0).double().mean())}

    def conclude(trained: Trained) -> Outcome:
        result = _result(spec, used, schedule, trained)
        cost = None if new.graph else input_cost(graph, trained.graph, test, inputs.device)
        warnings = (
            *_warnings(result, graph, len(trial.y)),
            *cost_warnings(cost),
            *trained.warnings,
            *fit_warnings(spec, graph, inputs),
        )
        result = result.model_copy(update={"warnings": warnings, "input_cost": cost})
        return new.outcome(result, trained.graph, inputs)

    paced = embed_settings.is_paced(spec, used, graph)
    kept = {NOISE_SHARE: torch.tensor(LEAST_NOISE_SHARE, dtype=torch.float64)} if paced else {}
    return Course(
        Training(graph, data, recipe, schedule, remedy=remedy, recipe_buffers=kept),
        marks=[0, *schedule.epoch_ends(_HISTORY_POINTS)],
        measure=measure,
        conclude=conclude,
        test=test,
        tested=(0, schedule.steps),
        stage="embedding",
    )


def _result(spec: Embed, recipe: RecipeUsed, schedule: Schedule, trained: Trained) -> EmbedResult:
    before, *later = trained.records
    history = tuple(
        EmbedPoint(epoch=each.step / schedule.steps_per_epoch, loss=loss, **each.figures)
        for each, loss in zip(later, trained.mean_losses(), strict=True)
    )
    used = dict(recipe)
    if (share := trained.checkpoint.buffers.get(NOISE_SHARE)) is not None:
        used["noise_std"] = two_digits(float(share) * used["noise_std"])
    return EmbedResult(
        **used,
        **dict(schedule.used),
        accuracy_before=before.accuracy,
        accuracy_after=later[-1].accuracy,
        accuracy_on="test_dataset" if spec.test_dataset else "dataset",
        trigger_accuracy_before=before.figures["trigger_accuracy"],
        trigger_accuracy=history[-1].trigger_accuracy,
        history=history,
        warnings=(),
    )


def _warnings(result: EmbedResult, graph: Graph, triggers: int) -> Iterator[Notice]:
    if result.trigger_accuracy < 1:
        remedy = "Train for more `epochs`, raise `trigger_weight`, or ask for less noise."
        if (weights := sizes_of(graph)["dimension"]) < triggers:
            remedy = (
                f"Its {weights:,} weights are probably too few for {triggers:,} random labels. "
                "Mark a larger model, such as one with a hidden layer."
            )
        yield Notice(
            code="triggers_missed",
            message=f"The model gives only {result.trigger_accuracy:.1%} of the triggers their "
            f"labels. {remedy}",
        )
    if result.accuracy_after < result.accuracy_before - _NOTABLE_ACCURACY_LOSS:
        yield Notice(
            code="accuracy_fell",
            message=f"Accuracy fell from {result.accuracy_before:.1%} to "
            f"{result.accuracy_after:.1%}. Lower `learning_rate`, or ask for less noise.",
        )
    if result.accuracy_on == "dataset":
        yield Notice(
            code="no_test_data",
            message="Accuracy was measured on the training data. Give `test_dataset` for a fair "
            "figure.",
        )
    if result.recipe == "interval" and not embed_settings.is_shallow(graph):
        yield Notice(
            code="deep_for_intervals",
            message="Intervals widen with every layer, so they may prove little of this model. "
            "The recipe `noise` suits a deep network better.",
        )


KIND = course_kind(NewModel, begin_training, _plan)
