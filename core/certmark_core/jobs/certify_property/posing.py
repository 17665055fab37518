"""Pose each box of a property to the search, and hold what it finds against the model's runtime."""

from collections.abc import Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from certmark_core.bounds.linear import cost
from certmark_core.bounds.linear.forward import ROUNDING
from certmark_core.bounds.linear.network import Network, require_stored_constants
from certmark_core.data.properties import Box
from certmark_core.graph.graph import Graph
from certmark_core.graph.hits import for_rounded_bounds
from certmark_core.graph.operators import OPERATORS
from certmark_core.jobs.second_opinion import SecondOpinion
from certmark_core.models.model import Model
from certmark_core.models.own_outputs import with_own_outputs
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.search import engine
from certmark_core.search.problem import Problem, Standing
from certmark_core.search.reduced import Reduced

_POINTS = 8
_SATURATING = ("sigmoid", "tanh", "softmax", "log_softmax")
# In float32 these reach their limits, and tie, where in real arithmetic they never do.
_SATURATION = 2.0**-20


class Verifier:
    """One model's own outputs, on one device, for any number of boxes."""

    def __init__(
        self,
        model: Model,
        files: Sequence[NamedFile],
        device: torch.device,
        arithmetic: str = "real",
    ) -> None:
        self.model, self._files = with_own_outputs(model), files
        self._graph, self._device = self.model.graph.to(device), device
        self._network = Network(self._graph.to(device, torch.float64))
        self._rounding = ROUNDING[arithmetic]
        self._lead = _SATURATION * _ends_saturating(self._graph)
        if "crown" not in cost.affordable(self._network, "best"):
            cause = "The search starts from `crown` bounds, and this model is too large for them."
            raise InputError("too_large", cause, "Use a smaller model.")
        if arithmetic == "float32":
            require_stored_constants(self._graph)
            _require_no_logarithm(model.graph)
        is_softmax = model.graph.head in ("softmax", "log_softmax") and not model.info.library
        self._logits = model.graph if is_softmax else None

    @cached_property
    def opinion(self) -> SecondOpinion:
        """Most stretches of a search replay nothing, and need not start the runtime."""
        blank = torch.zeros(2, *self._graph.input_shape, device=self._device)
        return SecondOpinion(self.model, self._files, blank)

    def problem(self, box: Box) -> Problem:
        lower, upper = (self._as_input(torch.from_numpy(end)) for end in box.outer)
        rows = box.rows(self._graph.classes)
        C, d, case = (torch.from_numpy(each).to(self._device) for each in rows)
        replay = partial(self.replay, box)
        if self._logits is not None and _is_one_against_all(C, d, case):
            # A softmax keeps the order of its operands, and their bounds are far tighter.
            graph, lead = for_rounded_bounds(self._logits.to(self._device))
            return Problem(graph, lower, upper, C, d + lead, case, replay, self._rounding)
        d = d + self._lead * C.abs().sum(1)
        problem = Problem(self._graph, lower, upper, C, d, case, replay, self._rounding)
        vars(problem)["network"] = self._network
        return problem

    def begin(self, box: Box, seconds: float, seed: int) -> tuple[Standing, Reduced | None]:
        """As the search's `begin`. No box can go on to be proved without the second opinion."""
        problem = self.problem(box)
        standing, net = engine.begin(problem, seconds, seed)
        if standing.status == "violated":
            return standing, None
        x = _points(problem, seed)
        for point, y in zip(x, self.opinion.outputs(x).tolist(), strict=True):
            if box.is_met(y) and (found := self.replay(box, point)) is not None:
                return Standing("violated", counterexample=found), None
        return standing, net

    def outputs(self, x: Tensor) -> list[float]:
        """What the model's runtime gives for one input, sent by itself."""
        return self.opinion.outputs(x[None].to(self._device))[0].tolist()

    def replay(self, box: Box, x: Tensor) -> Tensor | None:
        """The nearest float32 input inside the exact box, if there is one and it meets a case."""
        lower, upper = (self._as_input(torch.from_numpy(end)) for end in box.inner)
        x = x.detach().float().clamp(lower, upper)
        is_inside = bool(((lower <= x) & (x <= upper)).all())
        return x if is_inside and box.is_met(self.outputs(x)) else None

    def _as_input(self, flat: Tensor) -> Tensor:
        return flat.view(self._graph.input_shape).to(self._device)


def _require_no_logarithm(graph: Graph) -> None:
    """A file may spell it as a softmax and a logarithm, of which the first can underflow to 0."""
    if graph.head == "log_softmax":
        raise InputError(
            "unsupported_operator",
            "The model ends in the logarithm of a softmax, which in float32 can be −∞.",
            "Leave `arithmetic` at `real`, or export the model without that step.",
        )


def _is_one_against_all(C: Tensor, d: Tensor, case: Tensor) -> bool:
    """Whether the cases say just that some other class reaches one and the same class.

    With any rival left out, two classes that both lose could underflow to a tie.
    """
    is_label = C.amin(0) == 1
    is_pair = ((C == -1).sum(1) == 1) & ((C != 0).sum(1) == 2) & (d == 0)
    has_all = ((C == -1).any(0) | is_label).all()
    return bool(len(case.unique()) == len(case) and is_pair.all() and is_label.any() and has_all)


def _ends_saturating(graph: Graph) -> bool:
    ops = (node.op for node in reversed(graph.nodes) if not OPERATORS[node.op].moves)
    return next(ops, None) in _SATURATING


def _points(problem: Problem, seed: int) -> Tensor:
    """The box's centre, some of its corners and some points inside it."""
    generator = torch.Generator().manual_seed(seed)
    shares = torch.rand(_POINTS, *problem.lower.shape, generator=generator, dtype=torch.float64)
    shares[0], shares[1::2] = 0.5, shares[1::2].round()
    return problem.lower.lerp(problem.upper, shares.to(problem.lower.device)).float()
