"""Turn a trace for one example into nodes for any number of them.

A value of shape S becomes (N, *S), or (N, *S[1:]) where S starts with an axis of one that the
node leaves alone. The new axis is ours, so no operator of the file can reach across it.
"""

from typing import Any

from certmark_core.graph.axes import ALIGNED, CHANNEL_FIRST, mixed_axes
from certmark_core.graph.graph import INPUT, Node
from certmark_core.graph.refusals import UnsupportedVariantError, refusing
from certmark_core.graph.trace import Trace, Value

Shape = tuple[int, ...]


def batched_nodes(trace: Trace, output: Value, input_shape: Shape, result: Shape) -> list[Node]:
    """Nodes from (N, *input_shape) to (N, *result), in which axis 0 is the batch throughout."""
    batching = _Batching(trace, input_shape)
    for node in trace.needed_for(output):
        with refusing(node.op):
            batching.translate(node)
    last = batching.shaped(output.name, result)
    if last == INPUT:
        batching.emit("reshape", [INPUT], {"shape": [-1, *result]})
    return batching.nodes


class _Batching:
    def __init__(self, trace: Trace, input_shape: Shape) -> None:
        self.trace = trace
        self.nodes: list[Node] = []
        # A reshape is emitted only when a node needs one, so chains of them collapse.
        self.sources = {INPUT: INPUT}
        self.forms: dict[tuple[str, Shape], str] = {(INPUT, input_shape): INPUT}

    def emit(self, op: str, inputs: list[str | None], attrs: dict[str, Any]) -> str:
        self.nodes.append(Node(f"%batched{len(self.nodes)}", op, tuple(inputs), attrs))
        return self.nodes[-1].name

    def shaped(self, name: str, shape: Shape) -> str:
        """The trace's value `name` as (N, *shape)."""
        source = self.sources[name]
        if (source, shape) not in self.forms:
            self.forms[source, shape] = self.emit("reshape", [source], {"shape": [-1, *shape]})
        return self.forms[source, shape]

    def translate(self, node: Node) -> None:
        result = self.trace.values[node.name]
        if not result.varies:
            self.nodes.append(node)
            return
        if node.op == "reshape":
            self.sources[node.name] = self.sources[str(node.inputs[0])]
            return
        reused = self._first_axis_is_spare(node, result)
        if node.op in CHANNEL_FIRST and not reused:
            raise UnsupportedVariantError("several images for each input")
        inputs = [self._operand(node, at, result, reused) for at in range(len(node.inputs))]
        attrs = dict(node.attrs) if reused else _shifted(node)
        if node.op == "expand":
            attrs["shape"] = [-1, *result.shape[reused:]]
        name = self.sources[node.name] = self.emit(node.op, inputs, attrs)
        self.forms[name, result.shape[reused:]] = name

    def _first_axis_is_spare(self, node: Node, result: Value) -> bool:
        if result.shape[:1] != (1,):
            return False
        if node.op == "permute":
            return bool(node.attrs["dims"][0] == 0)
        return not any(
            -result.ndim in mixed_axes(node, at, result.ndim)
            for at, name in enumerate(node.inputs)
            if name and self.trace.values[name].varies
        )

    def _operand(self, node: Node, at: int, result: Value, reused: bool) -> str | None:
        name = node.inputs[at]
        if name is None:
            return None
        operand = self.trace.values[name]
        if operand.varies:
            if at and node.op not in ALIGNED:
                raise UnsupportedVariantError("parameters that depend on the input")
            shape = (1,) * (result.ndim - operand.ndim) + operand.shape
            return self.shaped(name, shape[reused:])
        if node.op != "cat":
            return name
        if not reused:
            name = self.emit("reshape", [name], {"shape": [1, *operand.shape]})
        return self.emit("expand_batch", [name, INPUT], {})


def _shifted(node: Node) -> dict[str, Any]:
    """The node's attributes once its operands have one more axis in front."""
    attrs = dict(node.attrs)
    if node.op == "permute":
        attrs["dims"] = [0, *(dim + 1 for dim in attrs["dims"])]
    elif isinstance(attrs.get("dim"), list):
        attrs["dim"] = [dim + 1 for dim in attrs["dim"]]
    elif "dim" in attrs:
        attrs["dim"] += 1
    return attrs
