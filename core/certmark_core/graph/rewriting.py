"""Rewrite a graph's nodes to use the quicker kernels. Only the rounding changes.

Every choice follows from shapes, never from a timing, so a replay makes the same ones.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from certmark_core.graph.graph import Node
from certmark_core.graph.operators import OPERATORS
from certmark_core.graph.survey import Survey, use_counts

# Below this many multiplications, oneDNN's longer call outweighs its quicker arithmetic.
_LEAST_FOR_ONEDNN = 1 << 20
# A convolution that sees so few numbers at each place is quicker as one matrix product.
_MOST_IN_PATCH = 16

# These return memory of their own, never a view of a value that something else may read.
_ALLOCATING = {op for op, each in OPERATORS.items() if each.allocates}
_ALLOCATING |= {"onednn_linear", "onednn_convolution", "patch_convolution"}


def fold_batch_norms(nodes: Sequence[Node], survey: Survey, inputs: int) -> list[Node]:
    """Scale a convolution's weights in place of its outputs, where they are fewer."""
    uses, done = use_counts(nodes), {node.name: [node] for node in nodes}
    for norm in nodes:
        source = str(norm.inputs[0])
        if norm.op != "batch_norm" or source not in done or uses[source] > 1:
            continue
        layer = done[source][0]
        if layer.op != "convolution" or survey.size(layer.inputs[1]) > inputs * survey.size(source):
            continue
        (x, weight, bias), (_, gain, shift, mean, variance) = layer.inputs, norm.inputs
        scale, new_weight, new_bias = (f"{norm.name}.{part}" for part in ("scale", "w", "b"))
        del done[source]
        done[norm.name] = [
            Node(scale, "norm_scale", (gain, variance), {"eps": norm.attrs["eps"]}),
            Node(new_weight, "folded_weight", (weight, scale)),
            Node(new_bias, "folded_bias", (bias, shift, mean, scale)),
            Node(norm.name, "convolution", (x, new_weight, new_bias), layer.attrs),
        ]
        survey.shapes[new_weight] = survey.shapes[weight]
    return [node for group in done.values() for node in group]


def use_onednn(
    nodes: Sequence[Node], survey: Survey, changing: Collection[str], batch: int, batches: int
) -> Iterator[Node]:
    """Matrix products and two-dimensional convolutions, the latter with channels last."""
    for node in nodes:
        if node.op not in ("linear", "convolution") or node.name not in survey.varying:
            yield node
            continue
        (x, weight, bias), helper = node.inputs, f"{node.name}.prepared"
        shape = survey.shapes[weight]
        patch = math.prod(shape[1:])
        if batch * survey.size(node.name) * patch < _LEAST_FOR_ONEDNN:
            yield node
        elif node.op == "linear":
            yield Node(helper, "contiguous", (weight,))
            yield Node(node.name, "onednn_linear", (x, helper, bias))
        elif len(shape) != 4:
            yield node
        elif x not in changing and node.attrs["groups"] == 1 and patch <= _MOST_IN_PATCH:
            window = {key: node.attrs[key] for key in ("stride", "padding", "dilation")}
            yield Node(helper, "patches", (x,), window | {"kernel": shape[2:]})
            yield Node(node.name, "patch_convolution", (helper, weight, bias))
            survey.shapes[helper] = (1, *survey.shapes[node.name][2:], patch)
        elif batches == 1:
            yield replace(node, op="onednn_convolution")
        else:
            # Each call would reorder the weight again.
            attrs = {**node.attrs, "shape": [batch, *survey.shapes[x][1:]]}
            yield Node(helper, "onednn_weight", (weight,), attrs)
            yield replace(node, op="onednn_convolution", inputs=(x, helper, bias))


def work_in_place(nodes: Sequence[Node], survey: Survey) -> list[Node]:
    """Overwrite an operand that one of these same nodes made, once nothing else can read it."""
    readers: dict[str | None, list[Node]] = defaultdict(list)
    for node in nodes:
        for name in node.inputs:
            readers[name].append(node)
    done: list[Node] = []
    made: dict[str | None, str] = {}

    def is_spent(name: str | None, by: Node) -> bool:
        *earlier, last = readers[name]
        return (
            made.get(name) in _ALLOCATING
            and survey.shapes[name] == survey.shapes[by.name]
            and last is by
            # An earlier reader must not have handed on a view, and a convolution never does.
            and all(each.op == "onednn_convolution" for each in earlier)
        )

    for node in nodes:
        made[node.name] = node.op
        if node.op in ("relu", "add"):
            spent = [name for name in node.inputs if is_spent(name, node)]
            if len(spent) == 2 and (joined := _joined(done[-1], node)):
                node, _ = joined, done.pop()
            elif spent:
                rest = [name for name in node.inputs if name != spent[0]]
                node = replace(node, op=f"{node.op}_", inputs=(spent[0], *rest))
        done.append(node)
    return done


def _joined(layer: Node, add: Node) -> Node | None:
    """A convolution and the sum that comes straight after it, as one pass over memory."""
    if layer.op != "onednn_convolution" or layer.name not in add.inputs:
        return None
    (other,) = set(add.inputs) - {layer.name}
    if other in layer.inputs:
        return None
    return Node(add.name, "onednn_convolution_plus", (other, *layer.inputs), layer.attrs)
