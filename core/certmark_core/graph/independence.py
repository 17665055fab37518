"""Prove that a trace treats every example of its batch alone and alike.

The proof follows the batch through every value, wherever reshapes and permutations put it. It
reads operators and shapes, never the numbers that some probe happens to produce.
"""

import math
from collections import Counter
from dataclasses import dataclass

from certmark_core.graph.graph import INPUT, Node
from certmark_core.graph.operators import ELEMENTWISE, OPERATORS, mixed_axes
from certmark_core.graph.trace import Operand, Trace, Value, is_level
from certmark_core.schemas.errors import InputError


@dataclass(frozen=True)
class _Place:
    """Index i along `axis`, counted from the end, belongs to example (i // run) % batch."""

    axis: int
    run: int


def single_example(
    trace: Trace, output: Value, *, batch_first: bool = False
) -> tuple[Trace, Value]:
    """The same model for a batch of one, or a refusal if examples could affect each other.

    With `batch_first`, the output must hold one example's scores after another's.
    """
    if trace.batch == 1:
        return trace, output
    single = Trace((1, *trace.input.shape[1:]), batch=1)
    twins: dict[str, Operand] = {INPUT: single.input, **trace.constants}
    twins |= {name: single.weight(name, tensor) for name, tensor in trace.weights.items()}
    twins |= {name: single.buffer(name, tensor) for name, tensor in trace.buffers.items()}
    nodes = trace.needed_for(output)
    places = _places(trace, nodes)
    uneven = _uneven_axes(trace, nodes)
    uses = Counter(name for node in nodes for name in node.inputs)
    for node in nodes:
        operands = [twins[name] if name else None for name in node.inputs]
        attrs = dict(node.attrs)
        if trace.values[node.name].varies:
            place = places[node.name]
            if node.op in ("reshape", "expand"):
                attrs["shape"] = list(trace.values[node.name].shape)
                attrs["shape"][place.axis] //= trace.batch
            for at, fixed in _spanning_operands(trace, node, place):
                end = fixed.shape[place.axis] // trace.batch
                dim = fixed.ndim + place.axis
                if end == 1 and uses[fixed.name] == 1 and _is_repeated(trace, fixed.name, dim):
                    single.repeated[fixed.name] = dim
                elif place.axis in uneven[fixed.name]:
                    raise _mixing(node, "gives each position in the batch its own numbers")
                operands[at] = single.add(
                    "slice", twins[fixed.name], dim=dim, start=0, end=end, step=1
                )
        twins[node.name] = single.add(node.op, *operands, **attrs)
    last = places[output.name]
    each = last.run * math.prod(output.shape[output.ndim + last.axis + 1 :])
    if batch_first and each * trace.batch != math.prod(output.shape):
        raise InputError(
            "not_a_classifier",
            "The model's output does not have the batch as its first axis.",
            "Export a model whose output has one row of scores for each input.",
        )
    return single, single.value(twins[output.name])


def batch_axes(trace: Trace, output: Value) -> dict[str, int]:
    """For each value behind `output` that varies, the axis from the end that holds the batch."""
    return {name: place.axis for name, place in _places(trace, trace.needed_for(output)).items()}


def _places(trace: Trace, nodes: list[Node]) -> dict[str, _Place]:
    places = {INPUT: _Place(-trace.input.ndim, 1)}
    for node in nodes:
        if trace.values[node.name].varies:
            places[node.name] = _place_after(trace, node, places)
    return places


def _place_after(trace: Trace, node: Node, places: dict[str, _Place]) -> _Place:
    varying = [(at, name) for at, name in enumerate(node.inputs) if name and name in places]
    place, before = places[varying[0][1]], trace.values[varying[0][1]]
    if node.op == "permute":
        return _Place(node.attrs["dims"].index(before.ndim + place.axis) - before.ndim, place.run)
    if node.op == "reshape":
        # In memory order, the example changes every `run` elements. One axis must hold it whole.
        run = place.run * math.prod(before.shape[before.ndim + place.axis + 1 :])
        after = trace.values[node.name]
        for axis in range(after.ndim):
            stride = math.prod(after.shape[axis + 1 :])
            if run % stride == 0 and (stride * after.shape[axis]) % (run * trace.batch) == 0:
                return _Place(axis - after.ndim, run // stride)
        raise _mixing(node, "splits the batch over several axes")
    for at, name in varying:
        mixed = mixed_axes(node.op, node.attrs, at, trace.values[name].ndim)
        if places[name] != place or place.axis in mixed or (at and not OPERATORS[node.op].aligned):
            raise _mixing(node, "acts across the batch")
    return place


def _spanning_operands(trace: Trace, node: Node, place: _Place) -> list[tuple[int, Value]]:
    """The fixed operands that have a slice for each example, rather than one for all."""
    operands = [trace.values[name] for name in node.inputs if name and OPERATORS[node.op].aligned]
    return [
        (at, operand)
        for at, operand in enumerate(operands)
        if not operand.varies
        and operand.ndim >= -place.axis
        and operand.shape[place.axis] > 1
        and place.axis not in mixed_axes(node.op, node.attrs, at, operand.ndim)
    ]


def _is_repeated(trace: Trace, name: str, dim: int) -> bool:
    """Whether a stored tensor is equal copies along `dim`, as exporters leave a class token."""
    tensor = trace.weights.get(name, trace.buffers.get(name))
    return tensor is not None and is_level(tensor, dim)


def _uneven_axes(trace: Trace, nodes: list[Node]) -> dict[str, set[int]]:
    """For each value, the axes along which its slices may differ, whatever the weights are."""
    uneven = {
        name: {axis for axis in range(-value.ndim, 0) if value.shape[axis] > 1}
        for name, value in trace.values.items()
    }
    for name, constant in trace.constants.items():
        uneven[name] = {axis for axis in uneven[name] if not is_level(constant, axis)}
    for node in nodes:
        first, result = trace.values[str(node.inputs[0])], trace.values[node.name]
        if node.op in ELEMENTWISE or node.op == "expand":
            uneven[node.name] = {axis for name in node.inputs if name for axis in uneven[name]}
        elif node.op == "permute":
            dims = node.attrs["dims"]
            uneven[node.name] = {
                dims.index(a + first.ndim) - first.ndim for a in uneven[first.name]
            }
        elif node.op == "reshape":
            if first.shape[:1] == result.shape[:1] and -first.ndim not in uneven[first.name]:
                uneven[node.name].discard(-result.ndim)
        elif not OPERATORS[node.op].aligned:
            uneven[node.name] &= uneven[first.name] | mixed_axes(node.op, node.attrs, 0, first.ndim)
    return uneven


def _mixing(node: Node, how: str) -> InputError:
    return InputError(
        "batch_dependent",
        f"One input's logits may depend on the rest of its batch: its {node.op} {how}.",
        "A certificate is about one input alone. If you have the model's source, export it in "
        "evaluation mode, with a batch of one as its input's first axis, and deploy that.",
    )
