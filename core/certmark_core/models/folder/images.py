"""What a folder says of its images: their size and normalisation, and whether it resizes them."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from certmark_core.data.messages import quoted
from certmark_core.graph.refusals import refusing
from certmark_core.models.folder.files import OR_ONNX, Folder, Json, require_modest
from certmark_core.models.folder.networks import (
    is_timm,
    timm_input_shape,
    timm_published,
)
from certmark_core.models.folder.offline_copy import other_reading, refusing_loader
from certmark_core.models.folder.processors import (
    by_processor,
    colours,
    has_processor,
    keeps,
    loaded,
    normalises,
)
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.folders import CONFIG, PROCESSOR, PROCESSORS
from certmark_core.schemas.models import ModelOptions

Numbers = tuple[float, ...]

# Some other classes fetch tables from the hub as they are made.
_CLASSES = re.compile(
    "(Beit|Bit|CLIP|ConvNext|DeiT|EfficientNet|MobileNetV1|MobileNetV2|PoolFormer|ViT)"
    "(FeatureExtractor|ImageProcessor(Fast|Pil)?)"
)
_USUAL_CLASSES = {
    **dict.fromkeys(("convnext", "convnextv2", "regnet", "resnet"), "ConvNext"),
    **dict.fromkeys(("swin", "vit"), "ViT"),
    **dict.fromkeys(("bit", "dinov2"), "Bit"),
    "deit": "DeiT",
}
_MOST_SIDE, _LEAST_CROP = 4096, 0.5
_REPLACED = Notice(
    code="normalisation_replaced",
    message="The `mean` or `std` of the options stands in place of the folder's own.",
)
_RESIZED_FIRST = Notice(
    code="resized_first",
    message="The image processor resizes or crops even a picture of the network's size. Results "
    "are about the pixels that the network gets, after that.",
)


@dataclass(frozen=True)
class Images:
    """The size and normalisation, for pixels from 0 to 1. Each is None where a folder does not say.

    It `resizes` if its processor changes even a picture that is of the network's size, and
    `is_uneven` if no `mean` and `std` say what it does to a pixel.
    """

    input_shape: tuple[int, ...] | None = None
    mean: Numbers | None = None
    std: Numbers | None = None
    resizes: bool = False
    is_uneven: bool = False

    def filling(self, options: ModelOptions) -> ModelOptions:
        """`options`, with these values wherever they give none."""
        fields = ("input_shape", "mean", "std")
        taken = {field: getattr(options, field) or getattr(self, field) for field in fields}
        with refusing(PROCESSOR):
            return ModelOptions.model_validate(dict(options) | taken)

    def repairs(self, options: ModelOptions) -> list[Notice]:
        """What a reading with `options` takes from the folder, and what it passes over."""
        pairs = {"mean": (self.mean, options.mean), "std": (self.std, options.std)}
        taken = [
            f"`{field}` {','.join(f'{each:.9g}' for each in own)}"
            for field, (own, typed) in pairs.items()
            if own and not typed
        ]
        message = f"Took {' and '.join(taken)} from the folder."
        found = [Notice(code="folder_normalisation", message=message)] if taken else []
        differs = any(own and typed and not _alike(own, typed) for own, typed in pairs.values())
        return found + [_REPLACED] * (differs or self.is_uneven) + [_RESIZED_FIRST] * self.resizes


def _alike(one: Numbers, other: Numbers) -> bool:
    """A single number stands for every channel."""
    return one == other or len({*one, *other}) == 1


def images_of(folder: Folder, options: ModelOptions) -> Images:
    config = folder.document(CONFIG)
    if is_timm(config):
        with refusing(CONFIG):
            return _of_timm(config, options)
    if not has_processor(folder):
        shape = config.get("num_channels"), config.get("image_size"), config.get("image_size")
        sizes = tuple(size for size in shape if isinstance(size, int))
        return Images(sizes if sizes == shape else None)
    is_nested = "image_processor" in folder.document(PROCESSORS)
    place = (PROCESSORS, "image_processor") if is_nested else (PROCESSOR,)
    with refusing(place[0]):
        processor = _processor(folder.settings(*place), config)
        return _measured(processor, config.get("num_channels", 3), options)


def _of_timm(config: Json, options: ModelOptions) -> Images:
    from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

    published, shape = timm_published(config), timm_input_shape(config)
    usual = (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD) if shape[0] == 3 else (None, None)
    mean, std = published.get("mean") or usual[0], published.get("std") or usual[1]
    _require_modest(published, CONFIG, keys=".*size")
    is_kept = published.get("crop_pct") == 1
    is_kept &= tuple(published.get("input_size") or ()) == (options.input_shape or shape)
    return Images(shape, mean and _numbers(mean), std and _numbers(std), resizes=not is_kept)


def _require_modest(settings: Json, name: str, keys: str = ".*") -> None:
    """A picture is first enlarged to its size over `crop_pct`."""
    require_modest(settings, _MOST_SIDE, name, keys)
    if (settings.get("crop_pct") or 1) < _LEAST_CROP:
        cause = f"The `crop_pct` of {name} is below {_LEAST_CROP}."
        raise InputError("unsupported_folder", cause, OR_ONNX)


def _processor(settings: Json, config: Json) -> Any:
    import transformers

    _require_modest(settings, PROCESSOR)
    usual = f"{_USUAL_CLASSES.get(config.get('model_type', ''))}ImageProcessor"
    name = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    name = name or config.get("image_processor_type") or usual
    if not (known := _CLASSES.fullmatch(name)):
        cause = f"The image processor {quoted(name)} is not one that certmark builds."
        raise InputError("unsupported_folder", cause, OR_ONNX)
    return getattr(transformers, f"{known[1]}ImageProcessor").from_dict(settings)


def _measured(processor: Any, channels: int, options: ModelOptions) -> Images:
    """Its own `image_mean` and `image_std` where they explain what it does, or else what does."""
    process = partial(by_processor, processor)
    plain, made = colours(process, channels)
    (_, black), (_, white), _ = plain
    scale = 255 * processor.rescale_factor if processor.do_rescale else 255
    scale = 1 if abs(scale - 1) < 1e-9 else scale
    given = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    ways = [[np.asarray(each) / scale for each in given]]
    if (spread := white - black).all():
        ways.append([-black / spread, 1 / spread])
    fitting = [
        (mean, std)
        for mean, std in ways
        if all(normalises(x, after, mean, std) for x, after in plain)
    ]
    shape = made if processor.do_resize else None
    if not fitting and options.mean and options.std:
        return Images(shape, resizes=True, is_uneven=True)
    if not fitting:
        raise InputError(
            "bad_normalisation",
            "The image processor does more to a pixel than shift and scale it.",
            "Give the `mean` and `std` to use in its place, for pixels from 0 to 1.",
        )
    (mean, std), sides = fitting[0], (options.input_shape or shape or (3, 256, 256))[1:]
    if max(sides := (*sides, 1, 1)[:2]) > _MOST_SIDE:
        return Images(shape, _numbers(mean), _numbers(std), resizes=True)
    is_kept = keeps(process, (channels, *sides), mean, std)
    return Images(shape, _numbers(mean), _numbers(std), resizes=not is_kept)


def require_same_pixels(folder: Folder, images: Images, shape: tuple[int, ...]) -> None:
    """Each way in which a library prepares pictures from this folder must do what `images` says."""
    if images.is_uneven:
        return
    mean, std = np.asarray(images.mean or 0), np.asarray(images.std or 1)
    for process in loaded(folder, shape):
        with refusing_loader():
            if not all(normalises(*pair, mean, std) for pair in colours(process, shape[0])[0]):
                raise other_reading("its library normalises pictures in another way")
            if not (images.resizes or keeps(process, shape, mean, std)):
                raise other_reading("its library resizes or crops pictures in another way")


def _numbers(values: Any) -> Numbers:
    return tuple(np.atleast_1d(np.asarray(values, np.float64)).tolist())
