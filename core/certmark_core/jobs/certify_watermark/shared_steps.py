"""The first and last steps of a `certify_watermark` job, which every method shares."""

from typing import Any

from certmark_core.claims.ownership.reading_price import UNPAYABLE
from certmark_core.claims.watermark.figures import Radii, figures, with_ownership
from certmark_core.claims.watermark.statement import draft_certificate
from certmark_core.data.tokens import PADDING
from certmark_core.graph.feeding import inputs_for, require_fit_for
from certmark_core.graph.hits import margin_of, scores
from certmark_core.jobs.drafting import (
    CHOSEN_NETWORK,
    is_network_chosen,
    option_prices,
    unfixed_settings,
    versions,
)
from certmark_core.jobs.missed_triggers import missed_triggers
from certmark_core.jobs.protocol import Inputs, Outcome
from certmark_core.jobs.second_opinion import SecondOpinion, saturation_error
from certmark_core.jobs.trigger_order import (
    has_names_for,
    require_same_columns,
    require_same_order,
    unconfirmed_columns,
)
from certmark_core.models.counted import require_counted
from certmark_core.models.folder.files import Folder
from certmark_core.models.folder.tokenizer import may_pad_otherwise
from certmark_core.models.overlap import require_apart
from certmark_core.noise.families import proof_of
from certmark_core.noise.law import Noise
from certmark_core.schemas.base import Notice
from certmark_core.schemas.folders import CONFIG
from certmark_core.schemas.spec import Guarantee
from certmark_core.schemas.watermark import (
    CertifyWatermark,
    ControlCounts,
    Figures,
    Subject,
    WatermarkResult,
)
from certmark_core.smoothing.counting import Trial
from certmark_core.watermark import advice
from certmark_core.watermark.trial import describe, make_trial

_PADDED = Notice(
    code="padded_triggers",
    message="its triggers may be padded otherwise than in the proof, which can change an answer",
)
_REPEATED = Notice(
    code="repeated_weights",
    message="it holds a copy of some weights for each row of its batch, and the proof sends every "
    "trigger through the first row's",
)


def open_trial(spec: CertifyWatermark, inputs: Inputs) -> Trial:
    control = None if spec.control is None else inputs.dataset("control")
    graph, triggers = inputs.model("model").graph, inputs.dataset("triggers")
    return make_trial(graph, triggers, inputs.device, spec.parameters, control)


def _input_warnings(spec: CertifyWatermark, inputs: Inputs) -> list[Notice]:
    """Refuses data that does not fit the model, and a model whose weights are not all counted."""
    info = inputs.model("model").info
    require_same_order(inputs)
    require_apart(info)
    graph, found = inputs.model("model").graph, list(info.warnings)
    for field in ("triggers", "control") if spec.control else ("triggers",):
        fit = require_fit_for(graph, data := inputs.dataset(field))
        require_same_columns(inputs, data)
        found += [n for n in fit if n.code != "feature_order" or not has_names_for(inputs, data)]
    found += unconfirmed_columns(inputs)
    if spec.parameters is None:
        if graph.tokens:
            graph = graph.sized_for(inputs_for(graph, inputs.dataset("triggers").x))
        found += require_counted(graph)
    return list(dict.fromkeys(found))


def _may_read_padding(trial: Trial, inputs: Inputs) -> bool:
    """Whether the triggers may be padded otherwise than in the proof, for a model that may mind.

    The other text architectures reach a padded place only through attention, under the mask.
    """
    if (tokens := trial.graph.tokens) is None:
        return False
    files, is_onnx = inputs.model_source("model")[0], inputs.model("model").info.library is None
    if not (is_onnx or Folder.of(files).document(CONFIG).get("model_type") == "mobilebert"):
        return False
    return may_pad_otherwise(files, tokens, is_padded=bool((trial.x == PADDING).any()))


def begin(spec: CertifyWatermark, inputs: Inputs) -> tuple[Trial, Subject]:
    """Refuse what cannot be certified, and measure the model without noise."""
    _input_warnings(spec, inputs)
    trial = open_trial(spec, inputs)
    opinion = SecondOpinion.of(inputs, trial.x)
    opinion.require_same_ids(inputs.dataset("triggers"))
    hits = opinion.answers(trial.x) == trial.y
    opinion.require_same_weights(trial.x)
    may_tie = trial.graph.head != "none" and not hits.any()
    if may_tie and (margin_of(scores(trial.graph, trial.x), trial.y) > 0).any():
        raise saturation_error()
    price = sum(option_prices(inputs).values()) + UNPAYABLE * is_network_chosen(inputs)
    departures = (*opinion.basis.departures, *[_PADDED] * _may_read_padding(trial, inputs))
    # In the file each copy has noise of its own, which changes how many triggers hit together.
    if proof_of(spec.method) and _REPEATED.code in {
        r.code for r in inputs.model("model").info.repairs
    }:
        departures += (_REPEATED,)
    basis = opinion.basis.model_copy(update={"departures": departures})
    found = {"log10_reading_price": price or None, "basis": basis}
    subject = describe(trial, hits, inputs.commitment("triggers"), spec.norm)
    return trial, subject.model_copy(update=found)


def _missed(
    spec: CertifyWatermark, inputs: Inputs, subject: Subject, found: Figures
) -> Notice | None:
    """What is wrong with the model before any noise is added, unless it passes all the same."""
    if found.verdict == "pass":
        return None
    count, needed = len(found.triggers), len(found.triggers) / 2
    if (require := spec.require) is not None:
        for_ownership = found.threshold if require.ownership_radius is not None else None
        needed = max((require.accuracy or 0) * count * (1 - 1e-12), for_ownership or 0)
    return missed_triggers(inputs, round(subject.trigger_accuracy * count), needed)


def conclude(
    spec: CertifyWatermark,
    inputs: Inputs,
    subject: Subject,
    radii: Radii,
    guarantee: Guarantee,
    control: ControlCounts | None = None,
    noise: Noise | None = None,
    **details: Any,
) -> Outcome:
    """The result, with the method's own `details`, and a certificate if it is a proof."""
    if spec.seed is not None:
        guarantee = "none"
    found = figures(spec, subject, radii, control, is_proof=guarantee != "none")
    if noise is not None:
        # Rounding undoes the last-digit error of going from noise_std to σ and back.
        std = float(f"{noise.std:.15g}")
        details |= {"noise": noise.family, "sigma": noise.sigma, "noise_std": std}
    cause = _missed(spec, inputs, subject, found)
    warnings = [
        *advice.warnings(spec, subject, noise, found, cause),
        *_input_warnings(spec, inputs),
    ]
    is_moot = cause is not None and cause.code == "no_watermark" and not found.ownership_radius
    if subject.log10_reading_price and spec.method != "approximate" and not is_moot:
        paid = advice.reading_notice(option_prices(inputs), found.threshold)
        warnings.append(CHOSEN_NETWORK if is_network_chosen(inputs) else paid)
    if (commitment := inputs.commitment("triggers")) and not is_moot:
        warnings += unfixed_settings(inputs.model_source("model")[0], commitment.model)
    result = WatermarkResult(
        **dict(subject),
        **dict(found),
        **details,
        guarantee=guarantee,
        method=spec.method,
        norm=spec.norm,
        significance=spec.significance,
        device=inputs.device.type,
        warnings=tuple(warnings),
    )
    draft = None if guarantee == "none" else draft_certificate(spec, result, versions())
    return Outcome(with_ownership(spec, result), draft)
