"""The Hugging Face folder that MLflow's `transformers` flavour keeps in several parts."""

import json
from pathlib import Path
from typing import Any

from certmark.hub_folders import HubFolder, document, is_weights_name
from certmark_core.data.messages import printable
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.folders import (
    CONFIG,
    PROCESSOR,
    PROCESSORS,
    TOKENIZER_SETTINGS,
    VOCABULARIES,
)

_MODEL, _COMPONENTS = "model", "components"
_PIPELINES = {
    "text-classification": "TextClassificationPipeline",
    "sentiment-analysis": "TextClassificationPipeline",
    "image-classification": "ImageClassificationPipeline",
}
# The file in which each component names its own class, and the key.
_CLASS_AT = {
    "tokenizer": ("tokenizer_config.json", "tokenizer_class"),
    "image_processor": (PROCESSOR, "image_processor_type"),
}
_HARMLESS_PARAMETERS = ("top_k", "return_all_scores", "batch_size")
# These choose no model, or are refused with a message of their own.
_IDLE = ("env", "python_version", "pickle_module_name", "config", "code")
# All that MLflow writes for a plain pipeline. It goes by whether some others are there at all.
_PLAIN = (
    "components framework image_processor_type instance_type model_binary pipeline_model_type "
    "source_model_name task tokenizer_type torch_dtype transformers_version code"
)


def serves_plainly(served: dict[str, Any], flavor: str, data: str | None) -> bool:
    """Whether a `python_function` flavour only calls `predict` on what `flavor` loads from `data`.

    Without `data`, that is the model's own folder.
    """
    plain = {"loader_module": f"mlflow.{flavor}", "data": data, "predict_fn": "predict"}
    given = {"data": None, "predict_fn": "predict"} | {
        key: value for key, value in served.items() if key in plain or (value and key not in _IDLE)
    }
    return given == plain


def as_hub_folder(
    folder: Path, settings: dict[str, Any], served: dict[str, Any], signature: Any
) -> HubFolder:
    """The model's files and its components' as one folder, if MLflow serves just what they say.

    `settings` and `served` are the flavours `transformers` and `python_function`, and
    `signature` is the manifest's.
    """
    is_whole = settings.get("model_binary") == _MODEL and (folder / _MODEL / CONFIG).is_file()
    # MLflow goes to the hub whenever this key is there, even beside the weights.
    if (
        not is_whole
        or "source_model_revision" in settings
        or (hub := HubFolder.at(folder / _MODEL)) is None
    ):
        raise _refusal("does not hold its weights, and would download them")
    extras = [key for key in ("code", "config") if settings.get(key) or served.get(key)]
    extras += [printable(str(key), 40) for key in settings if key not in _PLAIN.split()]
    if extras or (folder / _COMPONENTS / "inference_config.txt").exists():
        raise _refusal(f"has a `{(*extras, 'config')[0]}`, which could change its answers")
    # A parameter's default is passed to the pipeline with every request.
    listed = str(signature.get("params")) if isinstance(signature, dict) else "None"
    if listed != "None" and not _are_harmless(listed):
        raise _refusal("has `params` in its signature, which could change its answers")
    pipeline = _PIPELINES.get(str(settings.get("task")), "")
    if settings.get("instance_type") != pipeline or (
        served and not serves_plainly(served, "transformers", None)
    ):
        raise _refusal("would not be served by a pipeline that classifies texts or images")
    config = document(folder / _MODEL / CONFIG)
    dtype = f"torch.{config.get('dtype') or config.get('torch_dtype') or 'float32'}"
    is_as_saved = [settings.get("pipeline_model_type")] == config.get("architectures")
    if not is_as_saved or settings.get("torch_dtype") not in (None, dtype):
        raise _refusal(f"would be loaded as another class or type than its {CONFIG} names")
    parts = settings.get(_COMPONENTS)
    if parts != ["image_processor" if pipeline.startswith("Image") else "tokenizer"]:
        raise _refusal("does not have exactly the one tokenizer or image processor that it needs")
    place, (file, key) = folder / _COMPONENTS / parts[0], _CLASS_AT[parts[0]]
    own = document(place / file).get(key) if (place / file).is_file() else None
    kinds = {str(each).removesuffix("Fast") for each in (own, settings.get(f"{parts[0]}_type"))}
    if own is None or len(kinds) > 1 or any((place / n).exists() for n in (CONFIG, PROCESSORS)):
        raise _refusal(f"would load its {parts[0]} as another class than it was saved from")
    if any(is_weights_name(path.name) for path in place.iterdir()):
        raise _refusal(f"has weights among the files of its {parts[0]}, which it would not serve")
    # MLflow never reads such files where they lie beside the weights.
    return hub.with_files_of(place, {PROCESSOR, PROCESSORS, *TOKENIZER_SETTINGS, *VOCABULARIES})


def _are_harmless(parameters: str) -> bool:
    try:
        return all(each["name"] in _HARMLESS_PARAMETERS for each in json.loads(parameters))
    except (ValueError, LookupError, TypeError, RecursionError):
        return False


def _refusal(cause: str) -> InputError:
    return InputError(
        "unsupported_mlflow_model",
        f"The MLflow model {cause}.",
        "Log a pipeline that classifies texts or images with `mlflow.transformers.log_model`, and "
        "leave out `code_paths`, `model_config`, `processor`, `torch_dtype`, `save_pretrained` "
        "and a signature's `params`.",
    )
