"""Open any model's files as stored tensors: one file, shards with their index, or a folder's."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from certmark_core.data.messages import listing, printable, refusing_damage
from certmark_core.graph.refusals import MAX_RANK, MAX_STORED_ELEMENTS, MAX_TENSORS, require_within
from certmark_core.models.formats import (
    MAX_INDEX_BYTES,
    Format,
    format_of,
    named_graph,
    require_named_graph,
    sort_files,
)
from certmark_core.models.stored import locating
from certmark_core.models.stored.tensors import StoredTensor, TensorFiles
from certmark_core.models.weights.safetensors_file import identity
from certmark_core.models.weights.state_dict import (
    StateDict,
    choose,
    dictionaries_in,
    is_plain_name,
    require_one_meaning,
)
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile, base_name
from certmark_core.schemas.folders import INDEX_SUFFIX, holds_weights, is_folder
from certmark_core.schemas.models import ModelOptions, TensorsInfo

# For tensors that are streamed. Those of a checkpoint, ONNX or .pt2 are loaded, so fewer fit.
MAX_STREAMED_ELEMENTS = 2**36
MAX_ROW_ELEMENTS = 2**25


def require_unambiguous(files: Sequence[NamedFile]) -> None:
    """Refuse files in which another loader might find another model.

    Weights can spell what other loaders look for. So a suspect is not held to this, and nothing
    that `open_tensors` decides depends on a weight's value.
    """
    weights = _weight_files(files) if _is_folder(files) else files
    is_sharded = _is_folder(files) and not named_graph(weights)
    for part in ([each] for each in weights) if is_sharded else [weights]:
        require_named_graph(sort_files(part))


def read_tensors(files: Sequence[NamedFile], options: ModelOptions) -> TensorsInfo:
    """What an upload of bare tensors holds."""
    opened = open_tensors(files, options.checkpoint_key, or_first=options.checkpoint_key is None)
    real = {name: each for name, each in opened.tensors.items() if each.is_real}
    return TensorsInfo(
        format=opened.format,
        dimension=sum(each.size for each in real.values()),
        weights={name: each.shape for name, each in real.items()},
        buffers={name: each.shape for name, each in opened.tensors.items() if name not in real},
        external_data=opened.external_data,
    )


def open_tensors(
    files: Sequence[NamedFile], key: str | None, *, or_first: bool = False
) -> TensorFiles:
    """`key` chooses among several sets of weights. Failing that, `or_first` takes the first."""
    if _is_folder(files):
        opened = _open_folder(files, key, or_first)
    elif (upload := named_graph(files) or sort_files(files, is_checked=True)).format == "onnx":
        opened = locating.in_onnx(upload.main, upload.others)
    elif upload.format != "pt2":
        opened = _open_weights(upload.format, [upload.main], key, or_first)
    elif upload.others:
        tensors, stale = locating.in_safetensors(upload.others[0]), locating.in_pt2(upload.main)
        opened = TensorFiles("pt2", files, tensors, stale=stale)
    else:
        opened = TensorFiles("pt2", files, locating.in_pt2(upload.main))
    require_within(len(opened.tensors) + len(opened.others), 4 * MAX_TENSORS, "tensors in all")
    tensors = {n: each for n, each in opened.tensors.items() if is_plain_name(n) and _fits(each)}
    odd = {printable(ascii(n)): each for n, each in opened.tensors.items() if n not in tensors}
    rest = {**opened.others, **odd}
    others = {name: each for name, each in rest.items() if _fits(each)}
    unread = opened.unread + sum(each.size for name, each in rest.items() if name not in others)
    opened = replace(opened, files=files, tensors=tensors, others=others, unread=unread)
    require_within(sum(each.size for each in tensors.values()), MAX_STREAMED_ELEMENTS, "elements")
    return opened


def _fits(tensor: StoredTensor) -> bool:
    """An odd tensor is passed over and not refused, or a thief could add one to block a trace."""
    is_narrow = math.prod(tensor.shape[1:]) <= MAX_ROW_ELEMENTS
    return (
        tensor.size > 0
        and is_narrow
        and len(tensor.shape) <= MAX_RANK
        and not tensor.dtype.is_complex
    )


def _is_folder(files: Sequence[NamedFile]) -> bool:
    return is_folder(file.name for file in files)


def _weight_files(files: Sequence[NamedFile]) -> list[NamedFile]:
    return [file for file in files if holds_weights(file.name) or format_of(file)]


def _open_folder(files: Sequence[NamedFile], key: str | None, or_first: bool) -> TensorFiles:
    """Its other files, such as a configuration or a tokenizer, are carried along unread."""
    weights = sorted(_weight_files(files), key=lambda file: file.name)
    indexes = [file for file in files if file.name.endswith(INDEX_SUFFIX)]
    if not weights:
        raise InputError(
            "no_weights",
            f"None of these files holds weights: {listing(file.name for file in files)}.",
            "Upload the safetensors too.",
        )
    if [file.name.lower().endswith(".onnx") for file in weights].count(True) == 1 and not indexes:
        upload = named_graph(weights) or sort_files(weights, is_checked=True)
        if upload.format == "onnx":
            return locating.in_onnx(upload.main, upload.others)
    for file in weights:
        if format_of(file) is None:
            sort_files([file])  # It says what the file is instead.
    kinds = {format_of(file) for file in weights}
    is_whole = len(indexes) == 1 or (len(weights), indexes) == (1, [])
    is_whole &= all(holds_weights(file.name) for file in weights)
    if not is_whole or kinds not in ({"safetensors"}, {"checkpoint"}):
        raise InputError(
            "too_many_files",
            f"These files are not one model: {listing(f.name for f in (*weights, *indexes))}.",
            "Name one safetensors file or checkpoint, or all its shards with their one index, "
            "together with the files that hold no weights.",
        )
    kind: Format = "safetensors" if "safetensors" in kinds else "checkpoint"
    if not indexes:
        return _open_weights(kind, weights, key, or_first)
    return _open_shards(kind, weights, indexes[0], key, or_first)


def _open_shards(
    kind: Format, shards: Sequence[NamedFile], index: NamedFile, key: str | None, or_first: bool
) -> TensorFiles:
    require_within(index.path.stat().st_size, MAX_INDEX_BYTES, "bytes of index")
    with refusing_damage(index.name):
        listed = dict(locating.strict_json(index.path.read_bytes())["weight_map"])
        wanted, given = set(listed.values()), [base_name(file.name) for file in shards]
        odd = sorted(wanted ^ set(given)) or [name for name in given if given.count(name) > 1]
    if odd:
        raise InputError(
            "missing_file",
            f"{printable(index.name)} and the upload do not have the same shards: {listing(odd)}.",
            "Upload every shard that the index names, once, and no other weights.",
        )
    return _open_weights(kind, shards, key, or_first, listed)


def _open_weights(
    kind: Format,
    shards: Sequence[NamedFile],
    key: str | None,
    or_first: bool,
    listed: dict[str, str] | None = None,
) -> TensorFiles:
    """`listed` gives each tensor's shard. A lone checkpoint may nest its weights."""
    if kind == "checkpoint" and listed is None:
        (content, numbers), offsets = locating.in_checkpoint(shards[0])
        state = _chosen(content, key, or_first)
        if not or_first:
            require_one_meaning(content, state)
        seen = {identity(each) for each in state.tensors.values() if not each.is_quantized}
        seen |= {id(each) for each in state.tensors.values()}
        rest = _loaded(beside := dict(_other_tensors(content, seen)), shards[0], offsets)
        unread = numbers - _numbers_in([*state.tensors.values(), *beside.values()])
        tensors = _loaded(state.tensors, shards[0], offsets)
    else:
        every: dict[str, StoredTensor] = {}
        unread = 0
        for shard in shards:
            held, hidden = _in_shard(kind, shard, listed)
            every, unread = every | held, unread + hidden
            require_within(len(every), MAX_TENSORS, "tensors")
            _require_loadable(every)
        if missing := sorted((listed or {}).keys() - every.keys()):
            cause = f"The index names tensors that no shard holds: {listing(missing)}."
            raise InputError("missing_file", cause, "Download or save the model again.")
        # Sets of weights are told apart by their names and shapes alone.
        shapes = {name: torch.empty(each.shape, device="meta") for name, each in every.items()}
        state = _chosen(shapes, key, or_first)
        tensors = {name: every.pop(name) for name in state.tensors}
        rest = {printable(name, 2000): each for name, each in every.items()}
    return TensorFiles(kind, shards, tensors, state.key, rest, unread)


def _numbers_in(tensors: Iterable[Tensor]) -> int:
    """One that stands in several places counts once, as in `Checkpoint.numbers`."""
    return sum({(t.data_ptr(), t.shape, t.stride()): t.numel() for t in tensors}.values())


def _other_tensors(content: object, seen: set[object]) -> Iterator[tuple[str, Tensor]]:
    """Each tensor anywhere in a checkpoint that is not among those `seen`, with a path to it."""
    waiting: list[tuple[str, Any]] = [("", content)]
    while waiting:
        path, value = waiting.pop()
        is_plain = isinstance(value, Tensor) and not value.is_quantized
        if (mark := identity(value) if is_plain else id(value)) in seen:
            continue
        seen.add(mark)
        if isinstance(value, Tensor):
            yield f"{path[1:]} ({len(seen)})", value
        elif isinstance(value, dict | list | tuple | set):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            waiting += [(printable(f"{path}.{_label(at)}"), each) for at, each in items]


def _label(key: object) -> str:
    return str(key) if isinstance(key, str | int) else "?"


def _in_shard(
    kind: Format, shard: NamedFile, listed: dict[str, str] | None
) -> tuple[dict[str, StoredTensor], int]:
    """Its tensors, and how many numbers it stores elsewhere."""
    if kind == "safetensors":
        tensors, hidden = locating.in_safetensors(shard), 0
    else:
        (content, numbers), offsets = locating.in_checkpoint(shard)
        entries = content if isinstance(content, dict) else {}
        named = {name: entries[name] for name in entries if isinstance(entries[name], Tensor)}
        tensors, hidden = _loaded(named, shard, offsets), numbers - _numbers_in(named.values())
    # Some loaders go by the index, and others take whatever a shard holds.
    if listed is not None and (
        strays := [str(name) for name in tensors if listed.get(name) != base_name(shard.name)]
    ):
        cause = f"The index does not place these in {printable(shard.name)}: {listing(strays)}."
        raise InputError("missing_file", cause, "Download or save the model again.")
    return tensors, hidden


def _loaded(
    tensors: dict[str, Tensor], file: NamedFile, offsets: dict[int, int]
) -> dict[str, StoredTensor]:
    found = {
        name: StoredTensor.of(each, file, offsets.get(each.untyped_storage().data_ptr()))
        for name, each in tensors.items()
    }
    _require_loadable(found)
    # A quantised tensor keeps the name of its type, and is read as its real values.
    quantised = {name: each.dequantize() for name, each in tensors.items() if each.is_quantized}
    return found | {name: replace(found[name], loaded=each) for name, each in quantised.items()}


def _require_loadable(tensors: dict[str, StoredTensor]) -> None:
    loaded = sum(each.size for each in tensors.values() if each.loaded is not None)
    require_within(loaded, MAX_STORED_ELEMENTS, "elements in checkpoints (safetensors hold more)")


def _chosen(content: object, key: str | None, or_first: bool) -> StateDict:
    """A whole dictionary is one set, even if it looks like two networks, unless `key` splits it."""
    found = dictionaries_in(content)
    if len(whole := [each for each in found if key in (None, each.key)]) == 1:
        return whole[0]
    try:
        return choose(content, key)
    except InputError:
        if not or_first:
            raise
        return found[0]
