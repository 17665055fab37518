"""One pass from the input to the outputs, which bounds and relaxes each activation in turn.

Every value gets a centre, which is what the relaxed network makes of the input's centre. Biases
and offsets live there, so back-substitution has only slopes and noise to carry.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from certmark_core.bounds.input_rules import INPUT_RULES
from certmark_core.bounds.linear import lines
from certmark_core.bounds.linear.backward import Relaxation, batches, substitute, unit_rows, walk
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.linear.products import MULTIPLY, ProductPlanes, leaning
from certmark_core.bounds.linear.ration import Ration, is_rationed
from certmark_core.bounds.linear.windowed_rows import Rows
from certmark_core.bounds.regions import Box, Region, as_box, dual_exponent, length, magnitude
from certmark_core.bounds.rounding import ERRORS, variance_error
from certmark_core.graph.graph import INPUT, Node
from certmark_core.graph.operators import RULES

# Several hundred float64 roundings, relative to the numbers rounded.
FLOAT64_SLACK = 2.0**-44
# The share of float32's worst-case error that each operator is allowed. The smaller one is still
# 2¹⁹ times float64's worst case, so it covers the arithmetic of the bound itself.
ROUNDING = {"real": 2.0**-10, "float32": 1.0}

# The planes of these stay about as large as their operands' boxes. Those of others need not.
_TAME = ("relu", "leaky_relu", "clamp", "sigmoid", "tanh", "max_pool2d")
# Near 0 these magnify without limit the last bit of a box's end, so the box is widened first.
_STEEP = ("log", "sqrt", "pow")
# An allowance is a share of a box's size, and would not cover the rounding of a far larger centre.
_FARTHEST_CENTRE = 64


@dataclass(frozen=True)
class Method:
    """`refines` bounds each activation's operand by back-substitution, and not by intervals alone.

    `offsets` says which way the gap between an activation's lines travels: back with the rows,
    or forward as an interval.
    """

    style: lines.Style
    refines: bool
    offsets: Literal["backward", "forward"] = "backward"

    @property
    def rows(self) -> int:
        """How many rows refine one neuron. With parallel lines, one bounds both of its sides."""
        return self.refines * (2 if self.style == "adaptive" else 1)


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
    The values in the network's `spent` are dropped on the way.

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
        self._tight = set(self._known)
        self._ration = Ration(network, len(x)) if is_rationed(network, self.method.rows) else None
        self._parallel: dict[str, Relaxation] = {}
        for name, node in network.nodes.items():
            (self._activation if name in network.relaxed else self._affine)(node)
            for spent in network.spent.get(name, ()):
                for table in (self.boxes, self.centres, self.drift, self.errors):
                    table.pop(spent, None)

    def _image(self, node: Node) -> tuple[Box, Tensor | None]:
        """The node's box by intervals, and the allowance for rounding that it includes."""
        operands = self.network.operands(node, self.boxes)
        box = as_box(INPUT_RULES[node.op](*operands, **node.attrs))
        if not (self.rounding and node.op in ERRORS):
            return box, None
        more = {"merged": count} if (count := self.network.merged.get(node.name)) else {}
        error = ERRORS[node.op](box, *operands, **node.attrs, **more)
        if variance := self.network.variances.get(node.name):
            error = error + variance_error(self.boxes[variance[0]], variance[1])
        error = self.rounding * error
        return Box(box.centre, box.half_width + error), error

    def _enclose(self, node: Node) -> Box:
        box, error = self._image(node)
        if error is not None:
            self.errors[node.name] = error
        return box

    def _narrowed(self, name: str, box: Box) -> Box:
        """`box`, cut by what is known of the LayerNorm or softmax that the value is a step of."""
        if name in self.network.floors and not self.rounding:
            # With no allowance, rounding a wide box's centre could take its lower end below 0.
            least = box.half_width * (1 + 4 * torch.finfo(box.centre.dtype).eps)
            return Box(box.centre.maximum(least + self.network.floors[name]), box.half_width)
        if name not in self.network.wholes:
            return box
        # NaN in `box` says that a step may fail, and stays. In `whole` it cuts nothing.
        whole = self._image(self.network.wholes[name])[0]
        lower = whole.lower.where(whole.lower > box.lower, box.lower)
        upper = whole.upper.where(whole.upper < box.upper, box.upper)
        return Box.between(lower.minimum(upper), lower.maximum(upper))

    def _affine(self, node: Node) -> None:
        name, network = node.name, self.network
        self.boxes[name] = self._enclose(node)
        sources = network.sources(name)
        if all(self.centres[source] is self.boxes[source].centre for source in sources):
            self.centres[name] = self.boxes[name].centre
        else:
            operands = network.operands(node, self.centres)
            self.centres[name] = RULES[node.op](*operands, **node.attrs)
        parts = [self.errors[name]] if name in self.errors else []
        if any(source in self.drift for source in sources):
            moved = {s: Box.around(self.centres[s], self.drift.get(s, 0.0)) for s in sources}
            carried = INPUT_RULES[node.op](*network.operands(node, moved), **node.attrs)
            parts.append(as_box(carried).half_width)
        if parts:
            self.drift[name] = sum(parts[1:], parts[0])
        self.boxes[name] = self._narrowed(name, self.boxes[name])

    def _activation(self, node: Node) -> None:
        name, sources = node.name, self.network.sources(node.name)
        ends = [self._tightened(node, source) for source in sources]
        if self.rounding and node.op in _STEEP:
            box = self.boxes[sources[0]]
            box = Box(box.centre, box.half_width + FLOAT64_SLACK * magnitude(box))
            self.boxes[sources[0]], ends = box, [(box.lower, box.upper)]
        image = self.boxes[name] = self._narrowed(name, self._enclose(node))
        if self.method.style == "flat":
            self.centres[name], self.relaxations[name] = image.centre, Relaxation(image.half_width)
            return
        if node.op in MULTIPLY:
            centre, noise, relaxation = self._planes(node, sources)
        else:
            centre, noise, relaxation = self._lines(node, self.method.style, *ends[0])
        if self._ration and self.method.style == "adaptive":
            middle, spread, parallel = self._lines(node, "parallel", *ends[0])
            self._parallel[name] = replace(parallel, noise=spread + (middle - centre).abs())
        if node.op not in _TAME:
            # Where the box says more than the planes, use it alone. NaN is never made flat.
            flat = noise.abs() > image.half_width
            flat |= centre.abs() > _FARTHEST_CENTRE * magnitude(image)
            centre = image.centre.where(flat, centre)
            noise = image.half_width.where(flat | image.half_width.isnan(), noise)
            relaxation = replace(relaxation, sloped=~flat if flat.any() else None)
        if self.method.offsets == "forward":
            self.drift[name] = noise
        else:
            relaxation = replace(relaxation, noise=noise)
        self.centres[name], self.relaxations[name] = centre, relaxation
        if self.method.style == "parallel" and node.op == "relu" and name not in self._pooled:
            # Fast-Lin lets a result fall to its lower line. Intervals that do the same contain
            # Fast-Lin's bounds, so skipping the neurons that they find stable changes nothing.
            assert relaxation.below is not None
            fallen = relaxation.below.at(ends[0][0])
            self.boxes[name] = Box.between(fallen.minimum(image.lower), image.upper)

    def _operand_drift(self, source: str) -> Tensor | None:
        """With rounding, it also covers that of the slopes themselves, in float64."""
        if not self.rounding:
            return self.drift.get(source)
        return FLOAT64_SLACK * magnitude(self.boxes[source]) + self.drift.get(source, 0)

    def _lines(
        self, node: Node, style: lines.Style, lower: Tensor, upper: Tensor
    ) -> tuple[Tensor, Tensor, Relaxation]:
        """An activation's centre, its noise, and its slopes."""
        name, source = node.name, str(node.inputs[0])
        turn = {"turn": self._turns[name]} if name in self._turns else {}
        below, above = lines.RULES[node.op](style, lower, upper, **node.attrs, **turn)
        under, over = below.at(self.centres[source]), above.at(self.centres[source])
        noise = (over - under) / 2
        if self.rounding:
            noise = noise + self.errors[name]
        if (drift := self._operand_drift(source)) is not None:
            noise = noise + below.reach(drift).maximum(above.reach(drift))
        return (under + over) / 2, noise, Relaxation(None, below, above)

    def _planes(self, node: Node, sources: list[str]) -> tuple[Tensor, Tensor, Relaxation]:
        """`_lines`, for a product."""
        left, right = (self.boxes[source] for source in sources)
        lean = leaning(node.op, left, right) if self.method.style == "adaptive" else None
        planes = ProductPlanes(node.op, left, right, lean)
        centres = [self.centres[source] for source in sources]
        drifts = [
            torch.zeros_like(centre) if (drift := self._operand_drift(source)) is None else drift
            for source, centre in zip(sources, centres, strict=True)
        ]
        centre, gap = planes.at(*centres)
        noise = gap + planes.reach(*drifts) + self.errors.get(node.name, 0)
        return centre, noise, Relaxation(None, planes=planes)

    def _tightened(self, node: Node, source: str) -> tuple[Tensor, Tensor]:
        """The bounds of an activation's operand, which also become its box."""
        if source in self._tight:
            box = self.boxes[source] = self._known.get(source, self.boxes[source])
            return box.lower, box.upper
        network, box = self.network, self.boxes[source]
        lower, upper = box.lower, box.upper
        if self.ball.norm != math.inf and source in network.affine:
            epsilon = self.ball.radii(lower).view(-1, *(1,) * (lower.ndim - 1))
            reach = epsilon * self._lengths(source) + self.drift.get(source, 0)
            lower = lower.maximum(self.centres[source] - reach)
            upper = upper.minimum(self.centres[source] + reach)
        elif self._ration and source in network.loose:
            lower, upper = self._rationed(self._ration, source, lower, upper)
        elif self.method.refines and source in network.loose:
            wanted = torch.ones_like(lower, dtype=torch.bool)
            if node.op == "relu":
                wanted = upper > 0 if node.name in self._pooled else (upper > 0) & (lower < 0)
            else:
                self._tight.add(source)
            lower, upper = self._refined(source, wanted, lower, upper)
        else:
            return lower, upper
        # Where the two meet, rounding could make them cross.
        lower, upper = lower.minimum(upper), lower.maximum(upper)
        box = self.boxes[source] = Box.between(lower, upper)
        if source in network.floors:
            box = self.boxes[source] = self._narrowed(source, box)
            return box.lower, box.upper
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

    def steepness(self, name: str) -> Tensor:
        """The dual norm of each neuron's slopes over the input, through the relaxations before it.

        It broadcasts to the value's centre.
        """
        if name in self.network.affine:
            return self._lengths(name)

        def measure(start: str, rows: Rows) -> Tensor:
            reached, slack = substitute(self.network, self.relaxations, start, rows)
            return torch.zeros_like(slack) if reached is None else self._dual_length(reached)

        centre = self.centres[name]
        owner, neuron = torch.ones_like(centre, dtype=torch.bool).flatten(1).nonzero(as_tuple=True)
        return self._by_batch(name, owner, neuron, measure).view_as(centre)

    def _front_scales(self) -> Tensor:
        """How far each element of the front moves when its feature moves by 1."""
        network = self.network
        boxes = {INPUT: Box.around(network.blank, 1.0)}
        for node in network.nodes.values():
            if network.front in boxes:
                break
            operands = network.operands(node, boxes)
            boxes[node.name] = as_box(INPUT_RULES[node.op](*operands, **node.attrs))
        return boxes[network.front].half_width

    def _dual_length(self, rows: Rows) -> Tensor:
        return length(rows.trimmed().reshape(len(rows.weights), -1), dual_exponent(self.ball.norm))

    def _rationed(
        self, ration: Ration, name: str, lower: Tensor, upper: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Most neurons prove stable, and one row with parallel lines shows it at half the cost."""
        if self.method.style == "adaptive":
            wanted = ration.grant(name, lower, upper, rows=1)
            lower, upper = self._refined(name, wanted, lower, upper, screening=True)
            ration.review(lower, upper)
        wanted = ration.grant(name, lower, upper, self.method.rows)
        lower, upper = self._refined(name, wanted, lower, upper)
        ration.review(lower, upper)
        return lower, upper

    def _refined(
        self, name: str, wanted: Tensor, lower: Tensor, upper: Tensor, *, screening: bool = False
    ) -> tuple[Tensor, Tensor]:
        owner, neuron = wanted.reshape(len(wanted), -1).nonzero(as_tuple=True)
        if not len(owner):
            return lower, upper

        def measure(start: str, rows: Rows) -> Tensor:
            relaxations = self._parallel if screening else self.relaxations
            moves = self._moves(relaxations, start, rows)
            if self.method.style == "adaptive" and not screening:
                moves = moves[0], self._moves(relaxations, start, rows.holding(-rows.weights))[0]
            return torch.stack(moves, 1)

        fall, rise = self._by_batch(name, owner, neuron, measure).unbind(1)
        centre = self.centres[name][wanted]
        drift = self.drift[name][wanted] if name in self.drift else 0
        return (
            lower.masked_scatter(wanted, lower[wanted].maximum(centre - fall - drift)),
            upper.masked_scatter(wanted, upper[wanted].minimum(centre + rise + drift)),
        )

    def _moves(
        self, relaxations: Mapping[str, Relaxation], start: str, rows: Rows
    ) -> tuple[Tensor, Tensor]:
        """How far each row can fall from its centre, and, with parallel lines, rise."""
        reached, slack = substitute(self.network, relaxations, start, rows)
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
