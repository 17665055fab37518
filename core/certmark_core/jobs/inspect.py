"""The `inspect` job: what was read, how accurate it is, and which methods can take it."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from certmark_core.bounds.intervals import require_interval_rules
from certmark_core.bounds.linear import cost
from certmark_core.bounds.linear.network import Network
from certmark_core.graph.feeding import examples_for, require_fit_for, require_numbers
from certmark_core.graph.graph import Graph
from certmark_core.graph.hits import count_hits
from certmark_core.jobs.diagnosis import diagnose
from certmark_core.jobs.pacing import units_per_shard
from certmark_core.jobs.protocol import Finished, Inputs, Outcome, Round, Span, typed_kind
from certmark_core.models.counted import require_counted
from certmark_core.models.model import Model
from certmark_core.models.overlap import require_apart
from certmark_core.robustness.exact import require_relu
from certmark_core.schemas.base import Notice, Schema
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.inputs import Bounds, InputMethod
from certmark_core.schemas.inspection import Inspect, InspectionResult, Support
from certmark_core.schemas.watermark import Method
from certmark_core.smoothing.selection import Selection

_BATCH = 16
_SAMPLE_ROWS, _SAMPLE_VALUES = 400, 10_000_000


class CorrectCount(Schema):
    correct: int


class InspectState(CorrectCount):
    done: int


def _rows(inputs: Inputs, most: int) -> NDArray[np.intp]:
    """One random row from each of `most` equal parts, as classes may be sorted or alternate."""
    count = len(inputs.dataset("dataset"))
    taken = min(count, most)
    edges = np.arange(taken + 1) * count // taken
    return np.random.default_rng(0).integers(edges[:-1], edges[1:], dtype=np.intp)


def _obstacle(check: Callable[[Graph], object], graph: Graph) -> str | None:
    try:
        check(graph)
    except InputError as error:
        return str(error)
    return None


def _require_bounds(bounds: Bounds, graph: Graph) -> None:
    require_numbers(graph)
    cost.affordable(Network(graph), bounds)


def _require_exact(graph: Graph) -> None:
    """The refusal of another activation says that the bounds take the model, so they go first."""
    _require_bounds("crown", graph)
    require_relu(Network(graph))


def _methods(model: Model) -> Iterator[Support]:
    graph = model.graph
    uncounted = _obstacle(lambda _: require_apart(model.info), graph)
    uncounted = uncounted or _obstacle(require_counted, graph.smallest)
    for method in get_args(Method):
        check = require_interval_rules if method == "interval" else Selection.of
        obstacle = _obstacle(check, graph) or uncounted
        yield Support(kind="certify_watermark", method=method, obstacle=obstacle)
    for bounds in get_args(Bounds):
        obstacle = _obstacle(partial(_require_bounds, bounds), graph)
        yield Support(kind="certify_inputs", method=bounds, obstacle=obstacle)
    yield Support(kind="certify_inputs", method="exact", obstacle=_obstacle(_require_exact, graph))
    obstacle = _obstacle(require_numbers, graph)
    yield Support(kind="certify_inputs", method="smoothing", obstacle=obstacle)
    obstacle = _obstacle(partial(_require_bounds, "crown"), graph)
    yield Support(kind="certify_inputs", method="branch", obstacle=obstacle)


def _input_method(graph: Graph) -> InputMethod | None:
    """A network too large or deep for every layer to be refined gets only tiny radii by bounds."""
    if _obstacle(require_numbers, graph):
        return None
    if _obstacle(partial(_require_bounds, "best"), graph):
        return "smoothing"
    return "bounds" if "fastlin" in cost.affordable(Network(graph), "best") else "smoothing"


def _of_model(model: Model) -> InspectionResult:
    methods, suited = tuple(_methods(model)), _input_method(model.graph)
    return InspectionResult(model=model.info, methods=methods, input_method=suited)


def advance(
    spec: Inspect, inputs: Inputs, finished: Finished[InspectState, CorrectCount] | None
) -> Round[InspectState, Span] | Outcome:
    model = inputs.model("model")
    graph = model.graph.to(inputs.device)
    if spec.dataset is None:
        return Outcome(_of_model(model))

    data, rows = inputs.dataset("dataset"), _rows(inputs, spec.limit)
    warnings: tuple[Notice, ...] = require_fit_for(graph, data)
    done = correct = 0
    if finished is not None:
        done = finished.state.done
        correct = sum(part.correct for part in (finished.state, *finished.answers))
    if done < len(rows):
        size = _BATCH * units_per_shard(
            lambda: count_hits(graph, data, rows[:_BATCH], inputs.device)
        )
        shards = Span.split(done, len(rows), size)
        state = InspectState(done=shards[-1].stop, correct=correct)
        return Round(shards, state, state.done / len(rows), "classifying")

    most = max(_BATCH, min(_SAMPLE_ROWS, _SAMPLE_VALUES // math.prod(graph.input_shape)))
    sample = examples_for(graph, data, _rows(inputs, most), inputs.device)
    warnings += diagnose(graph, *sample, correct / done)
    found = {"dataset": data.info, "tried": done, "correct": correct, "accuracy": correct / done}
    return Outcome(_of_model(model).model_copy(update=found | {"warnings": warnings}))


def run(spec: Inspect, shard: Span, inputs: Inputs) -> CorrectCount:
    rows = _rows(inputs, spec.limit)[shard.start : shard.stop]
    graph = inputs.model("model").graph.to(inputs.device)
    return CorrectCount(correct=count_hits(graph, inputs.dataset("dataset"), rows, inputs.device))


KIND = typed_kind(advance, run)
