"""Settle one input of a ReLU network in l∞, with a mixed-integer program for each open class."""

import math
from functools import partial

import torch
from torch import Tensor

from certmark_core.bounds.linear.forward import ROUNDING, ForwardPass
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.linear.planes import MARGIN, margin_columns, planes_of
from certmark_core.bounds.regions import Ball, Region
from certmark_core.graph.graph import Graph
from certmark_core.robustness.counterexamples import refutes
from certmark_core.robustness.input_attacks import confined, lost_margin, pgd
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.inputs import Status
from certmark_core.solver import Budget

_POLISHING_STEPS = 20


def require_relu(network: Network) -> None:
    if others := sorted(network.relaxed_operators - {"relu"}):
        raise InputError(
            "unsupported_operator",
            f"`exact` handles ReLU networks, and this model has: {', '.join(others)}.",
            "Leave `exact` out. The bounds and the attacks take this model.",
        )


@torch.no_grad()
def settle(
    graph: Graph, x: Tensor, label: Tensor, ball: Ball, seconds: float
) -> tuple[Status, Tensor | None]:
    """The status of the one float32 input in `x`, and its counterexample if it has one.

    It is certified only if the solver proves, for every class that CROWN leaves open, that the
    margin cannot come within a tolerance of 0. A time-out or any other doubt is `unknown`.
    """
    # SciPy's solver is slow to import, and most jobs never get here.
    from certmark_core.robustness import mixed_integer

    if ball.norm != math.inf:
        raise ValueError("the program describes an l∞ ball")
    budget = Budget(seconds)
    network = Network(graph.to(x.device, torch.float64))
    require_relu(network)
    forward = ForwardPass(network, Region(x.double(), ball), "crown", ROUNDING["real"])
    columns = margin_columns(label, graph.classes)
    planes = planes_of(forward, MARGIN, 0.0, columns)
    floor = planes.lowest()[0]
    if not (floor.isfinite().all() and ball.in_range(x).all()):
        return "unknown", None
    opened = floor.argsort()[: int((floor <= 0).sum())]
    if not len(opened):
        return "certified", None
    rivals = columns[0, opened, 1].split(1)

    def polished(start: Tensor, rival: Tensor) -> Tensor | None:
        loss, start = partial(lost_margin, targets=rival), confined(start, x, ball)
        point = pgd(graph, x, label, ball, steps=_POLISHING_STEPS, start=start, loss=loss)
        return point if refutes(graph, point, x, label, ball) else None

    # The solver is slow to find counterexamples, so first try where each plane is lowest.
    for slope, rival in zip(planes.slope[0, opened], rivals, strict=True):
        if budget.left <= 0:
            return "unknown", None
        lowest = x - (ball.widths(slope[None]) * slope.sign()).view(x.shape)
        if (point := polished(lowest, rival)) is not None:
            return "falsified", point
    try:
        program = mixed_integer.MixedIntegerProgram(forward)
    except mixed_integer.TooLargeError:
        return "unknown", None
    status: Status = "certified"
    for rival in rivals:
        # If the margin comes near 0 at a point that does not replay, ask for a clearer one.
        for level in (mixed_integer.TOLERANCE, -mixed_integer.TOLERANCE):
            if (answer := program.reach(label, rival, level, budget)) is None:
                return "unknown", None
            # SciPy gives status 2 to a model that the solver rejects, too.
            if answer.status != 2 or "infeasible" not in answer.message.lower():
                status = "unknown"
            if answer.x is None:
                break
            if (point := polished(program.point(answer.x), rival)) is not None:
                return "falsified", point
    return status, None
