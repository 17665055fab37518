"""Which files of a Hugging Face folder hold weights. The client and the workers must agree."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from certmark_core.schemas.files import NamedFile, base_name, joint_sha256
from certmark_core.schemas.models import NO_GRAPH, ModelOptions
from certmark_core.schemas.quantised import is_quantised

CONFIG, INDEX_SUFFIX = "config.json", ".index.json"
# In the order in which both `transformers` and timm look for them.
USUAL_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# The second holds the image processor in newer folders, and then overrides the first.
PROCESSOR, PROCESSORS = "preprocessor_config.json", "processor_config.json"
TOKENIZER_SETTINGS = {"tokenizer_config.json", "special_tokens_map.json"}
# A tokenizer needs one of the first three.
VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "merges.txt", "added_tokens.json")
# With no tokenizer.json, the library may take any file or folder with this in its path for the
# vocabulary, and then finds no word at all.
OTHER_VOCABULARY = re.compile(r"tekken\.json|\.model|\.spm")
# All the files but the weights on which a folder's answers depend.
SETTINGS = {CONFIG, PROCESSOR, PROCESSORS, *TOKENIZER_SETTINGS, *VOCABULARIES}

_WEIGHTS = ".safetensors .bin .pt .pth .th .ckpt .pt2 .onnx .onnx_data .data .ort .gguf"
_FOREIGN_WEIGHTS = ".h5 .keras .msgpack .ot .tflite .pb .npz .mlmodel .engine .pkl .joblib"
_SUFFIXES = (*_WEIGHTS.split(), *_FOREIGN_WEIGHTS.split())


def holds_weights(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def is_weights_or_index(name: str) -> bool:
    return holds_weights(name) or name.endswith(INDEX_SUFFIX)


def is_folder(names: Iterable[str]) -> bool:
    """Whether a configuration or an index of shards is among them."""
    return any(base_name(name) == CONFIG or name.endswith(INDEX_SUFFIX) for name in names)


def weight_files(names: Collection[str]) -> list[str]:
    """All of an upload's files, unless it is a folder, which also has others."""
    return list(filter(holds_weights, names) if is_folder(names) else names)


def beside_weights(names: Collection[str]) -> dict[str, str]:
    """The other files that lie with a folder's weights, by base name. A loader reads no more."""
    weights = set(filter(is_weights_or_index, names))
    places = {name.removesuffix(base_name(name)) for name in weights}
    return {
        base_name(name): name
        for name in names
        if name not in weights and {name.removesuffix(base_name(name))} == places
    }


def settings_files(names: Collection[str]) -> dict[str, str]:
    """Those that a loader takes settings from, by base name."""
    return {base: name for base, name in beside_weights(names).items() if base in SETTINGS}


def read_files(names: Collection[str]) -> list[str]:
    """Those on which a model's answers depend: all, unless it is a folder with a README, say."""
    if not is_folder(names):
        return list(names)
    settings = settings_files(names).values()
    return [name for name in names if is_weights_or_index(name) or name in settings]


def is_bare(files: Sequence[NamedFile], options: ModelOptions) -> bool:
    """Whether jobs that need no graph take it as tensors alone. A folder may still have one."""
    if options.architecture is None:
        return is_folder(file.name for file in files) or is_quantised(files)
    return options.architecture == NO_GRAPH


def weights_sha256(files: Iterable[Mapping[str, Any]]) -> str:
    """What an original is known by. A folder's other files, such as its README, may change."""
    digests = {file["name"]: file["sha256"] for file in files}
    return joint_sha256([digests[name] for name in weight_files(digests)])
