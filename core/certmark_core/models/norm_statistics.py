"""Whether a BatchNorm's statistics, which no radius covers, could be weights in disguise.

In a real network, a BatchNorm follows a layer that gives its channels, or feeds one. It also has a
scale and a shift that can do whatever its statistics do.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from certmark_core.graph.graph import INPUT, Graph, Node
from certmark_core.graph.operators import ELEMENTWISE, OPERATORS
from certmark_core.graph.survey import downstream, use_counts

_POOLS, _MOVES = {"max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"}, {"reshape", "permute"}


def unexplained_statistics(
    graph: Graph,
    statistics: Mapping[str, Mapping[str, Tensor]],
    sources: Mapping[str | None, set[str]],
    shapes: Mapping[str | None, Sequence[int]],
    reaching: Mapping[str, int],
) -> tuple[set[str], set[str]]:
    """The tensors of the BatchNorms that show neither sign of a real one, and of those with one.

    `statistics` holds each BatchNorm's tensors, and `sources` names those of each value that does
    not depend on the input. `reaching` counts the elements of each weight that reach the output.
    """
    varying, nodes = downstream(graph.nodes, [INPUT]), {node.name: node for node in graph.nodes}
    carried = _carried(graph, shapes)
    room = Counter({name: 2 * count for name, count in reaching.items()})
    used_once = {name for name, uses in use_counts(graph.nodes).items() if uses == 1}
    unexplained, doubted = set[str](), set[str]()
    for norm, (before, after) in _layers_beside(graph, varying, statistics, shapes).items():
        count, is_beside = sum(each.numel() for each in statistics[norm].values()), False
        giving = [(layer, layer.name) for layer in before]
        taking = [(layer, at) for layer in after for at in varying.intersection(layer.inputs)]
        # Every layer on a side must have room, or a narrow one could open a way round a wide one.
        for side in filter(None, (giving, taking)):
            matrices = [_roomiest(layer, sources, room) for layer, _ in side]
            widths = (_width(layer, shapes[at], carried) for layer, at in side)
            if min(widths) >= shapes[norm][1] and all(room[name] >= count for name in matrices):
                room[max(matrices, key=room.__getitem__)] -= count
                is_beside = True
                break
        is_affine = all(name in used_once and name in reaching for name in nodes[norm].inputs[1:3])
        if not (is_beside and is_affine):
            (doubted if is_beside or is_affine else unexplained).update(statistics[norm])
    return unexplained, doubted


def _carried(graph: Graph, shapes: Mapping[str | None, Sequence[int]]) -> dict[str | None, int]:
    """The size of each value in which every element is a weight of its own."""
    sizes: dict[str | None, int] = {name: each.numel() for name, each in graph.weights.items()}
    for node in graph.nodes:
        if node.op in (*_MOVES, "slice") and node.inputs[0] in sizes:
            sizes[node.name] = math.prod(shapes[node.name])
    return sizes


def _width(layer: Node, shape: Sequence[int], carried: Mapping[str | None, int]) -> int:
    """The channels of a value that the layer takes or gives, or its matrix's weights if fewer."""
    channels = shape[1 if OPERATORS[layer.op].layer == "convolution" else -1]
    return min(channels, sum(carried.get(name, 0) for name in layer.inputs[:2]))


def _roomiest(layer: Node, sources: Mapping[str | None, set[str]], room: Counter[str]) -> str:
    """Of the stored tensors that a layer computes with, the one that has most `room` left."""
    names = sorted(name for at in layer.inputs for name in sources.get(at, ()))
    return max(names, key=room.__getitem__, default="")


def _layers_beside(
    graph: Graph,
    varying: set[str],
    names: Iterable[str],
    shapes: Mapping[str | None, Sequence[int]],
) -> dict[str, tuple[list[Node], list[Node]]]:
    """The layers just before and after each named node. Activations and pools may lie between.

    A side has none if any path there meets no layer, since one on a side branch proves nothing.
    Nor has it any if a pool there could sum over channels, as the layer in disguise would.
    """
    nodes = {node.name: node for node in graph.nodes if node.name in varying}
    before = {name: varying.intersection(node.inputs) for name, node in nodes.items()}
    after: dict[str, set[str]] = {name: set() for name in varying}
    for name, operands in before.items():
        for operand in operands:
            after[operand].add(name)

    def reached(start: str, steps: Mapping[str, set[str]]) -> list[Node]:
        seen: set[str] = set()
        waiting, layers, between = [start], [], []
        while waiting:
            if not (further := steps[waiting.pop()]) or not further <= nodes.keys():
                return []
            for name in sorted(further - seen):
                seen.add(name)
                if OPERATORS[nodes[name].op].layer:
                    layers.append(nodes[name])
                elif nodes[name].op in ELEMENTWISE | _POOLS | _MOVES:
                    waiting.append(name)
                    between.append(nodes[name])
                else:
                    return []
        rank = len(shapes[start])
        is_moved = any(node.op in _MOVES or len(shapes[node.name]) != rank for node in between)
        return [] if is_moved and any(node.op in _POOLS for node in between) else layers

    return {name: (reached(name, before), reached(name, after)) for name in names}
