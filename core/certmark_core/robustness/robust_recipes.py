"""Fill in the settings of `train_robust`, and build the recipe that they describe."""

from dataclasses import replace

from certmark_core.bounds.linear.cost import most_inputs
from certmark_core.bounds.linear.forward import METHODS
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.regions import Ball
from certmark_core.graph.graph import Graph
from certmark_core.robustness.robust_losses import (
    EnvelopeLoss,
    GaussianLoss,
    PgdLoss,
    RegionLoss,
    Threat,
    WorstCaseLoss,
)
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.train_robust import (
    MMR,
    RECIPES_OF_FIELD,
    RobustRecipeName,
    RobustRecipeUsed,
    TrainedBounds,
    TrainRobust,
)
from certmark_core.training.recipe import Recipe, Task
from certmark_core.training.schedule import Schedule, steps_per_epoch

BOUNDS_OF_RECIPE: dict[RobustRecipeName, TrainedBounds] = {
    "ibp": "ibp",
    "crown_ibp": "crown_ibp",
    "kw": "fastlin",
    "c-per": "fastlin",
    "c-per+at": "fastlin",
    "i-per": "ibp_linear",
    "i-per+at": "ibp_linear",
    "mmr": "fastlin",
    "mmr+at": "fastlin",
}

# Steps, the batch's size and the learning rate. `gaussian` is for far larger models than the rest.
_SCHEDULE, _GAUSSIAN_SCHEDULE = (10_000, 100, 0.002), (2_000, 32, 0.003)
_NOISE_STD, _CONSISTENCY = 0.25, 5.0
_SUBSAMPLE = 20
# PER stops pushing at its radius, so many inputs end up just short of that one.
_OVERSHOOT = 1.2
_MMR_OVERSHOOT = 2.0


def choose_schedule(spec: TrainRobust, rows: int, seed: int) -> Schedule:
    steps, size, rate = _GAUSSIAN_SCHEDULE if spec.recipe == "gaussian" else _SCHEDULE
    epochs = steps / steps_per_epoch(rows, spec.batch_size or size)
    rate *= 10 if spec.optimizer == "sgd" else 1
    return Schedule.of(spec, rows, epochs=epochs, batch_size=size, learning_rate=rate, seed=seed)


def choose_recipe(spec: TrainRobust, graph: Graph, batch_size: int) -> RobustRecipeUsed:
    bounds = spec.bounds or BOUNDS_OF_RECIPE.get(spec.recipe)
    settings = {
        "ramp": 0.5 if spec.ramp is None else spec.ramp,
        "attack_steps": spec.attack_steps or 7,
        "subsample": _subsample(spec, graph, bounds, batch_size) if bounds else None,
        "clean_share": spec.clean_share or 0.0,
        "envelope_weight": spec.envelope_weight or 1.0,
        "overshoot": spec.overshoot or (_MMR_OVERSHOOT if spec.recipe in MMR else _OVERSHOOT),
        "planes": min(graph.classes - 1, spec.planes or 4),
        "noise_std": spec.noise_std or (spec.epsilon if spec.norm == 2 else _NOISE_STD),
        "consistency": _CONSISTENCY if spec.consistency is None else spec.consistency,
    }
    return RobustRecipeUsed(
        recipe=spec.recipe,
        norm=spec.norm,
        epsilon=spec.epsilon,
        bounds=bounds,
        **{name: each for name, each in settings.items() if spec.recipe in RECIPES_OF_FIELD[name]},
    )


def _subsample(spec: TrainRobust, graph: Graph, bounds: TrainedBounds, batch_size: int) -> int:
    """How many inputs of a batch to bound. Refuses a model that has no rules, or is too large."""
    try:
        network = Network(graph)
    except InputError as error:
        remedy = "The recipes `at` and `plain` take any model, and so does `gaussian`."
        raise InputError(error.code, str(error), remedy) from error
    if spec.recipe in MMR and all(node.op != "relu" for node in network.activations):
        cause = "MMR widens the regions in which a ReLU network is linear, and this has no ReLU."
        raise InputError("unsupported_operator", cause, "Use the recipe `c-per`.")
    most = most_inputs(network, bounds)
    usual = _SUBSAMPLE if METHODS[bounds].refines else batch_size
    count = min(batch_size, spec.subsample or max(1, min(usual, most)))
    if count <= most:
        return count
    fitting = [name for name, each in BOUNDS_OF_RECIPE.items() if most_inputs(network, each)]
    others = ", ".join([*fitting, "at", "plain"])
    raise InputError(
        "too_large",
        f"One step has room for the `{bounds}` bounds of {most:,} of this model's inputs, and "
        f"would need {count:,}.",
        f"Lower `subsample` to {most:,}."
        if most
        else f"Use a smaller model, or one of the recipes: {others}. `gaussian` trains a model "
        "of any size for smoothing.",
    )


def make_threat(used: RobustRecipeUsed, ball: Ball) -> Threat:
    return Threat(replace(ball, epsilon=ball.epsilon * (used.overshoot or 1)), used.ramp or 0.0)


def make_recipe(used: RobustRecipeUsed, task: Task, ball: Ball) -> Recipe:
    if used.noise_std is not None:
        return GaussianLoss(task, used.noise_std, used.consistency or 0.0)
    threat = make_threat(used, ball)
    adversary = PgdLoss(task, threat, used.attack_steps) if used.attack_steps else None
    if used.bounds is None or used.subsample is None:
        return adversary or task
    if used.envelope_weight is None or used.planes is None:
        return WorstCaseLoss(task, threat, used.bounds, used.subsample, used.clean_share or 0.0)
    if used.recipe in MMR:
        # Its attack is at `epsilon` itself, since γ reaches well beyond that.
        adversary = adversary and replace(adversary, threat=replace(threat, ball=ball))
    return (RegionLoss if used.recipe in MMR else EnvelopeLoss)(
        task, threat, used.bounds, used.subsample, used.envelope_weight, used.planes, adversary
    )
