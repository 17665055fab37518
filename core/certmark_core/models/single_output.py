"""A model with one output has two classes, cut at 0 for a logit and at ½ for a probability."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from certmark_core.graph.graph import INPUT, Graph, Node, append
from certmark_core.graph.interpreter import logits
from certmark_core.graph.survey import downstream
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.models import Output

TWO_CLASSES = "%two_classes"

CUTS = {"logit": 0.0, "probability": 0.5}
_READINGS = {
    "logit": "Read the single logit z as the two classes (0, z).",
    "probability": "Read the single output as the probability of class 1, which wins above ½.",
}
_MOVES = ("reshape", "permute", "slice", "index_select", "expand")
_LAYERS = ("linear", "convolution", "matmul", "batch_norm")
_SQUASHING = ("sigmoid", "softmax", "log_softmax", "clamp", "log", "exp")
_LOGARITHMS = ("log", "log_softmax", "softplus")
_BENDING = (*_SQUASHING, "softplus", "tanh", "erf", "cos", "minimum", "maximum")
_NEVER_NEGATIVE = ("sigmoid", "softmax", "relu", "exp", "abs", "softplus", "sqrt")
_PROBE_SCALES = (0.1, 1.0, 10.0, 1e3, 1e5)
_PROBES, _TEXT_PROBES = 4, 256
# An unbounded output passes this, and the hugest inputs still multiply it by the next.
_UNBOUNDED, _GROWTH = 1e3, 10
# A probability may pass its ends by this much: it may be stretched, or be a rounded sum of votes.
_STRETCH = 0.25


def with_two_classes(
    graph: Graph, stated: Output | None, *, is_built: bool
) -> tuple[Graph, tuple[Notice, ...]]:
    """The output y becomes (cut, y). `is_built` if the network is ours, and so ends in a layer."""
    # A sigmoid after a network that we built is a pipeline's, and no part of the file.
    is_stripped = graph.head == "sigmoid" and not is_built
    shown = "probability" if is_stripped else "logit" if is_built else _told_by(graph)
    if stated == "logit" and (is_stripped or _is_never_negative(graph)):
        raise InputError(
            "wrong_output",
            "`output` is logit, but this output is never negative, so class 1 would always win.",
            "Leave `output` out, or set it to probability.",
        )
    if (kind := stated or shown) is None:
        raise InputError(
            "output_needed",
            "The model has a single output, and its graph does not tell whether that is a logit "
            "or a probability.",
            "Set `output` to logit if class 1 wins above 0, or to probability if it wins above ½.",
        )
    read_as = "logit" if is_stripped else kind
    notices = [Notice(code=f"single_{read_as}", message=_READINGS[read_as])]
    if kind != shown:
        notices += stated_notices(kind, shown)
        graph = replace(graph, head="none") if is_built else graph
    pad = Node(TWO_CLASSES, "pad", (INPUT,), {"pad": [1, 0], "value": CUTS[read_as]})
    return append(graph, [pad], {}, classes=2), tuple(notices)


def stated_notices(kind: Output, shown: Output | None) -> list[Notice]:
    """For an output that the option calls a `kind`, where the model has `shown` no such thing."""
    message = f"The single output is taken to be a {kind} on the word of the `output` option."
    otherwise = Notice(code="output_overridden", message=f"Without it, it is read as a {shown}.")
    return [Notice(code="output_stated", message=message), *[otherwise] * bool(shown)]


def cut_of(graph: Graph) -> float | None:
    """What the file's own output must exceed for class 1, if it is a single one."""
    if graph.nodes[-1].name != TWO_CLASSES:
        return None
    return CUTS["probability"] if graph.head == "sigmoid" else graph.nodes[-1].attrs["value"]


def _origins(graph: Graph) -> dict[str | None, str | None]:
    """For each node that only moves elements, the value that they first come from."""
    found: dict[str | None, str | None] = {}
    for node in graph.nodes:
        if node.op in _MOVES:
            found[node.name] = found.get(node.inputs[0], node.inputs[0])
    return found


def _last_step(graph: Graph) -> Node | None:
    output = graph.nodes[-1].name
    name = _origins(graph).get(output, output)
    return next((node for node in graph.nodes if node.name == name), None)


def _is_never_negative(graph: Graph) -> bool:
    last = _last_step(graph)
    if last is not None and last.op == "clamp":
        return last.attrs["min"] is not None and last.attrs["min"] >= 0
    return last is not None and last.op in _NEVER_NEGATIVE


def _told_by(graph: Graph) -> Output | None:
    """Whether the graph shows its output to be a logit or a probability. None if it does not."""
    last = _last_step(graph)
    if last is None:
        return None
    varying = downstream(graph.nodes, [INPUT])
    used = {node.op for node in graph.nodes if node.name in varying}
    if graph.tokens:  # Random numbers are no texts, so only a negative output tells.
        may_be = last.op == "linear" and used.isdisjoint(_LOGARITHMS)
        return "logit" if may_be and _least_on_texts(graph) < -_STRETCH else None
    ends: list[Any] = [last.attrs.get("min"), last.attrs.get("max")]
    if last.op == "clamp" and None not in ends and ends[0] != -ends[1]:
        return "probability" if 0 <= ends[0] < 0.5 < ends[1] <= 1 else None
    if (ending := _ending(graph, varying)) == "blend":
        return None
    *lesser, hugest = (_seen(graph, scale) for scale in _PROBE_SCALES)
    low, high = _range_of(*lesser, hugest)
    grows = max(-low, high) > max(_UNBOUNDED, _GROWTH * max(map(abs, _range_of(*lesser))))
    if ending == "product" and not grows:
        return None
    if low < -_STRETCH and high > _STRETCH:
        return "logit"
    # The logarithm of a probability has no floor, and passes 0 only by what was added to it.
    if high <= _STRETCH and not used.isdisjoint(_LOGARITHMS):
        return None
    is_squashed = not used.isdisjoint(_SQUASHING)
    is_unbounded = last.op in _LAYERS and grows
    is_no_probability = low < -_STRETCH or (low < 0 and high > 1 + _STRETCH)
    is_negative = last.op in (*_LAYERS, "tanh") and is_no_probability and not is_squashed
    return "logit" if is_unbounded or is_negative else None


def _ending(graph: Graph, varying: Collection[str]) -> Literal["blend", "product", "plain"]:
    """What the steps after the last layer do. A score is a layer's output that nothing has bent.

    A blend takes a ratio, or joins values of which none is a score. Like a probability times a
    feature, it can leave 0 to 1 on random inputs though it never does on real ones. A product
    multiplies a score by another value that varies.
    """
    scores: set[str] = set()
    blends: set[str] = set()
    products: set[str] = set()
    tensors: dict[str | None, Tensor] = dict(graph.tensors.items())
    tensors |= {name: tensors[of] for name, of in _origins(graph).items() if of in tensors}
    for node in graph.nodes:
        if node.op in _LAYERS and _sums_features(node, tensors, varying):
            scores.add(node.name)
            continue
        parts = {name for name in node.inputs if name in varying}
        is_ratio = node.op == "div" and node.inputs[1] in parts
        is_ratio |= node.op == "pow" and node.attrs["exponent"] < 0
        if is_ratio or parts & blends or (len(parts) > 1 and not parts & scores):
            blends.add(node.name)
        elif parts & scores and node.op not in _BENDING:
            scores.add(node.name)
        if parts & products or (len(parts) > 1 and node.op in ("mul", "matmul", "linear")):
            products.add(node.name)
    last = graph.nodes[-1].name
    return "blend" if last in blends else "product" if last in products else "plain"


def _sums_features(
    layer: Node, tensors: Mapping[str | None, Tensor], varying: Collection[str]
) -> bool:
    """False for one that only picks or scales them, and for a product of two varying values."""
    fixed = [name for name in layer.inputs[:2] if name and name not in varying]
    if not fixed or layer.op == "batch_norm":
        return False
    weight = tensors.get(fixed[0])
    return weight is None or int(weight.count_nonzero()) > min((*weight.shape, 1)[:2])


@torch.no_grad()
def _least_on_texts(graph: Graph) -> float:
    """On random texts, half of which say one token again and again."""
    assert graph.tokens is not None
    shape, generator = (_TEXT_PROBES, min(graph.lengths)), torch.Generator().manual_seed(0)
    ids = torch.randint(graph.tokens.vocabulary, shape, generator=generator).float()
    ids[::2] = ids[::2, :1].clone()
    return float(logits(graph, ids).min())


@torch.no_grad()
def _seen(graph: Graph, scale: float) -> Tensor:
    """The outputs on random inputs of this size."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(_PROBES, *graph.input_shape, generator=generator)
    probes = [x * sign * scale for sign in (1, -1)]
    seen, exact = (
        torch.cat([logits(each, probe.to(dtype)).double() for probe in probes])
        for each, dtype in ((graph, x.dtype), (graph.to("cpu", torch.float64), torch.float64))
    )
    # Where huge terms cancel, rounding alone can carry a probability past its ends.
    return exact[seen.isfinite() & seen.isclose(exact, rtol=0.01, atol=1e-3)]


def _range_of(*outputs: Tensor) -> tuple[float, float]:
    seen = torch.cat(outputs)
    return (float(seen.min()), float(seen.max())) if len(seen) else (0.0, 0.0)
