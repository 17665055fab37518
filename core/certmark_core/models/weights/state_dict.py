"""Pick the set of weights that is meant from a checkpoint or safetensors, and check it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import Any

import torch
from torch import Tensor

from certmark_core.data.messages import listing, printable
from certmark_core.graph.refusals import (
    MAX_NAME_LENGTH,
    MAX_STORED_ELEMENTS,
    MAX_TENSORS,
    require_within,
)
from certmark_core.models.formats import Format
from certmark_core.models.weights.checkpoint_file import load_checkpoint
from certmark_core.models.weights.layer_matching import WRAPPERS, Shapes, is_counter
from certmark_core.models.weights.safetensors_file import identity, load_safetensors
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile

_MAX_DEPTH = 4
_PACKED = "_packed_params._packed_params"
_PLAIN = (str, bytes, int, float, type(None))


@dataclass(frozen=True)
class StateDict:
    """A set of weights: those of `whole`, the dictionary at `path`, that start with `prefix`."""

    path: str
    whole: dict[str, Tensor]
    prefix: str = ""
    plainest_key: str | None = None

    @property
    def key(self) -> str:
        """The `checkpoint_key` that chooses it."""
        return f"{self.path}.{self.prefix}".strip(".") or "."

    @property
    def tensors(self) -> dict[str, Tensor]:
        """As stored, and not yet copied."""
        return {name: t for name, t in self.whole.items() if name.startswith(self.prefix)}

    @property
    def ordered(self) -> bool:
        """Whether the tensors stand as their module listed them. Sorted names tell nothing."""
        return list(self.tensors) != sorted(self.tensors)

    @property
    def shapes(self) -> Shapes:
        return {name: tuple(t.shape) for name, t in self.tensors.items() if not is_counter(name)}


def open_state_dict(
    file: NamedFile, kind: Format, key: str | None
) -> tuple[StateDict, tuple[Notice, ...]]:
    """The weights that `key` names, and repairs that say what else the file held."""
    content = load_safetensors(file) if kind == "safetensors" else load_checkpoint(file).content
    for each in dictionaries_in(content):
        _check_names(each.whole)
    state = choose(content, key)
    require_one_meaning(content, state)
    _require_affordable(state.whole)
    _require_usable(state.tensors)
    plainest = "" if key is None else _plainest_key(content, state)
    return replace(state, plainest_key=plainest), _repairs(content, state)


def _plainest_key(content: object, state: StateDict) -> str:
    """One spelling for all the keys that choose these tensors. It is empty if none is needed."""
    with suppress(InputError):
        only = choose(content, None)
        if (only.path, only.shapes) == (state.path, state.shapes):
            return ""
    levels = zip(*(name.split(".")[:-1] for name in state.shapes), strict=False)
    shared = takewhile(lambda parts: len(set(parts)) == 1, levels)
    return replace(state, prefix=".".join(parts[0] for parts in shared)).key


def require_one_meaning(content: object, state: StateDict) -> None:
    """A certificate names the weights by their key, so at each step there must be one way on."""
    place, rest = content, "" if state.key == "." else f"{state.key}."
    while True:
        # Only a full unpickling would show that a NumPy string, say, repeats another key.
        if isinstance(place, dict) and not all(isinstance(key, (*_PLAIN, tuple)) for key in place):
            raise _ambiguous("a key on the way to them is neither plain text nor a number")
        listed = enumerate(place) if isinstance(place, list | tuple) else ()
        entries = place.items() if isinstance(place, dict) else listed
        named = [(f"{key}.", each) for key, each in entries if not isinstance(each, _PLAIN)]
        steps = [(key, each) for key, each in named if rest.startswith(key)]
        matrices = (key for key, each in named if isinstance(each, Tensor) and each.dim() >= 2)
        if len(steps) != 1 or any(key.startswith(rest) for key in matrices):
            break
        place, rest = steps[0][1], rest.removeprefix(steps[0][0])
    held, ours = (
        {name: id(tensor) for name, tensor in tensors.items()}
        for tensors in (_tensors_among(_entries(place, False)), state.whole)
    )
    if steps or rest != state.prefix or held != ours:
        raise _ambiguous(f"`{state.key}` also leads to something else")


def _ambiguous(why: str) -> InputError:
    return InputError(
        "several_candidates",
        f"It is not clear which of the file's weights are meant, since {why}.",
        "Save the weights that you deploy by themselves.",
    )


def _repairs(content: object, state: StateDict) -> tuple[Notice, ...]:
    top = list(_entries(content, in_lists=True))
    left = [key for key in top if not f"{state.path}.".startswith(f"{key}.")]
    if not state.path:
        left = [key for key in left if key not in state.whole]
    left += [name for name in state.whole if not name.startswith(state.prefix)]
    repairs = []
    if state.path or state.prefix:
        repairs.append(Notice(code="unwrapped", message=f"Read the weights under `{state.key}`."))
    if left:
        message = f"Left out what is saved beside the weights: {listing(left)}."
        repairs.append(Notice(code="extras_ignored", message=message))
    return tuple(repairs)


def checked_copies(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], tuple[Notice, ...]]:
    """Dense copies, floating-point ones as float32. Names of one tensor share one copy."""
    _require_affordable(tensors)
    _require_usable(tensors)
    made: dict[object, Tensor] = {}
    for tensor in tensors.values():
        if identity(tensor) not in made:
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            dense = torch.contiguous_format
            made[identity(tensor)] = tensor.detach().to(dtype, copy=True, memory_format=dense)
    copies = {name: made[identity(tensor)] for name, tensor in tensors.items()}
    if bad := [name for name, tensor in copies.items() if not tensor.isfinite().all()]:
        raise InputError(
            "non_finite_weights",
            f"These tensors hold NaN, or values that are infinite in float32: {listing(bad)}.",
            "Training probably diverged: upload an earlier checkpoint.",
        )
    stored = {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()}
    return copies, tuple(_conversion(dtype) for dtype in sorted(stored - {torch.float32}, key=str))


def _require_usable(tensors: dict[str, Tensor]) -> None:
    if odd := [name for name, tensor in tensors.items() if not _is_usable(tensor)]:
        raise InputError(
            "unsupported_tensor",
            f"These tensors are empty, complex or of under 16 bits: {listing(odd)}.",
            "Save the weights as float32, float16, bfloat16 or float64.",
        )


def _is_usable(tensor: Tensor) -> bool:
    # Eight-bit floats come with scales, and mean nothing without them.
    tiny = tensor.is_floating_point() and tensor.element_size() < 2
    return tensor.numel() > 0 and not tensor.is_complex() and not tiny


def _conversion(dtype: torch.dtype) -> Notice:
    verb = "Rounded" if dtype == torch.float64 else "Widened"
    return Notice(
        code="precision_changed",
        message=f"{verb} {str(dtype).removeprefix('torch.')} tensors to float32. "
        "Results are about the model in float32.",
    )


def _require_affordable(tensors: dict[str, Tensor]) -> None:
    # A view can repeat a few stored numbers any number of times, so bytes are no guide.
    require_within(sum(t.numel() for t in tensors.values()), MAX_STORED_ELEMENTS, "elements")


def dictionaries_in(content: object) -> list[StateDict]:
    """Lists are searched only if there is none outside them, since they often hold a history."""
    for in_lists in (False, True):
        if found := list(islice(_dictionaries(content, (), set(), in_lists), 100)):
            return found
    raise InputError(
        "no_weights",
        "The file holds no dictionary of named weights.",
        "Save `model.state_dict()`, with torch.save or as safetensors.",
    )


def choose(content: object, key: str | None) -> StateDict:
    """The weights that `key` names, or without a key the only ones that there are."""
    found = dictionaries_in(content)
    offered = [part for each in found for part in _copies(each)]
    matching = offered if key is None else [part for each in found for part in _under(each, key)]
    if len(matching) == 1:
        return matching[0]
    keys = listing(f"`{candidate.key}`" for candidate in offered)
    if matching:
        raise InputError(
            "several_candidates",
            f"The file holds more than one set of weights: {keys}.",
            "Set `checkpoint_key` to the one that you deploy.",
        )
    raise InputError(
        "unknown_checkpoint_key",
        f"The file holds no weights under `{key}`, unless they repeat others. It has {keys}.",
        "Set `checkpoint_key` to one of those, or leave it out.",
    )


def _entries(content: Any, in_lists: bool) -> dict[str, Any]:
    """Entries that go by numbers, as in a list, are of interest only if they hold further ones."""
    listed = enumerate(content) if in_lists and isinstance(content, list | tuple) else ()
    return {
        str(key): each
        for key, each in (content.items() if isinstance(content, dict) else listed)
        if isinstance(key, str)
        or (in_lists and isinstance(key, int) and isinstance(each, dict | list | tuple))
    }


def _dictionaries(
    content: Any, path: tuple[str, ...], seen: set[int], in_lists: bool
) -> Iterator[StateDict]:
    if id(content) in seen or len(path) > _MAX_DEPTH:
        return
    seen.add(id(content))
    entries = _entries(content, in_lists)
    if "param_groups" in entries:  # An optimiser, whose moments have the weights' shapes.
        return
    tensors = _tensors_among(entries)
    if any(tensor.dim() >= 2 for tensor in tensors.values()):
        yield StateDict(".".join(path), tensors)
    for name, value in entries.items():
        yield from _dictionaries(value, (*path, printable(name)), seen, in_lists)


def _tensors_among(entries: dict[str, Any]) -> dict[str, Tensor]:
    tensors = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
    for name, value in entries.items():
        # A quantised linear layer saves its weight and its bias as a pair.
        if name.endswith(_PACKED) and isinstance(value, tuple) and len(value) == 2:
            for role, each in zip(("weight", "bias"), value, strict=True):
                if isinstance(each, Tensor) and getattr(value[0], "is_quantized", False):
                    tensors.setdefault(name.removesuffix(_PACKED) + role, each)
    return tensors


def is_plain_name(name: object) -> bool:
    if not isinstance(name, str) or name.startswith("%") or name == "__metadata__":
        return False
    return name.isprintable() and 0 < len(name) <= MAX_NAME_LENGTH


def _check_names(tensors: Collection[str]) -> None:
    require_within(len(tensors), MAX_TENSORS, "tensors")
    for name in tensors:
        if not is_plain_name(name):
            raise InputError(
                "bad_tensor_name",
                f"A tensor is named `{printable(name)}`.",
                f"Use names of 1 to {MAX_NAME_LENGTH} printable characters, with no % in front.",
            )


def _copies(state: StateDict) -> list[StateDict]:
    """Split a dictionary that holds one network twice, as `model.*` and `ema.module.*`."""
    groups: defaultdict[str, set[tuple[str, object]]] = defaultdict(set)
    for name, tensor in state.whole.items():
        first, *rest = name.split(".")
        if len(rest) >= 2 and not is_counter(name):
            groups[first].add((".".join(p for p in rest if p not in WRAPPERS), tensor.shape))
    contents = list(groups.values())
    # Prefixes that differ only in a number are stages of one network.
    stems = {re.sub(r"\d+", "", first) for first in groups}
    if len(stems) < max(2, len(groups)) or any(other != contents[0] for other in contents):
        return [state]
    return [replace(state, prefix=f"{first}.") for first in groups]


def _under(state: StateDict, key: str) -> list[StateDict]:
    """The parts of `state` that `key` names: by its path, or by a prefix of its tensors' names."""
    if key == state.key:
        return _copies(state)
    start = f"{state.path}." if state.path else ""
    prefix = key.removeprefix(start).removesuffix(".") + "."
    if key.startswith(start) and any(name.startswith(prefix) for name in state.whole):
        return [replace(state, prefix=prefix)]
    return []
