"""A classifier as data: operators in order, and the tensors that they name."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from certmark_core.data.tokens import Tokens

# Names that we make up start with "%", so that none can clash with a name from a user's file.
INPUT = "%input"

# What the file applies to the logits. A graph leaves it out.
Head = Literal["none", "softmax", "log_softmax", "sigmoid"]

_GROUPS = ("weights", "buffers", "constants")


@dataclass(frozen=True)
class Node:
    """`name = op(*inputs, **attrs)`. An absent operand is None; `attrs` holds only JSON values."""

    name: str
    op: str
    inputs: tuple[str | None, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Graph:
    """From raw inputs (N, *input_shape) to logits (N, classes), which the last node yields.

    `weights` are the trainable tensors, a shared one held once, and `buffers` the other tensors
    of the model's file; both keep the file's names. `constants` are ours, such as the mean that
    normalisation subtracts. Floating-point tensors are float32.

    A text model has `tokens`. Padding costs as much as text does, so it also has `lengths`: its
    nodes for each of several numbers of tokens. `nodes` and `input_shape` are those of one.
    """

    nodes: tuple[Node, ...]
    input_shape: tuple[int, ...]
    classes: int
    weights: Mapping[str, Tensor]
    buffers: Mapping[str, Tensor] = field(default_factory=dict)
    constants: Mapping[str, Tensor] = field(default_factory=dict)
    head: Head = "none"
    tokens: Tokens | None = None
    lengths: Mapping[int, tuple[Node, ...]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Whoever replaces the nodes of one length has not changed the others, so those go.
        if self.tokens and self.lengths.get(self.input_shape[0]) != self.nodes:
            object.__setattr__(self, "lengths", {self.input_shape[0]: self.nodes})

    def at_length(self, length: int) -> Self:
        return replace(self, nodes=self.lengths[length], input_shape=(length,))

    def sized_for(self, x: Tensor) -> Self:
        """The graph whose own nodes take `x`."""
        return self.at_length(x.shape[1]) if self.tokens else self

    @property
    def smallest(self) -> Self:
        """The same model for its smallest inputs, which is the quickest to look through."""
        return self.at_length(min(self.lengths)) if self.tokens else self

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {**self.constants, **self.buffers, **self.weights}

    @cached_property
    def last_uses(self) -> tuple[tuple[str, ...], ...]:
        """For each node, the values that no later node reads."""
        last = {name: at for at, node in enumerate(self.nodes) for name in node.inputs if name}
        return tuple(
            tuple({name for name in node.inputs if name and last[name] == at})
            for at, node in enumerate(self.nodes)
        )

    def to(self, device: torch.device | str, dtype: torch.dtype = torch.float32) -> Self:
        """The same model on `device`, with its floating-point tensors as `dtype`."""

        def moved(tensors: Mapping[str, Tensor]) -> Any:
            return {
                name: tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype)
                for name, tensor in tensors.items()
            }

        return replace(self, **{group: moved(getattr(self, group)) for group in _GROUPS})


def at_each_length(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """`change(graph)`, for a change of nodes that a text model needs at every length."""
    lengths = {length: change(graph.at_length(length)).nodes for length in graph.lengths}
    return replace(change(graph), lengths=lengths)


def prepend(graph: Graph, nodes: Sequence[Node], constants: Mapping[str, Tensor]) -> Graph:
    """`nodes` read INPUT, and the graph reads the last of them in its place.

    Here and in `append`, new names must start with "%", and new nodes must keep the batch on
    axis 0 and not act across it.
    """
    _require_new_names(graph, nodes, constants)
    rest = [_with_input(node, nodes[-1].name) for node in graph.nodes]
    return replace(graph, nodes=(*nodes, *rest), constants={**graph.constants, **constants})


def append(
    graph: Graph, nodes: Sequence[Node], constants: Mapping[str, Tensor], *, classes: int
) -> Graph:
    """`nodes` read the graph's logits under the name INPUT, and the last yields the new ones."""
    _require_new_names(graph, nodes, constants)
    constants = {**graph.constants, **constants}

    def longer(one: Graph) -> Graph:
        added = [_with_input(node, one.nodes[-1].name) for node in nodes]
        return replace(one, nodes=(*one.nodes, *added), classes=classes, constants=constants)

    return at_each_length(graph, longer)


def _with_input(node: Node, source: str) -> Node:
    return replace(node, inputs=tuple(source if name == INPUT else name for name in node.inputs))


def _require_new_names(graph: Graph, nodes: Sequence[Node], tensors: Mapping[str, Tensor]) -> None:
    taken = {INPUT, *graph.tensors, *(node.name for node in graph.nodes)}
    if clashes := taken & {*tensors, *(node.name for node in nodes)}:
        raise ValueError(f"the graph already has {sorted(clashes)}")


def save_graph(graph: Graph, folder: Path) -> None:
    """Keep a graph on disk, as JSON and safetensors."""
    layout = {
        "nodes": [asdict(node) for node in graph.nodes],
        "input_shape": graph.input_shape,
        "classes": graph.classes,
        "head": graph.head,
        "tokens": graph.tokens and asdict(graph.tokens),
        "lengths": {length: list(map(asdict, nodes)) for length, nodes in graph.lengths.items()},
        **{group: list(getattr(graph, group)) for group in _GROUPS},
    }
    (folder / "graph.json").write_text(json.dumps(layout), encoding="utf-8")
    tensors = {name: tensor.contiguous() for name, tensor in graph.tensors.items()}
    save_file(tensors, folder / "tensors.safetensors")


def load_graph(folder: Path) -> Graph:
    layout = json.loads((folder / "graph.json").read_bytes())
    tensors = load_file(folder / "tensors.safetensors")
    return Graph(
        nodes=_nodes(layout["nodes"]),
        input_shape=tuple(layout["input_shape"]),
        classes=layout["classes"],
        head=layout.get("head", "none"),
        tokens=Tokens(**layout["tokens"]) if layout.get("tokens") else None,
        lengths={int(n): _nodes(nodes) for n, nodes in layout.get("lengths", {}).items()},
        **{group: {name: tensors[name] for name in layout[group]} for group in _GROUPS},
    )


def _nodes(stored: Sequence[Any]) -> tuple[Node, ...]:
    return tuple(Node(**node | {"inputs": tuple(node["inputs"])}) for node in stored)
