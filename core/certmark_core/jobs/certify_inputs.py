"""The `certify_inputs` job: bounds and attacks on ranges of inputs, then the solver on each left.

A round's state holds the `radii` and `statuses` so far, the kept `files` of counterexamples, the
bound `calls`, how many inputs the solver has `solved`, and the row that it is to look at `next`.
"""

import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from certmark_core.bounds.linear import cost
from certmark_core.bounds.linear.ball import Ball, length
from certmark_core.bounds.linear.network import Network, require_stored_constants
from certmark_core.bounds.linear.planes import METHODS
from certmark_core.certificates.inputs import draft_certificate
from certmark_core.data.layout import examples, require_fit
from certmark_core.graph.graph import Graph
from certmark_core.graph.halving import Halving
from certmark_core.jobs.protocol import (
    SHARD_SECONDS,
    SHARDS_PER_ROUND,
    Finished,
    Inputs,
    JobKind,
    Json,
    Outcome,
    Round,
    split_range,
)
from certmark_core.jobs.versions import versions
from certmark_core.robustness import counterexamples
from certmark_core.robustness.certify import ROUNDING, Prover
from certmark_core.robustness.exact import require_relu, settle
from certmark_core.robustness.falsify import falsify
from certmark_core.robustness.tuning import is_tunable
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.inputs import (
    MAX_INPUTS,
    CertifyInputs,
    InputFigures,
    InputFinding,
    InputsResult,
)
from certmark_core.smoothing.margins import margins
from certmark_core.statistics.input_figures import input_figures

# The first shards are sized by this guess, and later ones by how long those took.
_WORK_PER_SECOND = 2e9
_FIRST_SHARDS = 4
_SHARD_ELEMENTS = 1 << 22


def _ball(spec: CertifyInputs, inputs: Inputs) -> Ball:
    return Ball.within(inputs.model_source("model")[1].input_range, spec.norm, spec.epsilon)


def _rows(inputs: Inputs, start: int, stop: int) -> tuple[Tensor, Tensor]:
    shape = inputs.model("model").graph.input_shape
    return examples(inputs.dataset("dataset"), slice(start, stop), shape, inputs.device)


def _most_rows(graph: Graph) -> int:
    return max(1, _SHARD_ELEMENTS // torch.Size(graph.input_shape).numel())


def _require_in_range(spec: CertifyInputs, inputs: Inputs, count: int) -> None:
    ball, size = _ball(spec, inputs), _most_rows(inputs.model("model").graph)
    for start in range(0, count, size):
        x = _rows(inputs, start, min(start + size, count))[0].flatten(1)
        down, up = ball.room(x.double())
        if len(outside := (~((down >= 0) & (up >= 0))).nonzero()):
            row, feature = outside[0].tolist()
            low, high = (end[feature % len(end)] for end in (ball.low, ball.high))
            raise InputError(
                "outside_input_range",
                f"Row {start + row} of the data (counting from 0) holds {x[row, feature]:.9g} at "
                f"feature {feature}, outside the model's input range, {low:g} to {high:g}.",
                "Upload the data before normalisation, or upload the model with an `input_range` "
                "that holds it, or `none`.",
            )


def _require_crown(network: Network, field: str) -> None:
    if "crown" not in cost.affordable(network, "best"):
        cause = f"`{field}` starts from `crown` bounds, and this model is too large for them."
        raise InputError("too_large", cause, f"Leave `{field}` out.")


def _begin(spec: CertifyInputs, inputs: Inputs) -> tuple[Json, int]:
    """Refuse what cannot be certified. Returns the first state, and the first shards' size."""
    graph, dataset = inputs.model("model").graph, inputs.dataset("dataset")
    network = Network(graph)
    methods = cost.affordable(network, spec.bounds)
    if spec.exact:
        require_relu(network)
        _require_crown(network, "exact")
    if tune_steps := spec.tune_steps * is_tunable(network):
        _require_crown(network, "tune_steps")
    if spec.arithmetic == "float32":
        require_stored_constants(graph)
    notices = [
        *inputs.model("model").info.warnings,
        *require_fit(dataset, graph.input_shape, graph.classes),
    ]
    count = min(len(dataset), spec.limit or len(dataset))
    if count > MAX_INPUTS:
        cause = f"The data set has {count:,} inputs, and one job takes {MAX_INPUTS:,}."
        raise InputError("too_large", cause, "Set `limit`, or split the data set.")
    _require_in_range(spec, inputs, count)
    tries = (spec.search_steps if spec.search else 1) * (1 + tune_steps)
    work = tries * sum(cost.work(network, name) for name in methods)
    state = {"count": count, "methods": methods, "notices": [n.model_dump() for n in notices]}
    state |= {"radii": [], "statuses": [], "files": [], "calls": 0, "solved": 0, "next": 0}
    return state, int(SHARD_SECONDS * _WORK_PER_SECOND / work)


def _absorbed(finished: Finished) -> Json:
    state = {**finished.state}
    radii, statuses, files = (list(state[key]) for key in ("radii", "statuses", "files"))
    for answer in finished.answers:
        rows = slice(answer["start"], answer["start"] + len(answer["statuses"]))
        radii[rows], statuses[rows] = answer["radii"], answer["statuses"]
        files += answer["files"]
        state["calls"] += answer.get("calls", 0)
        state["solved"] += answer.get("solved", 0)
    return state | {"radii": radii, "statuses": statuses, "files": files}


def advance(spec: CertifyInputs, inputs: Inputs, finished: Finished | None) -> Round | Outcome:
    if finished is None:
        state, size = _begin(spec, inputs)
    else:
        state = _absorbed(finished)
        seconds = sum(answer["seconds"] for answer in finished.answers)
        rows = sum(len(answer["statuses"]) for answer in finished.answers)
        size = int(SHARD_SECONDS * rows / max(seconds, 1e-3))
    done, count, share = len(state["radii"]), state["count"], 0.5 if spec.exact else 1.0
    if done < count:
        size = max(1, min(size, _most_rows(inputs.model("model").graph)))
        shards = split_range(done, count if done else min(count, _FIRST_SHARDS * size), size)
        planned = [shard | {"methods": state["methods"]} for shard in shards]
        return Round(planned, state, share * shards[-1]["stop"] / count, "bounding")
    waiting = [row for row in range(state["next"], count) if state["statuses"][row] == "unknown"]
    if spec.exact and waiting:
        chosen = waiting[:SHARDS_PER_ROUND]
        planned = [{"row": row, "radius": state["radii"][row]} for row in chosen]
        reached = chosen[-1] + 1 if waiting != chosen else count
        return Round(planned, state | {"next": reached}, 0.5 + 0.5 * reached / count, "solving")
    return _outcome(spec, inputs, state)


def _kept(
    inputs: Inputs, ball: Ball, index: Tensor, x: Tensor, points: Tensor, y: Tensor, radii: Tensor
) -> list[str]:
    """Store counterexamples, after checking that none of them contradicts a proved radius."""
    if not len(index):
        return []
    if (length((points.double() - x.double()).reshape(len(x), -1), ball.norm) < radii).any():
        raise RuntimeError("a counterexample lies inside a proved radius, so nothing is certified")
    path = inputs.folder / counterexamples.FILE_NAME
    counterexamples.save_part(path, index, points, y)
    return [inputs.keep(path)]


def _bound(spec: CertifyInputs, shard: Json, inputs: Inputs) -> Json:
    graph, ball = inputs.model("model").graph.to(inputs.device), _ball(spec, inputs)
    x, labels = _rows(inputs, shard["start"], shard["stop"])
    hits = (margins(graph, x, labels) > 0).nonzero()[:, 0]
    network = Network(graph.to(inputs.device, torch.float64))
    prover = Prover(
        network, x[hits].double(), labels[hits], ball, ROUNDING[spec.arithmetic], spec.tune_steps
    )
    methods = shard["methods"]
    proofs = (
        prover.search(methods, spec.search_steps) if spec.search else prover.at_epsilon(methods)
    )
    radii = proofs.radius.new_zeros(len(x)).index_copy(0, hits, proofs.radius)
    statuses = ["misclassified"] * len(x)
    for row, certified in zip(hits.tolist(), proofs.certified.tolist(), strict=True):
        statuses[row] = "certified" if certified else "unknown"
    files = []
    left = hits[~proofs.certified]
    if spec.attack != "none" and len(left):
        generator = torch.Generator().manual_seed((inputs.seed + shard["start"]) % 2**63)
        restarts, steps = spec.restarts * (spec.attack == "pgd"), spec.attack_steps
        attempts = Halving(cost.batch_size(network)).map(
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
        index = lost + shard["start"]
        files = _kept(inputs, ball, index, x[lost], points[found], labels[lost], radii[lost])
    answer = {"start": shard["start"], "radii": radii.tolist(), "statuses": statuses}
    return answer | {"files": files, "calls": int(proofs.calls.sum())}


def _solve(spec: CertifyInputs, shard: Json, inputs: Inputs) -> Json:
    row, ball = shard["row"], _ball(spec, inputs)
    x, label = (each.cpu() for each in _rows(inputs, row, row + 1))
    status, point = settle(inputs.model("model").graph, x, label, ball, spec.exact or 0)
    radius = spec.epsilon if status == "certified" else shard["radius"]
    files = []
    if point is not None:
        proved = torch.tensor([radius], dtype=torch.float64)
        files = _kept(inputs, ball, torch.tensor([row]), x, point, label, proved)
    answer = {"start": row, "radii": [radius], "statuses": [status]}
    return answer | {"files": files, "solved": int(status == "certified")}


def run(spec: CertifyInputs, shard: Json, inputs: Inputs) -> Json:
    began = time.monotonic()
    answer = (_solve if "row" in shard else _bound)(spec, shard, inputs)
    return answer | {"seconds": time.monotonic() - began}


def _warnings(spec: CertifyInputs, figures: InputFigures, used: Sequence[str]) -> Iterator[Notice]:
    if spec.bounds == "best" and (skipped := [name for name in METHODS if name not in used]):
        message = (
            f"The model is too large for these bounds, so they were left out: {', '.join(skipped)}."
        )
        yield Notice(code="bounds_skipped", message=message)
    if figures.clean_accuracy == 0:
        message = "No input is classified correctly. Check the labels, `mean` and `std`."
        yield Notice(code="nothing_certified", message=message)
    elif figures.certified_accuracy == 0 and not (spec.search and figures.mean_radius):
        message = (
            "No input is certified at `epsilon`. Unless a model was trained for it, that is usual "
            "at all but small radii: `search` finds the radius that each input does have."
        )
        yield Notice(code="nothing_certified", message=message)
    if spec.exact and figures.counts["unknown"]:
        message = (
            f"The solver left {figures.counts['unknown']:,} of the inputs open: time ran out, "
            "the program was too large, or the margin lies within its tolerance of 0."
        )
        yield Notice(code="exact_unfinished", message=message)


def _outcome(spec: CertifyInputs, inputs: Inputs, state: Json) -> Outcome:
    findings = tuple(
        InputFinding(radius=radius, status=status)
        for radius, status in zip(state["radii"], state["statuses"], strict=True)
    )
    figures = input_figures(spec, findings)
    notices = [Notice(**notice) for notice in state["notices"]]
    result = InputsResult(
        **dict(figures),
        guarantee="deterministic",
        norm=spec.norm,
        epsilon=spec.epsilon,
        input_range=inputs.model_source("model")[1].input_range,
        bounds=state["methods"],
        bound_calls=state["calls"],
        certified_by_solver=state["solved"],
        inputs=findings,
        arithmetic=spec.arithmetic,
        device=inputs.device.type,
        precision="float64",
        warnings=(*notices, *_warnings(spec, figures, state["methods"])),
    )
    draft = draft_certificate(spec, result, versions())
    if not state["files"]:
        return Outcome(result, draft)
    path = counterexamples.join_parts([inputs.fetch(key) for key in state["files"]], inputs.folder)
    return Outcome(result, draft, outputs=[NamedFile(path.name, path)])


KIND = JobKind(CertifyInputs, advance, run)
