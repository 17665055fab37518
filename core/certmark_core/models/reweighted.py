"""A `.pt2` file's graph with the weights of a safetensors file: how a trained one is kept."""

import zipfile
from dataclasses import replace

import torch
from torch import Tensor

from certmark_core.graph.graph import Graph
from certmark_core.graph.refusals import printable, refusing
from certmark_core.models.head import with_new_head
from certmark_core.models.messages import listed
from certmark_core.models.model import Model
from certmark_core.models.pt2.archive import Archive
from certmark_core.models.pt2.read import read_pt2
from certmark_core.models.weights.layers import is_counter
from certmark_core.models.weights.safetensors_file import load_safetensors
from certmark_core.models.weights.state_dict import checked_copies
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile


def read_reweighted(
    program: NamedFile, weights: NamedFile, input_shape: tuple[int, ...] | None
) -> Model:
    """`weights` must hold the program's whole state dict. Its last layer may have a new size."""
    model = read_pt2(program, input_shape)
    if any(repair.code == "repeated_weights" for repair in model.info.repairs):
        raise InputError(
            "unsupported_pt2",
            f"{printable(program.name)} holds a copy of some weights for each example of its "
            "batch, so it cannot take other weights.",
            "Export it with a batch of one.",
        )
    graph, tied = model.graph, tied_names(program, model.graph)
    tensors, conversions = checked_copies(load_safetensors(weights))
    stored = {**graph.weights, **graph.buffers}
    _refuse("Missing", [name for name in (*stored, *tied) if name not in tensors])
    _refuse("Left over", [name for name in tensors if name not in stored and name not in tied])
    _refuse("Tied, yet different", [n for n in tied if not _equal(tensors[n], tensors[tied[n]])])
    graph = _sized_for(graph, tensors)
    stored = {**graph.weights, **graph.buffers}
    kinds = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    _refuse("Wrong shape or type", [n for n, t in stored.items() if kinds[n] != (t.shape, t.dtype)])
    # Whole numbers, such as indices, were built into the graph when it was read.
    built_in = [n for n, t in stored.items() if not t.is_floating_point() and not is_counter(n)]
    _refuse("Fixed, yet changed", [n for n in built_in if not _equal(tensors[n], stored[n])])
    graph = replace(
        graph,
        weights={name: tensors[name] for name in graph.weights},
        buffers={name: tensors[name] for name in graph.buffers},
    )
    message = (
        f"Read the graph from {printable(program.name)} and the weights from "
        f"{printable(weights.name)}."
    )
    repairs = (*model.info.repairs, *conversions, Notice(code="weights_replaced", message=message))
    changes = {
        "classes": graph.classes,
        "dimension": sum(weight.numel() for weight in graph.weights.values()),
        "weights": {name: tuple(weight.shape) for name, weight in graph.weights.items()},
        "tied": tied,
        "repairs": repairs,
    }
    return Model(graph, model.info.model_copy(update=changes))


def tied_names(program: NamedFile, graph: Graph) -> dict[str, str]:
    """Each further name that the file has for one of the graph's tensors, and the graph's name."""
    with refusing(program.name), zipfile.ZipFile(program.path) as zipped:
        tensors = Archive(zipped).tensors()
    held = {id(tensors[name]): name for name in (*graph.weights, *graph.buffers) if name in tensors}
    names = {name: held[id(tensor)] for name, tensor in tensors.items() if id(tensor) in held}
    return {name: first for name, first in names.items() if name != first}


def _sized_for(graph: Graph, tensors: dict[str, Tensor]) -> Graph:
    """With a new last layer, if the weights that differ in shape all differ by one new size."""
    sizes = {
        new
        for name, weight in graph.weights.items()
        for old, new in zip(weight.shape, tensors[name].shape, strict=False)
        if old == graph.classes != new
    }
    return with_new_head(graph, sizes.pop(), seed=0) if len(sizes) == 1 else graph


def _equal(one: Tensor, other: Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(one, other)


def _refuse(fault: str, names: list[str]) -> None:
    if names:
        raise InputError(
            "wrong_weights",
            f"The safetensors do not fit the .pt2 file. {fault}: {listed(names)}.",
            "Upload the whole state dict of the exported module, or the .pt2 alone.",
        )
