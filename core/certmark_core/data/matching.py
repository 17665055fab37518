"""A data set, rearranged to follow a model's own names for its features and its classes.

The result depends only on the two uploads' files and options, all of which a certificate signs.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from certmark_core.data.dataset import Dataset
from certmark_core.data.messages import listed, printable
from certmark_core.data.numbers import whole_number
from certmark_core.data.table import column_key
from certmark_core.schemas.base import Notice
from certmark_core.schemas.datasets import Matching
from certmark_core.schemas.errors import InputError


def matched(
    data: Dataset, feature_names: Sequence[str] | None, class_names: Sequence[str] | None
) -> Dataset:
    """`data` with the columns and class numbers of a model that has these names.

    Where only one side has names, places and numbers stay. Data is never matched twice.
    """
    if feature_names and "columns" not in data.compared:
        data = _with_columns(replace(data, compared=data.compared | {"columns"}), feature_names)
    if class_names and "classes" not in data.compared:
        data = _with_classes(replace(data, compared=data.compared | {"classes"}), class_names)
    return data


def places_of(wanted: Sequence[str], among: Sequence[str]) -> Iterator[list[int]]:
    """Where each name stands. Case, spaces, `_` and `-` count only if they tell two apart."""

    def key(name: str) -> str:
        # A minus sign is part of a number.
        return name if name[:1] == "-" else column_key(unicodedata.normalize("NFC", name))

    exact, alike = defaultdict(list), defaultdict(list)
    # The data's names were cut and cleaned like this when they were read.
    for place, name in enumerate(printable(each, 100) for each in among):
        exact[name].append(place)
        alike[key(name)].append(place)
    return (exact[name] or alike[key(name)] for name in (printable(each, 100) for each in wanted))


def _noted(data: Dataset, code: str, message: str) -> Dataset:
    return replace(data, notices=(*data.notices, Notice(code=code, message=message)))


def _with_columns(data: Dataset, names: Sequence[str]) -> Dataset:
    if (columns := data.info.feature_names) is None:
        message = "The data has no names for its features, so they are taken in their own order."
        return _noted(data, "feature_order", message)
    found = list(places_of(names, columns))
    if missing := [name for name, places in zip(names, found, strict=True) if not places]:
        spare = sorted(set(range(len(columns))) - {place for each in found for place in each})
        others = f" It has {listed(columns[at] for at in spare)} besides." if spare else ""
        raise InputError(
            "columns_differ",
            f"The model takes {listed(missing)}, which the data lacks among its features.{others}",
            "Add or rename those columns, or correct the model's `feature_names`.",
        )
    order = tuple(places[0] for places in found)
    if unclear := [
        name
        for name, places in zip(names, found, strict=True)
        if len(places) > 1 or order.count(places[0]) > 1
    ]:
        raise InputError(
            "columns_differ",
            f"The data does not have exactly one column for each of {listed(unclear)}.",
            "Give each column a name of its own.",
        )
    info = data.info.model_copy(update={"feature_names": tuple(names), "shape": (len(names),)})
    data = replace(data, info=info)
    if order == tuple(range(len(columns))):
        return data
    data = replace(data, x=data.x[:, order], matching=Matching(columns=order, labels=None))
    unused = [name for place, name in enumerate(columns) if place not in order]
    left_out = f" It does not take {listed(unused)}." if unused else ""
    return _noted(data, "columns_matched", f"The model gets its columns by their names.{left_out}")


def _with_classes(data: Dataset, names: Sequence[str]) -> Dataset:
    present = np.unique(data.y).tolist()
    by_name = data.info.class_names is not None
    numbers = _by_name(data, present, names) if by_name else _by_value(present, names)
    if numbers is None:
        if not by_name:
            return _by_number(data, present, names)
        message = (
            "The data's class names are not the model's, so its classes were numbered in sorted "
            "order. Check that this is the model's order."
        )
        return _noted(data, "class_names_differ", message)
    info = data.info.model_copy(update={"class_names": tuple(names), "classes": len(names)})
    if numbers == present:
        return replace(data, info=info)
    columns = data.matching.columns if data.matching else None
    data = replace(
        data,
        y=np.array(numbers, np.int64)[np.searchsorted(present, data.y)],
        info=info,
        matching=Matching(columns=columns, labels="names" if by_name else "values"),
    )
    message = "Each label was looked up among the model's own class names, to find its number."
    return _noted(data, "classes_matched", message)


def _by_value(labels: Sequence[int], names: Sequence[str]) -> list[int] | None:
    """The model's class for each label, if its classes are named by numbers that hold them all."""
    values = {whole_number(name): number for number, name in enumerate(names)}
    if None in values or len(values) < len(names) or not values.keys() >= set(labels):
        return None
    return [values[label] for label in labels]


def _by_number(data: Dataset, labels: Sequence[int], names: Sequence[str]) -> Dataset:
    """Take each label as the place of an output, unless the model calls another output by it."""
    values = [whole_number(name) for name in names]
    if crossed := [str(v) for at, v in enumerate(values) if v in labels and v != at]:
        raise InputError(
            "label_out_of_range",
            f"The model's classes are {listed(names)}, and the data's labels are "
            f"{listed(map(str, labels))}. So {listed(crossed)} could mean the class of that name "
            "or the output at that place.",
            "Label the data with the model's own classes.",
        )
    if all(name in (str(at), f"LABEL_{at}") for at, name in enumerate(names)):
        return data
    message = f"The data's labels are numbers, taken to count the model's classes: {listed(names)}."
    return _noted(data, "class_order", message)


def _by_name(data: Dataset, labels: Sequence[int], names: Sequence[str]) -> list[int] | None:
    """The model's class for each label. None if no name speaks against the numbers as they are."""
    own = [(data.info.class_names or ())[label] for label in labels]
    found = list(places_of(own, names))
    numbers = [places[0] for places in found if len(places) == 1]
    if len(set(numbers)) == len(labels):
        return numbers
    if all(label in places for label, places in zip(labels, found, strict=True) if places):
        return None
    unclear = [name for name, places in zip(own, found, strict=True) if len(places) != 1]
    raise InputError(
        "label_out_of_range",
        "Some of the data's classes have the model's names, but these are not each one class of "
        f"the model: {listed(unclear or own)}. Its classes are {listed(names)}.",
        "Give every class the model's name for it, or label by the model's numbers.",
    )
