"""Find the sets of weights in a checkpoint, and pick the one that is meant."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch import Tensor

from certmark_core.graph.refusals import MAX_NAME_LENGTH, MAX_TENSORS, printable, require_within
from certmark_core.models.messages import listed
from certmark_core.models.weights.layers import WRAPPERS, is_counter
from certmark_core.schemas.errors import InputError

TOP = "."
_MAX_DEPTH = 4


@dataclass(frozen=True)
class Candidate:
    """The tensors of one dictionary, at `path`, whose names start with `prefix`."""

    path: str
    tensors: dict[str, Tensor]
    prefix: str = ""

    @property
    def key(self) -> str:
        return f"{self.path}.{self.prefix}".strip(".") or TOP


def choose(content: object, key: str | None) -> Candidate:
    """The weights that `key` names, or without a key the only ones that there are."""
    found = list(islice(_dictionaries(content, (), set()), 100))
    if not found:
        raise InputError(
            "no_weights",
            "The file holds no dictionary of named weights.",
            "Save `model.state_dict()`, with torch.save or as safetensors.",
        )
    offered = [part for whole in found for part in _copies(whole)]
    matching = offered if key is None else [part for whole in found for part in _under(whole, key)]
    if len(matching) == 1:
        return matching[0]
    keys = listed(f"`{candidate.key}`" for candidate in offered)
    if matching:
        raise InputError(
            "several_candidates",
            f"The file holds more than one set of weights: {keys}.",
            "Set `checkpoint_key` to the one that you deploy.",
        )
    raise InputError(
        "unknown_checkpoint_key",
        f"The file holds no weights under `{key}`. It has {keys}.",
        "Set `checkpoint_key` to one of those, or leave it out.",
    )


def _dictionaries(content: Any, path: tuple[str, ...], seen: set[int]) -> Iterator[Candidate]:
    if not isinstance(content, dict) or id(content) in seen or len(path) > _MAX_DEPTH:
        return
    seen.add(id(content))
    # A pickle can set attributes on an OrderedDict, and so hide its methods.
    entries = {key: content[key] for key in content if isinstance(key, str)}
    if "param_groups" in entries:  # An optimiser, whose moments have the weights' shapes.
        return
    tensors = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
    if any(tensor.dim() >= 2 for tensor in tensors.values()):
        _check_names(tensors)
        yield Candidate(".".join(path), tensors)
    for name, value in entries.items():
        yield from _dictionaries(value, (*path, printable(name)), seen)


def _check_names(tensors: dict[str, Tensor]) -> None:
    require_within(len(tensors), MAX_TENSORS, "tensors")
    for name in tensors:
        reserved = name.startswith("%") or name == "__metadata__"
        if reserved or not name.isprintable() or not 0 < len(name) <= MAX_NAME_LENGTH:
            raise InputError(
                "bad_tensor_name",
                f"A tensor is named `{printable(name)}`.",
                f"Use names of 1 to {MAX_NAME_LENGTH} printable characters, with no % in front.",
            )


def _copies(whole: Candidate) -> list[Candidate]:
    """Split a dictionary that holds one network twice, as `model.*` and `ema.module.*`."""
    groups: defaultdict[str, set[tuple[str, object]]] = defaultdict(set)
    for name, tensor in whole.tensors.items():
        first, *rest = name.split(".")
        if len(rest) >= 2 and not is_counter(name):
            groups[first].add((".".join(p for p in rest if p not in WRAPPERS), tensor.shape))
    contents = list(groups.values())
    # Prefixes that differ only in a number are stages of one network.
    stems = {re.sub(r"\d+", "", first) for first in groups}
    if len(stems) < max(2, len(groups)) or any(other != contents[0] for other in contents):
        return [whole]
    return [Candidate(whole.path, whole.tensors, f"{first}.") for first in groups]


def _under(whole: Candidate, key: str) -> list[Candidate]:
    if key == whole.key:
        return _copies(whole)
    start = f"{whole.path}." if whole.path else ""
    prefix = key.removeprefix(start).removesuffix(".") + "."
    if key.startswith(start) and any(name.startswith(prefix) for name in whole.tensors):
        return [Candidate(whole.path, whole.tensors, prefix)]
    return []
