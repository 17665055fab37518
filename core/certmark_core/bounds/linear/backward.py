"""Back-substitution: carry rows from any value to the input, through relaxed activations."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from certmark_core.bounds.linear import transposes
from certmark_core.bounds.linear.lines import Line
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.linear.products import ProductPlanes
from certmark_core.bounds.linear.windowed_rows import Origin, Rows, Shape, Window
from certmark_core.graph.graph import INPUT, Node

# From rows over an activation's result to rows over its operand, or None if nothing is left.
# A product gives rows over each of its two operands.
Crossing = Callable[[Node, Rows], Rows | tuple[Rows, Rows] | None]

# Elements in the widest value of one batch of rows. On a CPU, it should fit the cache.
_CPU_ELEMENTS, _GPU_ELEMENTS = 1 << 19, 1 << 25


@dataclass(frozen=True)
class Relaxation:
    """An activation, in distances Δ from the centres of its operand z and its result h:

    below.slope · Δz − noise ≤ Δh ≤ above.slope · Δz + noise. Flat lines are None.

    A product has `planes` in place of lines. Wherever `sloped` is false, every slope counts as 0.
    """

    noise: Tensor | None
    below: Line | None = None
    above: Line | None = None
    planes: ProductPlanes | None = None
    sloped: Tensor | None = None


def walk(
    network: Network,
    start: str,
    rows: Rows,
    cross: Crossing,
    watch: Callable[[Node, Rows], None] | None = None,
    end: str = INPUT,
) -> Rows | None:
    """`rows` over the value `start`, as rows over the input. None if no path gets there.

    They stop short at `end`, which must lie on every path.
    """
    waiting = {start: rows}
    for name, node in reversed(network.nodes.items()):
        if name == end:
            break
        if name not in waiting:
            continue
        here = waiting.pop(name)
        if watch:
            watch(node, here)
        edges = network.edges[name]
        if name in network.relaxed:
            crossed = cross(node, here) or ()
            moved = [crossed] if isinstance(crossed, Rows) else list(crossed)
        else:
            moved = [transposes.RULES[node.op](here, edge) for _, edge in edges]
        for (source, _), part in zip(edges, moved, strict=False):
            waiting[source] = waiting[source].plus(part) if source in waiting else part
    return waiting.get(end)


def _scattered(network: Network, node: Node, rows: Rows, parts: list[tuple[Tensor, Line]]) -> Rows:
    """Hand each pooled element's weight to the element that its line reads."""
    shape = network.shapes[str(node.inputs[0])]
    total = rows.weights.new_zeros(len(rows.weights), shape[0], shape[1] * shape[2])
    for weights, line in parts:
        assert line.source is not None
        source = rows.take(line.source).expand_as(weights).flatten(2)
        total = total.scatter_add(2, source, (weights * rows.take(line.slope)).flatten(2))
    return Rows(total.view(-1, *shape), shape, rows.origin)


def _spread(rows: Rows, shape: Shape) -> Rows:
    """Hand the weight of each sum to all of its terms."""
    return Rows(rows.dense().weights.expand(-1, *shape), shape, rows.origin)


def substitute(
    network: Network,
    relaxations: Mapping[str, Relaxation],
    start: str,
    rows: Rows,
    watch: Callable[[Node, Rows], None] | None = None,
) -> tuple[Rows | None, Tensor]:
    """Rows a over the input and a slack s (R,), with rows · Δstart ≥ a · Δinput − s.

    Where all lines are parallel, rows · Δstart ≤ a · Δinput + s as well.
    """
    slacks = [rows.weights.new_zeros(len(rows.weights))]

    def cross(node: Node, rows: Rows) -> Rows | tuple[Rows, Rows] | None:
        relaxation = relaxations[node.name]
        below, above = relaxation.below, relaxation.above
        if relaxation.noise is not None:
            slacks.append(rows.holding(rows.weights.abs()).dot(relaxation.noise))
        if relaxation.sloped is not None:
            rows = rows.times(relaxation.sloped)
        if relaxation.planes is not None:
            return relaxation.planes.transposed(rows)
        if below is None or above is None:
            return None
        if below.source is not None:
            rows = rows.dense()
            parts = [(rows.weights.clamp_min(0), below), (rows.weights.clamp_max(0), above)]
            return _scattered(network, node, rows, parts)
        if below.dim is not None:
            rows = _spread(rows, below.slope.shape[1:])
        if below.slope is above.slope:
            return rows.times(below.slope)
        rising = rows.weights.relu()
        falling = (rows.weights - rising) * rows.take(above.slope)
        return rows.holding(falling.addcmul(rising, rows.take(below.slope)))

    reached = walk(network, start, rows, cross, watch)
    return reached, torch.stack(slacks).sum(0)


def unit_rows(network: Network, name: str, owner: Tensor, neuron: Tensor) -> tuple[str, Rows]:
    """Rows that each pick one `neuron` of the flattened value `name`, and the value they are over.

    For a neuron of a plain layer, that is its own weights over the layer's operand.
    """
    shape, node = network.shapes[name], network.nodes.get(name)
    if node and node.op == "linear" and len(shape) == 1:
        [(source, edge)] = network.edges[name]
        return source, Rows(edge.fixed(1)[neuron], edge.shape, Origin(owner))
    if len(shape) != 3:
        units = network.blank.new_zeros(len(neuron), network.size(name))
        return name, Rows(
            units.scatter_(1, neuron[:, None], 1).view(-1, *shape), shape, Origin(owner)
        )
    channel, place = neuron // (shape[1] * shape[2]), neuron % (shape[1] * shape[2])
    origin = Origin(owner, (place // shape[2], place % shape[2]))
    if node and node.op == "convolution" and {node.attrs["groups"], *node.attrs["dilation"]} == {1}:
        [(source, edge)] = network.edges[name]
        kernels = edge.fixed(1).permute(0, 2, 3, 1).contiguous().index_select(0, channel)
        window = transposes.grown(Window(), edge)
        return source, Rows(kernels.permute(0, 3, 1, 2), edge.shape, origin, window)
    units = network.blank.new_zeros(len(neuron), shape[0]).scatter_(1, channel[:, None], 1)
    return name, Rows(units[:, :, None, None], shape, origin, Window())


@torch.no_grad()
def row_cost(network: Network, name: str, end: str = INPUT) -> tuple[int, int]:
    """For one neuron of `name`: the most elements its row holds, and the multiplications."""
    if (name, end) not in network.row_costs:
        sizes, work = [1], [0]

        def watch(node: Node, rows: Rows) -> None:
            sizes.append(rows.weights.numel())
            terms = 1
            if node.op in ("linear", "convolution"):
                terms = math.prod(network.fixed[str(node.inputs[1])].shape[1:])
            elif node.op == "matmul":
                terms = sum(edge.fixed(0).shape[-1] for _, edge in network.edges[node.name])
            work.append(sizes[-1] * terms)

        def cross(node: Node, rows: Rows) -> Rows | tuple[Rows, Rows]:
            shapes = [edge.shape for _, edge in network.edges[node.name]]
            if node.op in ("max_pool2d", "matmul") or set(shapes) != {rows.shape}:
                moved = [Rows(rows.weights.new_zeros(1, *s), s, rows.origin) for s in shapes]
            else:
                moved = [rows] * len(shapes)
            return (moved[0], moved[1]) if moved[1:] else moved[0]

        first = torch.zeros(1, dtype=torch.int64, device=network.blank.device)
        last = walk(network, *unit_rows(network, name, first, first), cross, watch, end)
        sizes.append(last.weights.numel() if last else 1)
        network.row_costs[name, end] = max(sizes), sum(work) + sizes[-1]
    return network.row_costs[name, end]


def rows_budget(like: Tensor) -> int:
    """How many elements a batch of rows may hold on the device of `like`."""
    return _CPU_ELEMENTS if like.is_cpu else _GPU_ELEMENTS


def batches(
    network: Network, name: str, count: int, width: int = 1, end: str = INPUT
) -> Iterator[slice]:
    """Split `count` rows of `name`, each at least `width` long, so that memory stays bounded."""
    size = max(1, rows_budget(network.blank) // max(width, row_cost(network, name, end)[0]))
    return (slice(at, at + size) for at in range(0, count, size))
