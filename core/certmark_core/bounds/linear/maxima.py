"""A maximum over whole axes, as global max pooling takes, rewritten as `max_pool2d`."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from certmark_core.bounds.linear.rows import Shape
from certmark_core.graph.graph import Node


def as_pooling(node: Node, shape: Shape) -> Iterator[Node]:
    """Nodes that compute the `amax` of an operand shaped (N, *shape). The last has its name."""
    gone = sorted(node.attrs["dim"])
    if len(shape) == 3 and gone == [2, 3]:
        yield Node(node.name, "max_pool2d", node.inputs, {"kernel_size": list(shape[1:])})
        return
    kept = [axis for axis in range(len(shape) + 1) if axis not in gone]
    result = [1 if axis in gone else size for axis, size in enumerate(shape, start=1)]
    width = math.prod(shape) // math.prod(result)
    steps: Mapping[str, dict[str, Any]] = {
        "permute": {"dims": kept + gone},
        "reshape": {"shape": [-1, math.prod(result), 1, width]},
        "max_pool2d": {"kernel_size": [1, width]},
    }
    inputs = node.inputs
    for op, attrs in steps.items():
        yield Node(f"{node.name}.{op}", op, inputs, attrs)
        inputs = (f"{node.name}.{op}",)
    yield Node(node.name, "reshape", inputs, {"shape": [-1, *result]})
