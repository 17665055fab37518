"""Write a trained graph back in the form in which its model came."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

import torch
from torch import Tensor

from certmark_core.data.messages import listing
from certmark_core.graph.graph import Graph
from certmark_core.graph.interpreter import logits
from certmark_core.models.folder.files import Folder
from certmark_core.models.folder.writing import write_folder
from certmark_core.models.formats import ModelFiles, sort_files
from certmark_core.models.model import Model
from certmark_core.models.read_model import read_model
from certmark_core.models.weights.layer_matching import counter_beside, joined
from certmark_core.models.weights.safetensors_file import save_safetensors
from certmark_core.models.weights.state_dict import open_state_dict
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.folders import is_folder
from certmark_core.schemas.models import ModelOptions

_OLD_PROGRAM_SUFFIX = ".old-weights.pt2"

OLD_WEIGHTS = Notice(
    code="old_weights",
    message=f"The new weights are in the safetensors file only. The *{_OLD_PROGRAM_SUFFIX} beside "
    "it gives certmark the graph, and holds the weights from before: never deploy it. Load the "
    "safetensors into your module with `load_state_dict`, and export that.",
)


def write_model(
    files: Sequence[NamedFile],
    options: ModelOptions,
    graph: Graph,
    folder: Path,
    new_classes: Sequence[str] | None = None,
) -> tuple[list[NamedFile], ModelOptions]:
    """New files in `folder` with `graph`'s tensors, and the options that read them.

    `graph` is what `files` and `options` gave, trained and perhaps with a new last layer, whose
    classes are `new_classes`. ONNX stays ONNX, and a Hugging Face folder such a folder. Anything
    else becomes safetensors for a strict `load_state_dict`, followed for a `.pt2` by a copy of it,
    which holds the graph and is named for its old weights. The files are read back as a check.
    """
    graph = graph.to("cpu")
    trained = {name: t.detach() for name, t in {**graph.weights, **graph.buffers}.items()}
    hub = Folder.of(files) if is_folder(file.name for file in files) else None
    if hub and not hub.is_onnx:
        written = write_folder(hub, trained, new_classes, folder)
        _check_reading(read_model(written, options), graph)
        return written, options
    upload, original = sort_files(hub.weights if hub else files), read_model(files, options)
    if trained.keys() != {*original.graph.weights, *original.graph.buffers}:
        raise ValueError("the graph's tensors are not those of these files")
    if upload.format == "onnx":
        written = _write_onnx(upload, original, graph, folder)
        written += [file for file in files if hub and file not in hub.weights]
    elif upload.format == "pt2":
        from certmark_core.models.pt2.pt2_model import tied_names

        tensors = _with_ties(trained, tied_names(upload.main, graph))
        program = NamedFile(_stem(upload) + _OLD_PROGRAM_SUFFIX, folder / "graph.pt2")
        shutil.copyfile(upload.main.path, program.path)
        written = [_write_safetensors(upload, tensors, folder), program]
    else:
        state, _ = open_state_dict(upload.main, upload.format, options.checkpoint_key)
        tensors = _with_counters(state.whole | _with_ties(trained, original.info.tied))
        written = [_write_safetensors(upload, tensors, folder)]
        key = state.prefix.removesuffix(".") or None
        options = options.model_copy(update={"checkpoint_key": key})
    _check_reading(read_model(written, options), graph)
    return written, options


def _write_onnx(upload: ModelFiles, original: Model, graph: Graph, folder: Path) -> list[NamedFile]:
    from certmark_core.models.onnx.onnx_model import write_onnx

    before = original.graph.weights
    if resized := [name for name, new in graph.weights.items() if new.shape != before[name].shape]:
        raise InputError(
            "head_unsupported",
            f"An ONNX model cannot be written with a last layer of a new size: {listing(resized)}.",
            "Export it with the right number of classes, or upload it as a checkpoint or .pt2.",
        )
    return write_onnx(upload.main, upload.others, graph, folder)


def _stem(upload: ModelFiles) -> str:
    name = upload.main.name.replace(_OLD_PROGRAM_SUFFIX, ".pt2")
    return PurePosixPath(name).stem[:200] or "model"


def _write_safetensors(
    upload: ModelFiles, tensors: Mapping[str, Tensor], folder: Path
) -> NamedFile:
    file = NamedFile(f"{_stem(upload)}.safetensors", folder / "weights.safetensors")
    save_safetensors(tensors, file.path)
    return file


def _with_ties(tensors: dict[str, Tensor], tied: Mapping[str, str]) -> dict[str, Tensor]:
    return tensors | {name: tensors[first] for name, first in tied.items()}


def _with_counters(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """With the step counter that BatchNorm has today, and that old checkpoints lack."""
    complete = {}
    for name, tensor in tensors.items():
        complete[name] = tensor
        layer, _, leaf = name.rpartition(".")
        counter = counter_beside(name)
        is_batch_norm = leaf == "running_var" and joined(layer, "running_mean") in tensors
        if is_batch_norm and counter not in tensors:
            complete[counter] = torch.tensor(0)
    return complete


def _check_reading(reread: Model, graph: Graph) -> None:
    """Refuse a written model whose logits differ from `graph`'s by more than rounding."""
    rounded = any(repair.code == "precision_changed" for repair in reread.info.repairs)
    x = torch.rand(2, *graph.input_shape, generator=torch.Generator().manual_seed(0))
    if graph.tokens:
        x = (x[:, : min(graph.lengths)] * graph.tokens.vocabulary).floor()
    with torch.no_grad():
        got, wanted = logits(reread.graph, x), logits(graph, x)
    # A half-precision ONNX file rounds its weights, by an amount that the logits do not bound.
    close = got.shape == wanted.shape and (
        (rounded and reread.info.format == "onnx")
        or (got - wanted).abs().max() <= 1e-4 * wanted.abs().max()
    )
    if not close:
        raise InputError(
            "write_failed",
            "Read back, the written model does not give the trained model's logits.",
            "Train with a lower learning rate, or from another export of the model.",
        )
