"""Turn a finished trace into a graph that takes any number of inputs.

The trace is first cut down to one example. Then a value of shape S becomes (N, *S), or
(N, *S[1:]) where S starts with an axis of one that the node leaves alone. The new axis is ours, so
no operator of the file can reach across it.
"""

import math
from typing import Any

import torch

from certmark_core.graph import refusals
from certmark_core.graph.graph import INPUT, Graph, Node
from certmark_core.graph.independence import single_example
from certmark_core.graph.interpreter import logits
from certmark_core.graph.operators import OPERATORS, Shape, mixed_axes, operations
from certmark_core.graph.refusals import UnsupportedVariantError, refusing, require_within
from certmark_core.graph.trace import Operand, Trace, Value, varying
from certmark_core.schemas.errors import InputError


def batched_graph(trace: Trace, output: Operand) -> Graph:
    """The graph that yields `output` as logits (N, classes). A lone logit gives one class."""
    trace, output = single_example(trace, varying(output))
    classes = math.prod(output.shape)
    if classes != max(output.shape, default=1):
        raise InputError(
            "not_a_classifier",
            f"The model's output for one input has shape {output.shape}.",
            "certmark reads only classifiers, whose output is one score for each class.",
        )
    _require_affordable(trace, output)
    input_shape = trace.input.shape[1:]
    nodes = batched_nodes(trace, output, input_shape, (classes,))
    used = {name for node in nodes for name in node.inputs}
    constants = {name: tensor for name, tensor in trace.constants.items() if name in used}
    graph = Graph(tuple(nodes), input_shape, classes, trace.weights, trace.buffers, constants)
    # Kernels check more than their meta versions do: fail now rather than in the first job.
    with refusing("The model"), torch.no_grad():
        logits(graph, torch.zeros(1, *input_shape))
    return graph


def _require_affordable(trace: Trace, output: Value) -> None:
    nodes = trace.needed_for(output)
    last = {name: node.name for node in nodes for name in node.inputs}
    live: dict[str, int] = {}
    held = work = 0
    for node in nodes:
        shape = trace.values[node.name].shape
        operands = [trace.values[name].shape for name in node.inputs if name]
        work += operations(node.op, node.attrs, operands, shape)
        live[node.name] = math.prod(shape)
        held += live[node.name]
        scratch = OPERATORS[node.op].scratch(*operands, result=shape)
        require_within(held + scratch, refusals.MAX_LIVE_ELEMENTS, "elements in use at once")
        held -= sum(live.pop(name, 0) for name in node.inputs if name and last[name] == node.name)
    require_within(work, refusals.MAX_OPERATIONS, "operations for one input")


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
        if OPERATORS[node.op].channel_first and not reused:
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
            -result.ndim in mixed_axes(node.op, node.attrs, at, result.ndim)
            for at, name in enumerate(node.inputs)
            if name and self.trace.values[name].varies
        )

    def _operand(self, node: Node, at: int, result: Value, reused: bool) -> str | None:
        name = node.inputs[at]
        if name is None:
            return None
        operand = self.trace.values[name]
        if operand.varies:
            if at and not OPERATORS[node.op].aligned:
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
