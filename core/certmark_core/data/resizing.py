"""Resizing on request: bilinear and antialiased, as torchvision's `Resize((height, width))`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from certmark_core.data import limits
from certmark_core.data.messages import shape_text
from certmark_core.data.report import Report
from certmark_core.schemas.errors import InputError


def target_size(resize: tuple[int, ...]) -> tuple[int, int]:
    """The height and width that the `resize` option asks for."""
    limits.IMAGE_PIXELS.require(resize[0] * resize[-1], "The size given in `resize`")
    return resize[0], resize[-1]


def resize_image(pixels: NDArray[Any], size: tuple[int, int]) -> NDArray[Any]:
    """One image: uint8 or float32 `H×W`, or uint8 `H×W×3`."""
    # Pillow changes the width first, so a tall thin image passes through a far larger one.
    limits.IMAGE_PIXELS.require(len(pixels) * size[1], "An image on its way to the new size")
    return np.asarray(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR))


def report_resizing(count: int, size: tuple[int, int], report: Report) -> None:
    if count:
        report.repair("resized", f"Resized {count:,} of the images to {shape_text(size)}.")


def resize_rows(x: NDArray[Any], resize: tuple[int, ...], report: Report) -> NDArray[Any]:
    """Every row of an array of images, in the layout that it has."""
    size = target_size(resize)
    channel_axes = [axis for axis in (1, 3) if x.ndim == 4 and x.shape[axis] in (1, 3)]
    if x.ndim != 3 and len(channel_axes) != 1:
        raise InputError(
            "not_images",
            f"Inputs shaped {shape_text(x.shape[1:])} have no clear height and width to resize.",
            "Save them as `H×W`, `H×W×3` or `3×H×W`, or leave out `resize`.",
        )
    planes = x[:, np.newaxis] if x.ndim == 3 else np.moveaxis(x, channel_axes[0], 1)
    if planes.shape[2:] == size:
        return x
    count, channels = planes.shape[:2]
    limits.DATA_BYTES.require(count * channels * size[0] * size[1] * x.itemsize, "The resized data")
    if channel_axes == [3]:
        resized = np.empty((count, *size, channels), x.dtype)
        targets = np.moveaxis(resized, 3, 1)
    else:
        resized = np.empty((*x.shape[:-2], *size), x.dtype)
        targets = resized.reshape(count, channels, *size)
    for plane in np.ndindex(count, channels):
        targets[plane] = resize_image(planes[plane], size)
    report_resizing(count, size, report)
    return resized
