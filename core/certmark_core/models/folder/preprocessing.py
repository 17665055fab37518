"""What a folder says of its inputs: a tokenizer, or the size and normalisation of its images."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from certmark_core.data.messages import quoted
from certmark_core.data.tokens import Tokens, refusing_tokenizer
from certmark_core.graph.refusals import refusing
from certmark_core.graph.text_graph import LENGTHS, TextSettings
from certmark_core.models.folder.files import OR_ONNX, Folder, Json, require_modest
from certmark_core.models.folder.networks import TEXT_TYPES, is_timm, timm_input_shape
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.folders import CONFIG, PROCESSOR, TOKENIZER_SETTINGS, VOCABULARIES
from certmark_core.schemas.models import ModelOptions

Numbers = tuple[float, ...]

# Other classes open word lists or fetch tables from the hub as they are made.
_TOKENIZERS = re.compile(
    "(Albert|Bert|Camembert|Deberta|DebertaV2|DistilBert|Electra|GPT2|MobileBert|MPNet|PreTrained"
    "|Roberta|XLMRoberta)Tokenizer(Fast)?|TokenizersBackend"
)
_PROCESSORS = re.compile(
    "(Beit|Bit|CLIP|ConvNext|DeiT|EfficientNet|MobileNetV1|MobileNetV2|PoolFormer|ViT)"
    "(FeatureExtractor|ImageProcessor(Fast|Pil)?)"
)
_USUAL_PROCESSORS = {
    **dict.fromkeys(("convnext", "convnextv2", "regnet", "resnet"), "ConvNext"),
    **dict.fromkeys(("swin", "vit"), "ViT"),
    **dict.fromkeys(("bit", "dinov2"), "Bit"),
    "deit": "DeiT",
}
# These count their positions from after the padding's id.
_COUNT_PAST_PADDING = ("camembert", "mpnet", "roberta", "xlm-roberta")
_MOST_SIDE = 4096
_COLOURS = ((0, 0, 0), (255, 128, 64))
_PROBES = ["A café, at 5:30 — OK? 你好", " two  spaces\tand\nlines ", "word " * 2 * LENGTHS[-1]]


@dataclass(frozen=True)
class _Images:
    """For raw pixels from 0 to 1. Each is None where the folder does not say."""

    input_shape: tuple[int, ...] | None = None
    mean: Numbers | None = None
    std: Numbers | None = None


def text_settings(folder: Folder) -> TextSettings:
    config = folder.document(CONFIG)
    with refusing(CONFIG):
        pad = max(0, int(config.get("pad_token_id") or 0))
        most = min(int(config.get("max_position_embeddings") or LENGTHS[-1]), 2**20)
        most -= (pad + 1) * (config.get("model_type") in _COUNT_PAST_PADDING)
    if folder.beside.keys().isdisjoint(VOCABULARIES[:3]):
        return TextSettings(most, pad)
    with refusing_tokenizer():
        tokenizer = _tokenizer(folder, config)
        most = int(min(most, tokenizer.model_max_length, LENGTHS[-1]))
        probes = [*_PROBES, " and ".join(tokenizer.all_special_tokens)]
        wanted = tokenizer(probes, truncation=True, max_length=most, return_token_type_ids=True)
        document = tokenizer.backend_tokenizer.to_str()
        is_random = json.loads(document)["model"].get("dropout")
        ours = Tokens(len(tokenizer) + 2**20, pad, document).encoded(probes, most)
        if is_random or ours != wanted["input_ids"] or any(map(any, wanted["token_type_ids"])):
            raise ValueError("its ids are random, or do not follow from tokenizer.json alone")
    return TextSettings(most, pad, document)


def _tokenizer(folder: Folder, config: Json) -> Any:
    """From a folder of our own, with only such files as a tokenizer reads."""
    from transformers import AutoTokenizer

    documents = {name: folder.settings(name) for name in folder.beside.keys() & TOKENIZER_SETTINGS}
    kind = config.get("model_type")
    named = [each.get("tokenizer_class") for each in (*documents.values(), config)]
    for name in filter(None, named):
        if not _TOKENIZERS.fullmatch(name):
            raise ValueError(f"the class {quoted(name)} is not one that certmark builds")
    documents[CONFIG] = {"model_type": kind if kind in TEXT_TYPES else "bert"}
    documents[CONFIG]["tokenizer_class"] = config.get("tokenizer_class")
    with TemporaryDirectory() as scratch:
        folder.copy_to(Path(scratch), *VOCABULARIES)
        for name, document in documents.items():
            Path(scratch, name).write_text(json.dumps(document), encoding="utf-8")
        if kind not in TEXT_TYPES:
            Path(scratch, CONFIG).unlink()
        return AutoTokenizer.from_pretrained(
            scratch, local_files_only=True, trust_remote_code=False
        )


def with_folders_own(folder: Folder, options: ModelOptions) -> ModelOptions:
    """`options`, with the size and normalisation of the folder's images where they give none."""
    images = _images_of(folder, needs_normalisation=not (options.mean and options.std))
    taken = {field: getattr(options, field) or value for field, value in vars(images).items()}
    with refusing(PROCESSOR):
        return ModelOptions.model_validate(dict(options) | taken)


def _images_of(folder: Folder, *, needs_normalisation: bool) -> _Images:
    config = folder.document(CONFIG)
    if is_timm(config):
        with refusing(CONFIG):
            mean, std = (config["pretrained_cfg"].get(name) for name in ("mean", "std"))
            return _Images(timm_input_shape(config), mean and _numbers(mean), std and _numbers(std))
    if PROCESSOR not in folder.beside:
        side = config.get("image_size")
        is_stated = isinstance(side, int) and isinstance(config.get("num_channels"), int)
        return _Images((config["num_channels"], side, side) if is_stated else None)  # type: ignore[arg-type]
    with refusing(PROCESSOR):
        return _processed(folder.settings(PROCESSOR), config, needs_normalisation)


def _processed(settings: Json, config: Json, needs_normalisation: bool) -> _Images:
    """The image processor's own numbers, once it is seen to do no more than apply them."""
    import transformers

    require_modest(settings, _MOST_SIDE, PROCESSOR)
    usual = f"{_USUAL_PROCESSORS.get(config.get('model_type', ''))}ImageProcessor"
    name = settings.get("image_processor_type") or settings.get("feature_extractor_type") or usual
    if not (known := _PROCESSORS.fullmatch(name)) or settings.get("crop_pct", 1) < 0.5:
        cause = f"The image processor {quoted(name)} is not one that certmark builds."
        raise InputError("unsupported_folder", cause, OR_ONNX)
    processor = getattr(transformers, f"{known[1]}ImageProcessor").from_dict(settings)
    channels = config.get("num_channels", 3)
    scale = 255 * processor.rescale_factor if processor.do_rescale else 255
    scale = 1 if abs(scale - 1) < 1e-9 else scale
    given = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    mean, std = (tuple(each / scale for each in _numbers(values)) for values in given)
    for colour in _COLOURS:
        picture = Image.new("RGB", (256, 256), colour).convert("L" if channels == 1 else "RGB")
        pixels = np.asarray(processor(picture, return_tensors="np")["pixel_values"][0])
        wanted = (np.atleast_1d(picture.getpixel((0, 0))) / 255 - mean) / std  # type: ignore[arg-type]
        if needs_normalisation and not np.allclose(pixels.T, wanted, 1e-5, 1e-5):
            raise InputError(
                "bad_normalisation",
                f"The image processor does more to a pixel than {PROCESSOR} says in its "
                "`image_mean`, `image_std` and `rescale_factor`.",
                "Give the `mean` and `std` that it comes to, for pixels from 0 to 1.",
            )
    return _Images(pixels.shape if processor.do_resize else None, mean, std)


def _numbers(values: Any) -> Numbers:
    return tuple(np.atleast_1d(np.asarray(values, np.float64)).tolist())
