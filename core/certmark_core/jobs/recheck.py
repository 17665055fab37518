"""The `recheck` job: whether a certificate's model is still read as it was. No proof is redone."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from certmark_core.bounds.merging import merged_roundings
from certmark_core.claims.departures import basis_of
from certmark_core.claims.inputs.statement import InputsCertificate
from certmark_core.claims.watermark.statement import WatermarkCertificate, hides_collapse
from certmark_core.data.dataset import coverage, taken_rows
from certmark_core.data.layout import examples
from certmark_core.graph.survey import Survey
from certmark_core.jobs.certify_property.posing import Verifier
from certmark_core.jobs.certify_watermark.shared_steps import begin
from certmark_core.jobs.protocol import Inputs, Json, Outcome, one_step_kind
from certmark_core.jobs.second_opinion import SecondOpinion
from certmark_core.models.model import Model
from certmark_core.models.single_output import cut_of
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import base_name
from certmark_core.schemas.inspection import Recheck, RecheckResult
from certmark_core.schemas.statement import ARCHITECTURE, Basis

_BATCH_VALUES = 1 << 22

# A code, and a sentence.
Doubts = Iterator[tuple[str, str]]


def recheck(spec: Recheck, inputs: Inputs) -> Outcome:
    predicate = inputs.certificate("certificate")
    settings = predicate.get("settings", {})
    if (doubts_of := _DOUBTS_BY_KIND.get(settings.get("kind"))) is None:
        raise InputError(
            "wrong_certificate",
            "This kind of certificate cannot be rechecked.",
            f"Give the certificate of a `{'` or `'.join(_DOUBTS_BY_KIND)}` job.",
        )
    if any(settings.get(f) != getattr(spec, f) for f in ("model", "dataset", "triggers")):
        raise InputError(
            "wrong_certificate",
            "The model or the data is not the certificate's own.",
            "Give the ids in its `settings`, as `certmark recheck` does.",
        )
    try:
        found = list(doubts_of(predicate, inputs))
    except InputError as error:
        found = [("refused", f"Its job would now be refused. {error}")]
    return Outcome(RecheckResult(doubts=tuple(Notice(code=c, message=m) for c, m in found)))


def _of_record(read_as: Json, model: Model, basis: Basis | None) -> Doubts:
    before = {repair["code"] for repair in read_as["repairs"]}
    for repair in model.info.repairs:
        if repair.code not in before:
            yield "read_differently", f"Its model is now read differently. {repair.message}"
    for location in () if "external_data" in read_as else model.info.external_data or ():
        if location.removeprefix("./") != base_name(location):
            yield "unplaced_weights", f"It does not say that weights must lie at {location!r}."
    stated = {each["code"] for each in read_as.get("departures", ())} | {ARCHITECTURE}
    for departure in basis.departures if basis else ():
        if departure.code not in stated:
            yield "not_as_deployed", f"It does not say that {departure.message}."


def _of_reading(
    signed: InputsCertificate | WatermarkCertificate, inputs: Inputs, basis: Basis | None
) -> Doubts:
    assert signed.model is not None
    read_as, model = signed.model.read_as, inputs.model("model")
    yield from _of_record(read_as, model, basis)
    is_rounded = isinstance(signed, WatermarkCertificate) or signed.arithmetic == "float32"
    if not is_rounded or basis_of(read_as).compared_with:
        return
    if (graph := model.graph.to("cpu")).head == "sigmoid" and cut_of(graph) is None:
        yield "may_tie", "Its proof did not allow for the model's final sigmoids, which can tie."
    if signed.guarantee == "deterministic":
        survey = Survey.of(graph, torch.zeros(1, *graph.input_shape))
        if merged_roundings(graph.nodes, survey.shapes, survey.varying):
            cause = "the rounding of a runtime that merges a layer with the steps after it"
            yield "merged_rounding", f"Its proof did not allow for {cause}."


def _of_watermark(predicate: Json, inputs: Inputs) -> Doubts:
    signed = WatermarkCertificate(**predicate)
    trial, now = begin(signed.settings.model_copy(update={"control": None}), inputs)
    yield from _of_reading(signed, inputs, now.basis)
    is_same_size = now.dimension == signed.dimension
    is_too_small = is_same_size and signed.weight_rms * (1 + 1e-6) < trial.selection.rms
    require = signed.settings.require if signed.verdict == "pass" else None
    if is_too_small or (require and require.relative_radius is not None and not signed.weight_rms):
        yield "wrong_scale", "The unit of its relative radii is 0, or below its weights' size."
    elif not is_same_size or now.weight_rms > signed.weight_rms * (1 + 1e-6):
        yield "idle_weights", "Its relative radii count weights that do little or nothing."
    if now.trigger_accuracy < signed.trigger_accuracy:
        shares = f"{now.trigger_accuracy:.1%}, and not {signed.trigger_accuracy:.1%},"
        yield "less_accurate", f"The model gives {shares} of the triggers their label."
    if hides_collapse(signed):
        yield "collapse", "One constant answer or guessing would do about as well."
    price = now.log10_reading_price or 0
    if signed.ownership_radius and price > (signed.log10_reading_price or 0) + 1e-9:
        yield "unpaid_options", "Its ownership radius does not pay for the model's options."


def _of_inputs(predicate: Json, inputs: Inputs) -> Doubts:
    signed = InputsCertificate(**predicate)
    data, shape = inputs.dataset("dataset"), inputs.model("model").graph.input_shape
    rows = taken_rows(signed.settings, len(data), signed.seed or 0)
    opinion = SecondOpinion.of(inputs, examples(data, rows[:2], shape, inputs.device)[0])
    yield from _of_reading(signed, inputs, opinion.basis)
    if signed.matching != data.matching:
        yield "matched_differently", "The data's columns or classes now go to the model otherwise."
    right, parts = 0, math.ceil(len(rows) * math.prod(shape) / _BATCH_VALUES)
    for part in np.array_split(rows, min(parts, len(rows))):
        x, labels = examples(data, part, shape, inputs.device)
        right += int((opinion.answers(x) == labels).sum())
    # A vote over noisy copies can be right more often than the model by itself.
    if not signed.smoothing and right < (stated := len(rows) - signed.counts["misclassified"]):
        yield "less_accurate", f"The model gets {right:,} of its inputs right, and not {stated:,}."
    if signed.verdict == "pass" and coverage(signed.settings, data.y, rows).is_easy:
        yield "easy_subset", "One constant answer would pass on its rows, and not on all the data."
    assert signed.model is not None
    if signed.certified_by_solver and not basis_of(signed.model.read_as).compared_with:
        yield "solver_rounding", "The solver's proofs in it did not allow for rounding."


def _of_property(predicate: Json, inputs: Inputs) -> Doubts:
    files, arithmetic = inputs.model_source("model")[0], predicate["arithmetic"]
    verifier = Verifier(inputs.any_model("model"), files, inputs.device, arithmetic)
    yield from _of_record(predicate["model"]["read_as"], verifier.model, verifier.opinion.basis)


_DOUBTS_BY_KIND = {
    "certify_watermark": _of_watermark,
    "certify_inputs": _of_inputs,
    "certify_property": _of_property,
}

KIND = one_step_kind(recheck)
