"""A data set from named arrays: which are the inputs, which the labels."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark_core.data.array_files import read_array, read_header
from certmark_core.data.dataset import Dataset
from certmark_core.data.labels import labels_from_numbers
from certmark_core.data.members import Member
from certmark_core.data.messages import listed, quoted
from certmark_core.schemas.base import Notice
from certmark_core.schemas.datasets import DatasetInfo
from certmark_core.schemas.errors import InputError

_INPUT_NAMES = {"x", "data", "features", "images", "inputs"}
_LABEL_NAMES = {"y", "label", "labels", "target", "targets"}


def read_arrays(members: Sequence[Member]) -> Dataset:
    members = [member for member in members if not member.name.startswith("certmark_")]
    inputs, labels = _only(members, _INPUT_NAMES, "x"), _only(members, _LABEL_NAMES, "y")
    repairs = []
    if extra := [member.name for member in members if member not in (inputs, labels)]:
        repairs.append(Notice(code="ignored_arrays", message=f"Ignored {listed(extra)}."))
    x_header, y_header = read_header(inputs), read_header(labels)
    if x_header.shape[0] != y_header.shape[0]:
        raise InputError(
            "count_mismatch",
            f"There are {x_header.shape[0]:,} inputs but {y_header.shape[0]:,} labels.",
            "Give one label for each input, with the inputs along the first axis.",
        )
    if {x_header.dtype.kind, y_header.dtype.kind} & set("US"):
        raise InputError("not_numbers", "The arrays hold text.", "Save arrays of numbers.")
    found = labels_from_numbers(
        read_array(labels, y_header, y_header.dtype),
        lambda row: f"Row {row} of {quoted(labels.name)}",
    )
    stored = np.dtype(np.uint8 if x_header.dtype == np.uint8 else np.float32)
    x = read_array(inputs, x_header, stored)
    x = x.reshape(-1, 1) if x.ndim == 1 else x
    _require_finite(x, inputs.name)
    info = DatasetInfo(
        format="npz",
        count=len(x),
        shape=x.shape[1:],
        dtype=x.dtype.name,
        classes=found.classes,
        repairs=(*repairs, *found.repairs),
    )
    return Dataset(x, found.y, info)


def _only(members: Sequence[Member], names: set[str], usual: str) -> Member:
    named = defaultdict(list)
    for member in members:
        named[re.sub(r"\.npy$", "", member.name.lower())].append(member)
    found = named[usual] or [member for name in sorted(names) for member in named[name]]
    if len(found) != 1:
        raise InputError(
            "unclear_arrays",
            f"It is not clear which of {listed([m.name for m in members])} is `{usual}`.",
            "Save the inputs as `x` and the labels as `y`.",
        )
    return found[0]


def _require_finite(x: NDArray[Any], name: str) -> None:
    rows = x.reshape(len(x), -1)
    finite = np.isfinite(rows.min(axis=1)) & np.isfinite(rows.max(axis=1))
    if not finite.all():
        raise InputError(
            "not_finite",
            f"Row {int(finite.argmin())} of {quoted(name)} holds NaN, infinity or a number too "
            "large for float32.",
            "Remove the row, or fill in the value.",
        )
