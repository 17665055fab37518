"""Read and write safetensors, keeping the two facts that the format drops: order and ties."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from pydantic import TypeAdapter, ValidationError
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from certmark_core.data.messages import refusing_damage
from certmark_core.graph.refusals import MAX_TENSORS, require_within
from certmark_core.models.formats import MAX_INDEX_BYTES
from certmark_core.schemas.files import NamedFile

# A JSON object with every name in order. Each maps to the first name of the same tensor.
# The key must not tell a thief which tool wrote the file. Files from version 0.1 have the second.
_LAYOUT, _OLD_LAYOUT = "tensor_order", "certmark.layout"


def identity(tensor: Tensor) -> object:
    """Equal for two views of the very same numbers."""
    place = tensor.data_ptr() if tensor.numel() else id(tensor)
    return place, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg(), tensor.is_conj()


def load_safetensors(file: NamedFile) -> dict[str, Tensor]:
    """The tensors, mapped from the disk, sorted by name unless the file records their order."""
    with refusing_damage(file.name):
        with file.path.open("rb") as stream:
            header = int.from_bytes(stream.read(8), "little")
        if header < file.path.stat().st_size:
            require_within(header, MAX_INDEX_BYTES, "bytes of header")
        with safe_open(file.path, framework="pt") as opened:
            names = sorted(opened.keys())
            require_within(len(names), MAX_TENSORS, "tensors")
            tensors = {name: opened.get_tensor(name) for name in names}
            metadata = opened.metadata() or {}
        layout = _layout_in(metadata.get(_LAYOUT) or metadata.get(_OLD_LAYOUT, ""))
        # A tool that edits tensors may carry the metadata along, so it counts only while true.
        if layout.keys() != tensors.keys() or not all(n in tensors for n in layout.values()):
            return tensors
        return {
            name: tensors[first if are_equal(tensors[name], tensors[first]) else name]
            for name, first in layout.items()
        }


def _layout_in(text: str) -> dict[str, str]:
    """Another tool may use the same key for something else."""
    try:
        return TypeAdapter(dict[str, str]).validate_json(text)
    except ValidationError:
        return {}


def are_equal(one: Tensor, other: Tensor) -> bool:
    return one is other or (one.dtype == other.dtype and torch.equal(one, other))


def save_safetensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Write every name, a tied one too, so that a strict `load_state_dict` finds them all."""
    firsts: dict[object, str] = {}
    layout = {name: firsts.setdefault(identity(tensor), name) for name, tensor in tensors.items()}
    copies = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    save_file(copies, path, {_LAYOUT: json.dumps(layout)})
