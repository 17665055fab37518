"""The files of a Hugging Face folder, and what its JSON documents may not ask for."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from certmark_core.data.messages import printable, quoted, refusing_damage
from certmark_core.graph.refusals import require_within
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile, base_name
from certmark_core.schemas.folders import (
    CONFIG,
    beside_weights,
    is_weights_or_index,
)

Json = dict[str, Any]

OR_ONNX = "Where you trust the model, load it and export it as ONNX, which holds the whole network."

_MOST_BYTES = 64 * 2**20
_ADAPTER = "adapter_config.json"
# Each of these makes a library run, fetch or open something that is not among the files.
_REACHES_OUT = re.compile(
    r"auto_map|custom_pipelines|quantization_config|configuration_files|fast_tokenizer_files"
    r"|gguf_file|model_name|.*backbone.*|.*kernels|_.*|.*implementation.*"
)
# Notes of where a file once lay, which every loader replaces.
IDLE = re.compile(
    r".*_file|_?name_or_path|_commit_hash|_num_labels|_attn_implementation_autoset|chat_template"
    r"|_valid_processor_keys|_processor_class|_from_model_config|cache_dir"
)
_PLAIN_ATTENTION = ("eager", "sdpa")


@dataclass(frozen=True)
class Folder:
    """`weights` are the network's files and any index. `beside` are the others that lie with them.

    A loader looks into no other folder, so a file in one is only carried along, among `files`.
    """

    files: Sequence[NamedFile]
    weights: Sequence[NamedFile]
    beside: Mapping[str, NamedFile]

    @classmethod
    def of(cls, files: Sequence[NamedFile]) -> Self:
        weights = [file for file in files if is_weights_or_index(file.name)]
        by_name = {file.name: file for file in files}
        beside = {base: by_name[name] for base, name in beside_weights(by_name).items()}
        if CONFIG not in beside:
            raise InputError(
                "no_graph",
                f"This needs to run the model, and no {CONFIG} lies with its weights.",
                "Give the whole folder that `save_pretrained` wrote.",
            )
        place = beside[CONFIG].name.removesuffix(CONFIG)
        for name in by_name.keys() - {beside[CONFIG].name}:
            if base_name(name) == CONFIG and place.startswith(name.removesuffix(CONFIG)):
                raise InputError(
                    "unsupported_folder",
                    f"A loader would start from {printable(name)}, and the weights lie below it.",
                    "Give only the folder that holds the weights.",
                )
        if _ADAPTER in beside:
            raise InputError(
                "unsupported_folder",
                f"The folder has an {_ADAPTER}, so a loader would add other weights to these.",
                "Merge the adapter with `merge_and_unload`, and save that model.",
            )
        return cls(files, weights, beside)

    @property
    def is_onnx(self) -> bool:
        return any(file.name.lower().endswith(".onnx") for file in self.weights)

    def content(self, name: str) -> bytes:
        path = self.beside[name].path
        require_within(path.stat().st_size, _MOST_BYTES, f"bytes in its {name}")
        return path.read_bytes()

    def document(self, name: str) -> Json:
        """One of its JSON objects as it stands, or an empty one if it has no such file."""
        if name not in self.beside:
            return {}
        with refusing_damage(name):
            return {**json.loads(self.content(name))}

    def settings(self, name: str, part: str | None = None) -> Json:
        """A document, or one `part` of it, that is safe to hand to `transformers`."""
        with refusing_damage(name):
            document = self.document(name) if part is None else self.document(name)[part]
            for key, value in document.items():
                is_unset = value is None or value is False or value in _PLAIN_ATTENTION
                is_idle = IDLE.fullmatch(key) and key != "gguf_file"
                if _REACHES_OUT.fullmatch(key) and not (is_unset or is_idle):
                    raise InputError(
                        "unsupported_folder",
                        f"{name} sets {quoted(key)}, which asks for code or files from elsewhere, "
                        "or for quantised weights.",
                        OR_ONNX,
                    )
            return {key: value for key, value in document.items() if not IDLE.fullmatch(key)}

    def copy_to(self, target: Path, *names: str) -> None:
        for name in self.beside.keys() & set(names):
            (target / name).write_bytes(self.content(name))


def require_modest(document: object, most: int, name: str, keys: str = ".*") -> None:
    """Refuse a size that a library would set out to allocate, under any key that fits `keys`."""
    with refusing_damage(name):
        sizes = (abs(n) for key, n in leaves(document) if type(n) is int and re.match(keys, key))
        largest = max(sizes, default=0)
    if largest > most:
        raise InputError(
            "too_large",
            f"{name} has a size of {printable(largest, 30)}; the limit is {most:,}.",
            "Check that the file is the model's own.",
        )


def leaves(value: object, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each plain value in a document, with the nearest key above it."""
    if not isinstance(value, dict | list):
        yield key, value
        return
    for inner, each in value.items() if isinstance(value, dict) else ((key, v) for v in value):
        yield from leaves(each, inner)
