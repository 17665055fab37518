"""The `certify_inputs` job: bound and attack spans of inputs, then search or solve those open.

A row number is a position among the rows that the job takes (see `limit` and `sample`). Only the
counterexamples file numbers rows as the data set does. Smoothing has its rounds in
`input_smoothing.py`.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from certmark_core.bounds.linear import cost
from certmark_core.bounds.linear.forward import METHODS, ROUNDING
from certmark_core.bounds.linear.network import Network, require_stored_constants
from certmark_core.bounds.regions import Ball
from certmark_core.claims.inputs.figures import input_figures, widths_of
from certmark_core.claims.inputs.statement import draft_certificate
from certmark_core.claims.inputs.wording import warnings
from certmark_core.data.layout import examples
from certmark_core.graph.feeding import require_numbers
from certmark_core.graph.graph import Graph
from certmark_core.graph.hits import for_rounded_bounds, margin_of, scores
from certmark_core.graph.interpreter import ShrinkingBatches
from certmark_core.jobs import input_rows, search_rounds
from certmark_core.jobs.drafting import versions
from certmark_core.jobs.input_balls import ball_of, keep_deviations, kept_deviations
from certmark_core.jobs.input_branching import Branching, OpenInput, next_turn
from certmark_core.jobs.input_rows import matched, taken
from certmark_core.jobs.input_smoothing import SMOOTHING
from certmark_core.jobs.protocol import (
    SHARD_SECONDS,
    SHARDS_PER_ROUND,
    Finished,
    Inputs,
    JobKind,
    Outcome,
    Round,
    Span,
    typed_kind,
)
from certmark_core.jobs.search_rounds import SearchAnswer, SearchShard
from certmark_core.jobs.second_opinion import SecondOpinion, saturation_error
from certmark_core.robustness import counterexamples
from certmark_core.robustness.certify import Prover, is_tunable
from certmark_core.robustness.counterexamples import falsify
from certmark_core.robustness.exact import require_relu, settle
from certmark_core.robustness.input_attacks import confined
from certmark_core.schemas.base import Notice, Schema
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.inputs import (
    CertifyInputs,
    InputFinding,
    InputsResult,
    Status,
    full_radius,
)
from certmark_core.schemas.statement import Basis
from certmark_core.smoothing.cross_check import spread

# The first shards are sized by this guess, and later ones by how long those took.
_WORK_PER_SECOND = 2e9
_FIRST_SHARDS = 4
_CORNERS = 16
_SHARE_WITHOUT_RADIUS = 0.25


class BoundShard(Span):
    methods: list[str]
    basis: Basis
    deviations: str | None = None
    looks_below: bool = False


class SolveShard(Schema):
    """One input that the bounds left open, and the radius that they did prove."""

    row: int
    radius: float
    deviations: str | None = None


class BranchShard(Schema):
    row: int
    search: SearchShard
    deviations: str | None = None


class BranchAnswer(Schema):
    row: int
    search: SearchAnswer


class Findings(Schema):
    """A radius and a status for each row, the kept `files` of counterexamples, and three totals.

    These count the bounds computed, the inputs that the solver certified, and the inputs whose
    logits favour their label although the model's outputs tie.
    """

    radii: list[float]
    statuses: list[Status]
    files: list[str]
    calls: int = 0
    solved: int = 0
    ties: int = 0


class ShardFindings(Findings):
    start: int
    seconds: float


class InputsState(Findings):
    """`count` rows are taken. The solver has looked at those before `next`.

    `deviations` is the key of the data's standard deviations, if the job has a `unit`. The job
    starts again with `looks_below` if its first round leaves many inputs without a radius.
    """

    count: int
    methods: list[str]
    notices: list[Notice]
    basis: Basis
    next: int = 0
    deviations: str | None = None
    looks_below: bool = False
    branching: Branching = Branching()


def _rows(spec: CertifyInputs, inputs: Inputs, start: int, stop: int) -> tuple[Tensor, Tensor]:
    shape, rows = inputs.model("model").graph.input_shape, taken(spec, inputs)[start:stop]
    return examples(matched(inputs), rows, shape, inputs.device)


def _bounded(spec: CertifyInputs, graph: Graph) -> tuple[Graph, float]:
    """What to bound, and the lead to clear. In real arithmetic no softmax or sigmoid ties."""
    return for_rounded_bounds(graph) if spec.arithmetic == "float32" else (graph, 0.0)


def _require_crown(network: Network, field: str) -> None:
    if "crown" not in cost.affordable(network, "best"):
        cause = f"`{field}` starts from `crown` bounds, and this model is too large for them."
        raise InputError("too_large", cause, f"Leave `{field}` out.")


def _begin(spec: CertifyInputs, inputs: Inputs) -> tuple[InputsState, int]:
    """Refuse what cannot be certified. Returns the first state, and the first shards' size."""
    graph, dataset = inputs.model("model").graph, matched(inputs)
    require_numbers(graph)
    network = Network(_bounded(spec, graph)[0])
    methods = cost.affordable(network, spec.bounds)
    if spec.exact:
        require_relu(network)
        _require_crown(network, "exact")
    if spec.branch:
        _require_crown(network, "branch")
    if tune_steps := spec.tune_steps * is_tunable(network):
        _require_crown(network, "tune_steps")
    if spec.arithmetic == "float32":
        require_stored_constants(graph)
    notices, count = input_rows.require_fitting(spec, inputs), len(taken(spec, inputs))
    deviations = keep_deviations(inputs, dataset) if spec.unit else None
    input_rows.require_in_range(spec, inputs, ball_of(spec, inputs, deviations))
    tries = (spec.search_steps if spec.search else 1) * (1 + tune_steps)
    work = tries * sum(cost.work(network, name) for name in methods)
    # Any input may be left to the attack, whose step costs about what one pass of intervals does.
    steps = {"none": 0, "fgsm": 1, "pgd": 1 + spec.restarts * spec.attack_steps}[spec.attack]
    work += steps * cost.work(network, "ibp")
    basis = SecondOpinion.of(inputs, _rows(spec, inputs, 0, 2)[0]).basis
    state = InputsState(
        count=count,
        methods=methods,
        notices=notices,
        basis=basis,
        deviations=deviations,
        radii=[],
        statuses=[],
        files=[],
    )
    return state, int(SHARD_SECONDS * _WORK_PER_SECOND / work)


def _merged(state: InputsState, answers: Sequence[ShardFindings]) -> InputsState:
    radii, statuses = list(state.radii), list(state.statuses)
    for answer in answers:
        rows = slice(answer.start, answer.start + len(answer.statuses))
        radii[rows], statuses[rows] = answer.radii, answer.statuses
    parts = (state, *answers)
    findings = Findings(
        radii=radii,
        statuses=statuses,
        files=[file for part in parts for file in part.files],
        calls=sum(part.calls for part in parts),
        solved=sum(part.solved for part in parts),
        ties=sum(part.ties for part in parts),
    )
    return state.model_copy(update=dict(findings))


def _proves_little(spec: CertifyInputs, state: InputsState) -> bool:
    """Whether smaller balls are worth their bounds. A named method gives its own envelope alone."""
    if spec.bounds != "best" or spec.search or state.looks_below:
        return False
    right = [r for r, s in zip(state.radii, state.statuses, strict=True) if s != "misclassified"]
    return right.count(0) > _SHARE_WITHOUT_RADIUS * len(right)


def advance(
    spec: CertifyInputs,
    inputs: Inputs,
    finished: Finished[InputsState, ShardFindings | BranchAnswer] | None,
) -> Round[InputsState, BoundShard | BranchShard | SolveShard] | Outcome:
    answers = finished.answers if finished else ()
    if finished is None:
        state, size = _begin(spec, inputs)
    else:
        found = [answer for answer in answers if isinstance(answer, ShardFindings)]
        state = _merged(finished.state, found)
        seconds = sum(answer.seconds for answer in found)
        rows = sum(len(answer.statuses) for answer in found)
        size = int(SHARD_SECONDS * rows / max(seconds, 1e-3))
        if not finished.state.radii and _proves_little(spec, state):
            # The first round's rows do not depend on timing, so neither does this choice.
            again = {"looks_below": True, "calls": state.calls}
            state, size = finished.state.model_copy(update=again), size // 2
    done, count = len(state.radii), state.count
    share = 1 / (1 + bool(spec.branch) + bool(spec.exact))
    if done < count:
        size = max(1, min(size, input_rows.most_rows(inputs.model("model").graph.input_shape)))
        spans = Span.split(done, count if done else min(count, _FIRST_SHARDS * size), size)
        shared = state.model_dump(include={"methods", "basis", "deviations", "looks_below"})
        shards = [BoundShard(**shared, **dict(span)) for span in spans]
        return Round(shards, state, share * spans[-1].stop / count, "bounding")
    spent: list[str] = []
    if spec.branch:
        searched = [(each.row, each.search) for each in answers if isinstance(each, BranchAnswer)]
        state, spent = _branched(spec, inputs, state, searched)
        if searches := state.branching.searches:
            parts = [
                BranchShard(row=row, search=shard, deviations=state.deviations)
                for row, search in searches.items()
                for shard in search.out
            ]
            return Round(parts, state, share * (1 + min(searches) / count), "branching", spent)
    waiting = [row for row in range(state.next, count) if state.statuses[row] == "unknown"]
    if spec.exact and waiting:
        chosen = [
            SolveShard(row=row, radius=state.radii[row], deviations=state.deviations)
            for row in waiting[:SHARDS_PER_ROUND]
        ]
        reached = chosen[-1].row + 1 if len(chosen) < len(waiting) else count
        state = state.model_copy(update={"next": reached})
        return Round(chosen, state, 1 - share * (1 - reached / count), "solving", spent)
    return _outcome(spec, inputs, state)


def _branched(
    spec: CertifyInputs,
    inputs: Inputs,
    state: InputsState,
    answers: Sequence[tuple[int, SearchAnswer]],
) -> tuple[InputsState, list[str]]:
    """With what the searches that ended have shown, and the kept files that they leave behind."""
    turn = next_turn(state.branching, answers, state.statuses, spec.branch or 0)
    radii, statuses, files = list(state.radii), list(state.statuses), list(state.files)
    for row, search in turn.ended.items():
        if not search.unproved:
            radii[row], statuses[row] = full_radius(spec.epsilon), "certified"
        elif key := search.violated.get(row):
            point = torch.from_numpy(np.load(inputs.fetch(key)))[None]
            files += _kept_one(spec, inputs, state.deviations, row, point, radii[row])
            statuses[row] = "falsified"
    changed = {"radii": radii, "statuses": statuses, "files": files, "branching": turn.branching}
    return state.model_copy(update=changed), turn.spent


def _kept(
    inputs: Inputs, ball: Ball, index: Tensor, x: Tensor, points: Tensor, y: Tensor, radii: Tensor
) -> list[str]:
    """Store counterexamples, after checking that none of them contradicts a proved radius."""
    if not len(index):
        return []
    if (ball.distance(points, x) < radii).any():
        raise RuntimeError("a counterexample lies inside a proved radius, so nothing is certified")
    path = inputs.folder / counterexamples.FILE_NAME
    counterexamples.save_part(path, index, points, y)
    return [inputs.keep(path)]


def _kept_one(
    spec: CertifyInputs,
    inputs: Inputs,
    deviations: str | None,
    row: int,
    point: Tensor,
    radius: float,
) -> list[str]:
    x, label = (each.cpu() for each in _rows(spec, inputs, row, row + 1))
    index = torch.from_numpy(taken(spec, inputs)[row : row + 1])
    proved = torch.tensor([radius], dtype=torch.float64)
    return _kept(inputs, ball_of(spec, inputs, deviations), index, x, point, label, proved)


def _right(opinion: SecondOpinion, shard: BoundShard, x: Tensor, labels: Tensor) -> Tensor:
    """The rows that get their label both here and in the model's own runtime."""
    opinion.require_basis(shard.basis)
    return (opinion.answers(x) == labels).nonzero()[:, 0]


def _compare_corners(
    opinion: SecondOpinion, x: Tensor, ball: Ball, radii: Tensor, seed: int
) -> None:
    """A proof covers a whole ball, so our reading must hold away from the data too."""
    few = spread(len(x), _CORNERS)
    x, ball = x[few], replace(ball, epsilon=radii[few])
    signs = torch.randn(x.shape, generator=torch.Generator().manual_seed(seed)).sign().to(x)
    corners = x + (signs.reshape(len(x), -1) * ball.widths(x)).view(x.shape)
    opinion.answers(confined(corners, x, ball))


def _bound(spec: CertifyInputs, shard: BoundShard, inputs: Inputs) -> Findings:
    graph = inputs.model("model").graph.to(inputs.device)
    ball = ball_of(spec, inputs, shard.deviations)
    x, labels = _rows(spec, inputs, shard.start, shard.stop)
    opinion, seed = SecondOpinion.of(inputs, x), (inputs.seed + shard.start) % 2**63
    hits = _right(opinion, shard, x, labels)
    ties = int((margin_of(scores(graph, x), labels) > 0).sum()) - len(hits)
    bounded, lead = _bounded(spec, graph)
    network = Network(bounded.to(inputs.device, torch.float64))
    rounding = ROUNDING[spec.arithmetic]
    prover = Prover(network, x[hits].double(), labels[hits], ball, rounding, spec.tune_steps, lead)
    methods = shard.methods
    proofs = (
        prover.search(methods, spec.search_steps) if spec.search else prover.at_epsilon(methods)
    )
    if shard.looks_below:
        prover.look_below(proofs, methods)
    radii = proofs.radius.new_zeros(len(x)).index_copy(0, hits, proofs.radius)
    statuses: list[Status] = ["misclassified"] * len(x)
    for row, certified in zip(hits.tolist(), proofs.certified.tolist(), strict=True):
        statuses[row] = "certified" if certified else "unknown"
    if (proved := radii > 0).any():
        _compare_corners(opinion, x[proved], ball, radii[proved], seed)
    files = []
    left = hits[~proofs.certified]
    if spec.attack != "none" and len(left):
        generator = torch.Generator().manual_seed(seed)
        restarts, steps = spec.restarts * (spec.attack == "pgd"), spec.attack_steps
        attempts = ShrinkingBatches(cost.batch_size(network)).map(
            len(left),
            lambda part: falsify(
                graph,
                x[left[part]],
                labels[left[part]],
                ball,
                restarts=restarts,
                steps=steps,
                generator=generator,
            ),
        )
        found, points = (torch.cat(each) for each in zip(*attempts, strict=True))
        lost = left[found]
        for row in lost.tolist():
            statuses[row] = "falsified"
        index = torch.from_numpy(taken(spec, inputs))[lost.cpu() + shard.start]
        files = _kept(inputs, ball, index, x[lost], points[found], labels[lost], radii[lost])
    calls = int(proofs.calls.sum())
    return Findings(radii=radii.tolist(), statuses=statuses, files=files, calls=calls, ties=ties)


def _compare_whole_ball(
    spec: CertifyInputs, inputs: Inputs, x: Tensor, ball: Ball, row: int
) -> None:
    again, whole = x.repeat_interleave(_CORNERS, 0), full_radius(spec.epsilon)
    opinion, seed = SecondOpinion.of(inputs, x), (inputs.seed + row) % 2**63
    _compare_corners(opinion, again, ball, torch.full((_CORNERS,), whole, device=x.device), seed)


def _branch(spec: CertifyInputs, shard: BranchShard, inputs: Inputs) -> BranchAnswer:
    row, graph = shard.row, inputs.model("model").graph.to(inputs.device)
    ball, (x, label) = ball_of(spec, inputs, shard.deviations), _rows(spec, inputs, row, row + 1)
    bounded, lead = _bounded(spec, graph)
    compare = partial(_compare_whole_ball, spec, inputs, x, ball, row)
    rounding, seed = ROUNDING[spec.arithmetic], (inputs.seed + row) % 2**63
    asked = OpenInput(graph, bounded, x, label, ball, lead, rounding, seed, compare)
    return BranchAnswer(row=row, search=search_rounds.run(shard.search, asked, inputs))


def _solve(spec: CertifyInputs, shard: SolveShard, inputs: Inputs) -> Findings:
    row, ball = shard.row, ball_of(spec, inputs, shard.deviations)
    x, label = (each.cpu() for each in _rows(spec, inputs, row, row + 1))
    status, point = settle(inputs.model("model").graph, x, label, ball, spec.exact or 0)
    radius = full_radius(spec.epsilon) if status == "certified" else shard.radius
    if status == "certified":
        _compare_whole_ball(spec, inputs, x, ball, row)
    files = [] if point is None else _kept_one(spec, inputs, shard.deviations, row, point, radius)
    solved = int(status == "certified")
    return Findings(radii=[radius], statuses=[status], files=files, solved=solved)


def run(
    spec: CertifyInputs, shard: BoundShard | BranchShard | SolveShard, inputs: Inputs
) -> ShardFindings | BranchAnswer:
    if isinstance(shard, BranchShard):
        return _branch(spec, shard, inputs)
    began = time.monotonic()
    if isinstance(shard, BoundShard):
        start, found = shard.start, _bound(spec, shard, inputs)
    else:
        start, found = shard.row, _solve(spec, shard, inputs)
    return ShardFindings(**dict(found), start=start, seconds=time.monotonic() - began)


def _outcome(spec: CertifyInputs, inputs: Inputs, state: InputsState) -> Outcome:
    findings = tuple(
        InputFinding(radius=radius, status=status)
        for radius, status in zip(state.radii, state.statuses, strict=True)
    )
    data, deviations = matched(inputs), kept_deviations(inputs, state.deviations)
    covered = input_rows.covered(spec, inputs)
    figures = input_figures(spec, findings, covered)
    if state.ties and not figures.clean_accuracy and inputs.model("model").graph.head != "none":
        raise saturation_error()
    skipped = [name for name in METHODS if name not in state.methods]
    result = InputsResult(
        **dict(figures),
        guarantee="deterministic",
        norm=spec.norm,
        epsilon=spec.epsilon,
        unit=spec.unit,
        deviations=deviations,
        widths=widths_of(spec, deviations),
        input_range=inputs.model_source("model")[1].input_range,
        bounds=state.methods,
        bound_calls=state.calls,
        certified_by_solver=state.solved,
        certified_by_branching=state.branching.certified if spec.branch else None,
        inputs=findings,
        arithmetic=spec.arithmetic,
        device=inputs.device.type,
        precision="float64",
        coverage=covered,
        seed=inputs.seed if spec.sample else None,
        matching=data.matching,
        basis=state.basis,
        warnings=(*state.notices, *warnings(spec, figures, skipped, covered, state.ties)),
    )
    draft = draft_certificate(spec, result, versions())
    if not state.files:
        return Outcome(result, draft)
    path = counterexamples.join_parts([inputs.fetch(key) for key in state.files], inputs.folder)
    return Outcome(result, draft, outputs=[NamedFile(path.name, path)])


_BY_METHOD = {None: typed_kind(advance, run), "smoothing": SMOOTHING}

KIND = JobKind[CertifyInputs](
    lambda spec, inputs, finished: _BY_METHOD[spec.method].advance(spec, inputs, finished),
    lambda spec, shard, inputs: _BY_METHOD[spec.method].run(spec, shard, inputs),
)
