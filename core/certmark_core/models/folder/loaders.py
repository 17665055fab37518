"""Refuse a folder that a library's own loader might read otherwise than we do.

We also load it with those loaders, and compare. These rules cover the choices that differ from one
loader, version or disk to the next.
"""

import json

from torch import Tensor

from certmark_core.data.messages import listing, printable, quoted, refusing_damage
from certmark_core.graph.refusals import MAX_STORED_ELEMENTS, require_within
from certmark_core.models.folder.files import Folder
from certmark_core.models.folder.networks import TIMM_WRAPPER, is_timm, timm_published
from certmark_core.models.folder.offline_copy import other_reading
from certmark_core.models.stored.locating import in_checkpoint
from certmark_core.models.stored.opening import open_tensors
from certmark_core.schemas.files import base_name
from certmark_core.schemas.folders import (
    CONFIG,
    INDEX_SUFFIX,
    PROCESSOR,
    PROCESSORS,
    SETTINGS,
    USUAL_WEIGHTS,
)

_TIMM_CLASS = "TimmWrapperForImageClassification"
# Each of these is compared, or chooses nothing in a folder. Another may name other weights.
_TIMM_SETTINGS = (
    "architecture classifier crop_mode crop_pct custom_load description first_conv "
    "fixed_input_size hf_hub_id input_size interpolation label_descriptions label_names "
    "label_offset labels license mean min_input_size notes num_classes num_features origin_url "
    "paper_ids paper_name pool_size source std tag test_crop_pct test_input_size test_pool_size url"
)


def require_one_reading(folder: Folder) -> None:
    """As far as its settings and its files' names tell."""
    if cased := [name for name in folder.beside.keys() - SETTINGS if name.lower() in SETTINGS]:
        raise other_reading(
            f"some disks take {printable(min(cased))} for its name in small letters"
        )
    config = folder.document(CONFIG)
    if config.get("transformers_weights") is not None:
        raise other_reading(f"{CONFIG} sets `transformers_weights`, which only some loaders follow")
    if config.get("is_causal") and not folder.is_onnx:
        raise other_reading(f"{CONFIG} sets `is_causal`, which only some kinds of attention follow")
    classes = config.get("architectures") or []
    if not isinstance(classes, list) or len(classes) > 1:
        raise other_reading(f"the `architectures` of {CONFIG} are not a list of one")
    if not is_timm(config):
        # By this key alone, `transformers` takes the image processor from the configuration.
        if "pretrained_cfg" in config:
            raise other_reading(f"{CONFIG} has timm's `pretrained_cfg`, and no `architecture`")
        return
    # `transformers` loads timm's folders too, and goes by these.
    folder.settings(CONFIG)
    if (kind := config.get("model_type", TIMM_WRAPPER)) != TIMM_WRAPPER:
        raise other_reading(f"{CONFIG} describes both a model of timm and a {quoted(str(kind))}")
    # Where the usual class fails, a pipeline goes on to this one.
    if classes not in ([], [_TIMM_CLASS]):
        raise other_reading(
            f"{CONFIG} describes both a model of timm and {quoted(str(classes[0]))}"
        )
    if config.get("output_hidden_states"):
        raise other_reading("with `output_hidden_states`, transformers runs it in another way")
    published = timm_published(config)
    if odd := [key for key in published if published[key] and key not in _TIMM_SETTINGS.split()]:
        raise other_reading(f"{CONFIG} has {quoted(odd[0])} among timm's settings")
    found = sorted(folder.beside.keys() & {PROCESSOR, PROCESSORS})
    found += [key for key in config if "processor" in key or "feature_extractor" in key]
    if found:
        raise other_reading(f"it has both timm's settings for pictures and a {printable(found[0])}")
    names = [base_name(file.name) for file in folder.weights]
    if not folder.is_onnx and names not in [[name] for name in USUAL_WEIGHTS]:
        raise other_reading(
            f"timm takes any file for the weights if it finds no {USUAL_WEIGHTS[0]}"
        )


def tensors_of(folder: Folder) -> dict[str, Tensor]:
    """Fresh copies, in the types that they are stored in."""
    return {name: each.clone() for name, each in stored_tensors(folder).items()}


def stored_tensors(folder: Folder) -> dict[str, Tensor]:
    """With any memory that they share in the files, which must hold nothing else."""
    opened = open_tensors(folder.files, ".")
    require_within(opened.elements, MAX_STORED_ELEMENTS, "elements")
    for file in folder.weights:
        if file.name.endswith(INDEX_SUFFIX):
            with refusing_damage(file.name):
                dtype = json.loads(file.path.read_bytes()).get("metadata", {}).get("dtype")
            if dtype not in (None, "float32"):
                raise other_reading(f"{printable(file.name)} sets the `dtype` {quoted(str(dtype))}")
        elif opened.format == "checkpoint" and (extras := _extras(in_checkpoint(file)[0].content)):
            raise other_reading(
                f"{printable(file.name)} holds more than tensors: {listing(extras)}"
            )
    if opened.others or opened.unread:
        raise other_reading("some of its tensors are complex, or have an odd name or shape")
    return {name: each.whole() for name, each in opened.tensors.items()}


def _extras(content: object) -> list[str]:
    """timm prefers what lies under such keys as `state_dict_ema`."""
    if not isinstance(content, dict):
        return [f"a {type(content).__name__}"]
    return [str(key) for key, each in content.items() if not isinstance(each, Tensor)]
