"""Put nodes before a graph's input or after its output.

New names must start with "%", and new nodes must keep the batch on axis 0 and not act across it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from certmark_core.graph.graph import INPUT, Graph, Node


def prepend(graph: Graph, nodes: Sequence[Node], constants: Mapping[str, Tensor]) -> Graph:
    """`nodes` read INPUT, and the graph reads the last of them in its place."""
    _require_new_names(graph, nodes, constants)
    rest = [_reading(node, nodes[-1].name) for node in graph.nodes]
    return replace(graph, nodes=(*nodes, *rest), constants={**graph.constants, **constants})


def append(
    graph: Graph, nodes: Sequence[Node], constants: Mapping[str, Tensor], *, classes: int
) -> Graph:
    """`nodes` read the graph's logits under the name INPUT, and the last yields the new ones."""
    _require_new_names(graph, nodes, constants)
    added = [_reading(node, graph.nodes[-1].name) for node in nodes]
    constants = {**graph.constants, **constants}
    return replace(graph, nodes=(*graph.nodes, *added), classes=classes, constants=constants)


def _reading(node: Node, source: str) -> Node:
    return replace(node, inputs=tuple(source if name == INPUT else name for name in node.inputs))


def _require_new_names(graph: Graph, nodes: Sequence[Node], tensors: Mapping[str, Tensor]) -> None:
    taken = {INPUT, *graph.tensors, *(node.name for node in graph.nodes)}
    if clashes := taken & {*tensors, *(node.name for node in nodes)}:
        raise ValueError(f"the graph already has {sorted(clashes)}")
