"""Branch and bound over numbered problems, as rounds of short shards that spread over workers.

A job keeps a `Search` in its state. It calls `plan` for a round's shards, `run` in each of them,
and `absorb` with their answers. Between rounds no tensor is read: a shard leaves what is open in a
file, a *pile*, and the next round's shards each take every n-th subproblem of some piles.
"""

import math
import time
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal, Protocol

import numpy as np
from pydantic import Field

from certmark_core.jobs.protocol import SHARD_SECONDS, Inputs
from certmark_core.schemas.base import Schema
from certmark_core.schemas.properties import Obstacle
from certmark_core.search import engine
from certmark_core.search.problem import Problem, Standing, Subproblems
from certmark_core.search.reduced import Reduced

# Of all piles and their networks. Past half of it, no further problem is begun.
MAX_KEPT_BYTES = 2**31

_SHARDS, _FIRST_SHARDS, _PILES_PER_SHARD = 32, 4, 8
_SHARD_BYTES = engine.MAX_OPEN_BYTES // 4
# A round's last shards are shorter by steps of this, so that its workers finish nearly together.
_TAPER_SECONDS = 0.5
_LEAST_SECONDS = 0.05
# Tightening a network's bounds cannot be cut into shards, and all of its search gains by it.
_MOST_BEGIN_SECONDS = 6.0


class Problems(Protocol):
    """What a job searches. Each number must give the same problem in every shard."""

    def problem(self, number: int) -> Problem: ...

    def begin(self, number: int, seconds: float) -> tuple[Standing, Reduced | None]: ...


class Pile(Schema):
    """`count` open subproblems in the kept `file`, and their network in the kept `net`."""

    problem: int
    file: str
    count: int
    size: int
    net: str
    net_size: int


class Share(Schema):
    """The subproblems at `at`, `at + step`, … of a pile."""

    pile: Pile
    at: int = 0
    step: int = 1


class SearchShard(Schema):
    """Problems to begin, or else shares to go on with. `place` is its place in its round."""

    place: int
    seconds: float
    begin_seconds: float
    fresh: list[int]
    shares: list[Share]


class Finding(Schema):
    """About only as much of the problem as the shard had. `x` is a kept `.npy` file."""

    problem: int
    status: Literal["holds", "violated", "open", "stuck"]
    pile: Pile | None = None
    x: str | None = None


class SearchAnswer(Schema):
    place: int
    findings: list[Finding]
    searched: int
    seconds: float

    @property
    def has_violation(self) -> bool:
        return any(each.status == "violated" for each in self.findings)


class Search(Schema):
    """Each problem is `fresh`, in `piles`, in a shard that is `out`, `stuck`, `violated` or proved.

    `begun` problems took `begin_seconds`, of the `seconds` that all shards have taken.
    """

    fresh: list[int]
    piles: list[Pile] = Field(default_factory=list)
    out: list[SearchShard] = Field(default_factory=list)
    stuck: list[int] = Field(default_factory=list)
    violated: dict[int, str] = Field(default_factory=dict)
    searched: int = 0
    seconds: float = 0
    begun: int = 0
    begin_seconds: float = 0

    @property
    def unproved(self) -> set[int]:
        piles = (*self.piles, *(share.pile for shard in self.out for share in shard.shares))
        fresh = (*self.fresh, *(number for shard in self.out for number in shard.fresh))
        return {*fresh, *(pile.problem for pile in piles), *self.stuck, *self.violated}

    @property
    def kept_bytes(self) -> int:
        nets = {pile.net: pile.net_size for pile in self.piles}
        return sum(nets.values()) + sum(pile.size for pile in self.piles)

    @property
    def obstacle(self) -> Obstacle:
        """Why a search that `plan` has no shards for left some problem unsettled."""
        if self.stuck:
            return "undecided"
        return "room" if self.kept_bytes > MAX_KEPT_BYTES else "time"


def plan(search: Search, timeout: float) -> Search:
    """With the next round's shards as `out`. It has none if no work, time or room is left."""
    left = timeout - search.seconds
    if (search.begun and left < _LEAST_SECONDS) or search.kept_bytes > MAX_KEPT_BYTES:
        return search
    wanted = min(_SHARDS, math.ceil(left))
    size = math.ceil(len(search.fresh) / _FIRST_SHARDS)
    if search.begun:
        size = math.ceil(SHARD_SECONDS * search.begun / max(search.begin_seconds, 1e-3))
    fresh = search.fresh[: size * wanted] if search.kept_bytes <= MAX_KEPT_BYTES / 2 else []
    work: list[tuple[list[int], list[Share]]] = [
        (fresh[at : at + size], []) for at in range(0, len(fresh), max(size, 1))
    ]
    for shares in _dealt(search.piles, wanted):
        # A pile goes out whole, or not at all.
        if len(work) >= wanted and shares[0].at == 0:
            break
        work.append(([], shares))
    lengths = [min(SHARD_SECONDS, _TAPER_SECONDS * (len(work) - at)) for at in range(len(work))]
    scale = left / max(left, sum(lengths))
    begin_seconds = min(_MOST_BEGIN_SECONDS, left / max(1, len(search.fresh)))
    out = [
        SearchShard(
            place=at, seconds=scale * length, begin_seconds=begin_seconds, fresh=new, shares=shares
        )
        for at, (length, (new, shares)) in enumerate(zip(lengths, work, strict=True))
    ]
    taken = {share.pile.file for shard in out for share in shard.shares}
    piles = [pile for pile in search.piles if pile.file not in taken]
    return search.model_copy(
        update={"fresh": search.fresh[len(fresh) :], "piles": piles, "out": out}
    )


def _dealt(piles: Sequence[Pile], wanted: int) -> Iterator[list[Share]]:
    """About so many lists of equal size: a large pile is shared out, and small ones go together."""
    size = max(1.0, min(sum(pile.size for pile in piles) / wanted, _SHARD_BYTES))
    small: list[Share] = []
    for pile in piles:
        if (step := min(pile.count, round(pile.size / size))) > 1:
            yield from ([Share(pile=pile, at=at, step=step)] for at in range(step))
            continue
        small.append(Share(pile=pile))
        if len(small) == _PILES_PER_SHARD or sum(each.pile.size for each in small) > size / 2:
            yield small
            small = []
    if small:
        yield small


def absorb(search: Search, answers: Sequence[SearchAnswer]) -> tuple[Search, list[str]]:
    """After a round, with the kept files that are no longer needed.

    Whatever a shard was given and did not answer for is not proved.
    """
    by_place = {answer.place: answer for answer in answers}
    fresh, stuck, begun, begin_seconds = [], set(search.stuck), search.begun, search.begin_seconds
    for shard in search.out:
        answer = by_place.get(shard.place)
        answered = {each.problem for each in answer.findings} if answer else set()
        fresh += [number for number in shard.fresh if number not in answered]
        stuck |= {share.pile.problem for share in shard.shares} - answered
        if answer and shard.fresh:
            begun, begin_seconds = begun + len(answered), begin_seconds + answer.seconds
    findings = [each for answer in answers for each in answer.findings]
    violated = {each.problem: each.x for each in findings if each.x} | search.violated
    piles = [*search.piles, *(each.pile for each in findings if each.pile)]
    after = Search(
        fresh=fresh + search.fresh,
        piles=[pile for pile in piles if pile.problem not in violated],
        stuck=sorted(stuck | {each.problem for each in findings if each.status == "stuck"}),
        violated=violated,
        searched=search.searched + sum(answer.searched for answer in answers),
        seconds=search.seconds + sum(answer.seconds for answer in answers),
        begun=begun,
        begin_seconds=begin_seconds,
    )
    before = (*piles, *(share.pile for shard in search.out for share in shard.shares))
    return after, sorted(files_of(before) - files_of(after.piles))


def files_of(piles: Sequence[Pile]) -> set[str]:
    return {key for pile in piles for key in (pile.file, pile.net)}


def run(shard: SearchShard, problems: Problems, inputs: Inputs) -> SearchAnswer:
    """Its problems share its time. Fresh ones that it does not reach come round again."""
    began, searched, findings = time.monotonic(), 0, list[Finding]()
    in_order = sorted(shard.shares, key=_problem_of)
    tasks = [(number, list[Share]()) for number in shard.fresh]
    tasks += [(number, list(shares)) for number, shares in groupby(in_order, _problem_of)]
    end = began + shard.seconds
    net: Reduced | None
    for at, (number, shares) in enumerate(tasks):
        if shares:
            standing, net = _loaded(shares, inputs)
        elif at and time.monotonic() > end:
            break
        else:
            standing, net = problems.begin(number, shard.begin_seconds)
        searched, left = searched + standing.searched, end - time.monotonic()
        if standing.status == "open" and (shares or left > 0):
            assert net is not None
            assert standing.open is not None
            seconds = left / min(len(tasks) - at, _PILES_PER_SHARD)
            standing = engine.resume(problems.problem(number), net, standing.open, seconds)
            searched += standing.searched
        findings.append(_kept(number, standing, net, shares, inputs))
    seconds = time.monotonic() - began
    return SearchAnswer(place=shard.place, findings=findings, searched=searched, seconds=seconds)


def _problem_of(share: Share) -> int:
    return share.pile.problem


def _loaded(shares: Sequence[Share], inputs: Inputs) -> tuple[Standing, Reduced]:
    parts = [
        Subproblems.load(inputs.fetch(share.pile.file), inputs.device)[share.at :: share.step]
        for share in shares
    ]
    net = Reduced.load(inputs.fetch(shares[0].pile.net), inputs.device)
    return Standing("open", Subproblems.joined(parts)), net


def _kept(
    number: int, standing: Standing, net: Reduced | None, shares: Sequence[Share], inputs: Inputs
) -> Finding:
    """A problem has one network, which the shard that begins it stores."""
    path = inputs.folder / str(number)
    if standing.status == "violated":
        assert standing.counterexample is not None
        np.save(path := path.with_suffix(".npy"), standing.counterexample.cpu().numpy())
        return Finding(problem=number, status="violated", x=inputs.keep(path))
    if standing.status != "open":
        return Finding(problem=number, status=standing.status)
    assert net is not None
    assert standing.open is not None
    if shares:
        key, net_size = shares[0].pile.net, shares[0].pile.net_size
    else:
        net.save(net_path := path.with_suffix(".net"))
        net_size, key = net_path.stat().st_size, inputs.keep(net_path, is_final=True)
    # In order of difficulty, so that every n-th one makes a fair share.
    standing.open.dealt(1)[0].save(path)
    pile = Pile(
        problem=number,
        file=inputs.keep(path, is_final=True),
        count=len(standing.open),
        size=standing.open.nbytes,
        net=key,
        net_size=net_size,
    )
    return Finding(problem=number, status="open", pile=pile)
