"""Look for an input that meets a case."""

import torch
from torch import Tensor

from certmark_core.graph.interpreter import logits
from certmark_core.search.problem import Problem

_REPLAYS = 3


def shortfalls(problem: Problem, x: Tensor) -> Tensor:
    """How far each input is from meeting each case, as (N, cases). It meets those at or below 0."""
    rows = logits(problem.graph, x).double() @ problem.C.T - problem.d
    start = rows.new_full((len(x), len(problem.members)), -torch.inf)
    return start.scatter_reduce(1, problem.case.expand_as(rows), rows, "amax")


def replayed(problem: Problem, x: Tensor, nearest: Tensor) -> Tensor | None:
    """A counterexample among `x`, given each input's least shortfall."""
    for at in nearest.argsort()[:_REPLAYS].tolist():
        if nearest[at] <= 0 and (point := problem.replay(x[at])) is not None:
            return point
    return None


def random_points(problem: Problem, count: int, generator: torch.Generator) -> Tensor:
    shares = torch.rand(count, *problem.lower.shape, generator=generator).to(problem.lower.device)
    return problem.lower.float().lerp(problem.upper.float(), shares)


def descend(problem: Problem, x: Tensor, steps: int, cases: Tensor | None = None) -> Tensor | None:
    """Steps along the gradient's signs, ever shorter, each towards its own case or the nearest."""
    lower, upper = problem.lower.float(), problem.upper.float()
    speed = torch.zeros_like(x)
    for step in range(steps + 1):
        with torch.enable_grad():
            found = shortfalls(problem, x := x.clamp(lower, upper).requires_grad_())
            nearest = found.amin(1)
            loss = nearest if cases is None else found.gather(1, cases[:, None])
            total = loss.sum()
        if (point := replayed(problem, x.detach(), nearest.detach())) is not None:
            return point
        if step == steps or not total.requires_grad:
            break
        (slope,) = torch.autograd.grad(total, x, materialize_grads=True)
        speed = speed.lerp(slope.nan_to_num(0), 0.5)
        x = x.detach() - speed.sign() * (upper - lower) * 0.25 * 0.02 ** (step / steps)
    return None
