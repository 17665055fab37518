"""Decode image files into one array, upright and without transparency, and resize on request.

Resizing is bilinear and antialiased, as torchvision's `Resize((height, width))`. This is the only
module that imports Pillow, so the readers import it only when they meet an image.
"""

import io
import math
from collections import Counter
from collections.abc import Sequence
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from certmark_core.data import limits
from certmark_core.data.members import Member
from certmark_core.data.messages import Report, quoted, refusing_damage, shape_text
from certmark_core.schemas.errors import InputError

# Pillow knows many more, some of which start another program.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_GREY_MODES = ("1", "L", "LA")
_OTHER_COLOUR_MODES = ("CMYK", "YCbCr")


class Change(Enum):
    """What can be done to an image on the way in. Its name in lower case is the notice's code."""

    EXIF_ROTATION = "Turned upright, as their EXIF orientation says"
    ALPHA_DROPPED = "An opaque alpha channel was dropped"
    TRANSPARENCY = "Transparency was dropped, so the colour stored under it shows"
    PALETTE = "A palette was replaced by its colours"
    COLOUR_SPACE = "Converted to RGB"
    SIXTEEN_BIT = "16-bit grey was divided by 65,535, and all images were stored as float32"
    DIM_SIXTEEN_BIT = "No 16-bit value is above 4,095, so they are nearly black once scaled"
    SIXTEEN_BIT_COLOUR = "16-bit channels were cut to their top 8 bits"
    STORED_AS_COLOUR = "Stored with three equal channels, and read as grey"


def stack_images(
    images: Sequence[tuple[int, Member]], resize: tuple[int, ...] | None, report: Report
) -> NDArray[Any]:
    """`N×H×W`, or `N×H×W×3` if any pixel has colour. `images` pairs each row with its file.

    Give them in the order stored, so that a compressed tar is read in one pass.
    """
    size = _target_size(resize) if resize else None
    if size:
        _require_few_pixels(images, size)
    x: NDArray[Any] | None = None
    counts: Counter[Change] = Counter()
    examples: dict[Change, str] = {}
    resized = grey = 0
    for row, member in images:
        values, changes = _decode_image(member)
        counts.update(changes)
        for change in changes:
            examples.setdefault(change, member.name)
        grey += values.ndim == 2 and Change.STORED_AS_COLOUR not in changes
        if size and values.shape[:2] != size:
            values = _resize_image(values, size)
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
        is_doubtful = change in (Change.TRANSPARENCY, Change.DIM_SIXTEEN_BIT)
        note = report.warn if is_doubtful else report.repair
        which = f"{count:,} of the images, such as {quoted(examples[change])}"
        note(change.name.lower(), f"{change.value}: {which}.")
    if size:
        _report_resizing(resized, size, report)
    return x


def _require_few_pixels(images: Sequence[tuple[int, Member]], size: tuple[int, int]) -> None:
    """Limit the work from the headers. Without resizing, the first image's size does that."""
    limits.DATA_BYTES.require(len(images) * math.prod(size), "The resized data")
    total = 0
    for _, member in images:
        data = member.read(limits.IMAGE_BYTES)
        with refusing_damage(member.name), _open(data, member.name) as image:
            total += image.width * image.height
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


def _decode_image(member: Member) -> tuple[NDArray[Any], list[Change]]:
    """uint8 `H×W` or `H×W×3`, or float32 `H×W` in [0, 1] for 16-bit grey, and what was done."""
    data = member.read(limits.IMAGE_BYTES)
    with refusing_damage(member.name):
        if data.startswith(b"\x89PNG"):
            # Decoding alone skips the checksums of the pixel data.
            with _open(data, member.name) as image:
                image.verify()
        with _open(data, member.name) as image:
            return _pixels(image, member.name)


def _open(data: bytes, name: str) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise limits.IMAGE_PIXELS.refusal(quoted(name)) from error
    except UnidentifiedImageError as error:
        raise InputError(
            "unreadable_image",
            f"{quoted(name)} is damaged, or is not a PNG, JPEG, BMP, GIF, TIFF, WebP or PPM image.",
            "Save it again in one of these formats, or remove it.",
        ) from error
    limits.IMAGE_PIXELS.require(image.width * image.height, quoted(name))
    return image


def _pixels(image: Image.Image, name: str) -> tuple[NDArray[Any], list[Change]]:
    # A camera's MPO is a JPEG followed by previews.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        cause = f"{quoted(name)} holds several frames."
        raise InputError("unsupported_image", cause, "Save each input as a single image.")
    changes = []
    deep = any(raw in str(getattr(image, "tile", "")) for raw in (";16B", ";16L", ";16N"))
    # Pillow scales a PGM of more than 8 bits to 16, in a 32-bit mode.
    deep_grey = image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")
    if image.getexif().get(ExifTags.Base.Orientation) in range(2, 9):
        ImageOps.exif_transpose(image, in_place=True)
        changes.append(Change.EXIF_ROTATION)
    if deep_grey:
        values = np.asarray(image).astype(np.float32)
        changes.append(Change.SIXTEEN_BIT)
        if 0 < values.max() < 2**12:
            changes.append(Change.DIM_SIXTEEN_BIT)
        return values / np.float32(2**16 - 1), changes
    if deep:
        changes.append(Change.SIXTEEN_BIT_COLOUR)
    return _eight_bit(image, name, changes), changes


def _eight_bit(image: Image.Image, name: str, changes: list[Change]) -> NDArray[np.uint8]:
    mode = image.mode
    if mode in ("P", "PA"):
        changes.append(Change.PALETTE)
    elif mode in _OTHER_COLOUR_MODES:
        changes.append(Change.COLOUR_SPACE)
    elif mode not in (*_GREY_MODES, "RGB", "RGBA", "RGBX"):
        raise InputError(
            "unsupported_image",
            f"{quoted(name)} has pixels of the kind {quoted(mode)}, which have no fixed scale.",
            "Save it with 8 or 16 bits a channel, or save the data as `.npz`.",
        )
    if image.has_transparency_data:
        image = image.convert("RGBA")
        opaque = np.asarray(image.getchannel("A")).min() == 255
        changes.append(Change.ALPHA_DROPPED if opaque else Change.TRANSPARENCY)
    wanted = "L" if mode in _GREY_MODES else "RGB"
    values = np.asarray(image if image.mode == wanted else image.convert(wanted))
    if values.ndim == 3 and all(np.array_equal(values[..., 0], values[..., c]) for c in (1, 2)):
        changes.append(Change.STORED_AS_COLOUR)
        return values[..., 0]
    return values


def _target_size(resize: tuple[int, ...]) -> tuple[int, int]:
    """The height and width that the `resize` option asks for."""
    limits.IMAGE_PIXELS.require(resize[0] * resize[-1], "The size given in `resize`")
    return resize[0], resize[-1]


def _resize_image(pixels: NDArray[Any], size: tuple[int, int]) -> NDArray[Any]:
    """One image: uint8 or float32 `H×W`, or uint8 `H×W×3`."""
    # Pillow changes the width first, so a tall thin image passes through a far larger one.
    limits.IMAGE_PIXELS.require(len(pixels) * size[1], "An image on its way to the new size")
    return np.asarray(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR))


def _report_resizing(count: int, size: tuple[int, int], report: Report) -> None:
    if count:
        report.repair("resized", f"Resized {count:,} of the images to {shape_text(size)}.")


def resize_rows(x: NDArray[Any], resize: tuple[int, ...], report: Report) -> NDArray[Any]:
    """Every row of an array of images, in the layout that it has."""
    size = _target_size(resize)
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
        targets[plane] = _resize_image(planes[plane], size)
    _report_resizing(count, size, report)
    return resized
