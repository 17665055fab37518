"""The `mark_scores` job: fix the probes and the wave's shape, then draw its key and commit."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from torch import Tensor

from certmark_core.claims.kinds import draft
from certmark_core.claims.ownership.commitment import digest
from certmark_core.claims.scores import ranking
from certmark_core.claims.scores.commitment import write_mark
from certmark_core.data.layout import model_inputs
from certmark_core.data.messages import listing, printable
from certmark_core.graph.feeding import require_numbers
from certmark_core.graph.graph import Graph
from certmark_core.graph.hits import scores
from certmark_core.jobs.drafting import state_digest
from certmark_core.jobs.matched_data import for_model
from certmark_core.jobs.protocol import Inputs, Outcome, Product, one_step_kind
from certmark_core.jobs.second_opinion import SecondOpinion
from certmark_core.models.model import (
    Model,
    input_options,
    normalisation_of,
    normalised,
    without_normalisation,
)
from certmark_core.models.read_model import read_model
from certmark_core.schemas.base import Notice
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.scores import MARK_FILE, MarkClaims, MarkScores, MarkScoresResult, Wave
from certmark_core.schemas.statement import SCORES_COMMITMENT
from certmark_core.statistics import Floats, are_probabilities, log_probabilities
from certmark_core.watermark.schemes import Canvas, secret
from certmark_core.watermark.score_wave import Axes, with_wave

FEWEST_PROBES, MOST_PROBES, MOST_VALUES = 100, 3_000, 100_000_000

_CHECKED_ROWS = 16
_REHEARSED_RIVALS = 9_999
_NOTABLE_DISAGREEMENT, _FASTEST = 0.01, 2

_SERVE_ONLY = Notice(
    code="serve_only",
    message="Serve the marked model, and hand out neither it nor the mark. Whoever holds either "
    "file can cut the wave off.",
)


def _written(marked: Graph, x: Tensor, inputs: Inputs) -> Product:
    """As ONNX that takes what the original's file took. `x` are raw inputs, to try it on."""
    from certmark_core.models.onnx.exporting import export_onnx

    options = input_options(inputs.model("model").graph, inputs.model_source("model")[1])
    file = NamedFile("marked.onnx", inputs.folder / "marked.onnx")
    try:
        export_onnx(marked, file.path)
        model = read_model([file], options)
        served = SecondOpinion(model, [file], x).outputs(x)
    except (InputError, RuntimeError) as error:
        raise _not_exported(printable(str(error).partition("\n")[0])) from error
    wanted = scores(marked, normalised(model.graph, x)).softmax(1)
    if not served.allclose(wanted.double(), atol=1e-3):
        raise _not_exported("it gives other scores")
    return Product([file], options)


def _not_exported(why: str) -> InputError:
    cause = f"The marked model could not be written as ONNX ({why})."
    return InputError("write_failed", cause, "Mark the model with triggers or a fingerprint.")


def _warnings(
    wave: Wave, axes: Axes, agreement: float, key: bytes, coordinates: Floats, served: Floats
) -> Iterator[Notice]:
    yield _SERVE_ONLY
    if agreement < 1 - _NOTABLE_DISAGREEMENT:
        message = (
            f"The mark changes the class of {1 - agreement:.1%} of the probes, since the model "
            "is often close to a tie. Lower `amplitude`."
        )
        yield Notice(code="answers_changed", message=message)
    if wave.frequency > _FASTEST * axes.best_frequency:
        message = (
            f"A thief's model is unlikely to learn so fast a wave. Without `frequency`, these "
            f"probes get {axes.best_frequency:g}."
        )
        yield Notice(code="fast_wave", message=message)
    if ranking.rank(key, wave, coordinates, served, _REHEARSED_RIVALS).rivals_as_high():
        message = (
            "Even the marked model itself does not stand out among other keys, so a thief's will "
            "not. The probes vary in too few ways, or the wave is too slow or too low."
        )
        yield Notice(code="weak_mark", message=message)


def _differences(model: Model) -> Iterator[Notice]:
    """Those between the marked file and the original, apart from the wave."""
    repairs, head = {each.code for each in model.info.repairs}, model.graph.head
    if "single_probability" in repairs or (
        "single_logit" not in repairs
        and (head == "sigmoid" or (head == "none" and "label_read" in repairs))
    ):
        message = (
            "The wave is added to a softmax of the model's scores, and its file makes its "
            "probabilities in another way. The classes stay, but the probabilities may move by "
            "far more than the wave."
        )
        yield Notice(code="other_probabilities", message=message)
    if names := model.info.class_names:
        message = f"The marked file names no classes. In order, they are {listing(names)}."
        yield Notice(code="unnamed_classes", message=message)


def mark(spec: MarkScores, inputs: Inputs) -> Outcome:
    require_numbers(graph := inputs.model("model").graph)
    probes = for_model(inputs.dataset("probes"), inputs, with_labels=False)
    count = min(len(probes), MOST_PROBES, MOST_VALUES // math.prod(graph.input_shape))
    if count < FEWEST_PROBES:
        cause = f"There are {count:,} probes, and a test needs at least {FEWEST_PROBES}."
        raise InputError("too_few_probes", cause, f"Give ordinary inputs: {MOST_PROBES:,} is best.")
    stored = np.asarray(probes.x[np.arange(count) * len(probes) // count])
    x = model_inputs(stored, graph.input_shape)
    before = scores(graph.to(inputs.device), x.to(inputs.device)).cpu().double().numpy()
    axes = Axes.of(x, is_table=Canvas.like(replace(probes, x=stored)).is_table)
    wave = Wave(
        amplitude=spec.amplitude,
        frequency=spec.frequency or axes.best_frequency,
        target_class=int(np.exp(log_probabilities(before)).sum(0).argmin()),
        classes=graph.classes,
        probes=count,
    )

    key, coordinates = secret(inputs.seed, "salt"), axes.coordinates(x).numpy()
    marked = with_wave(
        without_normalisation(graph),
        wave,
        key,
        axes.after(lambda each: normalised(graph, each.view(1, *graph.input_shape)).flatten()),
        gives_probabilities=are_probabilities(before),
    )
    product = _written(marked, x[:_CHECKED_ROWS], inputs)
    after = scores(marked.to(inputs.device), normalised(graph, x).to(inputs.device)).cpu().numpy()
    y, file = before.argmax(1), NamedFile(MARK_FILE, inputs.folder / MARK_FILE)
    agreement = float(np.mean(after.argmax(1) == y))
    mean, std = normalisation_of(graph)
    claims = MarkClaims(
        **dict(wave),
        digest=digest(key, stored, y),
        coordinates_sha256=write_mark(file.path, key, stored, y, coordinates),
        input_shape=graph.input_shape,
        mean=mean,
        std=std,
        state_sha256=state_digest(inputs) if inputs.model("model").info.format == "pt2" else None,
    )
    warnings = (
        *_warnings(wave, axes, agreement, key, coordinates, after),
        *_differences(inputs.model("model")),
    )
    return Outcome(
        MarkScoresResult(**dict(wave), agreement=agreement, warnings=warnings),
        draft(SCORES_COMMITMENT, claims, None, 2).model_copy(update={"enclose_in": MARK_FILE}),
        {"model": product, "mark": Product([file], DatasetOptions())},
    )


KIND = one_step_kind(mark)
