"""The pixels of one image file, upright and without transparency."""

import io
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from certmark_core.data import limits
from certmark_core.data.members import Member
from certmark_core.data.messages import quoted, refusing_damage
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


@dataclass(frozen=True)
class Pixels:
    """`values` is uint8 `H×W` or `H×W×3`, or float32 `H×W` in [0, 1] for 16-bit grey."""

    values: NDArray[Any]
    changes: list[Change]


def count_pixels(member: Member) -> int:
    """From the header alone."""
    data = member.read(limits.IMAGE_BYTES)
    with refusing_damage(member.name), _open(data, member.name) as image:
        return image.width * image.height


def decode_image(member: Member) -> Pixels:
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


def _pixels(image: Image.Image, name: str) -> Pixels:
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
        return Pixels(values / np.float32(2**16 - 1), changes)
    if deep:
        changes.append(Change.SIXTEEN_BIT_COLOUR)
    return Pixels(_eight_bit(image, name, changes), changes)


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
