"""The roundings that come on top where a runtime merges a product with the steps after it.

An optimiser folds later factors and shifts into a layer's weights and bias, and rounds those once
more for each. A kernel may also start its sum from a later addend, and so round at that addend's
size once for each term.
"""

from collections.abc import Container, Mapping, Sequence

from certmark_core.graph.graph import Node
from certmark_core.graph.operators import OPERATORS, Shape

_PRODUCTS = ("linear", "convolution", "matmul")
_SHIFTS = ("add", "sub", "batch_norm")
# How often folding one of these rounds a weight or a bias.
_FOLDS = {"add": 1, "sub": 1, "mul": 1, "div": 1, "batch_norm": 3}


def merged_roundings(
    nodes: Sequence[Node], shapes: Mapping[str | None, Shape], varying: Container[str | None]
) -> dict[str, int]:
    """By name, for the products and the shifts that need any. `varying` values follow the input."""

    def can_merge(node: Node) -> bool:
        if node.op in ("mul", "div"):
            return not all(name in varying for name in node.inputs)
        return node.op in _FOLDS or OPERATORS[node.op].moves

    steps = [node for node in nodes if node.op in OPERATORS]
    terms: dict[str | None, int] = {}
    for node in steps:
        if node.op in _PRODUCTS:
            terms[node.name] = OPERATORS[node.op].cost(node.attrs, *map(shapes.get, node.inputs))
        elif can_merge(node):
            terms[node.name] = max(terms.get(name, 0) for name in node.inputs)
    folds: dict[str | None, int] = {}
    for node in filter(can_merge, reversed(steps)):
        later = folds.get(node.name, 0) + _FOLDS.get(node.op, 0)
        folds |= {name: max(later, folds.get(name, 0)) for name in node.inputs}
    found = {node.name: folds.get(node.name, 0) for node in steps if node.op in _PRODUCTS}
    found |= {node.name: terms[node.name] for node in steps if node.op in _SHIFTS}
    return {name: count for name, count in found.items() if count}
