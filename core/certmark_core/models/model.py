"""A model once read, the cache that keeps it, and the normalisation in front of its graph."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from certmark_core.data.messages import shape_text
from certmark_core.graph.graph import INPUT, Graph, Node, load_graph, prepend, save_graph
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.models import ModelInfo, ModelOptions


@dataclass(frozen=True)
class Model:
    graph: Graph
    info: ModelInfo

    def revised(self, graph: Graph, *repairs: Notice, **changes: object) -> "Model":
        """The model with another graph, further `repairs`, and other `changes` to its `info`."""
        update = {**sizes_of(graph), "repairs": (*self.info.repairs, *repairs), **changes}
        return Model(graph, self.info.model_copy(update=update))

    def save(self, folder: Path) -> None:
        save_graph(self.graph, folder)
        (folder / "info.json").write_text(self.info.model_dump_json(), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Self:
        info = ModelInfo.model_validate_json((folder / "info.json").read_bytes())
        return cls(load_graph(folder), info)


def sizes_of(graph: Graph) -> dict[str, Any]:
    """The fields of `ModelInfo` that follow from the graph's tensors and output."""
    return {
        "classes": graph.classes,
        "dimension": sum(weight.numel() for weight in graph.weights.values()),
        "weights": {name: tuple(tensor.shape) for name, tensor in graph.weights.items()},
        "buffers": {name: tuple(tensor.shape) for name, tensor in graph.buffers.items()},
    }


def with_normalisation(graph: Graph, options: ModelOptions) -> Graph:
    """The graph of x ↦ graph((x − mean) / std)."""
    _require_a_name_for_each(graph.input_shape, options)
    front: list[Node] = []
    constants = {}
    source = INPUT
    for field, op, values in (("mean", "sub", options.mean), ("std", "div", options.std)):
        if values is None:
            continue
        tensor = torch.tensor(values, dtype=torch.float32)
        if not (tensor if op == "sub" else tensor + 1 / tensor).isfinite().all():
            raise InputError(
                "bad_normalisation",
                f"`{field}` is beyond what float32 can hold.",
                "Give the values that the model was trained with.",
            )
        constant, result = f"%input.{field}", f"%input.{op}"
        constants[constant] = tensor.reshape(shape_of_list(field, len(values), graph.input_shape))
        front.append(Node(result, op, (source, constant)))
        source = result
    return prepend(graph, front, constants) if front else graph


def normalisation_of(graph: Graph) -> tuple[list[float], list[float]]:
    """The mean and the deviation that the graph applies first, from the options or a folder."""
    mean, std = (graph.constants.get(f"%input.{field}") for field in ("mean", "std"))
    return (
        [0.0] if mean is None else mean.flatten().tolist(),
        [1.0] if std is None else std.flatten().tolist(),
    )


def input_options(graph: Graph, options: ModelOptions) -> ModelOptions:
    """For another file that takes the same inputs as the one that `options` read as `graph`."""
    mean, std = normalisation_of(graph)
    return ModelOptions(
        **options.model_dump(include={"input_range", "feature_names"}),
        mean=options.mean or (None if mean == [0] else mean),
        std=options.std or (None if std == [1] else std),
    )


def folders_normalisation(repairs: Iterable[Notice], used: ModelOptions) -> dict[str, Any]:
    """If a folder gave a `mean` or `std`, what a record of the reading says of the `used` ones."""
    if all(repair.code != "folder_normalisation" for repair in repairs):
        return {}
    return {"normalisation": {"mean": list(used.mean or [0.0]), "std": list(used.std or [1.0])}}


def without_normalisation(graph: Graph) -> Graph:
    """The graph of the model's own file, which takes `normalised` inputs."""
    front, ours = ("%input.sub", "%input.div"), ("%input.mean", "%input.std")
    nodes = tuple(
        replace(node, inputs=tuple(INPUT if name in front else name for name in node.inputs))
        for node in graph.nodes
        if node.name not in front
    )
    constants = {name: each for name, each in graph.constants.items() if name not in ours}
    return replace(graph, nodes=nodes, constants=constants)


def normalised(graph: Graph, x: Tensor) -> Tensor:
    """Raw inputs as the model's own file takes them."""
    mean, std = (graph.constants.get(f"%input.{field}") for field in ("mean", "std"))
    x = x if mean is None else x - mean.to(x)
    return x if std is None else x / std.to(x)


def _require_a_name_for_each(input_shape: tuple[int, ...], options: ModelOptions) -> None:
    if (names := options.feature_names) and len(names) != math.prod(input_shape):
        raise InputError(
            "bad_feature_names",
            f"`feature_names` has {len(names):,} names, but an input has "
            f"{math.prod(input_shape):,} features.",
            "Name each feature that the model takes, in its order, and no other column. In a "
            "table given as `features`, call the labels' column `label`, or leave it out.",
        )


def shape_of_list(field: str, count: int, input_shape: tuple[int, ...]) -> list[int]:
    """The shape under which `count` values broadcast: one, or one for each channel or feature."""
    if count == math.prod(input_shape):
        return list(input_shape)
    shape = [1] * len(input_shape)
    if count == 1:
        return shape
    fitting = [axis for axis in {0, len(input_shape) - 1} if input_shape[axis] == count]
    if len(fitting) > 1:
        raise InputError(
            "ambiguous_channels",
            f"`{field}` has {count} values, which fit both the first and the last axis of the "
            f"input, {shape_text(input_shape)}.",
            "Give one value for each feature of the input, in the model's order.",
        )
    if not fitting:
        raise InputError(
            "bad_epsilon" if field == "epsilon" else "bad_normalisation",
            f"`{field}` has {count:,} values, but the input is {shape_text(input_shape)}.",
            "Give one value, or one per channel or feature, with decimal points. For an `mlp` on "
            "images, give `input_shape` too.",
        )
    shape[fitting[0]] = count
    return shape
