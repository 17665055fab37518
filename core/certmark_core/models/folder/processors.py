"""A folder's image processors as their libraries load them, and what they do to a picture."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from certmark_core.models.folder.files import Folder
from certmark_core.models.folder.networks import is_timm, timm_published
from certmark_core.models.folder.offline_copy import offline_copy
from certmark_core.schemas.folders import CONFIG, PROCESSOR, PROCESSORS

# From a picture to a tensor with its channels first.
Process = Callable[[Image.Image], Tensor]

_COLOURS = [np.full((256, 256, 3), each, np.uint8) for each in (0, 255, (255, 128, 64))]
# Eight roundings in float32.
_ROUNDING = 2.0**-21


def has_processor(folder: Folder) -> bool:
    return PROCESSOR in folder.beside or "image_processor" in folder.document(PROCESSORS)


def loaded(folder: Folder, shape: tuple[int, ...]) -> list[Process]:
    """The usual one comes first. There is none for a `shape` that is no picture's."""
    config = folder.document(CONFIG)
    if len(shape) != 3 or shape[0] not in (1, 3) or not (is_timm(config) or has_processor(folder)):
        return []
    with offline_copy(folder) as place:
        if not is_timm(config):
            from transformers import AutoImageProcessor

            load = partial(AutoImageProcessor.from_pretrained, place, trust_remote_code=False)
            # Without torchvision, `transformers` takes another class for the same settings.
            return [partial(by_processor, each) for each in (load(), load(backend="pil"))]
        from timm.data import create_transform, resolve_data_config
        from timm.models._hub import load_model_config_from_path

        # timm goes by what it makes of the settings, and `transformers` by them as they stand.
        ways = (load_model_config_from_path(place)[0], timm_published(config))
        return [create_transform(**resolve_data_config(each)) for each in ways]


def by_processor(processor: Any, picture: Image.Image) -> Any:
    return processor(images=picture, return_tensors="pt")["pixel_values"][0]


def as_served(process: Process, x: Tensor, ours: Tensor) -> Tensor:
    """`ours` are the inputs `x`, normalised. Any that is a picture goes through `process`."""
    levels, served = (x * 255).round().clamp(0, 255), ours.clone()
    for row in (levels / 255 == x).flatten(1).all(1).nonzero()[:, 0]:
        pixels = levels[row].byte().permute(1, 2, 0).squeeze(2)
        served[row] = process(Image.fromarray(pixels.numpy()))
    return served


def _processed(
    process: Process, channels: int, pixels: NDArray[np.uint8]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """A picture from 0 to 1, and what it becomes. Both have their channels last."""
    picture = Image.fromarray(pixels).convert("L" if channels == 1 else "RGB")
    found = np.moveaxis(process(picture).double().numpy(), 0, -1)
    return np.atleast_3d(np.asarray(picture)) / 255, found


def colours(
    process: Process, channels: int
) -> tuple[list[tuple[NDArray[Any], NDArray[Any]]], tuple[int, ...]]:
    """Black, white and orange from 0 to 1, each with what it becomes; and the shape of the result.

    They are taken at a place that is not padding.
    """
    plain = [_processed(process, channels, colour) for colour in _COLOURS]
    (_, black), (_, white), _ = plain
    row, column = np.unravel_index(abs(white - black).sum(2).argmax(), black.shape[:2])
    shape = (black.shape[2], *black.shape[:2])
    return [(x[0, 0], after[row, column]) for x, after in plain], shape


def keeps(process: Process, shape: tuple[int, ...], mean: Any, std: Any) -> bool:
    """Whether it only normalises a picture of this shape."""
    noise = np.random.default_rng(0).integers(256, size=(*shape[1:], 3), dtype=np.uint8)
    x, after = _processed(process, shape[0], noise)
    return x.shape == after.shape and normalises(x, after, mean, std)


def normalises(x: NDArray[Any], after: NDArray[Any], mean: Any, std: Any) -> bool:
    """Whether `after` is (x − mean) / std, but for rounding. No scale hides a difference."""
    return bool((abs(after * std + mean - x) <= _ROUNDING * (x + abs(mean))).all())
