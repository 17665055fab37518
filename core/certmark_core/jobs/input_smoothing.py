"""`certify_inputs` by smoothing: count each input's votes under noise, from one look to the next.

A row number is a position among the rows that the job takes. Nothing is decided until every open
row has all the draws of a look, so the way that shards are cut changes no count.
"""

import math
import time

import torch
from torch import Tensor

from certmark_core.certificates.formatting import figure
from certmark_core.claims.inputs.figures import input_figures, required_radius
from certmark_core.claims.inputs.smoothed import Votes, record_of, shrinking, smoothing_warnings
from certmark_core.claims.inputs.statement import draft_certificate
from certmark_core.claims.inputs.wording import coverage_warnings
from certmark_core.data.layout import examples
from certmark_core.graph.feeding import require_numbers
from certmark_core.jobs import input_rows
from certmark_core.jobs.drafting import versions
from certmark_core.jobs.input_balls import ball_of
from certmark_core.jobs.pacing import units_per_shard
from certmark_core.jobs.protocol import (
    SHARD_SECONDS,
    SHARDS_PER_ROUND,
    Finished,
    Inputs,
    Outcome,
    Round,
    Span,
    typed_kind,
)
from certmark_core.jobs.second_opinion import SecondOpinion
from certmark_core.robustness.noisy_copies import Copies, confirmed_hits, margins_of
from certmark_core.schemas.base import Notice, Schema
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.inputs import CertifyInputs, InputsResult
from certmark_core.schemas.statement import Basis
from certmark_core.smoothing import sampler

PRECISION = (
    "noise drawn in float64, added to the input and rounded once; network in float32 without TF32"
)

_TIMED_DRAWS = 4
# A shard holds at least this many, or the second opinion would be most of its work.
_LEAST_DRAWS, _MOST_DRAWS = 16, 1 << 18


class RowDraws(Span):
    row: int


class VoteShard(Schema):
    spans: list[RowDraws]
    sampler: int
    basis: Basis


class RowHits(RowDraws):
    hits: int


class ShardVotes(Schema):
    """`seconds` leave out the second opinion, whose cost does not grow with the draws."""

    spans: list[RowHits]
    seconds: float


class VoteState(Schema):
    """The label got `hits` of each row's first `draws`. The `waiting` rows go on to `look`."""

    hits: list[int]
    draws: list[int]
    waiting: list[int]
    look: int
    sampler: int
    notices: list[Notice]
    basis: Basis


def _votes(spec: CertifyInputs, inputs: Inputs) -> Votes:
    dimension = math.prod(inputs.model("model").graph.input_shape)
    return Votes.of(spec, dimension, len(input_rows.taken(spec, inputs)))


def _copies(spec: CertifyInputs, inputs: Inputs, spans: list[RowDraws], seed: int) -> list[Copies]:
    rows = input_rows.taken(spec, inputs)[[span.row for span in spans]]
    shape, std = inputs.model("model").graph.input_shape, _votes(spec, inputs).noise.std
    x, labels = examples(input_rows.matched(inputs), rows, shape, torch.device("cpu"))
    return [
        Copies(one, label, std, seed, span.row, range(span.start, span.stop))
        for one, label, span in zip(x, labels.tolist(), spans, strict=True)
    ]


def _twice(copies: Copies, inputs: Inputs) -> Tensor:
    """Clean inputs to try the runtime on. One that then fails under noise fails the job."""
    return torch.stack([copies.x, copies.x]).to(inputs.device)


def _require_reach(spec: CertifyInputs, votes: Votes) -> None:
    if spec.require and votes.reach <= (radius := required_radius(spec)):
        raise InputError(
            "out_of_reach",
            f"The requirement needs a radius above {radius:g}, and even if every draw hit, these "
            f"settings would prove {figure(votes.reach)}."
            f"{shrinking(spec.norm, votes.noise.dimension)}",
            f"Raise `noise_std` or `samples`, or ask for a smaller radius"
            f"{' or for the `norm` 2' if spec.norm > 2 else ''}.",
        )


def _begin(spec: CertifyInputs, inputs: Inputs) -> tuple[VoteState, int]:
    """Refuse what cannot be certified. Returns the first state, and the first shards' size."""
    require_numbers(inputs.model("model").graph)
    notices, votes = input_rows.require_fitting(spec, inputs), _votes(spec, inputs)
    input_rows.require_in_range(spec, inputs, ball_of(spec, inputs, None))
    _require_reach(spec, votes)
    [timed] = _copies(spec, inputs, [RowDraws(row=0, start=0, stop=_TIMED_DRAWS)], seed=0)
    state = VoteState(
        hits=[0] * votes.count,
        draws=[0] * votes.count,
        waiting=list(range(votes.count)),
        look=votes.looks[0],
        sampler=sampler.VERSION,
        notices=notices,
        basis=SecondOpinion.of(inputs, _twice(timed, inputs)).basis,
    )
    graph = inputs.model("model").graph.to(inputs.device)
    margins_of(graph, timed, inputs.device)  # The first call also loads kernels.
    return state, _TIMED_DRAWS * units_per_shard(lambda: margins_of(graph, timed, inputs.device))


def _merged(finished: Finished[VoteState, ShardVotes]) -> tuple[VoteState, int]:
    """The state with the round's votes, and how many draws fill a shard at the round's pace."""
    state, seconds = finished.state, sum(answer.seconds for answer in finished.answers)
    hits, draws = list(state.hits), list(state.draws)
    for span in (span for answer in finished.answers for span in answer.spans):
        if span.start != draws[span.row]:
            raise RuntimeError("a draw was skipped or counted twice, so nothing is certified")
        hits[span.row], draws[span.row] = hits[span.row] + span.hits, span.stop
    size = SHARD_SECONDS * (sum(draws) - sum(state.draws)) / max(seconds, 1e-3)
    return state.model_copy(update={"hits": hits, "draws": draws}), int(size)


def _shards(state: VoteState, size: int, most_rows: int) -> list[VoteShard]:
    """One round of the draws that the look still lacks. It may end short of them."""
    parts: list[list[RowDraws]] = []
    room = 0
    for row in state.waiting:
        start = state.draws[row]
        while start < state.look and (room or len(parts) < SHARDS_PER_ROUND):
            if not room:
                parts, room = [*parts, []], size
            stop = min(state.look, start + room)
            parts[-1].append(RowDraws(row=row, start=start, stop=stop))
            start, room = stop, (room - (stop - start)) * (len(parts[-1]) < most_rows)
    return [VoteShard(spans=spans, sampler=state.sampler, basis=state.basis) for spans in parts]


def advance(
    spec: CertifyInputs, inputs: Inputs, finished: Finished[VoteState, ShardVotes] | None
) -> Round[VoteState, VoteShard] | Outcome:
    state, size = _begin(spec, inputs) if finished is None else _merged(finished)
    votes, counts = _votes(spec, inputs), (state.hits, state.draws)
    if all(state.draws[row] == state.look for row in state.waiting):
        waiting = votes.still_open(*counts, state.look)
        if not waiting or (
            spec.require
            and votes.is_decided(*counts, waiting, required_radius(spec), spec.require.accuracy)
        ):
            return _outcome(spec, inputs, state, len(waiting))
        look = votes.looks[votes.looks.index(state.look) + 1]
        state = state.model_copy(update={"waiting": waiting, "look": look})
    most_rows = input_rows.most_rows(inputs.model("model").graph.input_shape)
    shards = _shards(state, min(max(size, _LEAST_DRAWS), _MOST_DRAWS), most_rows)
    drawn = sum(state.draws) + sum(s.stop - s.start for shard in shards for s in shard.spans)
    at_most = sum(state.draws) + sum(votes.looks[-1] - state.draws[row] for row in state.waiting)
    return Round(shards, state, drawn / at_most, "drawing noise")


def run(spec: CertifyInputs, shard: VoteShard, inputs: Inputs) -> ShardVotes:
    sampler.require_version(shard.sampler)
    work, device = _copies(spec, inputs, shard.spans, inputs.seed), inputs.device
    opinion = SecondOpinion.of(inputs, _twice(work[0], inputs))
    opinion.require_basis(shard.basis)
    graph, began = inputs.model("model").graph.to(device), time.monotonic()
    found = [margins_of(graph, copies, device) for copies in work]
    seconds = time.monotonic() - began
    hits = confirmed_hits(work, found, opinion.answers, device)
    spans = [RowHits(**dict(span), hits=k) for span, k in zip(shard.spans, hits, strict=True)]
    return ShardVotes(spans=spans, seconds=seconds)


def _outcome(spec: CertifyInputs, inputs: Inputs, state: VoteState, left_open: int) -> Outcome:
    votes, covered = _votes(spec, inputs), input_rows.covered(spec, inputs)
    findings = votes.findings(state.hits, state.draws)
    figures = input_figures(spec, findings, covered)
    result = InputsResult(
        **dict(figures),
        guarantee="probabilistic",
        method=spec.method,
        smoothing=record_of(votes, state.sampler),
        norm=spec.norm,
        epsilon=spec.epsilon,
        input_range=inputs.model_source("model")[1].input_range,
        bounds=(),
        bound_calls=0,
        certified_by_solver=0,
        inputs=findings,
        arithmetic=spec.arithmetic,
        device=inputs.device.type,
        precision=PRECISION,
        coverage=covered,
        seed=inputs.seed,
        matching=input_rows.matched(inputs).matching,
        basis=state.basis,
        warnings=(
            *state.notices,
            *smoothing_warnings(votes, figures, left_open),
            *coverage_warnings(covered),
        ),
    )
    return Outcome(result, draft_certificate(spec, result, versions()))


SMOOTHING = typed_kind(advance, run)
