"""Write a trained model back as a folder that its library loads."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from certmark_core.models.folder.files import Folder, Json
from certmark_core.models.folder.loaders import tensors_of
from certmark_core.models.folder.networks import is_timm
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.folders import CONFIG

_WEIGHTS = "model.safetensors"


def write_folder(
    folder: Folder, trained: Mapping[str, Tensor], new_classes: Sequence[str] | None, target: Path
) -> list[NamedFile]:
    """One float32 safetensors file, and the folder's other files.

    The configuration changes only where it would no longer fit, as after a new last layer, whose
    classes are named `new_classes`.
    """
    config, place = folder.document(CONFIG), folder.beside[CONFIG].name.removesuffix(CONFIG)
    tensors = {
        name: each.float() if each.is_floating_point() else each
        for name, each in (tensors_of(folder) | dict(trained)).items()
    }
    weights = NamedFile(place + _WEIGHTS, target / _WEIGHTS)
    save_file({n: each.contiguous() for n, each in tensors.items()}, weights.path, {"format": "pt"})
    others = {file.name: file for file in folder.files if file not in folder.weights}
    changed = {key: value for key, value in config.items() if key != "transformers_weights"}
    changed |= {key: "float32" for key in ("dtype", "torch_dtype") if config.get(key)}
    if (changed := _with_classes(changed, new_classes) if new_classes else changed) != config:
        others[place + CONFIG] = file = NamedFile(place + CONFIG, target / CONFIG)
        file.path.write_text(json.dumps(changed, indent=2), encoding="utf-8")
    return [weights, *others.values()]


def _with_classes(config: Json, names: Sequence[str]) -> Json:
    stale = ("num_labels", "_num_labels", "problem_type", "label_descriptions")
    config = {key: value for key, value in config.items() if key not in stale}
    if not is_timm(config):
        numbers = {name: number for number, name in enumerate(names)}
        return config | {"id2label": dict(enumerate(names)), "label2id": numbers}
    if "num_classes" in (arguments := config.get("model_args") or {}):
        config["model_args"] = arguments | {"num_classes": len(names)}
    config = {key: value for key, value in config.items() if key not in ("id2label", "label2id")}
    return config | {"num_classes": len(names), "label_names": list(names)}
