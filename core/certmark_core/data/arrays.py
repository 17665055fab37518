"""A data set from a pair of arrays: an `.npz`, two `.npy` files or two IDX files."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark_core.data.array_files import ArrayHeader, read_array, read_header
from certmark_core.data.labels import Labels, labels_from_numbers, labels_from_text
from certmark_core.data.members import Member
from certmark_core.data.messages import quoted, refusing_damage, shape_text
from certmark_core.data.pairing import pair_arrays
from certmark_core.data.reading import Reading, require_only
from certmark_core.data.report import Report
from certmark_core.data.resizing import resize_rows
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import InputError

_FEWEST_PIXELS = 64


def read_arrays(arrays: Sequence[Member], options: DatasetOptions, report: Report) -> Reading:
    require_only(options, {"resize", "split"}, "arrays")
    inputs, labels = pair_arrays(arrays, options.split, report)
    x_header, y_header = read_header(inputs), read_header(labels)
    if x_header.shape[0] != y_header.shape[0]:
        raise InputError(
            "count_mismatch",
            f"The inputs in {quoted(inputs.name)} are shaped {shape_text(x_header.shape)} and the "
            f"labels in {quoted(labels.name)} {shape_text(y_header.shape)}.",
            "Give one label for each input, with both along the first axis.",
        )
    found = _read_labels(labels, y_header, report)
    x = _read_inputs(inputs, x_header, report)
    if options.resize:
        x = resize_rows(x, options.resize, report)
    return Reading(inputs.kind.value, x, found)


def _read_labels(member: Member, header: ArrayHeader, report: Report) -> Labels:
    def place(row: int) -> str:
        return f"Row {row} of {quoted(member.name)}"

    values = read_array(member, header, header.dtype)
    if values.dtype.kind not in "US":
        return labels_from_numbers(values, place, report)
    if values.size != len(values):
        cause = f"The labels in {quoted(member.name)} are shaped {shape_text(values.shape)}."
        raise InputError("bad_label", cause, "Give one label for each input.")
    with refusing_damage(member.name):
        cells = [cell.decode() if isinstance(cell, bytes) else str(cell) for cell in values.flat]
    return labels_from_text([cell.strip() for cell in cells], place, report)


def _read_inputs(member: Member, header: ArrayHeader, report: Report) -> NDArray[Any]:
    if header.dtype.kind in "US":
        cause = f"The inputs in {quoted(member.name)} are text."
        raise InputError("not_numbers", cause, "Save an array of numbers.")
    x = read_array(member, header, np.dtype(np.uint8 if header.dtype == np.uint8 else np.float32))
    x = x.reshape(-1, 1) if x.ndim == 1 else x
    if x.dtype == np.uint8:
        if x.max() == 1 or (x.ndim == 2 and x.shape[1] < _FEWEST_PIXELS):
            report.warn(
                "uint8_not_pixels",
                "The inputs are uint8, so they are divided by 255, but they do not look like "
                "pixels from 0 to 255. Save them as float32 to have them taken as they are.",
            )
        return x
    _require_finite(x, member.name)
    if header.dtype.name != "float32":
        message = f"The {header.dtype.name} inputs were stored as float32, and not scaled."
        report.repair("converted_to_float32", message)
    return x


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
