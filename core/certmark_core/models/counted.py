"""Which of a model's numbers count as "the weights" of a watermark certificate."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from certmark_core.data.messages import listing, shape_text
from certmark_core.graph.graph import INPUT, Graph, Node
from certmark_core.graph.operators import OPERATORS, RULES
from certmark_core.graph.paths import read_elements
from certmark_core.graph.survey import Survey, downstream, use_counts
from certmark_core.graph.trace import is_level
from certmark_core.models.model import Model
from certmark_core.models.norm_statistics import unexplained_statistics
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError

# A layer's weights may be scaled or reordered by this many fixed numbers.
_FEW = 8
# Beyond a shift and a scale for each input feature, fixed numbers may be this share of the weights.
_FIXED_SHARE = 0.1
# Any graph may have this many operators, and this many more for each weight.
_FEW_STEPS, _STEPS_PER_WEIGHT = 100, 4
_ARITHMETIC = ("add", "sub", "mul", "div")
_NUMBERS = ("value", "min", "max", "exponent", "negative_slope")
_REMEDY = (
    "Export the model with these as floating-point parameters. To certify the other weights "
    "alone, set `parameters`, such as to `*`: the claim then says so."
)
_WIRING_REMEDY = (
    "If the wiring puts a matrix together, export that as one parameter. To certify the weights "
    "as they are stored, set `parameters`, such as to `*`: the claim then says so."
)


def without_unused(model: Model) -> Model:
    """Weights that no node reads become buffers: they are kept, and count for nothing."""
    graph = model.graph
    read = {name for node in graph.nodes for name in node.inputs}
    if not (unused := {name: t for name, t in graph.weights.items() if name not in read}):
        return model
    weights = {name: tensor for name, tensor in graph.weights.items() if name in read}
    message = f"The output does not depend on these, so they are not counted: {listing(unused)}."
    graph = replace(graph, weights=weights, buffers={**graph.buffers, **unused})
    return model.revised(graph, Notice(code="unused_weights", message=message))


def require_counted(graph: Graph) -> tuple[Notice, ...]:
    """Refuse a model that holds weights outside `graph.weights`, and warn of lesser fixed ones.

    A text model is judged at the graph's own length, since a file may use more at a greater one.
    """
    varying, tensors = downstream(graph.nodes, [INPUT]), dict(graph.tensors)
    # For each value that does not depend on the input, the stored tensors that it comes from.
    sources: dict[str | None, set[str]] = {name: {name} for name in tensors}
    others: set[str] = set()
    statistics: dict[str, dict[str, Tensor]] = {}
    shapes = Survey.of(graph.to("cpu"), torch.zeros(1, *graph.input_shape)).shapes
    unvarying: dict[str | None, Node] = {n.name: n for n in graph.nodes if n.name not in varying}
    for node in graph.nodes:
        fixed = {at: sources[name] for at, name in enumerate(node.inputs) if name in sources}
        tensors |= (own := _own_numbers(node))
        if node.name not in varying:
            sources[node.name] = set(own).union(*fixed.values())
            continue
        others |= own.keys()
        for at, names in fixed.items():
            steps = _made_by(node.inputs[at], unvarying)
            is_layer = bool(OPERATORS[node.op].layer)
            if is_layer or (node.op in _ARITHMETIC and not graph.tokens):
                _require_plain_matrix(node, steps)
                if not is_layer and _is_outer(node, at, shapes):
                    is_layer = not _is_one_number_moved([tensors[name] for name in names], steps)
            outside = {name: tensors[name] for name in sorted(names - graph.weights.keys())}
            if is_layer:
                _require_layer_counted(node, outside, len(outside) < len(names), is_bias=at == 2)
            if OPERATORS[node.op].role(at) in ("mean", "variance"):
                statistics.setdefault(node.name, {}).update(outside)
            else:
                others |= names
    reaching = {name: int(mask.sum()) for name, mask in read_elements(graph).items()}
    unexplained, doubted = unexplained_statistics(graph, statistics, sources, shapes, reaching)
    others |= unexplained
    held = {name: tensors[name] for name in sorted(others - graph.weights.keys())}
    held |= _only_parts(graph, held)
    dimension = sum(reaching.values())
    fixed_numbers = _require_few_fixed(graph, held, dimension)
    spared = {name: tensors[name] for name in sorted(doubted) if not is_level(tensors[name])}
    if sum(each.numel() for each in spared.values()) > _FIXED_SHARE * dimension:
        fixed_numbers = _fixed_notices(held | spared)
    return (*fixed_numbers, *_require_little_wiring(graph, dimension))


def _only_parts(graph: Graph, held: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The used part of each tensor that one slice alone reads, such as a table of positions."""
    uses = use_counts(graph.nodes)
    slices = {str(node.inputs[0]): node for node in graph.nodes if node.op == "slice"}
    return {
        name: RULES["slice"](held[name], **node.attrs)
        for name, node in slices.items()
        if name in held and uses[name] == 1
    }


def _require_few_fixed(graph: Graph, held: dict[str, Tensor], dimension: int) -> tuple[Notice, ...]:
    """Weigh the fixed tensors in `held` against `dimension` weights."""
    uneven = {name: tensor for name, tensor in held.items() if not is_level(tensor)}
    count, literals = sum(tensor.numel() for tensor in uneven.values()), len(held) - len(uneven)
    on_input = 2 * min(math.prod(graph.input_shape), dimension)
    if count + literals > on_input + _FIXED_SHARE * dimension + 2 * _FEW:
        raise InputError(
            "uncounted_weights",
            f"Beside its {dimension:,} weights, the model computes with {count + literals:,} "
            f"fixed numbers that no radius would cover: {_named(uneven or held)}.",
            _REMEDY,
        )
    return _fixed_notices(held)


def _fixed_notices(held: dict[str, Tensor]) -> tuple[Notice, ...]:
    uneven = {name: tensor for name, tensor in held.items() if not is_level(tensor)}
    singles = [float(held[name].flatten()[0]) for name in held.keys() - uneven.keys()]
    # The options' own `mean` and `std` are in the certificate already.
    uneven = {name: each for name, each in uneven.items() if not name.startswith(f"{INPUT}.")}
    # Every network has a few single numbers, such as an epsilon. Many can stand in for a tensor.
    many = len(singles) * (len(set(singles)) > 2 * _FEW)
    if not (count := many + sum(tensor.numel() for tensor in uneven.values())):
        return ()
    message = (
        f"The model also computes with {count:,} numbers that are not weights, and that the radii "
        f"hold fixed: {_named(uneven) if uneven else 'single constants'}."
    )
    return (Notice(code="fixed_numbers", message=message),)


def _require_little_wiring(graph: Graph, dimension: int) -> tuple[Notice, ...]:
    """Weigh the graph itself against `dimension` weights.

    Which value stands at each place of a `cat`, or where a slice ends, says as much as an index.
    Whatever operators such a table is spelt with, each entry takes a node or a repeated reading.
    """
    steps, repeats = len(graph.nodes), _repeats(graph.nodes)
    found = (
        f"Beside its {dimension:,} weights, the model has {steps:,} operators, which read the same "
        f"values again {repeats:,} times. So much wiring can stand in for weights, and no radius "
        "covers it."
    )
    if repeats > dimension + 2 * _FEW or steps > _STEPS_PER_WEIGHT * dimension + _FEW_STEPS:
        raise InputError("uncounted_weights", found, _WIRING_REMEDY)
    is_notable = steps + repeats > _FIXED_SHARE * dimension + _FEW_STEPS
    return (Notice(code="fixed_wiring", message=found),) * is_notable


def _is_one_number_moved(sources: Sequence[Tensor], steps: Sequence[Node]) -> bool:
    """Whether what `steps` make of `sources` holds one number throughout."""
    is_moved = all(OPERATORS[step.op].moves for step in steps)
    return is_moved and len(sources) == 1 and is_level(sources[0])


def _is_outer(node: Node, at: int, shapes: Mapping[str | None, Sequence[int]]) -> bool:
    """Whether each element meets several of a matrix, as in a layer that is spelt with `sum`.

    A text model's masks meet in that way too.
    """
    matrix, other = shapes[node.inputs[at]], shapes[node.inputs[1 - at]]
    return sum(n > 1 for n in matrix) > 1 and math.prod(shapes[node.name]) > math.prod(other)


def _require_plain_matrix(layer: Node, steps: Sequence[Node]) -> None:
    """Refuse a matrix or bias that `steps` look up among a few values, as indices would."""
    if (repeats := _repeats(steps)) > _FEW:
        cause = (
            f"The matrix or bias of a {OPERATORS[layer.op].layer or 'layer'} is put together by "
            f"reading the same values again {repeats:,} times, and no radius would cover which "
            "goes where."
        )
        raise InputError("uncounted_weights", cause, _WIRING_REMEDY)


def _made_by(name: str | None, nodes: Mapping[str | None, Node]) -> list[Node]:
    """Those of `nodes` that compute a value."""
    found, waiting = {}, [name]
    while waiting:
        if (each := waiting.pop()) in nodes and each not in found:
            found[each] = nodes[each]
            waiting += nodes[each].inputs
    return list(found.values())


def _repeats(nodes: Sequence[Node]) -> int:
    """How often the nodes read a value that one of them has read before."""
    return sum(uses - 1 for name, uses in use_counts(nodes).items() if name is not None)


def _own_numbers(node: Node) -> dict[str, Tensor]:
    """Those that it computes with, such as a padding's value. Sizes and axes are not among them."""
    return {
        f"{node.name}.{key}": torch.tensor(float(value))
        for key, value in node.attrs.items()
        if isinstance(value, float) or (isinstance(value, int) and key in _NUMBERS)
    }


def _named(tensors: dict[str, Tensor]) -> str:
    def shown(name: str, tensor: Tensor) -> str:
        if name.startswith(f"{INPUT}."):
            return f"the option {name.removeprefix(f'{INPUT}.')}"
        return f"a constant of {shape_text(tensor.shape)}" if name.startswith("%") else name

    return listing(shown(*each) for each in tensors.items())


def _require_layer_counted(
    layer: Node, fixed: dict[str, Tensor], is_counted: bool, *, is_bias: bool
) -> None:
    """Refuse a matrix or bias that is made from `fixed`, with a weight among it if `is_counted`."""
    count = sum(1 if is_level(tensor) else tensor.numel() for tensor in fixed.values())
    if count > (_FEW if is_counted else 1 if is_bias else 0):
        kind = OPERATORS[layer.op].layer or "layer"
        raise InputError(
            "uncounted_weights",
            f"The {'bias' if is_bias else 'matrix'} of a {kind} comes from "
            "integers, buffers or plain attributes, which do not count as weights: "
            f"{_named(fixed)}.",
            _REMEDY,
        )
