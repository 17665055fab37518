"""The shards of `certify_inputs`: bound and attack a span of inputs, or search or solve one."""

import time
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from certmark_core.bounds.linear import cost
from certmark_core.bounds.linear.forward import ROUNDING
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.regions import Ball
from certmark_core.data.layout import examples
from certmark_core.graph.graph import Graph
from certmark_core.graph.hits import for_rounded_bounds, margin_of, scores
from certmark_core.graph.interpreter import ShrinkingBatches
from certmark_core.jobs import search_rounds
from certmark_core.jobs.input_balls import ball_of
from certmark_core.jobs.input_branching import OpenInput
from certmark_core.jobs.input_rows import matched, taken
from certmark_core.jobs.protocol import (
    Inputs,
    Span,
)
from certmark_core.jobs.search_rounds import SearchAnswer, SearchShard
from certmark_core.jobs.second_opinion import SecondOpinion
from certmark_core.robustness import counterexamples
from certmark_core.robustness.certify import Prover
from certmark_core.robustness.counterexamples import falsify
from certmark_core.robustness.exact import settle
from certmark_core.robustness.input_attacks import confined
from certmark_core.schemas.base import Schema
from certmark_core.schemas.inputs import (
    CertifyInputs,
    Status,
    full_radius,
)
from certmark_core.schemas.statement import Basis
from certmark_core.smoothing.cross_check import spread

_CORNERS = 16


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
    basis: Basis | None = None


class BranchShard(Schema):
    row: int
    search: SearchShard
    deviations: str | None = None
    basis: Basis | None = None


class BranchAnswer(Schema):
    row: int
    search: SearchAnswer


class Findings(Schema):
    """A radius and a status for each row, the kept `files` of counterexamples, and three totals.

    These count the bounds computed, the inputs that the solver certified, and the inputs that
    count as misclassified only by rounding.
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


def rows_of(spec: CertifyInputs, inputs: Inputs, start: int, stop: int) -> tuple[Tensor, Tensor]:
    shape, rows = inputs.model("model").graph.input_shape, taken(spec, inputs)[start:stop]
    return examples(matched(inputs), rows, shape, inputs.device)


def to_bound(spec: CertifyInputs, graph: Graph) -> tuple[Graph, float]:
    """What to bound, and the lead to clear. In real arithmetic no softmax or sigmoid ties."""
    return for_rounded_bounds(graph) if spec.arithmetic == "float32" else (graph, 0.0)


def _opinion(inputs: Inputs, x: Tensor, basis: Basis | None) -> SecondOpinion:
    """A shard that was planned before an upgrade may have no `basis`."""
    opinion = SecondOpinion.of(inputs, x)
    opinion.require_basis(basis or opinion.basis)
    return opinion


def _confirmed(
    opinion: SecondOpinion, ball: Ball, x: Tensor, points: Tensor, y: Tensor, radii: Tensor
) -> Tensor:
    """Which counterexamples hold in the model's own runtime. None may contradict a proof."""
    if len(x) and (ball.distance(points, x) < radii).any():
        raise RuntimeError("a counterexample lies inside a proved radius, so nothing is certified")
    return opinion.leads(points, y) < 0


def _kept(inputs: Inputs, index: Tensor, points: Tensor, y: Tensor) -> list[str]:
    if not len(index):
        return []
    path = inputs.folder / counterexamples.FILE_NAME
    counterexamples.save_part(path, index, points, y)
    return [inputs.keep(path)]


def kept_one(spec: CertifyInputs, inputs: Inputs, left: SolveShard, point: Tensor) -> list[str]:
    """The file of one counterexample, or none if the model's own runtime does not confirm it."""
    row = left.row
    x, label = (each.cpu() for each in rows_of(spec, inputs, row, row + 1))
    index = torch.from_numpy(taken(spec, inputs)[row : row + 1])
    proved = torch.tensor([left.radius], dtype=torch.float64)
    opinion, ball = _opinion(inputs, x, left.basis), ball_of(spec, inputs, left.deviations)
    is_lost = _confirmed(opinion, ball, x, point, label, proved)
    return _kept(inputs, index, point, label) if is_lost else []


def _ties(opinion: SecondOpinion, graph: Graph, x: Tensor, labels: Tensor, hits: Tensor) -> int:
    """How many rows are no `hits`, although our logits or the runtime favour the label."""
    missed = torch.ones_like(labels, dtype=torch.bool).index_fill(0, hits, False)
    ours = margin_of(scores(graph, x), labels)[missed]
    return int(((ours > 0) | (opinion.leads(x[missed], labels[missed]) > 0)).sum())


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
    x, labels = rows_of(spec, inputs, shard.start, shard.stop)
    opinion, seed = _opinion(inputs, x, shard.basis), (inputs.seed + shard.start) % 2**63
    hits = (opinion.answers(x) == labels).nonzero()[:, 0]
    ties = _ties(opinion, graph, x, labels, hits)
    bounded, lead = to_bound(spec, graph)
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
        lost, points = left[found], points[found]
        is_lost = _confirmed(opinion, ball, x[lost], points, labels[lost], radii[lost])
        lost, points = lost[is_lost], points[is_lost]
        for row in lost.tolist():
            statuses[row] = "falsified"
        index = torch.from_numpy(taken(spec, inputs))[lost.cpu() + shard.start]
        files = _kept(inputs, index, points, labels[lost])
    calls = int(proofs.calls.sum())
    return Findings(radii=radii.tolist(), statuses=statuses, files=files, calls=calls, ties=ties)


def _compare_whole_ball(
    spec: CertifyInputs, inputs: Inputs, x: Tensor, ball: Ball, shard: BranchShard | SolveShard
) -> None:
    again, whole = x.repeat_interleave(_CORNERS, 0), full_radius(spec.epsilon)
    opinion, seed = _opinion(inputs, x, shard.basis), (inputs.seed + shard.row) % 2**63
    _compare_corners(opinion, again, ball, torch.full((_CORNERS,), whole, device=x.device), seed)


def _branch(spec: CertifyInputs, shard: BranchShard, inputs: Inputs) -> BranchAnswer:
    row, graph = shard.row, inputs.model("model").graph.to(inputs.device)
    ball, (x, label) = ball_of(spec, inputs, shard.deviations), rows_of(spec, inputs, row, row + 1)
    bounded, lead = to_bound(spec, graph)
    compare = partial(_compare_whole_ball, spec, inputs, x, ball, shard)
    rounding, seed = ROUNDING[spec.arithmetic], (inputs.seed + row) % 2**63
    asked = OpenInput(graph, bounded, x, label, ball, lead, rounding, seed, compare)
    return BranchAnswer(row=row, search=search_rounds.run(shard.search, asked, inputs))


def _solve(spec: CertifyInputs, shard: SolveShard, inputs: Inputs) -> Findings:
    row, ball = shard.row, ball_of(spec, inputs, shard.deviations)
    x, label = (each.cpu() for each in rows_of(spec, inputs, row, row + 1))
    status, point = settle(inputs.model("model").graph, x, label, ball, spec.exact or 0)
    radius = full_radius(spec.epsilon) if status == "certified" else shard.radius
    if status == "certified":
        _compare_whole_ball(spec, inputs, x, ball, shard)
    files = [] if point is None else kept_one(spec, inputs, shard, point)
    status = "unknown" if status == "falsified" and not files else status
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
