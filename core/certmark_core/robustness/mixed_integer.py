"""A ReLU network on one l∞ ball, as a mixed-integer program.

Stable neurons are substituted away. The variables are, in order: each input feature, from −1 to
1 across its interval; and for the unstable neurons their results, their operands (both divided by
the width of the operand's interval), and a binary for whether each is active.

Each row is widened by the bounds' allowance for rounding, since its numbers were found in float64.
"""

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, OptimizeResult
from torch import Tensor

from certmark_core.bounds.linear.backward import batches, unit_rows, walk
from certmark_core.bounds.linear.forward import FLOAT64_SLACK, ForwardPass
from certmark_core.bounds.linear.planes import MARGIN, output_drift, output_rows
from certmark_core.bounds.linear.windowed_rows import Rows
from certmark_core.bounds.regions import magnitude
from certmark_core.graph.graph import INPUT, Node
from certmark_core.solver import Budget, solve
from certmark_core.statistics import Floats

MAX_BINARIES = 5_000
MAX_COEFFICIENTS = 20_000_000
# The solver silently drops coefficients below 1e-9. We drop more, and widen their rows to match.
_NEGLIGIBLE = 1e-8
# A margin must clear this share of its own range: ten times the solver's loosest tolerance.
TOLERANCE = 1e-5


class TooLargeError(Exception):
    """The program would not fit in memory, or could never be solved."""


class MixedIntegerProgram:
    """`forward` is CROWN's pass, for one input, in float64."""

    def __init__(self, forward: ForwardPass) -> None:
        self.forward, network = forward, forward.network
        self.unstable: dict[str, Tensor] = {}
        self.slopes: dict[str, Tensor] = {}
        self.errors: dict[str, Tensor] = {}
        for name, relaxation in forward.relaxations.items():
            assert relaxation.below is not None
            assert relaxation.above is not None
            stable = relaxation.below.slope == relaxation.above.slope
            self.unstable[name] = (~stable).flatten().nonzero()[:, 0]
            self.slopes[name] = relaxation.below.slope * stable
            # A stable neuron's noise is all rounding. An unstable one's operand has its own row.
            assert relaxation.noise is not None
            self.errors[name] = relaxation.noise * stable + forward.errors.get(name, 0)
        self.features = network.size(INPUT)
        self.binaries = sum(len(neurons) for neurons in self.unstable.values())
        if self.binaries > MAX_BINARIES:
            raise TooLargeError
        sources = {name: str(network.nodes[name].inputs[0]) for name in self.unstable}
        boxes = {name: forward.boxes[source] for name, source in sources.items()}
        lower = self._picked({name: box.lower for name, box in boxes.items()}).clamp_max(0)
        upper = self._picked({name: box.upper for name, box in boxes.items()}).clamp_min(0)
        self.width, self.results = upper - lower, self._picked(forward.centres)
        centres = self._picked({name: forward.centres[source] for name, source in sources.items()})
        self.constraints, self.bounds = self._encode(lower / self.width, centres, sources)

    def _picked(self, values: dict[str, Tensor]) -> Tensor:
        parts = [values[name].flatten()[neurons] for name, neurons in self.unstable.items()]
        return torch.cat([self.forward.centres[INPUT].new_zeros(0), *parts])

    def _expressed(self, start: str, rows: Rows, centre: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Rows whose value at the centres is `centre`, as coefficients and a constant.

        The third is how far rounding before the last activation may have moved each.
        """
        count, errors = len(rows.weights), [torch.zeros_like(centre)]
        parts = {name: centre.new_zeros(count, len(each)) for name, each in self.unstable.items()}

        def cross(node: Node, rows: Rows) -> Rows:
            parts[node.name] = rows.dense().weights.reshape(count, -1)[:, self.unstable[node.name]]
            errors.append(rows.holding(rows.weights.abs()).dot(self.errors[node.name]))
            return rows.holding(rows.weights * rows.take(self.slopes[node.name]))

        reached = walk(self.forward.network, start, rows, cross)
        half = self.forward.boxes[INPUT].half_width.flatten()
        direct = reached.dense().weights.flatten(1) if reached else half.new_zeros(count, 1)
        hidden = torch.cat([half.new_zeros(count, 0), *parts.values()], 1)
        errors.append(FLOAT64_SLACK * (centre.abs() + hidden.abs() @ self.results.abs()))
        weights = torch.cat([direct * half, hidden * self.width], 1)
        return weights, centre - hidden @ self.results, torch.stack(errors).sum(0)

    def _drift(self, name: str) -> Tensor:
        """How far rounding since the last activation may have moved each element of a value."""
        own = FLOAT64_SLACK * magnitude(self.forward.boxes[name])
        return (own + self.forward.drift.get(name, 0)).flatten()

    def _encode(
        self, lower: Tensor, centres: Tensor, sources: dict[str, str]
    ) -> tuple[list[LinearConstraint], Bounds]:
        network, count, done = self.forward.network, self.binaries, 0
        blocks, ends = [], []
        for name, neurons in self.unstable.items():
            for part in batches(network, sources[name], len(neurons), self.features + count):
                chosen = neurons[part]
                start, rows = unit_rows(network, sources[name], torch.zeros_like(chosen), chosen)
                here, done = slice(done, done + len(chosen)), done + len(chosen)
                weights, constant, error = self._expressed(start, rows, centres[here])
                block, dropped = _pruned(weights / self.width[here, None])
                blocks.append(block)
                middle = _floats(-constant / self.width[here])
                error += self._drift(sources[name])[chosen]
                slack = dropped + _floats(error / self.width[here])
                ends.append(np.stack([middle - slack, middle + slack]))
                if sum(each.nnz for each in blocks) > MAX_COEFFICIENTS:
                    raise TooLargeError
        # Widening an interval is sound, and keeps its ends from being negligible themselves.
        low, high = np.minimum(_floats(lower), -1e-6), np.maximum(_floats(lower + 1), 1e-6)
        zeros, ones, across = np.zeros(count), np.ones(count), np.ones(self.features)
        bounds = Bounds(np.r_[-across, zeros, low, zeros], np.r_[across, high, high, ones])
        if not count:
            return [], bounds
        one, none = sparse.eye_array(count), sparse.csr_array((count, count))
        inputs = sparse.csr_array((count, self.features))
        # With result h, operand z and binary a: h ≥ z, h ≤ z − low·(1 − a), and h ≤ high·a.
        return [
            LinearConstraint(sparse.hstack([sparse.vstack(blocks), -one, none]), *np.hstack(ends)),
            LinearConstraint(sparse.hstack([inputs, one, -one, none]), 0, np.inf),
            LinearConstraint(sparse.hstack([inputs, one, -one, -one * low]), -np.inf, -low),
            LinearConstraint(sparse.hstack([inputs, one, none, -one * high]), -np.inf, 0),
        ], bounds

    def reach(
        self, label: Tensor, rival: Tensor, level: float, budget: Budget
    ) -> OptimizeResult | None:
        """Find any point whose margin is at most `level` times its range. None if time is up."""
        network, columns = self.forward.network, torch.cat([label, rival])
        C = network.blank.new_tensor([MARGIN])
        rows = output_rows(network, torch.zeros_like(label), C, columns[None])
        centre = rows.dot(self.forward.centres[network.output])
        weights, constant, error = self._expressed(network.output, rows, centre)
        sizes = magnitude(self.forward.boxes[network.output])[0, columns]
        error += output_drift(self.forward, rows) + FLOAT64_SLACK * sizes.sum()
        scale = float(weights.abs().sum() + constant.abs()) or 1.0
        row, dropped = _pruned(weights / scale)
        margin = np.r_[row.toarray()[0], np.zeros(2 * self.binaries)]
        ceiling = level - float(constant - error) / scale + dropped[0]
        # The solver's tolerances are absolute, so a larger row is held more exactly.
        gain = float(len(margin)) ** 0.5
        near = LinearConstraint(margin * gain, ub=ceiling * gain)
        problem = {
            "c": margin * gain,
            "constraints": [*self.constraints, near],
            "integrality": np.arange(len(margin)) >= len(margin) - self.binaries,
            "bounds": self.bounds,
            "options": {"mip_rel_gap": 1e9},
        }
        return solve(problem, budget)

    def point(self, solution: Floats) -> Tensor:
        box = self.forward.boxes[INPUT]
        share = box.centre.new_tensor(solution[: self.features]).view(box.centre.shape)
        return box.centre + share * box.half_width


def _floats(tensor: Tensor) -> Floats:
    return np.asarray(tensor.cpu().numpy(), dtype=np.float64)


def _pruned(weights: Tensor) -> tuple[sparse.csr_array, Floats]:
    """The rows without their negligible coefficients, and the most that those could add."""
    small = weights.abs() < _NEGLIGIBLE
    kept = sparse.csr_array(_floats(weights.masked_fill(small, 0)))
    return kept, 2 * _floats((weights.abs() * small).sum(1))
