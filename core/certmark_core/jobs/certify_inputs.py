"""The `certify_inputs` job: bound and attack spans of inputs, then search or solve those open.

A row number is a position among the rows that the job takes (see `limit` and `sample`). Only the
counterexamples file numbers rows as the data set does. The shards are in `input_shards.py`,
and smoothing has its rounds in `input_smoothing.py`.
"""

from collections.abc import Sequence

import numpy as np
import torch

from certmark_core.bounds.linear import cost
from certmark_core.bounds.linear.forward import METHODS
from certmark_core.bounds.linear.network import Network, require_stored_constants
from certmark_core.claims.inputs.figures import input_figures, widths_of
from certmark_core.claims.inputs.statement import draft_certificate
from certmark_core.claims.inputs.wording import warnings
from certmark_core.graph.feeding import require_numbers
from certmark_core.jobs import input_rows
from certmark_core.jobs.drafting import versions
from certmark_core.jobs.input_balls import ball_of, keep_deviations, kept_deviations
from certmark_core.jobs.input_branching import Branching, next_turn
from certmark_core.jobs.input_rows import matched, taken
from certmark_core.jobs.input_shards import (
    BoundShard,
    BranchAnswer,
    BranchShard,
    Findings,
    ShardFindings,
    SolveShard,
    kept_one,
    rows_of,
    run,
    to_bound,
)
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
from certmark_core.jobs.search_rounds import SearchAnswer
from certmark_core.jobs.second_opinion import SecondOpinion, saturation_error
from certmark_core.robustness import counterexamples
from certmark_core.robustness.certify import is_tunable
from certmark_core.robustness.exact import require_relu
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.inputs import (
    CertifyInputs,
    InputFinding,
    InputsResult,
    full_radius,
)
from certmark_core.schemas.statement import Basis

# The first shards are sized by this guess, and later ones by how long those took.
_WORK_PER_SECOND = 2e9
_FIRST_SHARDS = 4
_SHARE_WITHOUT_RADIUS = 0.25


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


def _require_crown(network: Network, field: str) -> None:
    if "crown" not in cost.affordable(network, "best"):
        cause = f"`{field}` starts from `crown` bounds, and this model is too large for them."
        raise InputError("too_large", cause, f"Leave `{field}` out.")


def _begin(spec: CertifyInputs, inputs: Inputs) -> tuple[InputsState, int]:
    """Refuse what cannot be certified. Returns the first state, and the first shards' size."""
    graph, dataset = inputs.model("model").graph, matched(inputs)
    require_numbers(graph)
    network = Network(to_bound(spec, graph)[0])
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
    basis = SecondOpinion.of(inputs, rows_of(spec, inputs, 0, 2)[0]).basis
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
                BranchShard(row=row, search=shard, deviations=state.deviations, basis=state.basis)
                for row, search in searches.items()
                for shard in search.out
            ]
            return Round(parts, state, share * (1 + min(searches) / count), "branching", spent)
    waiting = [row for row in range(state.next, count) if state.statuses[row] == "unknown"]
    if spec.exact and waiting:
        chosen = [_left_open(state, row) for row in waiting[:SHARDS_PER_ROUND]]
        reached = chosen[-1].row + 1 if len(chosen) < len(waiting) else count
        state = state.model_copy(update={"next": reached})
        return Round(chosen, state, 1 - share * (1 - reached / count), "solving", spent)
    return _outcome(spec, inputs, state)


def _left_open(state: InputsState, row: int) -> SolveShard:
    return SolveShard(
        row=row, radius=state.radii[row], deviations=state.deviations, basis=state.basis
    )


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
            if kept := kept_one(spec, inputs, _left_open(state, row), point):
                files, statuses[row] = files + kept, "falsified"
    changed = {"radii": radii, "statuses": statuses, "files": files, "branching": turn.branching}
    return state.model_copy(update=changed), turn.spent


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
