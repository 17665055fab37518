"""One pass from the input to the outputs, which bounds and relaxes each activation in turn.

Every value gets a centre, which is what the relaxed network makes of the input's centre. Biases
and offsets live there, so back-substitution has only slopes and noise to carry.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from certmark_core.bounds.interval_rules import INTERVAL_RULES
from certmark_core.bounds.linear import lines
from certmark_core.bounds.linear.backward import Relaxation, batches, substitute, unit_rows, walk
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.linear.windowed_rows import Rows
from certmark_core.bounds.regions import Box, Region, as_box, dual_exponent, length, magnitude
from certmark_core.bounds.rounding import ERRORS
from certmark_core.graph.graph import INPUT, Node
from certmark_core.graph.operators import RULES

# Several hundred float64 roundings, relative to the numbers rounded.
FLOAT64_SLACK = 2.0**-44
# The share of float32's worst-case error that each operator is allowed. The smaller one is still
# 2¹⁹ times float64's worst case, so it covers the arithmetic of the bound itself.
ROUNDING = {"real": 2.0**-10, "float32": 1.0}


@dataclass(frozen=True)
class Method:
    """`refines` bounds each activation's operand by back-substitution, and not by intervals alone.

    `offsets` says which way the gap between an activation's lines travels: back with the rows,
    or forward as an interval.
    """

    style: lines.Style
    refines: bool
    offsets: Literal["backward", "forward"] = "backward"


METHODS = {
    "ibp": Method("flat", refines=False),
    "crown_ibp": Method("adaptive", refines=False),
    "fastlin": Method("parallel", refines=True),
    "crown": Method("adaptive", refines=True),
    # One slope matrix and an interval of offsets. Its rows are found backwards, which gives the
    # same matrix and needs only the rows of unstable neurons.
    "ibp_linear": Method("parallel", refines=True, offsets="forward"),
}


class ForwardPass:
    """Over a `region`, every value's `boxes` and `centres`, and every activation's `relaxations`.

    A value's `drift` bounds what rows cannot see: the rounding since the last activation, and any
    offsets that travel forward. `rounding` is the share of float32's worst case to allow for.
    `turns` changes the slopes of the named sigmoid and tanh nodes' lines. `known` holds boxes
    of activations' operands from another pass over the same region, which are used as they are.
    """

    def __init__(
        self,
        network: Network,
        region: Region,
        method: str,
        rounding: float = 0.0,
        turns: Mapping[str, Tensor] | None = None,
        known: Mapping[str, Box] | None = None,
    ) -> None:
        x, ball = region.x, region.ball
        if rounding and x.dtype != torch.float64:
            raise ValueError("planes that clear rounding must be computed in float64")
        self.network, self.region, self.ball = network, region, ball
        self.method, self.rounding = METHODS[method], rounding
        self._turns, self._known = turns or {}, known or {}
        down, up = (side.view(x.shape) for side in ball.reach(x))
        box = Box(x + (up - down) / 2, (up + down) / 2)
        self.boxes = {INPUT: box}
        self.centres = {INPUT: box.centre if ball.norm == math.inf else x}
        self.drift: dict[str, Tensor] = {}
        self.errors: dict[str, Tensor] = {}
        self.relaxations: dict[str, Relaxation] = {}
        self._pooled = {node.inputs[0] for node in network.activations if node.op == "max_pool2d"}
        for node in network.nodes.values():
            (self._activation if node.op in lines.RULES else self._affine)(node)

    def _enclose(self, node: Node) -> Box:
        operands = self.network.operands(node, self.boxes)
        box = as_box(INTERVAL_RULES[node.op](*operands, **node.attrs))
        if self.rounding and node.op in ERRORS:
            self.errors[node.name] = self.rounding * ERRORS[node.op](box, *operands, **node.attrs)
            box = Box(box.centre, box.half_width + self.errors[node.name])
        return box

    def _affine(self, node: Node) -> None:
        name, network = node.name, self.network
        self.boxes[name] = self._enclose(node)
        sources = [source for source, _ in network.edges[name]]
        if all(self.centres[source] is self.boxes[source].centre for source in sources):
            self.centres[name] = self.boxes[name].centre
        else:
            operands = network.operands(node, self.centres)
            self.centres[name] = RULES[node.op](*operands, **node.attrs)
        parts = [self.errors[name]] if name in self.errors else []
        if any(source in self.drift for source in sources):
            moved = {s: Box.around(self.centres[s], self.drift.get(s, 0.0)) for s in sources}
            carried = INTERVAL_RULES[node.op](*network.operands(node, moved), **node.attrs)
            parts.append(as_box(carried).half_width)
        if parts:
            self.drift[name] = sum(parts[1:], parts[0])

    def _activation(self, node: Node) -> None:
        name, source = node.name, str(node.inputs[0])
        lower, upper = self._tightened(node, source)
        image = self.boxes[name] = self._enclose(node)
        if self.method.style == "flat":
            self.centres[name], self.relaxations[name] = image.centre, Relaxation(image.half_width)
            return
        turn = {"turn": self._turns[name]} if name in self._turns else {}
        below, above = lines.RULES[node.op](self.method.style, lower, upper, **node.attrs, **turn)
        under, over = below.at(self.centres[source]), above.at(self.centres[source])
        self.centres[name], noise = (under + over) / 2, (over - under) / 2
        drift = self.drift.get(source)
        if self.rounding:
            # The lines' own coefficients were rounded, in float64.
            own = FLOAT64_SLACK * magnitude(self.boxes[source])
            drift = own if drift is None else drift + own
            noise = noise + self.errors[name]
        if drift is not None:
            one, two = (line.slope.abs() * line.operand(drift) for line in (below, above))
            noise = noise + one.maximum(two)
        if self.method.offsets == "forward":
            self.drift[name] = noise
        backward = noise if self.method.offsets == "backward" else None
        self.relaxations[name] = Relaxation(backward, below, above)
        if self.method.style == "parallel" and node.op == "relu" and name not in self._pooled:
            # Fast-Lin lets a result fall to its lower line. Intervals that do the same contain
            # Fast-Lin's bounds, so skipping the neurons that they find stable changes nothing.
            self.boxes[name] = Box.between(below.at(lower).minimum(image.lower), image.upper)

    def _tightened(self, node: Node, source: str) -> tuple[Tensor, Tensor]:
        """The bounds of an activation's operand, which also become its box."""
        if source in self._known:
            box = self.boxes[source] = self._known[source]
            return box.lower, box.upper
        network, box = self.network, self.boxes[source]
        lower, upper = box.lower, box.upper
        if self.ball.norm != math.inf and source in network.affine:
            epsilon = self.ball.radii(lower).view(-1, *(1,) * (lower.ndim - 1))
            reach = epsilon * self._lengths(source) + self.drift.get(source, 0)
            lower = lower.maximum(self.centres[source] - reach)
            upper = upper.minimum(self.centres[source] + reach)
        elif self.method.refines and source not in network.exact and source not in self.relaxations:
            wanted = torch.ones_like(lower, dtype=torch.bool)
            if node.op == "relu":
                wanted = upper > 0 if node.name in self._pooled else (upper > 0) & (lower < 0)
            lower, upper = self._refined(source, wanted, lower, upper)
        else:
            return lower, upper
        # Where the two meet, rounding could make them cross.
        lower, upper = lower.minimum(upper), lower.maximum(upper)
        self.boxes[source] = Box.between(lower, upper)
        return lower, upper

    def _by_batch(
        self,
        name: str,
        owner: Tensor,
        neuron: Tensor,
        measure: Callable[[str, Rows], Tensor],
        end: str = INPUT,
    ) -> Tensor:
        return torch.cat(
            [
                measure(*unit_rows(self.network, name, owner[part], neuron[part]))
                for part in batches(self.network, name, len(owner), end=end)
            ]
        )

    def _lengths(self, name: str) -> Tensor:
        """The dual norm of each neuron's weights over the input. No input changes it.

        A norm ignores the features' order, so rows stop at the front and keep their windows.
        """
        network, key = self.network, (name, self.ball.norm)
        if key in network.row_lengths:
            return network.row_lengths[key]
        scales = self._front_scales()

        def measure(start: str, rows: Rows) -> Tensor:
            reached = walk(network, start, rows, lambda node, rows: None, end=network.front)
            if reached is None:
                return rows.weights.new_zeros(len(rows.weights))
            return self._dual_length(reached.holding(reached.weights * reached.take(scales)))

        neuron = torch.arange(network.size(name), device=network.blank.device)
        found = self._by_batch(name, torch.zeros_like(neuron), neuron, measure, network.front)
        network.row_lengths[key] = found.view(network.shapes[name])
        return network.row_lengths[key]

    def _front_scales(self) -> Tensor:
        """How far each element of the front moves when its feature moves by 1."""
        network = self.network
        boxes = {INPUT: Box.around(network.blank, 1.0)}
        for node in network.nodes.values():
            if network.front in boxes:
                break
            operands = network.operands(node, boxes)
            boxes[node.name] = as_box(INTERVAL_RULES[node.op](*operands, **node.attrs))
        return boxes[network.front].half_width

    def _dual_length(self, rows: Rows) -> Tensor:
        return length(rows.trimmed().reshape(len(rows.weights), -1), dual_exponent(self.ball.norm))

    def _refined(
        self, name: str, wanted: Tensor, lower: Tensor, upper: Tensor
    ) -> tuple[Tensor, Tensor]:
        owner, neuron = wanted.reshape(len(wanted), -1).nonzero(as_tuple=True)
        if not len(owner):
            return lower, upper

        def measure(start: str, rows: Rows) -> Tensor:
            moves = self._moves(start, rows)
            if self.method.style == "adaptive":
                moves = moves[0], self._moves(start, rows.holding(-rows.weights))[0]
            return torch.stack(moves, 1)

        fall, rise = self._by_batch(name, owner, neuron, measure).unbind(1)
        centre = self.centres[name][wanted]
        drift = self.drift[name][wanted] if name in self.drift else 0
        return (
            lower.masked_scatter(wanted, lower[wanted].maximum(centre - fall - drift)),
            upper.masked_scatter(wanted, upper[wanted].minimum(centre + rise + drift)),
        )

    def _moves(self, start: str, rows: Rows) -> tuple[Tensor, Tensor]:
        """How far each row can fall from its centre, and, with parallel lines, rise."""
        reached, slack = substitute(self.network, self.relaxations, start, rows)
        if reached is None:
            return slack, slack
        box = self.boxes[INPUT]
        spread = reached.holding(reached.weights.abs()).dot(box.half_width)
        if self.ball.norm == math.inf:
            return slack + spread, slack + spread
        # The set lies inside both the ball and the box, so each of their bounds holds.
        shift = reached.dot(box.centre - self.centres[INPUT])
        reach = self.ball.radii(box.centre)[rows.origin.owner] * self._dual_length(reached)
        return slack + reach.minimum(spread - shift), slack + reach.minimum(spread + shift)
