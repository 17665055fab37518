"""Settle a problem in stretches of a few seconds: `begin` once, and then `resume` what is open.

A stretch depends only on its arguments, so open subproblems can be dealt among workers.
"""

import time
from dataclasses import replace

import torch

from certmark_core.bounds.linear.forward import ForwardPass
from certmark_core.bounds.linear.planes import planes_of
from certmark_core.bounds.regions import Region
from certmark_core.search import attacks
from certmark_core.search.input_splits import InputSplits
from certmark_core.search.neuron_splits import NeuronSplits
from certmark_core.search.problem import Problem, Standing, Subproblems
from certmark_core.search.reduced import Reduced, free_features, points_at, reduce
from certmark_core.search.tightening import tightened
from certmark_core.search.tuning import K

MAX_OPEN_BYTES = 2**28
_FEW_FEATURES = 10
_ATTACK_SHARE = 0.05

def log(*a):
    if K("LOG",0): print(f"  {time.process_time():.2f}",*a,flush=True)

@torch.no_grad()
def begin(problem: Problem, seconds: float, seed: int) -> tuple[Standing, Reduced | None]:
    """Attack, bound and prepare, for at most about `seconds`. An `open` one comes with its network."""
    deadline, generator = time.monotonic() + seconds, torch.Generator().manual_seed(seed)
    region = Region.box(problem.lower[None], problem.upper[None])
    few = len(free_features(problem)) <= _FEW_FEATURES
    log("start")
    x = attacks.random_points(problem, 2048 if few else 2, generator)
    x = x[attacks.shortfalls(problem, x).amin(1).argsort()[:32]]
    if (point := attacks.descend(problem, x, 10)) is not None:
        return Standing("violated", counterexample=point), None
    log("attacked")
    forward = ForwardPass(problem.network, region, "crown", problem.rounding)
    planes = planes_of(forward, problem.C, -problem.d)
    lowest = planes.lowest()[0]
    is_closed = (problem.members & (lowest > 0) & lowest.isfinite()).any(1)
    log("crown", lowest.min().item(), int((~is_closed).sum()))
    if is_closed.all():
        return Standing("holds"), None
    rows = (~is_closed[problem.case]).nonzero()[:, 0]
    left = problem.only(rows)
    net = reduce(problem, rows, forward)
    if net is None:
        return Standing("stuck"), None
    log("reduced", [l.stop - l.start for l in net.layers])
    if not few:
        first = NeuronSplits(left, net).first()
        log("tuned", first.bound.min().item(), int((first.bound <= 0).sum()))
        if (first.bound > 0).all() and not len(NeuronSplits(left, net).step(first).children):
            return Standing("holds"), None
        cases = first.bound.argsort()[:3].repeat(4)
        if (point := attacks.descend(left, attacks.random_points(left, len(cases), generator), 20, cases)) is not None:
            return Standing("violated", counterexample=point), None
        log("attacked")
        net = tightened(net, int(K("T",12)), deadline)
        log("tightened", [l.stop - l.start for l in net.layers])
    first = _splits(left, net).first()
    log("tuned", first.bound.min().item(), int((first.bound <= 0).sum()))
    return Standing("open", first), net


def _splits(problem: Problem, net: Reduced) -> InputSplits | NeuronSplits:
    return (InputSplits if net.inputs.shape[1] <= _FEW_FEATURES else NeuronSplits)(problem, net)


@torch.no_grad()
def resume(problem: Problem, net: Reduced, given: Subproblems, seconds: float) -> Standing:
    """Search for about `seconds`. It `holds` if nothing is left of the `given` subproblems."""
    start, problem = time.monotonic(), problem.only(net.rows)
    splits, stack = _splits(problem, net), [given]
    searched, attacking, is_stuck = 0, 0.0, False
    while stack and (not searched or time.monotonic() < start + seconds):
        batch = _popped(stack, splits.batch_size)
        step, searched = splits.step(batch), searched + len(batch)
        is_stuck |= step.stuck
        if len(step.children):
            stack.append(step.children)
        if K("LOG",0) > 1: log(len(batch), len(step.children), sum(map(len, stack)), step.children.bound.min() if len(step.children) else "")
        if len(step.moves) and (step.stuck or attacking < _ATTACK_SHARE * (time.monotonic() - start)):
            began = time.monotonic()
            if (point := attacks.descend(problem, points_at(problem, step.moves), 10)) is not None:
                return Standing("violated", counterexample=point, searched=searched)
            attacking += time.monotonic() - began
        if is_stuck or sum(each.nbytes for each in stack) > MAX_OPEN_BYTES:
            return Standing("stuck", searched=searched)
    if not stack:
        return Standing("holds", searched=searched)
    return Standing("open", Subproblems.joined(stack), searched=searched)


def _popped(stack: list[Subproblems], size: int) -> Subproblems:
    """The newest first, which keeps the stack small."""
    parts: list[Subproblems] = []
    while stack and size:
        top = stack.pop()
        if len(top) > size:
            stack.append(top[: len(top) - size])
        parts.append(top[-size:])
        size -= len(parts[-1])
    return Subproblems.joined(parts)
