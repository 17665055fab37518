"""Open any model's files as stored tensors: one file, shards with their index, or a folder's."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from certmark_core.data.messages import listing, printable, refusing_damage
from certmark_core.graph.refusals import MAX_RANK, MAX_STORED_ELEMENTS, MAX_TENSORS, require_within
from certmark_core.models.formats import MAX_INDEX_BYTES, Format, format_of, sort_files
from certmark_core.models.stored import locating
from certmark_core.models.stored.tensors import StoredTensor, TensorFiles
from certmark_core.models.weights.state_dict import StateDict, check_names, choose, sets_of_weights
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile, base_name
from certmark_core.schemas.folders import INDEX_SUFFIX, holds_weights, is_folder
from certmark_core.schemas.models import ModelOptions, TensorsInfo

# For tensors that are streamed. Those of a checkpoint, ONNX or .pt2 are loaded, so fewer fit.
MAX_STREAMED_ELEMENTS = 2**36
MAX_ROW_ELEMENTS = 2**25


def read_tensors(files: Sequence[NamedFile], options: ModelOptions) -> TensorsInfo:
    """What an upload of bare tensors holds. It also refuses a file that two loaders would take."""
    for part in ([each] for each in _weight_files(files)) if is_folder(files) else [files]:
        sort_files(part)
    opened = open_tensors(files, options.checkpoint_key)
    real = {name: each for name, each in opened.tensors.items() if each.is_real}
    return TensorsInfo(
        format=opened.format,
        dimension=sum(each.size for each in real.values()),
        weights={name: each.shape for name, each in real.items()},
        buffers={name: each.shape for name, each in opened.tensors.items() if name not in real},
    )


def open_tensors(
    files: Sequence[NamedFile], key: str | None, *, or_first: bool = False
) -> TensorFiles:
    """`key` chooses among several sets of weights. Failing that, `or_first` takes the first."""
    if is_folder(files):
        opened = _open_folder(files, key, or_first)
    elif (upload := sort_files(files, is_checked=True)).format == "onnx":
        opened = locating.in_onnx(upload.main, upload.others)
    elif upload.format != "pt2":
        opened = _open_weights(upload.format, [upload.main], key, or_first)
    elif upload.others:
        tensors, stale = locating.in_safetensors(upload.others[0]), locating.in_pt2(upload.main)
        opened = TensorFiles("pt2", files, tensors, stale=stale)
    else:
        opened = TensorFiles("pt2", files, locating.in_pt2(upload.main))
    tensors = {name: each for name, each in opened.tensors.items() if each.size}
    check_names(tensors)
    require_within(opened.elements, MAX_STREAMED_ELEMENTS, "elements")
    for name, each in tensors.items():
        require_within(len(each.shape), MAX_RANK, f"axes in {printable(name)}")
        row = each.row_bytes // each.dtype.itemsize
        require_within(row, MAX_ROW_ELEMENTS, f"elements in one row of {printable(name)}")
    return replace(opened, files=files, tensors=tensors)


def _weight_files(files: Sequence[NamedFile]) -> list[NamedFile]:
    return [file for file in files if holds_weights(file.name)]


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
    for file in weights:
        if format_of(file) is None and file.name.endswith((".safetensors", ".bin")):
            sort_files([file])  # It says what the file is instead.
    kinds = {format_of(file) for file in weights}
    is_whole = len(indexes) == 1 or (len(weights), indexes) == (1, [])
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
        content, offsets = locating.in_checkpoint(shards[0])
        state, others = _chosen(content, key, or_first)
        tensors = _loaded(state.tensors, shards[0], offsets)
    else:
        tensors = {}
        for shard in shards:
            tensors |= _in_shard(kind, shard, listed)
            require_within(len(tensors), MAX_TENSORS, "tensors")
            _require_loadable(tensors)
        if missing := sorted((listed or {}).keys() - tensors.keys()):
            cause = f"The index names tensors that no shard holds: {listing(missing)}."
            raise InputError("missing_file", cause, "Download or save the model again.")
        # Sets of weights are told apart by their names and shapes alone.
        shapes = {name: torch.empty(t.shape, device="meta") for name, t in tensors.items()}
        state, others = _chosen(shapes, key, or_first)
        tensors = {name: tensors[name] for name in state.tensors}
    _require_loadable(tensors)
    return TensorFiles(kind, shards, tensors, state.key, others)


def _in_shard(
    kind: Format, shard: NamedFile, listed: dict[str, str] | None
) -> dict[str, StoredTensor]:
    if kind == "safetensors":
        tensors = locating.in_safetensors(shard)
    else:
        content, offsets = locating.in_checkpoint(shard)
        entries = content if isinstance(content, dict) else {}
        named = {name: entries[name] for name in entries if isinstance(entries[name], Tensor)}
        tensors = _loaded(named, shard, offsets)
    # Some loaders go by the index, and others take whatever a shard holds.
    if listed is not None and (
        strays := [str(name) for name in tensors if listed.get(name) != base_name(shard.name)]
    ):
        cause = f"The index does not place these in {printable(shard.name)}: {listing(strays)}."
        raise InputError("missing_file", cause, "Download or save the model again.")
    return tensors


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


def _chosen(content: object, key: str | None, or_first: bool) -> tuple[StateDict, list[str]]:
    offered = sets_of_weights(content)
    try:
        state = choose(content, key)
    except InputError:
        if not or_first:
            raise
        state = offered[0]
    rest = [each.key for each in offered if each.tensors.keys() - state.tensors.keys()]
    elsewhere = [each.key for each in offered if each.path != state.path]
    return state, list(dict.fromkeys((*rest, *elsewhere)))
