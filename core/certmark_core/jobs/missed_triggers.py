"""Why a model misses its triggers before any noise is added.

That is then the cause of whatever a certificate or an ownership test fails to show. These notices
are signed, so none may name a label.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import bdtrc

from certmark_core.data.dataset import Dataset
from certmark_core.data.layout import unconfirmed_order
from certmark_core.data.matching import places_of
from certmark_core.jobs.diagnosis import GOOD_ENOUGH, normalisation_of_triggers
from certmark_core.jobs.drafting import option_prices
from certmark_core.jobs.protocol import Inputs
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.watermark.trial import make_trial

# Matches that guessing reaches with a higher chance than this show nothing.
_LUCK = 1e-3


def missed_triggers(
    inputs: Inputs, matches: int, needed: float, *, runs_model: bool = True, tries: float = 1
) -> Notice | None:
    """The likeliest cause, if the model is misread or unmarked, or has fewer than `needed`.

    `matches` are the best of so many `tries`.
    """
    triggers = inputs.dataset("triggers")
    count = len(triggers)
    if runs_model and matches < GOOD_ENOUGH * count:
        trial = make_trial(inputs.model("model").graph, triggers, inputs.device)
        if misread := normalisation_of_triggers(trial.graph, trial.x, trial.y):
            return misread
    found = f"it gives {matches:,} of the {count:,} triggers their labels"
    reading = f" {_about_reading(inputs)}" if runs_model else ""
    if _is_guessing(inputs, matches, tries, runs_model=runs_model):
        return Notice(
            code="no_watermark",
            message=f"This model does not carry the watermark: {found}, which guessing explains. "
            "Check that it is the marked model, and that these are the triggers that it was "
            f"marked with.{reading}",
        )
    if matches < needed:
        return Notice(
            code="partial_watermark",
            message=f"This model carries too little of the watermark: {found}. The rest were "
            f"never learnt, or were lost when it was changed.{reading}",
        )
    return None


def reordered_classes(inputs: Inputs) -> Notice | None:
    """If the model has the triggers' classes at other outputs. Its runtime answers by name."""
    names = (inputs.commitment("triggers") or inputs.dataset("triggers").info).class_names
    info = inputs.model("model").info
    numbers = tuple(map(str, range(info.classes)))
    gives_labels = any(repair.code == "label_read" for repair in info.repairs)
    drawn, own = names or numbers, info.class_names or numbers * gives_labels
    found = places_of(drawn, own)
    if all(at in places for at, places in enumerate(found) if places):
        return None
    return Notice(
        code="class_order_differs",
        message="The model lists the triggers' classes in another order, and a trigger's label is "
        "the place of an output. `verify_ownership` can match them up, with `any_class_order`, "
        "or take the names that the model answers with as `predictions`. For new triggers, give "
        "`make_triggers` the `model`.",
    )


def _trigger_columns(inputs: Inputs) -> tuple[str, ...]:
    """The names of the triggers' features, in the order in which every model is given them."""
    commitment = inputs.commitment("triggers")
    if commitment is None:
        return inputs.dataset("triggers").info.feature_names or ()
    return commitment.feature_names or tuple(commitment.sent_as.get("feature_names") or ())


def _keeps_columns(inputs: Inputs, names: Sequence[str] | None) -> bool:
    """Whether none of the triggers' features has another place among `names`."""
    found = places_of(_trigger_columns(inputs), names or ())
    return all(at in places for at, places in enumerate(found) if places)


def reordered_columns(inputs: Inputs) -> Notice | None:
    """If the model takes the triggers' features at other places. Its server goes by name."""
    if _keeps_columns(inputs, inputs.model_source("model")[1].feature_names):
        return None
    return Notice(
        code="column_order_differs",
        message="The model takes the triggers' features in another order, and a trigger is never "
        "rearranged. `verify_ownership` can take what the model answers when it gets them by name, "
        "as `predictions`. For new triggers, give `make_triggers` the `model`.",
    )


def require_same_order(inputs: Inputs) -> None:
    """Refuse a model that has the triggers' classes or features at other places."""
    if reordered := reordered_classes(inputs) or reordered_columns(inputs):
        remedy = "Or give the model in the order that the triggers were made for."
        raise InputError(reordered.code, reordered.message, remedy)


def require_same_columns(inputs: Inputs, data: Dataset) -> None:
    """Refuse a table that a model would get beside the triggers, with its features elsewhere."""
    if not _keeps_columns(inputs, data.info.feature_names):
        raise InputError(
            "column_order_differs",
            "The data has the triggers' features in another order.",
            "Put its columns in the order of the table that the triggers were made from.",
        )


def unconfirmed_columns(inputs: Inputs) -> list[Notice]:
    """Where committed triggers come from named columns, which were not held against the model's."""
    if (commitment := inputs.commitment("triggers")) is None:
        return []  # An uploaded table brings its own warnings.
    if commitment.names_dropped:
        message = "The triggers' features are taken in their source's order, and not by name."
        return [Notice(code="names_dropped", message=message)]
    is_unnamed = inputs.model_source("model")[1].feature_names is None
    return [unconfirmed_order(names)] if is_unnamed and (names := _trigger_columns(inputs)) else []


def _is_guessing(inputs: Inputs, matches: int, tries: float, *, runs_model: bool) -> bool:
    """Among very few triggers luck explains any number, so half of the rest must be missed too."""
    triggers, commitment = inputs.dataset("triggers"), inputs.commitment("triggers")
    count = len(triggers)
    if commitment is not None:
        chance = best_guess = 1 / commitment.classes
    else:
        classes = inputs.model("model").graph.classes if runs_model else triggers.info.classes
        chance = 1 / max(classes, 2)
        # Uploaded labels need not be spread evenly.
        best_guess = max(chance, np.bincount(triggers.y).max() / count)
    is_lucky = matches == 0 or tries * bdtrc(matches - 1, count, best_guess) > _LUCK
    return bool(is_lucky and matches < count * (1 + chance) / 2)


def _about_reading(inputs: Inputs) -> str:
    commitment = inputs.commitment("triggers")
    if commitment and commitment.model and (unlike := option_prices(inputs)):
        return (
            "It may also be misread: the model that the triggers were made for was read with "
            f"another {', '.join(unlike)}."
        )
    if inputs.model("model").graph.tokens:
        return "A wrong tokenizer has the same effect: `inspect` it with test data."
    return "A wrong `mean`, `std` or `activation` has the same effect: `inspect` it with test data."
