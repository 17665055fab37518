"""Stored inputs, arranged as a model takes them. The rule sees shapes and dtypes, never values."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from certmark_core.data.dataset import Dataset
from certmark_core.data.messages import listed, quoted, shape_text
from certmark_core.data.tokens import is_text
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError

Shape = tuple[int, ...]
# For each element of a model's input, its position in the stored input.
Positions = NDArray[np.intp]


def model_inputs(x: NDArray[Any], input_shape: tuple[int, ...]) -> torch.Tensor:
    """Rows of `Dataset.x` as a fresh float32 tensor, shaped `(len(x), *input_shape)`.

    uint8 pixels are divided by 255, and other numbers are taken as they are.
    """
    if is_text(x):
        raise InputError(
            "shape_mismatch",
            f"The data is text, and the model takes numbers shaped {shape_text(input_shape)}.",
            "Give a text model, such as a Hugging Face folder with its tokenizer.",
        )
    positions = _positions(x.shape[1:], tuple(input_shape))
    rows = np.asarray(x).reshape(len(x), math.prod(x.shape[1:]))
    values = rows.take(positions, axis=1).astype(np.float32, copy=False)
    if x.dtype == np.uint8:
        values /= np.float32(255)
    return torch.from_numpy(values).reshape(len(x), *input_shape)


def examples(
    dataset: Dataset, rows: slice | NDArray[Any], input_shape: Shape, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Some rows' `model_inputs` and labels, on `device`."""
    x = model_inputs(dataset.x[rows], input_shape)
    return x.to(device), torch.tensor(dataset.y[rows], device=device)


def require_fit(dataset: Dataset, input_shape: tuple[int, ...], classes: int) -> tuple[Notice, ...]:
    """Refuse data whose shape or labels the model cannot take, and warn of doubtful fits."""
    model_inputs(dataset.x[:0], input_shape)
    return (*require_labels(dataset, classes), *_doubts(dataset, tuple(input_shape)))


def require_labels(dataset: Dataset, classes: int) -> tuple[Notice, ...]:
    """The part of `require_fit` that holds for any kind of input."""
    _require_labels(dataset, classes)
    names = dataset.info.class_names
    if not names or len(names) == classes:
        return dataset.notices
    message = (
        f"The data names {len(names):,} classes and the model has {classes:,}, so numbering the "
        "names in order may not give the model's numbers. Label by number."
    )
    return *dataset.notices, Notice(code="class_count", message=message)


def _require_labels(dataset: Dataset, classes: int) -> None:
    outside = (dataset.y < 0) | (dataset.y >= classes)
    if not outside.any():
        return
    row = int(outside.argmax())
    label, names = int(dataset.y[row]), dataset.info.class_names
    name = f" ({quoted(names[label])})" if names and 0 <= label < len(names) else ""
    from_one = dataset.y.min() == 1 and dataset.y.max() == classes
    raise InputError(
        "label_out_of_range",
        f"Row {row} of the data (counting from 0) has the label {label}{name}, but the model's "
        f"classes are 0 to {classes - 1}.",
        "The labels seem to count from 1: subtract 1 from each."
        if from_one
        else "Use data that is labelled with this model's classes.",
    )


def _doubts(dataset: Dataset, input_shape: Shape) -> Iterator[Notice]:
    stored = dataset.x.shape[1:]
    if math.prod(input_shape) > math.prod(stored):
        yield Notice(
            code="grey_repeated",
            message="The images are grey and the model takes three channels, so each gets a copy.",
        )
    if _is_flat(stored) and len(input_shape) == 3 and input_shape[0] == 3:
        yield Notice(
            code="flat_colour",
            message=f"Flat rows were read as {shape_text(input_shape)}: all of the first channel, "
            "then the second, then the third. For a table stored pixel by pixel, set "
            "`image_shape`.",
        )
    elif _is_flat(stored) and len(input_shape) == 3 and input_shape[2] == 3:
        yield Notice(
            code="flat_colour",
            message=f"Flat rows were read as {shape_text(input_shape)}: pixel by pixel, with three "
            "values each. For a table stored channel by channel, set `image_shape`.",
        )
    if _is_flat(input_shape) and not _is_flat(stored) and len(stored) == 3 and stored[2] == 3:
        yield Notice(
            code="colour_flattened",
            message="The model takes flat inputs, and gets all of an image's first channel, then "
            "the second, then the third. If it was trained on images flattened pixel by pixel, as "
            "Keras and NumPy flatten them, save the data as `x.reshape(len(x), -1)`.",
        )
    if dataset.x.dtype != np.uint8 and _looks_like_pixels(dataset.x):
        yield Notice(
            code="unscaled_pixels",
            message="The values look like pixels from 0 to 255, but only uint8 is divided by 255. "
            "If the model takes pixels from 0 to 1, set `pixels` for a table, or store arrays as "
            "uint8.",
        )
    yield from (each for each in dataset.info.warnings if each.code == "names_dropped")
    if (features := dataset.info.feature_names) and "columns" not in dataset.compared:
        yield unconfirmed_order(features)


def unconfirmed_order(features: Sequence[str]) -> Notice:
    """For a model that has no names for its inputs. Refuses columns whose own numbers differ."""
    places = list(map(str, range(len(features))))
    if sorted(features) == sorted(places) and list(features) != places:
        raise InputError(
            "columns_differ",
            f"The table's columns are numbered {listed(features)}, so the model could take them "
            "by their places or by their numbers.",
            "Put them in order, or give the model `feature_names`.",
        )
    return Notice(
        code="feature_order",
        message=f"The model gets the columns in the table's order: {listed(features)}. It has no "
        "names for its inputs, so check that it was trained on this order, or give it "
        "`feature_names`.",
    )


def _looks_like_pixels(x: NDArray[Any]) -> bool:
    # A few features, such as an age or a count, lie in this range without being pixels.
    if math.prod(x.shape[1:]) < 64 and x.ndim < 3:
        return False
    return bool(x.min() >= 0 and 32 < x.max() <= 255)


@lru_cache(maxsize=16)
def _positions(stored: Shape, wanted: Shape) -> Positions:
    ways = [way.reshape(-1) for way in _arrangements(stored, wanted)]
    shapes = f"Inputs shaped {shape_text(stored)}", f"the model's input, {shape_text(wanted)}"
    if not ways:
        raise InputError(
            "shape_mismatch",
            f"{shapes[0]} do not fit {shapes[1]}.",
            "Upload data in the model's shape, or set `resize` if the images differ only in size.",
        )
    if any(not np.array_equal(way, ways[0]) for way in ways):
        raise InputError(
            "ambiguous_layout",
            f"{shapes[0]} fit {shapes[1]}, in more than one way: the channels could come first "
            "or last.",
            "Save each input as one flat row, in the order that the model takes it."
            if stored == wanted
            else f"Save the inputs shaped {shape_text(wanted)}, as the model takes them.",
        )
    return ways[0]


def _arrangements(stored: Shape, wanted: Shape) -> Iterator[Positions]:
    """Every reasonable way to fill `wanted` from `stored`. Ways that agree may repeat."""
    size = math.prod(stored)
    if math.prod(wanted) not in (size, 3 * size):
        return
    positions = np.arange(size).reshape(stored)
    if _without_ones(stored) == _without_ones(wanted):
        yield positions
    if _is_flat(stored) and math.prod(wanted) == size:
        yield positions
        return
    for image in _as_channels_first(positions):
        if _is_flat(wanted) and math.prod(wanted) == size:
            yield image
        colour = np.broadcast_to(image, (3, *image.shape[1:]))
        for arranged in (colour, colour.transpose(1, 2, 0)):
            if arranged.shape == wanted:
                yield arranged


def _as_channels_first(positions: Positions) -> Iterator[Positions]:
    """Each reading of one stored input as a grey or colour image, shaped `C×H×W`."""
    if positions.ndim == 2:
        yield positions[np.newaxis]
    if positions.ndim == 3 and positions.shape[0] in (1, 3):
        yield positions
    if positions.ndim == 3 and positions.shape[2] in (1, 3):
        yield positions.transpose(2, 0, 1)


def _without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _is_flat(shape: Shape) -> bool:
    return len(_without_ones(shape)) <= 1
