"""Fill in the settings of `embed` from the model.

A shallow network relearns its task in seconds, with weights that grow to stand heavy noise. A deep
one has to keep what it knows, so its steps stay small beside its weights. How much noise it can
learn to stand depends on the network and the length of the training, so that is found on the way.
"""

import math
from functools import partial

from certmark_core.bounds.interval_rules import INTERVAL_RULES
from certmark_core.claims.ownership.false_claims import two_digits
from certmark_core.graph.graph import Graph
from certmark_core.graph.operators import OPERATORS
from certmark_core.noise.families import FAMILIES
from certmark_core.schemas.embed import Embed, RecipeName, RecipeUsed
from certmark_core.smoothing.selection import Selection
from certmark_core.training.schedule import TEXT_BATCH_SIZE, Schedule, highest_rate, steps_per_epoch
from certmark_core.watermark import trigger_losses as losses

_MOST_SHALLOW_LAYERS = 5
# A pretrained model of this many weights learns its triggers in a few dozen steps.
_LARGE_TEXT_MODEL = 10**7


def is_shallow(graph: Graph) -> bool:
    operators = [OPERATORS[node.op] for node in graph.nodes]
    layers = sum(each.layer is not None for each in operators)
    return layers <= _MOST_SHALLOW_LAYERS and not any(each.normalises for each in operators)


def choose_recipe(spec: Embed, graph: Graph, triggers: int) -> RecipeUsed:
    name, shallow, weights = _recipe_name(spec, graph), is_shallow(graph), Selection.of(graph)
    noisy = name in ("noise", "interval")
    std = spec.noise_std or (0.3 if shallow else two_digits(0.4 * _scale(weights)))
    box = spec.interval_radius or two_digits(std / (9 if shallow else 100))
    ball = spec.adversarial_radius or two_digits(
        0.02 * _scale(weights) * math.sqrt(weights.dimension)
    )
    return RecipeUsed(
        recipe=name,
        noise=spec.noise if noisy else None,
        noise_std=std if noisy else None,
        interval_radius=box if name == "interval" else None,
        adversarial_radius=ball if name == "adversarial" else None,
        trigger_batch_size=min(triggers, spec.trigger_batch_size or 32),
    )


def choose_schedule(
    spec: Embed, graph: Graph, recipe: RecipeName, rows: int, seed: int
) -> Schedule:
    """The default length is a number of steps, since that is what the triggers need."""
    if is_shallow(graph):
        steps, batch_size = (2400 if recipe == "interval" else 1500), 64
        rate = 0.01 if recipe in ("noise", "interval") else 0.002
    elif graph.tokens:
        is_large = Selection.of(graph).dimension > _LARGE_TEXT_MODEL
        steps, batch_size = (120 if is_large else 400), TEXT_BATCH_SIZE
        rate = two_digits(min(highest_rate(graph), 0.01))
    else:
        batch_size = 32
        rate = two_digits(min(0.02 * _scale(Selection.of(graph)), highest_rate(graph)))
        steps = 10 * steps_per_epoch(rows, spec.batch_size or batch_size)
        # Many passes over a small data set wear a trained model's features away.
        steps = max(steps, 1200) if spec.model is None else min(max(steps, 200), 1200)
    epochs = steps / steps_per_epoch(rows, spec.batch_size or batch_size)
    if spec.optimizer == "sgd":
        rate *= 10
    return Schedule.of(
        spec, rows, epochs=epochs, batch_size=batch_size, learning_rate=rate, seed=seed
    )


def is_paced(spec: Embed, used: RecipeUsed, graph: Graph) -> bool:
    """Whether `used.noise_std` is only the most that the training may reach."""
    return used.noise_std is not None and spec.noise_std is None and not is_shallow(graph)


def trigger_loss(spec: Embed, used: RecipeUsed, graph: Graph, steps: int) -> losses.TriggerLoss:
    if used.adversarial_radius is not None:
        return partial(losses.adversarial, used.adversarial_radius)
    if used.noise is None or used.noise_std is None:
        return losses.plain
    noise = FAMILIES[used.noise].with_std(used.noise_std, spec.norm, Selection.of(graph).dimension)
    paced = is_paced(spec, used, graph)
    loss = partial(losses.paced, noise, steps) if paced else partial(losses.noisy, noise)
    radius = used.interval_radius
    return loss if radius is None else partial(losses.with_intervals, loss, radius)


def _recipe_name(spec: Embed, graph: Graph) -> RecipeName:
    if spec.recipe is not None:
        return spec.recipe
    if spec.adversarial_radius is not None:
        return "adversarial"
    suited = is_shallow(graph) and all(node.op in INTERVAL_RULES for node in graph.nodes)
    return "interval" if suited or spec.interval_radius is not None else "noise"


def _scale(weights: Selection) -> float:
    """The weights' root mean square, kept from 0 so that every default is positive."""
    return max(weights.rms, 1e-3)
