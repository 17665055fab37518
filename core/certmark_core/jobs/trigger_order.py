"""Whether a model has the triggers' classes and features at the places that they were made for."""

from collections.abc import Sequence

from certmark_core.data.dataset import Dataset
from certmark_core.data.layout import unconfirmed_order
from certmark_core.data.matching import places_of
from certmark_core.data.messages import listing
from certmark_core.jobs.protocol import Inputs
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError


def _in_place(names: Sequence[str], among: Sequence[str] | None) -> bool:
    """Whether none of the `names` has another place `among` the others."""
    return all(at in places for at, places in enumerate(places_of(names, among or ())) if places)


def reordered_classes(inputs: Inputs) -> Notice | None:
    """If the model has the triggers' classes at other outputs. Its runtime answers by name."""
    names = (inputs.commitment("triggers") or inputs.dataset("triggers").info).class_names
    info = inputs.model("model").info
    numbers = tuple(map(str, range(info.classes)))
    gives_labels = any(repair.code == "label_read" for repair in info.repairs)
    drawn, own = names or numbers, info.class_names or numbers * gives_labels
    if _in_place(drawn, own):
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


def reordered_columns(inputs: Inputs) -> Notice | None:
    """If the model takes the triggers' features at other places. Its server goes by name."""
    if _in_place(_trigger_columns(inputs), inputs.model_source("model")[1].feature_names):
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
    if not _in_place(columns := _trigger_columns(inputs), data.info.feature_names):
        raise InputError(
            "column_order_differs",
            "The data has the triggers' features in another order.",
            f"Put its columns in the triggers' order: {listing(columns)}.",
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


def has_names_for(inputs: Inputs, data: Dataset) -> bool:
    """Whether the model has each of the table's columns by name, at the same place."""
    names, own = data.info.feature_names or (), inputs.model_source("model")[1].feature_names
    places = places_of(names, own or ())
    return bool(names) and all(at in each for at, each in enumerate(places))
