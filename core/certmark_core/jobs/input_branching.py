"""Branch and bound for the inputs of a `certify_inputs` job that bounds and attacks leave open.

Each input is a search of its own, with its own seconds, and several go on in one round.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from pydantic import Field
from torch import Tensor

from certmark_core.bounds.linear.planes import margin_columns
from certmark_core.bounds.regions import Ball
from certmark_core.graph.graph import Graph
from certmark_core.jobs import search_rounds
from certmark_core.jobs.protocol import SHARDS_PER_ROUND
from certmark_core.jobs.search_rounds import MAX_KEPT_BYTES, Search, SearchAnswer
from certmark_core.robustness.counterexamples import refutes
from certmark_core.robustness.input_attacks import confined
from certmark_core.schemas.base import Schema
from certmark_core.schemas.inputs import Status
from certmark_core.search import engine
from certmark_core.search.problem import Problem, Standing
from certmark_core.search.reduced import Reduced


class Branching(Schema):
    """The `searches` that go on, by row. The rows before `next` have been taken up."""

    searches: dict[int, Search] = Field(default_factory=dict)
    next: int = 0
    certified: int = 0


@dataclass(frozen=True)
class Turn:
    """What a round has left: the searches that `ended`, and the kept files that are `spent`."""

    branching: Branching
    ended: dict[int, Search]
    spent: list[str]


def next_turn(
    before: Branching,
    answers: Sequence[tuple[int, SearchAnswer]],
    statuses: Sequence[Status],
    seconds: float,
) -> Turn:
    """Take in each row's answers, plan its next shards, and take up more rows to fill the round."""
    searches, ended, spent = {}, {}, []
    for row, old in before.searches.items():
        search, unused = search_rounds.absorb(old, [each for at, each in answers if at == row])
        spent += unused
        if not search.stuck and (search := search_rounds.plan(search, seconds)).out:
            searches[row] = search
        else:
            ended[row] = search
            spent += sorted(search_rounds.files_of(search.piles))
    shards = sum(len(each.out) for each in searches.values())
    size = sum(share.pile.net_size for s in searches.values() for o in s.out for share in o.shares)
    room = max(0, SHARDS_PER_ROUND // 2 - shards) if size < MAX_KEPT_BYTES else 0
    waiting = [row for row in range(before.next, len(statuses)) if statuses[row] == "unknown"]
    for row in waiting[:room]:
        searches[row] = search_rounds.plan(Search(fresh=[row]), seconds)
    branching = Branching(
        searches=searches,
        next=waiting[room] if room < len(waiting) else len(statuses),
        certified=before.certified + sum(not each.unproved for each in ended.values()),
    )
    return Turn(branching, ended, spent)


@dataclass(frozen=True)
class OpenInput:
    """One input, as a batch of one, and its l∞ ball, as a problem with a case for each rival.

    `bounded` is the part of the `graph` to bound, in which the label must be ahead by over `lead`.
    `compare` holds the graph against the model's runtime, before anything can be proved.
    """

    graph: Graph
    bounded: Graph
    x: Tensor
    label: Tensor
    ball: Ball
    lead: float
    rounding: float
    seed: int
    compare: Callable[[], None]

    @cached_property
    def _problem(self) -> Problem:
        x, far = self.x[0].double(), self.x.new_tensor(torch.inf).double()
        down, up = (side.view_as(x) for side in self.ball.reach(x[None]))
        lower = (x - down).nextafter(-far).where(down > 0, x)
        upper = (x + up).nextafter(far).where(up > 0, x)
        columns, classes = margin_columns(self.label, self.graph.classes)[0], self.graph.classes
        C = x.new_zeros(classes - 1, classes).scatter_(1, columns[:, :1], 1)
        C, d = C.scatter_(1, columns[:, 1:], -1), x.new_full((classes - 1,), self.lead)
        case = torch.arange(classes - 1, device=x.device)
        return Problem(self.bounded, lower, upper, C, d, case, self._replay, self.rounding)

    def _replay(self, point: Tensor) -> Tensor | None:
        point = confined(point[None], self.x, self.ball)
        return point[0] if refutes(self.graph, point, self.x, self.label, self.ball) else None

    def problem(self, number: int) -> Problem:
        return self._problem

    def begin(self, number: int, seconds: float) -> tuple[Standing, Reduced | None]:
        standing, net = engine.begin(self._problem, seconds, self.seed)
        if standing.status in ("holds", "open"):
            self.compare()
        return standing, net
