"""The `attack` job: try to remove a mark, and compare each step with its certificate."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from glob import escape

from torch import Tensor

from certmark_core.fingerprint.disguise import disguised
from certmark_core.fingerprint.subtracting import Mark, without_small_singular_values
from certmark_core.graph.feeding import inputs_for
from certmark_core.graph.graph import Graph
from certmark_core.graph.hits import margins
from certmark_core.jobs.protocol import Inputs, Json, Outcome
from certmark_core.jobs.training_rounds import (
    Course,
    Measures,
    Process,
    Trained,
    accuracy_of,
    course_kind,
)
from certmark_core.jobs.training_start import NewModel, fit_warnings, new_student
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
from certmark_core.schemas.watermark import DEFAULT_SIGNIFICANCE
from certmark_core.smoothing.counting import Trial
from certmark_core.smoothing.selection import Selection
from certmark_core.training.loop import Training
from certmark_core.training.parts import Tensors
from certmark_core.training.recipe import Recipe, Task
from certmark_core.training.schedule import TEXT_BATCH_SIZE, Schedule, highest_rate, steps_per_epoch
from certmark_core.watermark.cited_certificate import (
    apart,
    certified_ball,
    movement,
    require_same_model,
    require_same_subject,
)
from certmark_core.watermark.extraction import extraction
from certmark_core.watermark.removal_attacks import (
    Compression,
    Replacement,
    distillation,
    easiest_target,
    gradient_attack,
    pruned,
    quantized,
)
from certmark_core.watermark.trial import make_trial

_SPARSITIES = (0.1, 0.3, 0.5, 0.7, 0.9)
_BITS = (8, 6, 4, 3, 2)
_AMOUNTS, _RADII = (0.5, 1, 2, 4, 8), (0.5, 0.99, 1.01)
_ITERATIONS = 200
_GRADIENT_STEPS = 4
_FEWEST_STUDENT_STEPS, _STUDENT_POINTS = 1000, 4

_STOLEN_WEIGHTS = Notice(
    code="starts_from_stolen_weights",
    message="This student starts from the stolen weights, so it keeps more of a mark than a new "
    "network would. The attack `extract` trains a new one.",
)


class Aim(Schema):
    """The ball and the class that `gradient` aims for. The other attacks have neither.

    `extract` has a `student`.
    """

    radius: float = 0.0
    target_class: int = 0
    student: NewModel | None = None


@dataclass(frozen=True)
class _Plan:
    """`labels` gives each mark's own field of `AttackStep`, and `details` those of the result."""

    process: Process
    labels: dict[int, Json]
    details: Json = field(default_factory=dict)


@dataclass(frozen=True)
class _Setting:
    """`graph` is on the job's device, and `selection` has the weights that may change."""

    spec: Attack
    graph: Graph
    selection: Selection
    trial: Trial | None
    mark: Mark | None
    ball: CertifiedBall | None
    norm: float
    test_field: str | None

    @property
    def cites_watermark(self) -> bool:
        return self.ball is not None and self.ball.radius_name != "radius"


def _setting(spec: Attack, inputs: Inputs) -> _Setting:
    cited = inputs.certificate("certificate") if spec.certificate else None
    cites_fingerprint = cited is not None and spec.fingerprint == cited.get("fingerprint", "")
    ball, norm = None, spec.norm or 2.0
    parameters: Sequence[str] | None = spec.parameters
    if cited is not None:
        if cites_fingerprint:
            require_same_model(cited, inputs.model_sha256("model"))
        else:
            ball = certified_ball(cited if spec.triggers else {}, inputs.model_sha256("model"))
        norm = float(cited["norm"])
        if spec.norm not in (None, norm):
            raise InputError(
                "wrong_norm",
                f"The certificate is for {norm_name(norm)}, and `norm` is {spec.norm:g}.",
                "Leave `norm` out: each step shows its l2 and l∞ distances in any case.",
            )
        if ball is not None and spec.attack == "gradient" and parameters is None:
            parameters = [escape(name) for name in ball.perturbed]
    graph, trial, mark = inputs.model("model").graph.to(inputs.device), None, None
    if spec.triggers is not None:
        trial = make_trial(graph, inputs.dataset("triggers"), inputs.device, parameters)
    if spec.fingerprint is not None:
        significance = (
            cited["significance"] if cited and cites_fingerprint else DEFAULT_SIGNIFICANCE
        )
        mark = Mark(inputs.fingerprints.issued(spec.fingerprint), significance, norm)
        ball = ball or _ball_of(mark, graph)
    test_field = "test_dataset" if spec.test_dataset else "dataset" if spec.dataset else None
    return _Setting(
        spec, graph, Selection.of(graph, parameters), trial, mark, ball, norm, test_field
    )


def _ball_of(mark: Mark, graph: Graph) -> CertifiedBall:
    """The key gives the radius, so a fingerprint needs no certificate."""
    if not (marked := tuple(mark.weights_in(graph.weights))):
        raise InputError(
            "wrong_fingerprint",
            "The model has none of the tensors that this fingerprint marks.",
            "Attack the copy that was made with it.",
        )
    return CertifiedBall(
        radius=mark.figures(graph.weights).radius,
        radius_name="radius",
        norm=mark.norm,
        guarantee="deterministic",
        perturbed=marked,
    )


def _begin(spec: Attack, inputs: Inputs) -> Aim:
    model = inputs.model("model")
    fit_warnings(spec, model.graph, inputs)
    setting, classes = _setting(spec, inputs), model.graph.classes
    if setting.cites_watermark:
        cited, options = inputs.certificate("certificate"), inputs.model_source("model")[1]
        require_same_subject(cited, options, model.info, inputs.dataset_files("triggers"))
    if spec.attack == "extract":
        seed = inputs.seed if spec.seed is None else spec.seed
        student = new_student(spec.student, seed, inputs)
        fit_warnings(spec, student.starting_graph(inputs), inputs)
        return Aim(student=student)
    if spec.attack != "gradient" or setting.trial is None:
        return Aim()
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
    return Aim(radius=radius, target_class=target)


def _plan(setting: _Setting, aim: Aim, inputs: Inputs) -> _Plan:
    spec, trial, graph = setting.spec, setting.trial, setting.graph
    seed = inputs.seed if spec.seed is None else spec.seed
    if aim.student is not None:
        return _extraction(setting, aim.student.starting_graph(inputs), inputs)
    if spec.attack in TRAINING_ATTACKS:
        return _retraining(setting, inputs)
    if spec.attack == "disguise":
        return _Plan(Replacement(graph, partial(disguised, seed=seed)), {1: {}})
    if spec.attack == "gradient" and trial is not None:
        iterations = spec.iterations or _ITERATIONS
        descent = gradient_attack(
            trial,
            inputs.dataset("triggers"),
            target=aim.target_class,
            radius=aim.radius,
            norm=setting.norm,
            iterations=iterations,
            seed=seed,
        )
        marks = (math.ceil(iterations * (k + 1) / _GRADIENT_STEPS) for k in range(_GRADIENT_STEPS))
        return _Plan(
            descent,
            {mark: {"iteration": mark} for mark in marks},
            aim.model_dump(exclude={"student"}),
        )
    chosen: Tensors = setting.selection.tensors
    ways: dict[str, tuple[str, Callable[[Tensors, float], dict[str, Tensor]], Sequence[float]]] = {
        "prune": ("sparsity", pruned, spec.sparsity or _SPARSITIES),
        "quantize": ("bits", quantized, spec.bits or _BITS),
        "subtract": ("amount", without_small_singular_values, spec.amount or _AMOUNTS),
    }
    if spec.with_key and setting.mark is not None:
        ways["subtract"] = "amount", setting.mark.towards_the_edge, spec.amount or _RADII
        chosen = graph.weights
    name, change, levels = ways[spec.attack]
    process = Compression(graph, chosen, change, levels)
    return _Plan(process, {mark: {name: level} for mark, level in enumerate(levels, 1)})


def _retraining(setting: _Setting, inputs: Inputs) -> _Plan:
    spec, graph = setting.spec, setting.graph
    data, task = inputs.dataset("dataset"), Task(graph, spec.freeze_buffers)
    recipes: dict[str, Recipe] = {
        "finetune": task,
        "distill_hard": partial(distillation, task, None),
        "distill_soft": partial(distillation, task, spec.temperature or 1.0),
    }
    schedule = Schedule.of(
        spec,
        len(data),
        epochs=1 if graph.tokens else 5,
        batch_size=TEXT_BATCH_SIZE if graph.tokens else 128,
        learning_rate=2e-5 if graph.tokens else 1e-4,
        seed=inputs.seed,
        one_cycle=False,
    )
    trained = list(setting.selection.tensors)
    return _by_epoch(Training(graph, data, recipes[spec.attack], schedule, trained, clip=math.inf))


def _extraction(setting: _Setting, student: Graph, inputs: Inputs) -> _Plan:
    spec, data = setting.spec, inputs.dataset("dataset")
    batch_size = spec.batch_size or (TEXT_BATCH_SIZE if student.tokens else 64)
    schedule = Schedule.of(
        spec,
        len(data),
        epochs=max(8, _FEWEST_STUDENT_STEPS // steps_per_epoch(len(data), batch_size)),
        batch_size=batch_size,
        learning_rate=min(3e-3, 10 * highest_rate(student)),
        seed=inputs.seed,
    )
    training = extraction(
        student, setting.graph, data, schedule, labels_only=bool(spec.labels_only)
    )
    return _by_epoch(training, _STUDENT_POINTS)


def _by_epoch(training: Training, most: int = MAX_ATTACK_STEPS) -> _Plan:
    schedule = training.schedule
    marks = schedule.epoch_ends(most)
    labels = {mark: {"epoch": mark / schedule.steps_per_epoch} for mark in marks}
    return _Plan(training, labels, {"training": schedule.used})


def _course(spec: Attack, aim: Aim, inputs: Inputs) -> Course:
    setting = _setting(spec, inputs)
    graph, trial, mark = setting.graph, setting.trial, setting.mark
    plan = _plan(setting, aim, inputs)

    def measure(model: Graph) -> Measures:
        is_student = aim.student is not None and model is not graph
        found = (
            apart(setting.ball)
            if is_student
            else movement(graph, model, setting.norm, setting.ball)
        )
        if trial is not None:
            x = inputs_for(model, inputs.dataset("triggers").x).to(trial.y.device)
            matches = int((margins(model, x, trial.y) > 0).sum())
            found |= {"matches": matches, "trigger_accuracy": matches / len(trial.y)}
        if mark is not None and not is_student:
            found["score"] = mark.figures(model.weights).score
        return found

    def conclude(trained: Trained) -> Outcome:
        before, *steps = (
            AttackStep(**plan.labels.get(at.step, {}), test_accuracy=at.accuracy, **at.figures)
            for at in trained.records
        )
        if aim.student is not None and test is not None:
            before = AttackStep(test_accuracy=accuracy_of(graph, test, inputs), **measure(graph))
        result = AttackResult(
            attack=spec.attack,
            norm=setting.norm,
            before=before,
            steps=steps,
            accuracy_on=setting.test_field,
            certified=setting.ball,
            threshold=mark and mark.figures(graph.weights).threshold,
            **plan.details,
            warnings=(
                *_warnings(setting, steps),
                *trained.warnings,
                *fit_warnings(spec, graph, inputs),
            ),
        )
        return (aim.student or NewModel()).outcome(result, trained.graph, inputs)

    test = inputs.dataset(setting.test_field) if setting.test_field else None
    return Course(plan.process, [0, *plan.labels], measure, conclude, test, stage=spec.attack)


def _warnings(setting: _Setting, steps: Sequence[AttackStep]) -> Iterator[Notice]:
    if setting.spec.attack.startswith("distill"):
        yield _STOLEN_WEIGHTS
    if setting.cites_watermark and any(step.buffers_changed for step in steps):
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
    inside = [step.trigger_accuracy or 0 for step in steps if step.inside_certificate]
    if smoothed and min(inside, default=1) < 0.5:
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


KIND = course_kind(Aim, _begin, _course)
