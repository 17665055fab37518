"""Which files of a Hugging Face folder hold weights. The client and the workers must agree."""

from collections.abc import Sequence

from certmark_core.schemas.files import NamedFile, base_name
from certmark_core.schemas.models import NO_GRAPH, ModelOptions

CONFIG, INDEX_SUFFIX = "config.json", ".index.json"

_WEIGHTS = ".safetensors .bin .pt .pth .th .ckpt .pt2 .onnx .onnx_data .data .ort .gguf"
_FOREIGN_WEIGHTS = ".h5 .keras .msgpack .ot .tflite .pb .npz .mlmodel .engine .pkl .joblib"
_SUFFIXES = (*_WEIGHTS.split(), *_FOREIGN_WEIGHTS.split())


def holds_weights(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def is_folder(files: Sequence[NamedFile]) -> bool:
    """Whether a configuration or an index of shards is among them."""
    return any(base_name(f.name) == CONFIG or f.name.endswith(INDEX_SUFFIX) for f in files)


def is_bare(files: Sequence[NamedFile], options: ModelOptions) -> bool:
    """Whether the upload is read as tensors alone."""
    return options.architecture == NO_GRAPH or (options.architecture is None and is_folder(files))
