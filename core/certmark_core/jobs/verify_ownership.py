"""The `verify_ownership` job: the plain test, and the smoothed one where it is available."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from certmark_core.claims import transcripts
from certmark_core.claims.departures import departures_of
from certmark_core.claims.ownership import class_order, false_claims
from certmark_core.claims.ownership.evidence import draft_evidence
from certmark_core.claims.ownership.reading_price import SHARE, natural_shape, network_price, prices
from certmark_core.data.tokens import is_text
from certmark_core.graph.refusals import require_within
from certmark_core.jobs.drafting import (
    CHOSEN_NETWORK,
    option_prices,
    read_as,
    unfixed_settings,
    versions,
)
from certmark_core.jobs.missed_triggers import missed_triggers
from certmark_core.jobs.pacing import draws_per_shard
from certmark_core.jobs.protocol import (
    Finished,
    Inputs,
    JobKind,
    Json,
    Outcome,
    Round,
    Span,
    chosen_kind,
    typed_kind,
)
from certmark_core.jobs.querying import Sending, Server, asking, require_classes
from certmark_core.jobs.second_opinion import SecondOpinion
from certmark_core.jobs.trigger_order import reordered_classes, reordered_columns
from certmark_core.jobs.under_noise import require_runtime_agrees
from certmark_core.noise.families import FAMILIES
from certmark_core.noise.law import Noise
from certmark_core.schemas.base import Notice, Schema
from certmark_core.schemas.endpoints import Transcript
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile, file_sha256
from certmark_core.schemas.ownership import (
    EVIDENCE_FILE,
    OwnershipResult,
    SmoothedTest,
    VerifyOwnership,
)
from certmark_core.schemas.quantised import is_quantised
from certmark_core.schemas.statement import Basis
from certmark_core.schemas.watermark import MAX_TRIGGERS, WatermarkResult
from certmark_core.smoothing import sampler
from certmark_core.smoothing.counting import Trial
from certmark_core.smoothing.sampler import Draws
from certmark_core.watermark import answers
from certmark_core.watermark.advice import UPLOADED_LABELS, reading_notice, required_threshold
from certmark_core.watermark.trial import make_trial

_ANY_CLASS = 10**9
# These warnings of a suspect say that its answers in a batch may be others.
_ALONE = "one_input_at_a_time", "one_text_at_a_time"

_SPENDS_TRIGGERS = Notice(
    code="evidence_spends_triggers",
    message="The evidence reveals these triggers and their labels. Whoever sees it can add the "
    "mark to any model or train it away, so once it is shown they can prove nothing new.",
)
_CLAIMANTS_WORD = Notice(
    code="claimants_word",
    message="The answers are the claimant's word: the service did not see the suspect give them.",
)
_SHOWN_TO_SUSPECT = Notice(
    code="triggers_sent",
    message="The suspect's server has now seen the triggers, though not their labels. Whoever runs "
    "it can make it answer them otherwise from now on.",
)
_PLAIN_ONLY = Notice(
    code="plain_test_only",
    message="Only the plain test was run. The smoothed test needs the suspect's weights as "
    "real numbers, and a smoothing certificate with a standard noise setting on all weights.",
)


class OwnershipShard(Span):
    sampler: int
    order: Sequence[int] | None = None


class MatchCounts(Schema):
    """In `histogram[j]` draws exactly j triggers hit. Both a shard's answer and the job's state."""

    histogram: Sequence[int]
    order: Sequence[int] | None = None


class _Answers(NamedTuple):
    """A suspect's classes, how it was read for them, and what each option of that reading costs."""

    given: list[int | None]
    basis: Basis | None
    reading: Json
    prices: dict[str, float]
    transcript: Transcript | None = None


def _trial(inputs: Inputs) -> Trial:
    """The suspect as it is, with its own buffers and preprocessing."""
    return make_trial(inputs.model("model").graph, inputs.dataset("triggers"), inputs.device)


def _has_graph(spec: VerifyOwnership, inputs: Inputs) -> bool:
    return spec.model is not None and not is_quantised(inputs.model_source("model")[0])


def _noise(spec: VerifyOwnership, inputs: Inputs) -> Noise | None:
    """The certificate's noise setting on the suspect's weights, if the p-value has paid for it."""
    if spec.certificate is None:
        return None
    predicate = inputs.certificate("certificate")
    if predicate.get("settings", {}).get("kind") != "certify_watermark":
        raise InputError(
            "wrong_certificate",
            "The certificate is not about a watermark.",
            "Give the certificate of a `certify_watermark` job, or none.",
        )
    stated = WatermarkResult.model_validate(predicate, extra="ignore")
    if not _has_graph(spec, inputs) or stated.noise is None or stated.noise_std is None:
        return None
    dimension = inputs.model("model").info.dimension
    noise = FAMILIES[stated.noise].with_std(stated.noise_std, stated.norm, dimension)
    on_all_weights = predicate["settings"]["parameters"] is None
    return noise if on_all_weights and false_claims.is_standard(noise) else None


def _answers(spec: VerifyOwnership, inputs: Inputs) -> _Answers:
    if _has_graph(spec, inputs):
        x = _trial(inputs).x
        opinion = SecondOpinion.of(inputs, x)
        opinion.require_same_ids(inputs.dataset("triggers"))
        given = [None if each < 0 else each for each in opinion.answers(x).tolist()]
        return _Answers(given, opinion.basis, read_as(inputs), option_prices(inputs))
    if spec.predictions is None:
        return _from_runtime(inputs)
    triggers, commitment = inputs.dataset("triggers"), inputs.commitment("triggers")
    # Uploaded labels do not say how many classes there are.
    classes = _ANY_CLASS if commitment is None else commitment.classes
    names = (commitment or triggers.info).class_names
    given = answers.from_predictions(spec.predictions, len(triggers), classes, names)
    return _Answers(given, None, {}, {})


def _from_runtime(inputs: Inputs) -> _Answers:
    from certmark_core.models.onnx.quantised_suspect import answers_of
    from certmark_core.models.onnx.runtime_process import NAME

    triggers, commitment = inputs.dataset("triggers"), inputs.commitment("triggers")
    require_within(len(triggers), MAX_TRIGGERS, "triggers to answer")
    found = answers_of(*inputs.model_source("model"), triggers, inputs.folder)
    paid = prices(found.read_as, commitment.read_as, triggers.x.shape[1:]) if commitment else {}
    basis = Basis(compared_with=(NAME,), departures=departures_of(found.read_as))
    return _Answers(found.classes, basis, found.read_as, paid)


def _classes(inputs: Inputs) -> int:
    return (inputs.commitment("triggers") or inputs.dataset("triggers").info).classes


def _order(spec: VerifyOwnership, inputs: Inputs, given: Sequence[int | None]) -> list[int] | None:
    if not spec.any_class_order:
        return None
    return class_order.best_order(given, inputs.dataset("triggers").y.tolist(), _classes(inputs))


def _answerable(inputs: Inputs, order: Sequence[int] | None) -> Trial:
    """Without the triggers whose label is beyond the suspect's classes: they always miss."""
    trial = _trial(inputs)
    trial = replace(trial, y=trial.y.new_tensor(class_order.reordered(trial.y.tolist(), order)))
    return trial.rows(trial.y < trial.graph.classes)


def _require_possible(spec: VerifyOwnership, inputs: Inputs) -> None:
    """Refuse a test that no suspect could fail, before any trigger is shown to one."""
    count, commitment = len(inputs.dataset("triggers")), inputs.commitment("triggers")
    if commitment:
        required_threshold(count, commitment.classes, spec.significance)
    if not spec.any_class_order:
        return
    classes = _classes(inputs)
    price = class_order.log10_price(range(classes))
    if classes > class_order.MOST_CLASSES or (
        commitment and false_claims.threshold(count, classes, spec.significance, price) is None
    ):
        raise InputError(
            "too_many_orders",
            f"{count:,} triggers cannot pay for every order of {classes:,} classes, even if all of "
            "them match.",
            "Leave `any_class_order` out. It needs well over one trigger for each class, and at "
            f"most {class_order.MOST_CLASSES} classes.",
        )


def advance(
    spec: VerifyOwnership, inputs: Inputs, finished: Finished[MatchCounts, MatchCounts] | None
) -> Round[MatchCounts, OwnershipShard] | Outcome:
    _require_possible(spec, inputs)
    noise, order = _noise(spec, inputs), finished.state.order if finished else None
    if noise is not None and finished is None and spec.any_class_order:
        order = _order(spec, inputs, _answers(spec, inputs).given)
    if noise is None or len((trial := _answerable(inputs, order)).y) == 0:
        return _conclude(spec, inputs, _answers(spec, inputs))

    histogram = np.zeros(len(inputs.dataset("triggers")) + 1, dtype=np.int64)
    for part in () if finished is None else (finished.state, *finished.answers):
        histogram[: len(part.histogram)] += part.histogram
    if (done := int(histogram.sum())) < false_claims.SMOOTHED_DRAWS:
        spans = Span.split(done, false_claims.SMOOTHED_DRAWS, draws_per_shard(trial, noise))
        shards = [OwnershipShard(sampler=sampler.VERSION, order=order, **dict(s)) for s in spans]
        progress = spans[-1].stop / false_claims.SMOOTHED_DRAWS
        state = MatchCounts(histogram=histogram.tolist(), order=order)
        return Round(shards, state, progress, "drawing noise")
    test = SmoothedTest(
        noise=noise.family,
        norm=noise.norm,
        noise_std=false_claims.two_digits(noise.std),
        dimension=noise.dimension,
        seed=inputs.seed,
        sampler=sampler.VERSION,
        histogram=histogram.tolist(),
        matches=false_claims.smoothed_matches(histogram),
    )
    return _conclude(spec, inputs, _answers(spec, inputs), test, order)


def run(spec: VerifyOwnership, shard: OwnershipShard, inputs: Inputs) -> MatchCounts:
    sampler.require_version(shard.sampler)
    noise = _noise(spec, inputs)
    assert noise is not None
    draws = Draws(noise, inputs.seed, "ownership", range(shard.start, shard.stop))
    counts = (trial := _answerable(inputs, shard.order)).count(draws)
    if shard.start == 0:
        require_runtime_agrees(trial, draws, SecondOpinion.of(inputs, trial.x).basis, inputs)
    return MatchCounts(histogram=counts.histogram)


def _querying(spec: VerifyOwnership, inputs: Inputs) -> JobKind[VerifyOwnership]:
    """By default, an endpoint is sent what the file of the triggers' model takes."""
    triggers, commitment = inputs.dataset("triggers"), inputs.commitment("triggers")
    _require_possible(spec, inputs)
    _noise(spec, inputs)  # It refuses a certificate of another kind.
    require_within(len(triggers), MAX_TRIGGERS, "triggers to answer")
    names = (commitment or triggers.info).class_names or ()
    server = Server(str(spec.endpoint), inputs, _classes(inputs), names)
    committed = commitment.sent_as if commitment else {}
    stored = triggers.x.shape[1:]

    def sending() -> Sending:
        usual = server.row_shape or committed.get("input_shape") or natural_shape(stored)
        scaling = dict(spec) if spec.mean or spec.std else committed
        shape = spec.input_shape or usual
        return Sending(input_shape=shape, mean=scaling.get("mean"), std=scaling.get("std"))

    def conclude(transcript: Transcript) -> Outcome:
        require_classes(transcript.outputs, _classes(inputs))
        sent_as = {} if is_text(triggers.x) else (sent := sending()).model_dump(mode="json")
        if sent_as and sent.input_shape == server.row_shape:
            sent_as["fixes_input_shape"] = True
        paid = prices(sent_as, committed or None, stored) if commitment and sent_as else {}
        # The shape that a server declares is the free one, even if it takes the committed one too.
        if commitment and sent_as and server.row_shape not in (None, sent.input_shape):
            paid.setdefault("input_shape", math.log10(SHARE))
        given = transcripts.classes_in(transcript.outputs)
        return _conclude(spec, inputs, _Answers(given, None, sent_as, paid, transcript))

    return asking(server, triggers.x, sending, conclude)


def _network_price(spec: VerifyOwnership, inputs: Inputs, reading: Json) -> float:
    commitment = inputs.commitment("triggers")
    if (
        spec.model is None
        or commitment is None
        or len(files := inputs.model_source("model")[0]) < 2
    ):
        return 0.0
    digests = [file_sha256(file.path) for file in files]
    return network_price(reading, digests, commitment.model)


def _shuffled(spec: VerifyOwnership, inputs: Inputs, given: Sequence[int | None]) -> Notice | None:
    """If the suspect would be detected in another order of its classes."""
    labels, commitment = inputs.dataset("triggers").y.tolist(), inputs.commitment("triggers")
    if spec.any_class_order or commitment is None or commitment.classes > class_order.MOST_CLASSES:
        return None
    order = class_order.best_order(given, labels, commitment.classes)
    matches = false_claims.count_matches(given, class_order.reordered(labels, order))
    p = false_claims.p_value(matches, len(labels), len(order), class_order.log10_price(order))
    if p > spec.significance or order == sorted(order):
        return None
    message = (
        f"The suspect matches {matches:,} labels once its classes are put in another order. Test "
        "it again with `any_class_order`."
    )
    return Notice(code="classes_shuffled", message=message)


def _conclude(
    spec: VerifyOwnership,
    inputs: Inputs,
    found: _Answers,
    test: SmoothedTest | None = None,
    order: Sequence[int] | None = None,
) -> Outcome:
    """`order` is that of the classes in the smoothed `test`."""
    given, basis, reading, paid, transcript = found
    commitment, order = inputs.commitment("triggers"), order or _order(spec, inputs, given)
    labels = class_order.reordered(inputs.dataset("triggers").y.tolist(), order)
    for_network, for_order = _network_price(spec, inputs, reading), class_order.log10_price(order)
    price = float(sum(paid.values())) + for_network
    plain = false_claims.count_matches(given, labels)
    matches = max(plain, test.matches if test else 0)
    classes = threshold = p = None
    if commitment is not None:
        size = len(labels), (classes := commitment.classes)
        threshold = false_claims.threshold(*size, spec.significance, price + for_order)
        p = float(false_claims.p_value(matches, *size, price + for_order))

    warnings = [UPLOADED_LABELS if commitment is None else _SPENDS_TRIGGERS]
    if spec.predictions is not None:
        warnings.append(_CLAIMANTS_WORD)
    if spec.endpoint is not None:
        warnings.append(_SHOWN_TO_SUSPECT)
    if spec.model is not None and commitment is not None:
        warnings += unfixed_settings(inputs.model_source("model")[0], commitment.model)
    if _has_graph(spec, inputs) and not order and (reordered := reordered_classes(inputs)):
        warnings.append(reordered)
    if _has_graph(spec, inputs):
        warnings += filter(None, [reordered_columns(inputs)])
        warnings += [each for each in inputs.model("model").info.warnings if each.code in _ALONE]
    if how := reading.get("run_in"):
        message = f"The suspect is quantised, so its answers come from {how}. A tie is a miss."
        warnings.append(Notice(code="runtime_only", message=message))
    missed = None
    if p is None or p > spec.significance:
        # Without the reading's price, which has a warning of its own.
        needed = classes and false_claims.threshold(*size, spec.significance, for_order)
        missed = _shuffled(spec, inputs, given) or missed_triggers(
            inputs, matches, needed or 0, runs_model=_has_graph(spec, inputs), tries=10**for_order
        )
    if missed:
        warnings.insert(0, missed)
    is_unmarked = missed is not None and missed.code == "no_watermark"
    if for_network:
        warnings.append(CHOSEN_NETWORK)
    elif paid and not is_unmarked:
        warnings.append(reading_notice(paid, threshold))
    if spec.certificate is not None and test is None and not is_unmarked:
        warnings.append(_PLAIN_ONLY)
    result = OwnershipResult(
        labels="uploaded" if commitment is None else "committed",
        answers_from="model" if spec.model else "endpoint" if spec.endpoint else "claimant",
        count=len(labels),
        classes=classes,
        plain_matches=plain,
        smoothed=test,
        matches=matches,
        significance=spec.significance,
        threshold=threshold,
        p_value=p,
        decision=None if p is None else false_claims.decision(p, spec.significance),
        noise_settings=None if p is None else false_claims.NOISE_SETTINGS,
        log10_reading_price=None if p is None else price,
        class_order=order,
        queried=transcript and transcripts.queried(str(spec.endpoint), transcript, reading),
        basis=basis,
        warnings=tuple(warnings),
    )
    if commitment is None:
        return Outcome(result)
    file = NamedFile(EVIDENCE_FILE, inputs.folder / EVIDENCE_FILE)
    triggers = inputs.dataset_files("triggers")[0].path
    draft = draft_evidence(
        result, given, commitment, versions(), file.path, triggers, reading, transcript
    )
    return Outcome(result, draft, outputs=[file])


_WITHOUT_QUERIES = typed_kind(advance, run)


def _kind(spec: VerifyOwnership, inputs: Inputs) -> JobKind[VerifyOwnership]:
    return _WITHOUT_QUERIES if spec.endpoint is None else _querying(spec, inputs)


KIND = chosen_kind(_kind)
