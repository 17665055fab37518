"""Permute, rescale and negate a network's hidden neurons, without changing what it computes.

Each hidden value's channels belong to a space, which is shared by the layer that makes them, the
layers that read them, and whatever is added to them. A space can be shuffled if every operator on
the way treats its channels alike, and rescaled if every one also commutes with the factor.
BatchNorm takes back any factor, so it ends one space of factors and starts another.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from certmark_core.graph.graph import Graph, Node
from certmark_core.graph.hits import scores
from certmark_core.graph.operators import ELEMENTWISE
from certmark_core.graph.survey import Survey, sole_weights, use_counts
from certmark_core.schemas.errors import InputError

_LARGEST_FACTOR = 4.0
_LINEAR = {
    "add",
    "sub",
    "avg_pool2d",
    "adaptive_avg_pool2d",
    "mean",
    "sum",
    "slice",
    "reshape",
    "pad",
}
_POSITIVELY_HOMOGENEOUS = {*_LINEAR, "relu", "leaky_relu", "max_pool2d", "amax"}
_ODD = {*_LINEAR, "tanh"}


@dataclass(eq=False)
class _Space:
    """`members` are a tensor's name, its axis, and for factors the power that it takes them to."""

    size: int
    members: list[tuple[str, int, int]] = field(default_factory=list)
    freedoms: set[str] = field(default_factory=lambda: {"order", "size", "sign"})
    merged_into: "_Space | None" = None

    @property
    def root(self) -> "_Space":
        space = self
        while space.merged_into is not None:
            space = space.merged_into
        return space

    def merge(self, other: "_Space") -> None:
        ours, theirs = self.root, other.root
        if ours is not theirs:
            ours.members += theirs.members
            ours.freedoms &= theirs.freedoms
            theirs.merged_into = ours


@dataclass(frozen=True)
class _Channels:
    """A value's channels lie along `axis`. After a flatten each is a run of its elements."""

    axis: int
    orders: _Space
    factors: _Space

    def join(self, name: str, axis: int, power: int) -> None:
        for space in (self.orders, self.factors):
            space.root.members.append((name, axis, power))

    def fix(self) -> None:
        for space in (self.orders, self.factors):
            space.root.freedoms.clear()


class _Spaces:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._uses = graph, use_counts(graph.nodes)
        self._survey = Survey.of(graph, torch.zeros(1, *graph.input_shape))
        self._matrices = sole_weights(graph)
        self._of: dict[str | None, _Channels] = {}
        self.orders: list[_Space] = []
        self.factors: list[_Space] = []
        # Each BatchNorm, with the factors of its input.
        self.normalised: list[tuple[Node, _Space]] = []
        for node in graph.nodes:
            if node.name in self._survey.varying:
                if found := self._follow(node):
                    self._of[node.name] = found
                else:
                    self._fix(*node.inputs)
        self._fix(graph.nodes[-1].name)

    def _fix(self, *names: str | None) -> None:
        for name in self._of.keys() & names:
            self._of[name].fix()

    def _new(self, spaces: list[_Space], size: int) -> _Space:
        spaces.append(_Space(size))
        return spaces[-1]

    def _is_own(self, *names: str | None) -> bool:
        """Whether each is absent, or is a tensor of the file that nothing else reads."""
        stored = self._graph.weights.keys() | self._graph.buffers.keys()
        return all(name is None or (name in stored and self._uses[name] == 1) for name in names)

    def _follow(self, node: Node) -> _Channels | None:
        """The channels of the node's value, or None if its inputs' must stay as they are."""
        if node.op in ("linear", "convolution"):
            return self._layer(node)
        varying = [name for name in node.inputs if name in self._survey.varying]
        if any(name not in self._of for name in varying):
            return None
        first = self._of[varying[0]]
        if node.op == "batch_norm":
            return self._batch_norm(node, first)
        if not (
            self._combines(node, first) if node.op in ELEMENTWISE else self._keeps(node, first)
        ):
            return None
        first.factors.root.freedoms -= {"size"} if node.op not in _POSITIVELY_HOMOGENEOUS else set()
        first.factors.root.freedoms -= {"sign"} if node.op not in _ODD else set()
        return first

    def _layer(self, node: Node) -> _Channels | None:
        source, weight, bias = node.inputs
        stored = self._matrices.get(node.name) if node.op == "linear" else weight
        if stored is None or not self._is_own(stored, bias) or node.attrs.get("groups", 1) != 1:
            return None
        shape, rows = self._survey.shapes[node.name], int(stored != weight)
        axis = len(shape) - 1 if node.op == "linear" else 1
        if source in self._of and self._of[source].axis == axis:
            self._of[source].join(stored, 1 - rows, -1)
        else:
            self._fix(source)
        made = _Channels(
            axis, *(self._new(each, shape[axis]) for each in (self.orders, self.factors))
        )
        made.join(stored, rows, 1)
        if bias is not None:
            made.join(bias, 0, 1)
        return made

    def _batch_norm(self, node: Node, before: _Channels) -> _Channels | None:
        _, weight, bias, mean, variance = node.inputs
        size = self._survey.shapes[node.name][1]
        if (before.axis, before.orders.size) != (1, size) or not self._is_own(*node.inputs[1:]):
            return None
        after = replace(before, factors=self._new(self.factors, size))
        before.join(str(mean), 0, 1)
        before.orders.root.members.append((str(variance), 0, 0))
        for name in filter(None, (weight, bias)):
            after.join(name, 0, 1)
        if weight is None:
            before.factors.root.freedoms.discard("sign")
            after.factors.freedoms.clear()
        self.normalised.append((node, before.factors))
        return after

    def _combines(self, node: Node, first: _Channels) -> bool:
        shapes, result = self._survey.shapes, self._survey.shapes[node.name]
        for name in node.inputs:
            if other := self._of.get(name):
                alike = (other.axis, other.orders.size) == (first.axis, first.orders.size)
                along = slice(first.axis, first.axis + 1)
                if (
                    not alike
                    or len(shapes[name]) != len(result)
                    or shapes[name][along] != result[along]
                ):
                    return False
                first.orders.merge(other.orders)
                first.factors.merge(other.factors)
            elif math.prod(shapes[name]) == 1:
                first.factors.root.freedoms.clear()
            else:
                # A bias that is added by itself.
                axis = first.axis - len(result) + len(shapes[name])
                is_bias = axis >= 0 and math.prod(shapes[name]) == shapes[name][axis]
                if not (is_bias and self._is_own(name)):
                    return False
                first.join(str(name), axis, 1)
        return True

    def _keeps(self, node: Node, channels: _Channels) -> bool:
        """Whether it works on each channel by itself, or flattens them in order."""
        before, after = self._survey.shapes[node.inputs[0]], self._survey.shapes[node.name]
        if node.op not in _POSITIVELY_HOMOGENEOUS or channels.axis != 1 or len(after) < 2:
            return False
        if node.op == "reshape":
            return after[1] % before[1] == 0 and (len(after) == 2 or after[1] == before[1])
        if node.op == "pad":
            on_channels = node.attrs["pad"][2 * (len(before) - 2) :]
            return not any(on_channels) and not node.attrs.get("value")
        dims = node.attrs.get("dim", ())
        return min(dims if isinstance(dims, list | tuple) else [dims], default=2) > 1


def _free(spaces: list[_Space]) -> Iterator[_Space]:
    return (space for space in spaces if space.merged_into is None and space.freedoms)


def _along(values: Tensor, like: Tensor, axis: int) -> Tensor:
    """One value for each channel, spread over a tensor's axis."""
    spread = values.repeat_interleave(like.shape[axis] // len(values))
    return spread.view([-1 if at == axis else 1 for at in range(like.ndim)])


def disguised(graph: Graph, seed: int) -> Graph:
    """On the CPU. Raises InputError if nothing can be changed, or if the function would."""
    graph, generator = graph.to("cpu"), torch.Generator().manual_seed(seed % 2**63)
    spaces, tensors = _Spaces(graph), {**graph.weights, **graph.buffers}
    factors: dict[_Space, Tensor] = {}
    for space in _free(spaces.factors):
        sizes = _LARGEST_FACTOR ** torch.rand(space.size, generator=generator)
        signs = 2.0 * torch.randint(2, (space.size,), generator=generator) - 1
        factors[space] = sizes ** ("size" in space.freedoms) * signs ** ("sign" in space.freedoms)
        for name, axis, power in space.members:
            tensors[name] = tensors[name] * _along(factors[space], tensors[name], axis) ** power
    for node, space in spaces.normalised:
        if (factor := factors.get(space.root)) is not None:
            weight, variance, eps = node.inputs[1], str(node.inputs[4]), node.attrs["eps"]
            tensors[variance] = factor**2 * (tensors[variance] + eps) - eps
            if weight is not None:
                tensors[weight] = tensors[weight] * factor.sign()
    for space in _free(spaces.orders):
        order = torch.randperm(space.size, generator=generator)
        for name, axis, _ in space.members:
            runs = tensors[name].unflatten(axis, (space.size, -1))
            tensors[name] = runs.index_select(axis, order).flatten(axis, axis + 1)
    changed = replace(
        graph,
        weights={name: tensors[name] for name in graph.weights},
        buffers={name: tensors[name] for name in graph.buffers},
    )
    _require_same_function(graph, changed, generator)
    return changed


def _require_same_function(graph: Graph, changed: Graph, generator: torch.Generator) -> None:
    x = torch.rand(4, *graph.input_shape, generator=generator)
    before, after = scores(graph, x), scores(changed, x)
    is_untouched = all(changed.weights[name] is each for name, each in graph.weights.items())
    if is_untouched or not (before - after).abs().max() <= 1e-3 * before.abs().max():
        raise InputError(
            "cannot_disguise",
            "No way was found to move this model's hidden neurons and keep its function.",
            "Choose another attack.",
        )
