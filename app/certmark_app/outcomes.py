"""The result of each job that issues no certificate: its schema, and a few words for a list."""

from collections.abc import Callable
from decimal import ROUND_CEILING
from typing import Any

from certmark_core.certificates.formatting import counted, figure, percent
from certmark_core.claims.fingerprint.evidence import sentence as trace_sentence
from certmark_core.claims.ownership.evidence import sentence as ownership_sentence
from certmark_core.claims.scores.evidence import sentence as scores_sentence
from certmark_core.schemas.attack import AttackResult
from certmark_core.schemas.base import Schema
from certmark_core.schemas.embed import EmbedResult
from certmark_core.schemas.fingerprint import FingerprintResult, TraceResult
from certmark_core.schemas.inspection import InspectionResult, RecheckResult
from certmark_core.schemas.ownership import OwnershipResult
from certmark_core.schemas.scores import MarkScoresResult, ScoresResult
from certmark_core.schemas.train_robust import TrainRobustResult
from certmark_core.schemas.triggers import TriggersResult
from certmark_store.tables import Json


def _accuracy(before: float | None, after: float | None, on: str | None, own: str) -> str:
    if after is None:
        return "Accuracy was not measured."
    data = "test data" if on == "test_dataset" else own
    return f"Accuracy on {data} went from {percent(before)} to {percent(after)}."


def _marking(result: FingerprintResult | EmbedResult) -> str:
    found = result.accuracy_before, result.accuracy_after, result.accuracy_on
    cost = f" {result.input_cost.sentence}" if result.input_cost else ""
    return _accuracy(*found, "the training data") + cost


def _fingerprint(result: FingerprintResult) -> str:
    radius = figure(result.radius)
    return f"No change of less than {radius} in l2 removes this copy's mark. {_marking(result)}"


def _embedding(result: EmbedResult) -> str:
    learnt = percent(result.trigger_accuracy)
    return f"The new model gives {learnt} of the triggers their label. {_marking(result)}"


def _trace(result: TraceResult) -> str:
    named = [match for match in result.matches if match.decision == "detected"]
    return trace_sentence(named, len(result.matches), result.significance, result.traces)


def _triggers(result: TriggersResult) -> str:
    return (
        f"Made {counted(result.count, 'trigger')}. Ownership needs {result.threshold:,} to match."
    )


def _wave(result: MarkScoresResult) -> str:
    return f"The marked model keeps the class of {percent(result.agreement)} of the probes."


def _attack(result: AttackResult) -> str:
    last = result.steps[-1]
    found = result.before.test_accuracy, last.test_accuracy, result.accuracy_on
    said = [_accuracy(*found, "the attacker's own data")]
    if last.matches is not None:
        said.append(f"The last step keeps {percent(last.trigger_accuracy)} of the triggers.")
    if last.score is not None:
        needed = figure(result.threshold, ROUND_CEILING)
        said.append(f"The fingerprint scores {figure(last.score)}, where {needed} is needed.")
    return " ".join(said)


def _training(result: TrainRobustResult) -> str:
    found = result.history[0].accuracy, result.history[-1].accuracy, result.accuracy_on
    return _accuracy(*found, "the training data")


def _inspection(result: InspectionResult) -> str:
    read = f"It has {result.model.dimension:,} weights and {result.model.classes:,} classes."
    if result.tried is None:
        return read
    return f"{read} It gets {result.correct:,} of {counted(result.tried, 'input')} right."


def _recheck(result: RecheckResult) -> str:
    return " ".join(doubt.message for doubt in result.doubts) or "The certificate stands."


OUTCOMES: dict[str, tuple[type[Schema], Callable[[Any], str]]] = {
    "fingerprint": (FingerprintResult, _fingerprint),
    "trace": (TraceResult, _trace),
    "make_triggers": (TriggersResult, _triggers),
    "embed": (EmbedResult, _embedding),
    "verify_ownership": (OwnershipResult, ownership_sentence),
    "mark_scores": (MarkScoresResult, _wave),
    "verify_scores": (ScoresResult, scores_sentence),
    "attack": (AttackResult, _attack),
    "train_robust": (TrainRobustResult, _training),
    "inspect": (InspectionResult, _inspection),
    "recheck": (RecheckResult, _recheck),
}


def outcome(kind: str, result: Json) -> Json:
    """The fields of a `JobSummary` that come from such a result."""
    if kind not in OUTCOMES:
        return {"outcome": "It issued no certificate.", "warnings": result.get("warnings", ())}
    schema, in_words = OUTCOMES[kind]
    made = {field: result.get(field) for field in ("model", "dataset", "mark")}
    return {
        "finding": result.get("decision"),
        "outcome": in_words(schema.model_validate(result, extra="ignore")),
        "warnings": result.get("warnings", ()),
        "made": {field: row_id for field, row_id in made.items() if isinstance(row_id, str)},
    }
