"""A graph, sorted into what is fixed, what is affine, and what needs relaxing."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from certmark_core.bounds.fusing import fused
from certmark_core.bounds.linear import lines, transposes
from certmark_core.bounds.linear.lowering import LOWERED, lowered
from certmark_core.bounds.linear.products import MULTIPLY
from certmark_core.bounds.linear.transposes import Edge
from certmark_core.bounds.linear.windowed_rows import Shape
from certmark_core.bounds.merging import merged_roundings
from certmark_core.graph.graph import INPUT, Graph, Node
from certmark_core.graph.interpreter import require_rules
from certmark_core.graph.operators import RULES
from certmark_core.graph.survey import downstream
from certmark_core.schemas.errors import InputError

_REMEDY = (
    "Use a model of linear and convolution layers, attention, BatchNorm or LayerNorm, arithmetic, "
    "pooling and the usual activations, such as ReLU or GELU; docs/reference/inputs.md lists "
    "the operators. "
    "To certify inputs by smoothing, any operator will do."
)
_SUPPORTED = {*transposes.RULES, *lines.RULES, *LOWERED, "amax", "expand_batch"}
_ANY_OPERANDS = ("add", "sub", "mul", "div", "matmul", "cat", "expand_batch")
_COMBINING = (*MULTIPLY, "logsumexp")
_VALUE_RULES: dict[str, Callable[..., Tensor]] = {
    **RULES,
    "logsumexp": lambda x, *, dim: x.logsumexp(dim, keepdim=True),
}
_SCALINGS = ("add", "sub", "mul", "div", "batch_norm")

Value = TypeVar("Value")


def _require_linear_rules(graph: Graph, varying: set[str]) -> None:
    """Refuse a graph in which the input passes through anything that has no rule."""
    # Any operator may compute a fixed value, such as a transposed or standardised weight.
    unruled = {node.op for node in graph.nodes if node.name in varying} - _SUPPORTED
    rules = {op: rule for op, rule in RULES.items() if op not in unruled}
    require_rules(graph, rules, "Certifying inputs", _REMEDY)
    for node in graph.nodes:
        if node.op not in _ANY_OPERANDS and varying.intersection(node.inputs[1:]):
            raise InputError(
                "unsupported_operator",
                f"There is no rule for {node.op} by a value that depends on the input.",
                _REMEDY,
            )


def require_stored_constants(graph: Graph) -> None:
    """Refuse fixed values that the model computes, since their rounding is not bounded."""
    varying = downstream(graph.nodes, [INPUT])
    computed = {node.op for node in graph.nodes if node.name not in varying}
    if computed := computed - {*transposes.MOVES, "cat"}:
        raise InputError(
            "unsupported_operator",
            f"The model computes some of its weights, by: {', '.join(sorted(computed))}.",
            "Leave `arithmetic` at `real`, or store the results in the model before you export it. "
            "If they are attention's scale, export as .pt2, or as ONNX with `dynamo=True`.",
        )


def _as_stored(node: Node) -> Node:
    """The model holds a padding value as float32, whatever precision the bound has."""
    if node.op != "pad" or "value" not in node.attrs:
        return node
    value = float(torch.tensor(node.attrs["value"], dtype=torch.float32))
    return replace(node, attrs={**node.attrs, "value": value})


def _as_pooling(node: Node, shape: Shape) -> Iterator[Node]:
    """An `amax` of an operand (N, *shape) as a `max_pool2d`. The last node takes its name."""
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


class Network:
    """A graph with `tensors` in place of its own. Whatever follows is differentiable in them.

    `nodes` are the steps that depend on the input. Those in `relaxed` are not affine, and belong to
    the model's `relaxed_operators`. `fixed` is every other value, and `shapes` are for one input.
    It caches what it derives from the tensors, so make a new one when they change.
    """

    def __init__(self, graph: Graph, tensors: Mapping[str, Tensor] | None = None) -> None:
        _require_linear_rules(graph, downstream(graph.nodes, [INPUT]))
        graph = fused(graph)
        varying = downstream(graph.nodes, [INPUT])
        self.classes = graph.classes
        self.fixed: dict[str, Tensor] = {**graph.tensors, **(tensors or {})}
        nodes = [_as_stored(node) for node in graph.nodes]
        for node in nodes:
            if node.name not in varying:
                self.fixed[node.name] = RULES[node.op](*self.operands(node, {}), **node.attrs)
        self.output = graph.nodes[-1].name
        real = [tensor for tensor in self.fixed.values() if tensor.is_floating_point()]
        self.blank = (real[0] if real else torch.zeros(())).new_zeros(1, *graph.input_shape)
        steps = lowered((node for node in nodes if node.name in varying), varying)
        for name, number in steps.numbers.items():
            self.fixed[name] = self.blank.new_tensor(number, dtype=torch.float64)
        self.nodes: dict[str, Node] = {node.name: node for node in steps.nodes}
        self.wholes, self.floors = steps.wholes, steps.floors
        blanks = self._blanks()
        if any(node.op == "amax" for node in self.nodes.values()):
            self.nodes = self._with_maxima_pooled(blanks)
            blanks = self._blanks()
        self.shapes: dict[str, Shape] = {name: blank.shape[1:] for name, blank in blanks.items()}
        sizes: dict[str | None, Shape] = {n: t.shape for n, t in (self.fixed | blanks).items()}
        self.merged = merged_roundings(nodes, sizes, varying)
        self.edges = {name: self._edges(node, blanks) for name, node in self.nodes.items()}
        self.relaxed = {
            name
            for name, node in self.nodes.items()
            if node.op in lines.RULES or (node.op in MULTIPLY and len(self.edges[name]) == 2)
        }
        self.relaxed_operators = {steps.operators.get(name, "amax") for name in self.relaxed}
        self.variances = dict(self._variances())
        self.spent = self._spent()
        self.affine, self.exact = self._first_layers()
        self.loose = self._loose()
        self.front = self._front()
        self.row_costs: dict[tuple[str, str], tuple[int, int]] = {}
        self.row_lengths: dict[tuple[str, float], Tensor] = {}

    def operands(self, node: Node, moving: Mapping[str, Value]) -> list[Value | Tensor | None]:
        return [
            None if name is None else moving[name] if name in moving else self.fixed[name]
            for name in node.inputs
        ]

    @property
    def activations(self) -> list[Node]:
        """The nodes that are relaxed, in order. Products are among them."""
        return [node for name, node in self.nodes.items() if name in self.relaxed]

    def sources(self, name: str) -> list[str]:
        """The node's operands that move."""
        return [source for source, _ in self.edges[name]]

    def size(self, name: str) -> int:
        return torch.Size(self.shapes[name]).numel()

    @torch.no_grad()
    def _blanks(self) -> dict[str, Tensor]:
        """Zeros shaped like each value for one input. They take no memory."""
        blanks = {INPUT: self.blank}
        for name, node in self.nodes.items():
            result = _VALUE_RULES[node.op](*self.operands(node, blanks), **node.attrs)
            blanks[name] = result.new_zeros(()).expand(result.shape)
        return blanks

    def _with_maxima_pooled(self, blanks: Mapping[str, Tensor]) -> dict[str, Node]:
        nodes: list[Node] = []
        for node in self.nodes.values():
            if node.op == "amax":
                nodes += _as_pooling(node, blanks[str(node.inputs[0])].shape[1:])
            else:
                nodes.append(node)
        return {node.name: node for node in nodes}

    def _loose(self) -> list[str]:
        """The operands of activations whose intervals back-substitution could tighten, in order."""
        tight = self.exact | {
            name for name in self.relaxed if self.nodes[name].op not in _COMBINING
        }
        sources = [source for node in self.activations for source in self.sources(node.name)]
        return [name for name in dict.fromkeys(sources) if name not in tight]

    def _variances(self) -> Iterator[tuple[str, tuple[str, int]]]:
        """Each square that a runtime may take for part of a LayerNorm, with its x and its terms.

        An optimiser drops steps that change nothing, so these may lie after the subtraction.
        """
        for name, node in self.nodes.items():
            if node.op == "pow" and node.attrs["exponent"] == 2:
                [at] = self.sources(name)
                while at != INPUT and at not in self.relaxed and len(self.edges[at]) == 1:
                    [at] = self.sources(at)
                if at != INPUT and self.nodes[at].op == "sub":
                    x, mean = self.sources(at)
                    if self.shapes[x] == self.shapes[name]:
                        yield name, (x, max(1, self.size(x) // self.size(mean)))

    def _spent(self) -> dict[str, list[str]]:
        """For each node, the values that only affine nodes read, and none after it."""
        kept = {INPUT, self.output, *self.sources(self.output), *self.relaxed}
        kept.update(source for name in self.relaxed for source in self.sources(name))
        kept.update(x for x, _ in self.variances.values())
        kept.update(str(node.inputs[0]) for node in self.wholes.values())
        last = {source: name for name, node in self.nodes.items() for source in node.inputs}
        spent: dict[str, list[str]] = {}
        for name in self.nodes:
            if name in last and name not in kept:
                spent.setdefault(last[name], []).append(name)
        return spent

    def _front(self) -> str:
        """The last value on every path that holds each feature once, only moved and scaled."""
        front = INPUT
        while True:
            readers = [name for name in self.nodes if front in dict(self.edges[name])]
            if len(readers) != 1 or len(self.edges[name := readers[0]]) != 1:
                return front
            one_to_one = self.nodes[name].op in ("reshape", "permute", *_SCALINGS)
            if not one_to_one or self.size(name) != self.size(INPUT):
                return front
            front = name

    def _edges(self, node: Node, blanks: Mapping[str, Tensor]) -> list[tuple[str, Edge]]:
        # `expand_batch` reads only how many inputs there are.
        operands = tuple(self.operands(node, blanks))
        return [
            (name, Edge(node, at, self.shapes[name], operands))
            for at, name in enumerate(node.inputs)
            if name is not None and name in blanks and node.op != "expand_batch"
        ]

    def _first_layers(self) -> tuple[set[str], set[str]]:
        """The values that are affine in the input, and those that intervals bound exactly in l∞.

        Intervals are exact until a second operator mixes elements.
        """
        affine, mixings = {INPUT}, {INPUT: 0}
        for name, node in self.nodes.items():
            sources = self.sources(name)
            if name not in self.relaxed and affine.issuperset(sources):
                affine.add(name)
                mixes = node.op not in (*transposes.MOVES, *_SCALINGS) or len(sources) > 1
                mixings[name] = sum(mixings[source] for source in sources) + mixes
        return affine, {name for name, count in mixings.items() if count <= 1}
