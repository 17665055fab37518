"""Many image files as one array, each decoded straight into its row."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark_core.data import limits
from certmark_core.data.image_files import Change, count_pixels, decode_image
from certmark_core.data.members import Member
from certmark_core.data.messages import quoted, shape_text
from certmark_core.data.report import Report
from certmark_core.data.resizing import report_resizing, resize_image, target_size
from certmark_core.schemas.errors import InputError

_DOUBTFUL = (Change.TRANSPARENCY, Change.DIM_SIXTEEN_BIT)


def stack_images(
    images: Sequence[tuple[int, Member]], resize: tuple[int, ...] | None, report: Report
) -> NDArray[Any]:
    """`N×H×W`, or `N×H×W×3` if any pixel has colour. `images` pairs each row with its file.

    Give them in the order stored, so that a compressed tar is read in one pass.
    """
    size = target_size(resize) if resize else None
    if size:
        _require_few_pixels(images, size)
    x: NDArray[Any] | None = None
    counts: Counter[Change] = Counter()
    examples: dict[Change, str] = {}
    resized = grey = 0
    for row, member in images:
        pixels = decode_image(member)
        values = pixels.values
        counts.update(pixels.changes)
        for change in pixels.changes:
            examples.setdefault(change, member.name)
        grey += values.ndim == 2 and Change.STORED_AS_COLOUR not in pixels.changes
        if size and values.shape[:2] != size:
            values = resize_image(values, size)
            resized += 1
        if x is None:
            x = _allocate((len(images), *values.shape), values.dtype)
        if values.shape[:2] != x.shape[1:3]:
            raise InputError(
                "mixed_sizes",
                f"{quoted(images[0][1].name)} is {shape_text(x.shape[1:3])} pixels (height×width), "
                f"but {quoted(member.name)} is {shape_text(values.shape[:2])}.",
                "Set `resize` to the model's height and width.",
            )
        x = _widened(x, values)
        _store(x[row], values)
    assert x is not None, "a reader refuses an upload with no images"
    if x.ndim == 4:
        del counts[Change.STORED_AS_COLOUR]
        if grey:
            report.repair("grey_to_colour", f"Gave {grey:,} grey images three equal channels.")
    for change, count in counts.items():
        note = report.warn if change in _DOUBTFUL else report.repair
        which = f"{count:,} of the images, such as {quoted(examples[change])}"
        note(change.name.lower(), f"{change.value}: {which}.")
    if size:
        report_resizing(resized, size, report)
    return x


def _require_few_pixels(images: Sequence[tuple[int, Member]], size: tuple[int, int]) -> None:
    """Without resizing, the first image shows how much work the rest can be."""
    limits.DATA_BYTES.require(len(images) * math.prod(size), "The resized data")
    total = 0
    for _, member in images:
        total += count_pixels(member)
        limits.ALL_PIXELS.require(total, "The upload")


def _allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    limits.DATA_BYTES.require(math.prod(shape) * dtype.itemsize, f"{shape_text(shape)} of pixels")
    return np.zeros(shape, dtype)


def _widened(x: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    """`x`, or a copy with room for the colour or the 16 bits of `values`."""
    shape = (*x.shape, 3) if values.ndim == x.ndim == 3 else x.shape
    dtype = np.promote_types(x.dtype, values.dtype)
    if (shape, dtype) == (x.shape, x.dtype):
        return x
    wider = _allocate(shape, dtype)
    _store(wider, x)
    return wider


def _store(target: NDArray[Any], values: NDArray[Any]) -> None:
    target[...] = values if values.ndim == target.ndim else values[..., np.newaxis]
    if values.dtype != target.dtype:
        target /= np.float32(255)
