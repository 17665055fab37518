"""A network inside one box, with only the neurons that are not straight there.

Everything else is affine, and is multiplied out once. What is left is, for each row r,

    z[r] = inputs[r]·ξ + weights[r]·h + bias[r], give or take slack[r].

ξ runs from −1 to 1 in each free feature. The first rows are the neurons, in order, with
h = f(z) and lower ≤ z ≤ upper. The last rows are the problem's C·y − d. The slack covers the
allowance for rounding, the other features, and the gap between the lines of any operator that
cannot be split.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from certmark_core.bounds.linear import lines
from certmark_core.bounds.linear.backward import batches, substitute, unit_rows
from certmark_core.bounds.linear.forward import ForwardPass
from certmark_core.bounds.linear.planes import output_drift, output_rows
from certmark_core.bounds.linear.windowed_rows import Rows
from certmark_core.bounds.regions import magnitude
from certmark_core.graph.graph import INPUT, Node
from certmark_core.search.bends import Bend, bend_of
from certmark_core.search.problem import Problem

# 256 MB of float64.
MAX_ELEMENTS = 2**25
# Float64 loses less than this share of the sizes in a sum of up to 2¹⁶ terms.
_SUM_SLACK = 2.0**-36
_STRAIGHT = 1e-10


@dataclass(frozen=True)
class Layer:
    """The neurons from `start` up to `stop`, none of which feeds another."""

    op: str
    attrs: Mapping[str, Any]
    start: int
    stop: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.stop)

    @cached_property
    def bend(self) -> Bend:
        bend = bend_of(self.op, self.attrs)
        assert bend is not None
        return bend


@dataclass(frozen=True)
class Reduced:
    """`rows` says which of the problem's rows the last ones are."""

    layers: tuple[Layer, ...]
    inputs: Tensor
    weights: Tensor
    bias: Tensor
    slack: Tensor
    lower: Tensor
    upper: Tensor
    rows: Tensor

    @classmethod
    def blank(cls, rows: Tensor) -> Self:
        """It says only which rows are left, for a search that bounds the whole network anew."""
        none = torch.zeros(0, 0, dtype=torch.float64, device=rows.device)
        empty = none.flatten()
        return cls((), none, none, empty, empty, empty, empty, rows)

    @property
    def is_blank(self) -> bool:
        return not len(self.bias)

    @property
    def neurons(self) -> int:
        return len(self.lower)

    @cached_property
    def quick(self) -> Self:
        """In float32, to search with. It proves nothing."""
        reals = {k: v.float() for k, v in self._tensors.items() if v.is_floating_point()}
        return replace(self, **reals)

    @cached_property
    def is_relu(self) -> bool:
        return all(layer.op == "relu" for layer in self.layers)

    @property
    def _tensors(self) -> dict[str, Any]:
        names = ("inputs", "weights", "bias", "slack", "lower", "upper", "rows")
        return {name: getattr(self, name) for name in names}

    def proved(self, multipliers: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        """For each row μ of `multipliers`: a lower bound on Σ μ[r]·z[r] over the last rows alone.

        It holds wherever the neurons lie from `lower` to `upper`, for any μ at all. Adding
        μ[i]·(inputs[i]·ξ + weights[i]·h + bias[i] − z[i]) for each neuron changes the sum by no
        more than the slack, and leaves terms that can each be made least by itself.
        """
        mu = multipliers.double()
        total = mu @ self.bias - mu.abs() @ self.slack - (mu @ self.inputs).abs().sum(1)
        for layer in self.layers:
            gain, at = mu[:, layer.stop :] @ self.weights[layer.stop :, layer.span], layer.span
            total += layer.bend.least(gain, mu[:, at], lower[:, at], upper[:, at]).sum(1)
        return total

    def up_to(self, layer: Layer, chosen: Tensor) -> Self:
        """The layers before this one, with some of its neurons as the last rows."""
        rows = torch.cat([torch.arange(layer.start, device=chosen.device), chosen])
        return replace(
            self,
            layers=self.layers[: self.layers.index(layer)],
            inputs=self.inputs[rows],
            weights=self.weights[rows, : layer.start],
            bias=self.bias[rows],
            slack=self.slack[rows],
            lower=self.lower[: layer.start],
            upper=self.upper[: layer.start],
        )

    def without_stable(self, layer: Layer) -> Self:
        """With the layer's ReLUs multiplied out, wherever their bounds no longer span 0."""
        place = torch.arange(len(self.bias), device=self.bias.device)
        is_on, is_off = self.lower[layer.span] >= 0, self.upper[layer.span] <= 0
        if layer.op != "relu" or not (is_on | is_off).any():
            return self
        on, gone = place[layer.span][is_on], place[layer.span][is_on | is_off]
        kept, through = place[~torch.isin(place, gone)], self.weights[:, on]
        through, neurons = through[kept], kept[kept < self.neurons]
        stops = [int((neurons < each.stop).sum()) for each in self.layers]
        ends = zip(self.layers, [0, *stops], stops, strict=False)
        return replace(
            self,
            layers=tuple(replace(each, start=a, stop=b) for each, a, b in ends if a < b),
            inputs=self.inputs[kept].addmm_(through, self.inputs[on]),
            weights=self.weights[kept].addmm_(through, self.weights[on])[:, neurons],
            bias=self.bias[kept] + through @ self.bias[on],
            slack=self.slack[kept] + through.abs() @ self.slack[on],
            lower=self.lower[neurons],
            upper=self.upper[neurons],
        )

    def save(self, path: Path) -> None:
        layers = [[each.op, each.attrs, each.start, each.stop] for each in self.layers]
        tensors = {name: each.contiguous().cpu().clone() for name, each in self._tensors.items()}
        save_file(tensors, path, {"layers": json.dumps(layers)})

    @classmethod
    def load(cls, path: Path, device: torch.device) -> Self:
        with safe_open(path, framework="pt") as opened:
            layers = tuple(Layer(*each) for each in json.loads(opened.metadata()["layers"]))
        return cls(layers, **{name: each.to(device) for name, each in load_file(path).items()})


def reduce(problem: Problem, rows: Tensor, bounded: ForwardPass) -> Reduced | None:
    """From one pass over the problem's box, for some of its `rows`. None if it is too large."""
    network = problem.network
    sources = {name for node in network.activations for name in network.sources(node.name)}
    known = {name: bounded.boxes[name] for name in sources}
    # With parallel lines, each value is one affine function of the others, give or take its noise.
    forward = ForwardPass(network, bounded.region, "fastlin", problem.rounding, known=known)
    bent = {node.name: at for node in network.activations if len(at := _bent(forward, node))}
    count, free = sum(map(len, bent.values())), problem.free
    if (count + len(rows)) * (count + len(free)) > MAX_ELEMENTS or count + len(free) > 2**16:
        return None

    layers: dict[str, Layer] = {}
    relaxations, start = dict(forward.relaxations), 0
    for name, at in bent.items():
        node, old = network.nodes[name], relaxations[name]
        layers[name] = Layer(node.op, node.attrs, start, start := start + len(at))
        assert old.noise is not None
        is_straight = old.noise.new_ones(old.noise.shape, dtype=torch.bool)
        is_straight.view(-1)[at] = False
        sloped = is_straight if old.sloped is None else is_straight & old.sloped
        noise = old.noise.where(is_straight, forward.errors.get(name, 0.0))
        relaxations[name] = replace(old, noise=noise, sloped=sloped)

    inputs, weights = (problem.d.new_zeros(count + len(rows), n) for n in (len(free), count))
    slack = problem.d.new_zeros(count + len(rows))

    half_widths = forward.boxes[INPUT].half_width.flatten()
    thin = half_widths.index_fill(0, free, 0)

    def carry(start: str, these: Rows, into: slice) -> None:
        def watch(node: Node, seen: Rows) -> None:
            if node.name in bent:
                picked = seen.dense().weights.flatten(1)[:, bent[node.name]]
                weights[into, layers[node.name].span] = picked

        reached, slack[into] = substitute(network, relaxations, start, these, watch)
        if reached is not None:
            slopes = reached.dense().weights.flatten(1)
            inputs[into] = slopes[:, free]
            slack[into] += slopes.abs() @ thin

    def picked(table: Mapping[str, Tensor | float], name: str, of: str) -> Tensor:
        values = torch.as_tensor(table.get(of, 0.0)).to(slack)
        return values.expand(1, *network.shapes[of]).flatten()[bent[name]]

    for name, at in bent.items():
        [source], first = network.sources(name), layers[name].start
        for part in batches(network, source, len(at)):
            into = slice(first + part.start, first + min(part.stop, len(at)))
            carry(*unit_rows(network, source, torch.zeros_like(at[part]), at[part]), into)
        slack[layers[name].span] += picked(forward.drift, name, source)
    C, d, last = problem.C[rows], problem.d[rows], network.output
    outputs = output_rows(network, torch.zeros_like(rows), C, None)
    carry(last, outputs, slice(count, None))
    slack[count:] += output_drift(forward, outputs)

    def gathered(table: Mapping[str, Tensor], *, of_operands: bool) -> Tensor:
        parts = [picked(table, n, network.sources(n)[0] if of_operands else n) for n in bent]
        return torch.cat([slack[:0], *parts])

    lower, upper = (
        gathered({name: getattr(box, end) for name, box in known.items()}, of_operands=True)
        for end in ("lower", "upper")
    )
    centres = gathered(forward.centres, of_operands=True), C @ forward.centres[last][0] - d
    results = gathered(forward.centres, of_operands=False)
    inputs *= half_widths[free]
    reach = gathered({name: magnitude(forward.boxes[name]) for name in bent}, of_operands=False)
    row_sizes = C.abs() @ magnitude(forward.boxes[last])[0] + d.abs()
    sizes = torch.cat([lower.abs().maximum(upper.abs()), row_sizes]) + torch.cat(centres).abs()
    sizes += inputs.abs().sum(1) + weights.abs() @ (reach + results.abs())
    bias = torch.cat(centres) - weights @ results
    slack += _SUM_SLACK * sizes + torch.finfo(torch.float32).tiny
    return Reduced(tuple(layers.values()), inputs, weights, bias, slack, lower, upper, rows)


def _bent(forward: ForwardPass, node: Node) -> Tensor:
    """The flat places of the node's neurons that can be split, and that are not straight."""
    box = forward.boxes[forward.network.sources(node.name)[0]]
    if bend_of(node.op, node.attrs) is None:
        return box.centre.new_zeros(0, dtype=torch.int64)
    below, above = lines.RULES[node.op]("parallel", box.lower, box.upper, **node.attrs)
    gap = above.offset - below.offset
    return (gap > _STRAIGHT * magnitude(forward.boxes[node.name])).flatten().nonzero()[:, 0]
