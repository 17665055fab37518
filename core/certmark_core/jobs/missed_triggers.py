"""Why a model misses its triggers before any noise is added.

That is then the cause of whatever a certificate or an ownership test fails to show. These notices
are signed, so none may name a label.
"""

import math

import numpy as np

from certmark_core.claims.watermark.figures import is_luck
from certmark_core.jobs.diagnosis import GOOD_ENOUGH, normalisation_of_triggers
from certmark_core.jobs.drafting import option_prices
from certmark_core.jobs.protocol import Inputs
from certmark_core.schemas.base import Notice
from certmark_core.watermark.trial import make_trial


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
    price = math.log10(tries) + (sum(option_prices(inputs).values()) if runs_model else 0)
    return is_luck(matches, count, best_guess, price) and matches < count * (1 + chance) / 2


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
