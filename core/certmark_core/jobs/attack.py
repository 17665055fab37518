"""The `attack` job: try to remove a watermark, and compare each step with its certificate."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from glob import escape

from certmark_core.graph.graph import Graph
from certmark_core.graph.hits import margins
from certmark_core.jobs.protocol import Inputs, Json, Outcome
from certmark_core.jobs.training_rounds import Course, Measures, Process, Trained, course_kind
from certmark_core.jobs.training_start import NewModel, fit_warnings
from certmark_core.schemas.attack import (
    MAX_ATTACK_STEPS,
    TRAINING_ATTACKS,
    Attack,
    AttackResult,
    AttackStep,
    CertifiedBall,
)
from certmark_core.schemas.base import Notice, Schema, norm_name
from certmark_core.schemas.errors import InputError
from certmark_core.smoothing.counting import Trial
from certmark_core.training.loop import Training
from certmark_core.training.recipe import Recipe, Task
from certmark_core.training.schedule import Schedule
from certmark_core.watermark.cited_certificate import certified_ball, movement, require_same_subject
from certmark_core.watermark.removal_attacks import (
    Compression,
    distillation,
    easiest_target,
    gradient_attack,
    pruned,
    quantized,
)
from certmark_core.watermark.trial import make_trial

_SPARSITIES = (0.1, 0.3, 0.5, 0.7, 0.9)
_BITS = (8, 6, 4, 3, 2)
_ITERATIONS = 200
_GRADIENT_STEPS = 4


class GradientAim(Schema):
    """The ball and the class that `gradient` aims for. The other attacks have neither."""

    radius: float = 0.0
    target_class: int = 0


@dataclass(frozen=True)
class _Plan:
    """`labels` gives each mark's own field of `AttackStep`, and `details` those of the result."""

    process: Process
    labels: dict[int, Json]
    details: Json = field(default_factory=dict)


@dataclass(frozen=True)
class _Setting:
    spec: Attack
    trial: Trial
    ball: CertifiedBall | None
    norm: float
    test_field: str | None


def _setting(spec: Attack, inputs: Inputs) -> _Setting:
    ball, norm = None, spec.norm or 2.0
    parameters: Sequence[str] | None = spec.parameters
    if spec.certificate is not None:
        ball = certified_ball(inputs.certificate("certificate"), inputs.model_sha256("model"))
        norm = ball.norm
        if spec.norm not in (None, norm):
            raise InputError(
                "wrong_norm",
                f"The certificate is for {norm_name(norm)}, and `norm` is {spec.norm:g}.",
                "Leave `norm` out: each step shows its l2 and l∞ distances in any case.",
            )
        if spec.attack == "gradient" and parameters is None:
            parameters = [escape(name) for name in ball.perturbed]
    graph, triggers = inputs.model("model").graph, inputs.dataset("triggers")
    trial = make_trial(graph, triggers, inputs.device, parameters)
    test_field = "test_dataset" if spec.test_dataset else "dataset" if spec.dataset else None
    return _Setting(spec, trial, ball, norm, test_field)


def _begin(spec: Attack, inputs: Inputs) -> GradientAim:
    model = inputs.model("model")
    fit_warnings(spec, model.graph, inputs)
    setting, classes = _setting(spec, inputs), model.graph.classes
    if spec.certificate is not None:
        cited, options = inputs.certificate("certificate"), inputs.model_source("model")[1]
        require_same_subject(cited, options, model.info, inputs.dataset_files("triggers"))
    if spec.attack != "gradient":
        return GradientAim()
    radius = spec.radius or (setting.ball.radius if setting.ball else 0.0)
    if radius == 0:
        raise InputError(
            "no_radius", "The certificate's radius is 0, which leaves no room.", "Give a `radius`."
        )
    target = easiest_target(setting.trial) if spec.target_class is None else spec.target_class
    if target >= classes:
        raise InputError(
            "no_such_class",
            f"`target_class` is {target}, but the model's classes are 0 to {classes - 1}.",
            "Choose one of those, or leave it out.",
        )
    return GradientAim(radius=radius, target_class=target)


def _plan(setting: _Setting, aim: GradientAim, inputs: Inputs) -> _Plan:
    spec, trial = setting.spec, setting.trial
    if spec.attack in TRAINING_ATTACKS:
        return _retraining(spec, trial, inputs)
    if spec.attack == "gradient":
        iterations = spec.iterations or _ITERATIONS
        descent = gradient_attack(
            trial,
            inputs.dataset("triggers"),
            target=aim.target_class,
            radius=aim.radius,
            norm=setting.norm,
            iterations=iterations,
            seed=inputs.seed if spec.seed is None else spec.seed,
        )
        marks = (math.ceil(iterations * (k + 1) / _GRADIENT_STEPS) for k in range(_GRADIENT_STEPS))
        return _Plan(descent, {mark: {"iteration": mark} for mark in marks}, dict(aim))
    name, compress, levels = {
        "prune": ("sparsity", pruned, spec.sparsity or _SPARSITIES),
        "quantize": ("bits", quantized, spec.bits or _BITS),
    }[spec.attack]
    process = Compression(trial.graph, trial.selection.tensors, compress, levels)
    return _Plan(process, {mark: {name: level} for mark, level in enumerate(levels, 1)})


def _retraining(spec: Attack, trial: Trial, inputs: Inputs) -> _Plan:
    data, task = inputs.dataset("dataset"), Task(trial.graph, spec.freeze_buffers)
    recipes: dict[str, Recipe] = {
        "finetune": task,
        "distill_hard": partial(distillation, task, None),
        "distill_soft": partial(distillation, task, spec.temperature or 1.0),
    }
    schedule = Schedule.of(
        spec,
        len(data),
        epochs=5,
        batch_size=128,
        learning_rate=1e-4,
        seed=inputs.seed,
        one_cycle=False,
    )
    trained = list(trial.selection.tensors)
    training = Training(trial.graph, data, recipes[spec.attack], schedule, trained, clip=math.inf)
    marks = schedule.epoch_ends(MAX_ATTACK_STEPS)
    labels = {mark: {"epoch": mark / schedule.steps_per_epoch} for mark in marks}
    return _Plan(training, labels, {"training": schedule.used})


def _course(spec: Attack, aim: GradientAim, inputs: Inputs) -> Course:
    setting = _setting(spec, inputs)
    trial, plan = setting.trial, _plan(setting, aim, inputs)

    def measure(model: Graph) -> Measures:
        matches = int((margins(model, trial.x, trial.y) > 0).sum())
        moved = movement(trial.graph, model, setting.norm, setting.ball)
        return {"matches": matches, "trigger_accuracy": matches / len(trial.y)} | moved

    def conclude(trained: Trained) -> Outcome:
        before, *steps = (
            AttackStep(**plan.labels.get(at.step, {}), test_accuracy=at.accuracy, **at.figures)
            for at in trained.records
        )
        result = AttackResult(
            attack=spec.attack,
            norm=setting.norm,
            before=before,
            steps=steps,
            accuracy_on=setting.test_field,
            certified=setting.ball,
            **plan.details,
            warnings=(*_warnings(setting, steps), *fit_warnings(spec, trial.graph, inputs)),
        )
        return NewModel().outcome(result, trained.graph, inputs)

    test = inputs.dataset(setting.test_field) if setting.test_field else None
    return Course(plan.process, [0, *plan.labels], measure, conclude, test, stage=spec.attack)


def _warnings(setting: _Setting, steps: Sequence[AttackStep]) -> Iterator[Notice]:
    if setting.ball and any(step.buffers_changed for step in steps):
        yield Notice(
            code="buffers_changed",
            message="Training changed BatchNorm's running statistics, which no certificate covers, "
            "however near the weights stay. Set `freeze_buffers` to keep them.",
        )
    elif any(step.fixed_changed for step in steps):
        yield Notice(
            code="fixed_changed",
            message="The attack changed weights that the certificate holds fixed. Give it the "
            "certificate's `parameters` to stay within them.",
        )
    smoothed = setting.ball is not None and setting.ball.guarantee == "probabilistic"
    if smoothed and any(step.inside_certificate and step.trigger_accuracy < 0.5 for step in steps):
        yield Notice(
            code="smoothed_certificate",
            message="Most triggers were lost inside the certified radius. The certificate is about "
            "the smoothed model, so give it to `verify_ownership`, which then adds its noise.",
        )
    if setting.test_field == "dataset" and setting.spec.attack in TRAINING_ATTACKS:
        yield Notice(
            code="no_test_data",
            message="Accuracy was measured on the attacker's training data. Give `test_dataset` "
            "for a fair figure.",
        )


KIND = course_kind(GradientAim, _begin, _course)
