"""Settle a problem in stretches of a few seconds: `begin` once, and then `resume` what is open.

A stretch depends only on its arguments, so open subproblems can be dealt among workers. A box with
few free features is split along them, and any other at its neurons.
"""

import time
from collections import deque

import torch
from torch import Tensor

from certmark_core.bounds.linear.forward import ForwardPass
from certmark_core.bounds.linear.planes import planes_of
from certmark_core.bounds.regions import Region
from certmark_core.search import attacks
from certmark_core.search.bends import bend_of
from certmark_core.search.input_splits import BoxSplits, InputSplits
from certmark_core.search.neuron_splits import NeuronSplits
from certmark_core.search.problem import Problem, Standing, Subproblems
from certmark_core.search.reduced import Reduced, reduce
from certmark_core.search.tightening import tightened

MAX_OPEN_BYTES = 2**28
FEW_FEATURES = 10

# Up to here the oldest subproblems go first, which spreads the attack over the whole box.
_BREADTH_BYTES = 2**24
_ATTACK_SHARE = 0.05
_SAMPLES, _STARTS, _ATTACK_STEPS = 2048, 32, 10
_RIVALS, _STARTS_PER_RIVAL = 3, 4


@torch.no_grad()
def begin(problem: Problem, seconds: float, seed: int) -> tuple[Standing, Reduced | None]:
    """Attack, bound and prepare, for about `seconds` at most. An `open` one comes with its network.

    The first pass of bounds is always finished, however long it takes.
    """
    deadline, generator = time.monotonic() + seconds, torch.Generator().manual_seed(seed)
    is_few = len(problem.free) <= FEW_FEATURES
    x = attacks.random_points(problem, _samples(problem) if is_few else 2, generator)
    x, _ = attacks.nearest_points(problem, x, _STARTS)
    if (point := attacks.descend(problem, x, _ATTACK_STEPS)) is not None:
        return Standing("violated", counterexample=point), None
    region = Region.box(problem.lower[None], problem.upper[None])
    forward = ForwardPass(problem.network, region, "crown", problem.rounding)
    lowest = planes_of(forward, problem.C, -problem.d).lowest()[0]
    is_closed = (problem.members & (lowest > 0) & lowest.isfinite()).any(1)
    if is_closed.all():
        return Standing("holds"), None
    rows = (~is_closed[problem.case]).nonzero()[:, 0]
    left = problem.only(rows)
    # The reduced network keeps the first lines of such an operator, however small a box becomes.
    needs_boxes = is_few and any(bend_of(n.op, n.attrs) is None for n in left.network.activations)
    net = None if needs_boxes else reduce(problem, rows, forward)
    if net is None and not is_few:
        return Standing("stuck"), None
    net = net or Reduced.blank(rows)
    if not is_few:
        if (standing := _before_tightening(left, net, generator)) is not None:
            return standing, None
        net = tightened(net, deadline)
    return Standing("open", _splits(left, net).first()), net


def _samples(problem: Problem) -> int:
    """Fewer for a large network, of which only a few features move."""
    widest = max(map(problem.network.size, problem.network.shapes))
    return max(2, min(_SAMPLES, 2**22 // widest))


def _before_tightening(
    problem: Problem, net: Reduced, generator: torch.Generator
) -> Standing | None:
    """Tuned slopes, or an attack on the cases that they leave weakest, settle most problems."""
    splits = NeuronSplits(problem, net)
    first = splits.first()
    if (first.bound > 0).all():
        step = splits.step(first)
        if not (step.stuck or len(step.children)):
            return Standing("holds")
    cases = first.bound.argsort()[:_RIVALS].repeat(_STARTS_PER_RIVAL)
    x = attacks.random_points(problem, len(cases), generator)
    point = attacks.descend(problem, x, 2 * _ATTACK_STEPS, cases)
    return None if point is None else Standing("violated", counterexample=point)


def _splits(problem: Problem, net: Reduced) -> BoxSplits | InputSplits | NeuronSplits:
    if net.is_blank:
        return BoxSplits(problem)
    return (InputSplits if len(problem.free) <= FEW_FEATURES else NeuronSplits)(problem, net)


@torch.no_grad()
def resume(problem: Problem, net: Reduced, given: Subproblems, seconds: float) -> Standing:
    """Search for about `seconds`. It `holds` if nothing is left of the `given` subproblems."""
    start, problem = time.monotonic(), problem.only(net.rows)
    splits, waiting = _splits(problem, net), deque([given])
    searched, attacking, size = 0, 0.0, given.nbytes
    while waiting and (not searched or time.monotonic() < start + seconds):
        batch = _taken(waiting, splits.batch_size, is_oldest=size < _BREADTH_BYTES)
        step, searched = splits.step(batch), searched + len(batch)
        size += step.children.nbytes - batch.nbytes
        if len(step.children):
            waiting.append(step.children)
        point: Tensor | None = None
        if len(step.points):
            x, shortfalls = attacks.nearest_points(problem, step.points, _STARTS // 4)
            began = time.monotonic()
            if step.stuck or attacking < _ATTACK_SHARE * (began - start):
                point = attacks.descend(problem, x, _ATTACK_STEPS, stride=step.stride)
            else:
                point = attacks.replayed(problem, x, shortfalls)
            attacking += time.monotonic() - began
        if point is not None:
            return Standing("violated", counterexample=point, searched=searched)
        if step.stuck or size > MAX_OPEN_BYTES:
            return Standing("stuck", searched=searched)
    if not waiting:
        return Standing("holds", searched=searched)
    return Standing("open", Subproblems.joined(list(waiting)), searched=searched)


def _taken(waiting: deque[Subproblems], count: int, *, is_oldest: bool) -> Subproblems:
    """Up to `count` of them, from either end. Taking the newest keeps their number small."""
    parts: list[Subproblems] = []
    while waiting and count:
        some = waiting.popleft() if is_oldest else waiting.pop()
        if len(some) > count:
            (waiting.appendleft if is_oldest else waiting.append)(some[: len(some) - count])
        parts.append(some[-count:])
        count -= len(parts[-1])
    return Subproblems.joined(parts)
