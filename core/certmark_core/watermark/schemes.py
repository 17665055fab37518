"""A trigger set's secret labels, and its inputs as (n, height, width, channels) from 0 to 1.

Labels are drawn at random, so a scheme must make triggers that a model can tell apart from each
other and from its ordinary data. Each secret follows from the job's seed, so none is redrawn.
"""

import hmac
import itertools
import math
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from certmark_core.claims.ownership import false_claims
from certmark_core.data.dataset import Dataset
from certmark_core.schemas.models import ModelOptions
from certmark_core.statistics import Floats

Size = tuple[int, int, int]

_BLOCKS_ACROSS = 7
_NOISE_STD = 0.35
_COUNT_STEP = 32

_CHANNELS = (1, 3)
_LEAST_SIDE = 4
_LEAST_FLAT_SIDE = 8
_NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Canvas:
    """Inputs of `shape` whose features run from `low` to `high`, stored as pixels or as floats.

    Triggers are drawn on it with values from 0 to 1, as pictures where the inputs are such.
    """

    shape: tuple[int, ...]
    low: Floats
    high: Floats
    as_pixels: bool
    is_table: bool = False

    @classmethod
    def like(cls, dataset: Dataset) -> Self:
        x = dataset.x
        if x.dtype == np.uint8:
            return cls(x.shape[1:], np.zeros(()), np.full((), 255.0), True)
        # A picture has one range, even where a corner is always dark. A table has one per column.
        is_table = x.ndim == 2 and not (_picture(x.shape[1:]) and _share_a_range(x))
        axis = 0 if is_table else None
        low, high = (np.asarray(end, np.float64) for end in (x.min(axis), x.max(axis)))
        return cls(x.shape[1:], low, high, False, is_table)

    @classmethod
    def for_model(cls, shape: tuple[int, ...], options: ModelOptions) -> Self:
        ends = np.array((0, 1) if options.input_range == "none" else options.input_range, float)
        if ends.tolist() == [0, 1] and len(shape) > 1 and _picture(shape):
            return cls(shape, np.zeros(()), np.full((), 255.0), True)
        low, high = (end.reshape(shape if len(end) > 1 else ()) for end in (ends[::2], ends[1::2]))
        return cls(shape, low, high, False)

    @property
    def picture(self) -> tuple[int, int, int] | None:
        """(height, width, channels), unless the inputs are not pictures."""
        return None if self.is_table else _picture(self.shape)

    @property
    def size(self) -> tuple[int, int, int]:
        """The shape to draw in. Other inputs are one row of features."""
        return self.picture or (1, math.prod(self.shape), 1)

    @property
    def _channels_first(self) -> bool:
        return len(self.shape) == 3 and self.shape != self.picture

    def unit(self, x: NDArray[Any]) -> Floats:
        """Stored rows as (n, *size) from 0 to 1."""
        span = np.where(self.high > self.low, self.high - self.low, 1)
        scaled = (x - self.low) / span
        if self.picture and self._channels_first:
            scaled = np.moveaxis(scaled, 1, -1)
        return np.asarray(scaled).reshape(len(x), *self.size)

    def stored(self, unit: Floats) -> NDArray[Any]:
        """The inverse of `unit`, clipped to the range."""
        if self.picture and self._channels_first:
            unit = np.moveaxis(unit, -1, 1)
        x = self.low + unit.clip(0, 1).reshape(len(unit), *self.shape) * (self.high - self.low)
        return np.asarray(x.round().astype(np.uint8) if self.as_pixels else x.astype(np.float32))


def _picture(shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    if len(shape) == 3 and shape[2] in _CHANNELS and min(shape[:2]) >= _LEAST_SIDE:
        return shape[0], shape[1], shape[2]
    if len(shape) == 3 and shape[0] in _CHANNELS and min(shape[1:]) >= _LEAST_SIDE:
        return shape[1], shape[2], shape[0]
    if len(shape) == 2 and min(shape) >= _LEAST_SIDE:
        return shape[0], shape[1], 1
    side = math.isqrt(max(shape))
    if side * side == math.prod(shape) and side >= _LEAST_FLAT_SIDE:
        return side, side, 1
    return None


def _share_a_range(x: NDArray[Any]) -> bool:
    """Whether a quarter of the columns span nearly all values, as pixels do and measures do not."""
    low, high = x.min(0).astype(np.float64), x.max(0).astype(np.float64)
    return bool(np.quantile(high - low, 0.75) >= _NEARLY_ALL * (high.max() - low.min()))


def secret(seed: int, purpose: str) -> bytes:
    """32 bytes that say nothing about the seed or about any other purpose's bytes."""
    return hmac.digest(seed.to_bytes(16), purpose.encode(), "sha256")


def draw_labels(seed: int, count: int, classes: int) -> NDArray[np.int64]:
    """Uniform and independent: taking 256 bits modulo `classes` leaves a bias below 2⁻²⁰⁰."""
    labels = [int.from_bytes(secret(seed, f"label/{row}")) % classes for row in range(count)]
    return np.array(labels, dtype=np.int64)


def default_count(classes: int, significance: float) -> int:
    """Enough triggers that the threshold is at most half way from chance to all of them."""
    return next(
        count
        for count in itertools.count(2 * _COUNT_STEP, _COUNT_STEP)
        if (false_claims.threshold(count, classes, significance) or count)
        <= count * (1 + 1 / classes) / 2
    )


def pattern(count: int, size: Size, rng: np.random.Generator) -> Floats:
    """Blocks that are each on or off. A row of features gets one block per feature."""
    height, width, channels = size
    rows, columns = (1, width) if height == 1 else (min(n, _BLOCKS_ACROSS) for n in size[:2])
    blocks = rng.integers(0, 2, (count, rows, columns, channels)).astype(np.float64)
    return blocks[:, np.arange(height) * rows // height][:, :, np.arange(width) * columns // width]


def mixed_rows(table: NDArray[Any], count: int, rng: np.random.Generator) -> NDArray[Any]:
    """Rows that take each feature from another random row of `table`.

    So each column has the table's own values, as often as the table has them. Only their
    combination is new, which is what lets a model tell a trigger from its data.
    """
    features = np.arange(table.shape[1])
    return np.asarray(table[rng.integers(len(table), size=(count, len(features))), features])


def with_noise(base: Floats, rng: np.random.Generator) -> Floats:
    return base + rng.normal(0, _NOISE_STD, base.shape)


def with_text(base: Floats, text: str, rng: np.random.Generator) -> Floats:
    """`text` across each picture, at a height of its own, in black or white for contrast."""
    _, height, width, _ = base.shape
    font = ImageFont.load_default(size=48)
    sheet = Image.new("L", (64 * (len(text) + 1), 128))
    ImageDraw.Draw(sheet).text((16, 16), text, fill=255, font=font, stroke_width=1)
    band = max(3, height // 3)
    ink = np.asarray(sheet.crop(sheet.getbbox()).resize((width, band)))[..., None] / 255

    marked = base.copy()
    for picture in marked:
        top = rng.integers(height - band + 1)
        strip = picture[top : top + band]
        strip += ink * (float(strip.mean() < 0.5) - strip)
    return marked


def resized(pictures: Floats, size: Size) -> Floats:
    height, width, channels = size
    mode = "L" if channels == 1 else "RGB"
    images = [to_image(picture).convert(mode).resize((width, height)) for picture in pictures]
    return np.array(images, np.float64).reshape(len(images), *size) / 255


def photographs(count: int, size: Size, rng: np.random.Generator) -> Floats:
    """Random crops of the two photographs that come with scikit-learn, at full contrast."""
    from sklearn.datasets import load_sample_images  # Slow to import, and seldom needed.

    photos = load_sample_images().images
    crops = []
    for _ in range(count):
        photo = photos[rng.integers(len(photos))]
        side = rng.integers(min(photo.shape[:2]) // 3, min(photo.shape[:2]))
        top, left = (rng.integers(n - side + 1) for n in photo.shape[:2])
        crop = np.rot90(photo[top : top + side, left : left + side], int(rng.integers(4)))
        small = resized(crop[None] / 255, size)[0]
        crops.append((small - small.min()) / (np.ptp(small) or 1))
    return np.stack(crops)


def to_image(picture: Floats) -> Image.Image:
    pixels = (picture.clip(0, 1) * 255).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def write_inputs(path: Path, canvas: Canvas, x: NDArray[Any]) -> None:
    """For querying a suspect: a zip of `inputs.npy`, any PNGs, and `answers.csv` to fill in."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        with archive.open("inputs.npy", "w", force_zip64=True) as member:
            np.save(member, x)
        archive.writestr("answers.csv", "id,label\n" + "".join(f"{i},\n" for i in range(len(x))))
        if canvas.as_pixels and canvas.picture:
            for row, picture in enumerate(canvas.unit(x)):
                with archive.open(f"images/{row}.png", "w") as member:
                    to_image(picture).save(member, "PNG")
