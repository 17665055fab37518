"""Which axes each operator acts across. Both batch passes rest on this one table."""

from certmark_core.graph.graph import Node
from certmark_core.graph.values import ELEMENTWISE

# Their operands are aligned from the last axis, and any of them may depend on the input.
# Every other operator takes its data first, and then only parameters.
ALIGNED = frozenset(ELEMENTWISE) | {"matmul", "cat", "expand"}

# Their kernels take (N, C, ...) and no further leading axis.
CHANNEL_FIRST = frozenset(
    {"convolution", "batch_norm", "group_norm", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"}
)


def mixed_axes(node: Node, position: int, rank: int) -> set[int]:
    """The axes along which the node combines, moves or tells apart one operand's elements.

    They count from the end, so the last is -1. Along any other axis the node treats each slice
    alone and alike. `reshape` and `permute` are not described, as they only relabel axes.
    """
    if node.op in ELEMENTWISE or node.op == "expand":
        return set()
    if node.op in CHANNEL_FIRST:
        return set(range(1 - rank, 0))
    match node.op:
        case "linear":
            return {-1}
        case "matmul":
            return {-2 if position else -1}
        case "layer_norm":
            return set(range(-len(node.attrs["shape"]), 0))
        case "pad":
            return set(range(-len(node.attrs["pad"]) // 2, 0))
        case "mean" | "sum" | "amax":
            return {dim - rank for dim in node.attrs["dim"]}
        case "softmax" | "log_softmax" | "slice" | "index_select" | "cat":
            return {node.attrs["dim"] - rank}
    raise LookupError(f"the axes of {node.op} are not known")
