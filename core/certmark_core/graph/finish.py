"""From a trace to a graph that works for any batch size."""

import math

import torch

from certmark_core.graph import refusals
from certmark_core.graph.batching import batched_nodes
from certmark_core.graph.graph import Graph
from certmark_core.graph.independence import single_example
from certmark_core.graph.interpreter import logits
from certmark_core.graph.refusals import refusing, require_within
from certmark_core.graph.trace import Operand, Trace, Value, operations
from certmark_core.schemas.errors import InputError


def finish(trace: Trace, output: Operand) -> Graph:
    """The graph that yields `output` as logits (N, classes). A lone logit gives one class."""
    trace, output = single_example(trace, varying(output))
    classes = math.prod(output.shape)
    if classes != max(output.shape, default=1):
        raise InputError(
            "not_a_classifier",
            f"The model's output for one input has shape {output.shape}.",
            "Export a model whose output is one score for each class.",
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


def varying(output: Operand) -> Value:
    if not (isinstance(output, Value) and output.varies):
        raise InputError(
            "not_a_classifier",
            "The model's output does not depend on its input.",
            "Export a model that maps inputs to one score for each class.",
        )
    return output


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
        # A convolution may unfold its input into one column for each output position.
        unfolded = math.prod(operands[1][1:] + shape[2:]) if node.op == "convolution" else 0
        require_within(held + unfolded, refusals.MAX_LIVE_ELEMENTS, "elements in use at once")
        held -= sum(live.pop(name, 0) for name in node.inputs if name and last[name] == node.name)
    require_within(work, refusals.MAX_OPERATIONS, "operations for one input")
