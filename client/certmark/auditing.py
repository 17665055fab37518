"""Run every attack on a marked model, and test each result for each of the model's marks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from certmark.client import Client
from certmark.errors import CertmarkError, JobFailedError, ServiceError
from certmark_core.claims.registry import certificate_kind
from certmark_core.schemas.attack import AttackName, AttackResult, is_within
from certmark_core.schemas.base import Name, Schema
from certmark_core.schemas.spec import Id, JobSpec, Referent
from certmark_core.schemas.training import MAX_EPOCHS
from certmark_core.schemas.typed_lists import split_names
from certmark_core.schemas.watermark import DEFAULT_SIGNIFICANCE

Mark = Literal["triggers", "fingerprint", "scores"]

# Of an attack with several levels, a thief takes the strongest that costs no more accuracy.
AFFORDABLE_LOSS = 0.05

_LEVELS = {"prune": "sparsity", "quantize": "bits", "subtract": "amount"}
_HARD_RATE = 3e-3


class AuditRequest(JobSpec):
    """Attack a marked model in every way, and see which marks are still detected.

    Give each mark that it has. It runs an `attack` job for each row, and then each mark's test.
    """

    refers: ClassVar[dict[str, Referent]] = {
        "model": "model",
        "dataset": "dataset",
        "test_dataset": "dataset",
        "triggers": "dataset",
        "certificate": "certificate",
        "fingerprint": "fingerprint",
        "original": "model",
        "mark": "dataset",
    }

    kind: Literal["audit"] = "audit"
    model: Id
    dataset: Id = Field(description="The thief's data.")
    test_dataset: Id | None = Field(None, description="Where accuracy is measured.")
    triggers: Id | None = Field(None, description="The model's trigger set.")
    certificate: Id | None = Field(None, description="Its certificate for those triggers.")
    fingerprint: Id | None = Field(None, description="Its fingerprint.")
    original: Id | None = Field(None, description="The fingerprint's, if its job is not here.")
    mark: Id | None = Field(None, description="The mark in its scores.")
    epochs: float | None = Field(
        None, gt=0, le=MAX_EPOCHS, description="Of training from the stolen weights; 1 if left out."
    )
    students: Annotated[tuple[Name, ...] | None, BeforeValidator(split_names)] = Field(
        None, min_length=1, description="Architectures for `extract`; the model's own if left out."
    )
    student_epochs: float | None = Field(None, gt=0, le=MAX_EPOCHS, description="Of `extract`.")

    @model_validator(mode="after")
    def _has_a_mark(self) -> Self:
        if not (self.triggers or self.fingerprint or self.mark):
            raise ValueError("give the model's `triggers`, its `fingerprint` or its `mark`")
        if self.certificate and not self.triggers:
            raise ValueError("a `certificate` goes with its `triggers`")
        return self


class Finding(Schema):
    """One mark's test. `detected` is None if it could not be run, and `detail` then says why."""

    detected: bool | None
    detail: str


_CUT_OFF = Finding(detected=False, detail="it can be cut off")


class AuditRow(Schema):
    """The first row is the model itself. `obstacle` says why an attack could not be run.

    `distance` is in l2. `covered_by` lists the marks whose certified radius holds the change.
    """

    attack: AttackName | None
    setting: str = ""
    model: str | None = None
    accuracy: float | None = None
    distance: float | None = None
    covered_by: tuple[Mark, ...] = ()
    findings: dict[Mark, Finding] = Field(default_factory=dict)
    obstacle: str | None = None


class Audit(Schema):
    request: AuditRequest
    model_name: str
    model_sha256: str
    rows: tuple[AuditRow, ...]

    @property
    def marks(self) -> list[Mark]:
        return list(self.rows[0].findings)


def audit(client: Client, **fields: Any) -> Audit:
    """Takes the fields of `certmark audit`, with ids, and waits for all of its jobs.

    Raises CertmarkError, before any attack, if the model itself lacks one of the marks.
    """
    return _Auditor(client, AuditRequest(**fields)).run()


@dataclass(frozen=True)
class _Auditor:
    client: Client
    asked: AuditRequest

    def run(self) -> Audit:
        model, own = self.client.model(self.asked.model), self._findings(self.asked.model)
        for mark, finding in own.items():
            if not finding.detected:
                raise CertmarkError(
                    "not_marked",
                    f"The test for its {mark} fails on the model itself, so no attack was run: "
                    f"{finding.detail}",
                )
        # It is quick, and whatever stops it would stop every attack.
        before = self._attack("quantize", bits=16).before
        first = AuditRow(attack=None, model=model.id, accuracy=before.test_accuracy, findings=own)
        rows = [self._row(*each) for each in self._attacks()]
        return Audit(
            request=self.asked,
            model_name=model.name or model.files[0].name,
            model_sha256=model.sha256,
            rows=(first, *rows),
        )

    def _attacks(self) -> Iterator[tuple[AttackName, str, dict[str, Any]]]:
        """Each with its setting in words, and its job's fields."""
        asked, epochs = self.asked, self.asked.epochs or 1
        training, length = {"epochs": epochs}, f"{epochs:g} epoch{'s' * (epochs != 1)}"
        # Running statistics are outside a watermark's certificate, so only then can it apply.
        yield "finetune", f"{length}, statistics fixed", training | {"freeze_buffers": True}
        yield "finetune", f"{length} at rate {_HARD_RATE}", training | {"learning_rate": _HARD_RATE}
        yield "distill_hard", length, training
        yield "distill_soft", length, training
        yield "prune", "", {}
        yield "quantize", "", {}
        yield "disguise", "", {}
        yield "subtract", "", {}
        if asked.triggers:
            yield "gradient", "knows the triggers", {}
        if asked.fingerprint:
            yield "subtract", "knows the key", {"with_key": True, "amount": 1.01}
        for student in asked.students or (None,):
            fields = {"student": student, "epochs": asked.student_epochs}
            yield "extract", f"{student or 'same network'}, from scores", fields
            yield (
                "extract",
                f"{student or 'same network'}, from labels",
                fields | {"labels_only": True},
            )

    def _attack(self, attack: AttackName, **fields: Any) -> AttackResult:
        shared = {"model", "dataset", "test_dataset", "triggers", "certificate", "fingerprint"}
        known = self.asked.model_dump(include=shared) | {"device": self.asked.device}
        return self.client.attack(attack=attack, **known | fields).result

    def _strongest(self, attack: AttackName, fields: dict[str, Any]) -> tuple[AttackResult, str]:
        """With the level that it was run at, in words."""
        if attack == "gradient":
            return self._gradient()
        result = self._attack(attack, **fields)
        if (level := _LEVELS.get(attack)) is None or level in fields:
            return result, ""
        least = (result.before.test_accuracy or 0) - AFFORDABLE_LOSS
        affordable = [step for step in result.steps if (step.test_accuracy or 0) >= least]
        chosen = getattr(affordable[-1] if affordable else result.steps[0], level)
        return self._attack(attack, **{level: chosen}), f"{level} {chosen:g}"

    def _gradient(self) -> tuple[AttackResult, str]:
        """In ever larger balls, until most triggers are gone. A certificate sets the first."""
        radius = 0.125
        if self.asked.certificate:
            cited = self._attack("quantize", bits=16).certified
            radius = 0.99 * cited.radius if cited and cited.radius else radius
        for _ in range(5):
            result = self._attack("gradient", radius=radius, iterations=60)
            if (result.steps[-1].trigger_accuracy or 0) < 0.3:
                break
            radius *= 4
        return result, ""

    def _row(self, attack: AttackName, setting: str, fields: dict[str, Any]) -> AuditRow:
        try:
            result, level = self._strongest(attack, fields)
        except JobFailedError as error:
            if error.code == "cancelled":
                raise
            return AuditRow(attack=attack, setting=setting, obstacle=str(error))
        step = result.steps[-1]
        covered: dict[Mark, object] = {
            "triggers": step.inside_certificate and self._proves_ownership,
            # This distance is at least that of the marked weights.
            "fingerprint": step.distance_l2 is not None
            and is_within(step.distance_l2, self._radius),
        }
        return AuditRow(
            attack=attack,
            setting=setting or level,
            model=result.model,
            accuracy=step.test_accuracy,
            distance=step.distance_l2,
            covered_by=[mark for mark, holds in covered.items() if holds],
            findings=self._findings(str(result.model), has_file=attack != "extract"),
        )

    @cached_property
    def _proves_ownership(self) -> bool:
        """Whether the audit's own test must succeed within the certificate's radius."""
        if self.asked.certificate is None:
            return False
        view = self.client.certificate(self.asked.certificate)
        signed = dict(certificate_kind(view).read(view.predicate))
        return (
            bool(signed.get("proves_ownership")) and signed["significance"] <= DEFAULT_SIGNIFICANCE
        )

    @cached_property
    def _threshold(self) -> int:
        """The matches that the model itself needs."""
        job = self.client.verify_ownership(
            model=self.asked.model, triggers=str(self.asked.triggers)
        )
        return job.result.threshold or job.result.count + 1

    @cached_property
    def _radius(self) -> float:
        """The fingerprint's, in l2."""
        if self.asked.fingerprint is None:
            return 0.0
        ball = self._attack("quantize", bits=16, certificate=None).certified
        return ball.radius if ball else 0.0

    @cached_property
    def _original(self) -> str:
        if self.asked.original:
            return self.asked.original
        jobs = [
            each.job for each in self.client.fingerprints() if each.id == self.asked.fingerprint
        ]
        if not jobs:
            raise CertmarkError(
                "not_found", "This project has no such fingerprint. List them to find its id."
            )
        try:
            return str(self.client.job(jobs[0] or "none").settings["model"])
        except ServiceError as error:
            raise CertmarkError(
                "not_found", "The fingerprint's job is not here: give `original`."
            ) from error

    def _findings(self, model: str, *, has_file: bool = False) -> dict[Mark, Finding]:
        """`has_file` says that the model was made by someone who holds the marked one."""
        tests: Sequence[tuple[Mark, object, Any]] = (
            ("triggers", self.asked.triggers, self._by_triggers),
            ("fingerprint", self.asked.fingerprint, self._by_fingerprint),
            ("scores", self.asked.mark, (lambda _: _CUT_OFF) if has_file else self._by_scores),
        )
        found = {}
        for mark, _, test in (each for each in tests if each[1]):
            try:
                found[mark] = test(model)
            except JobFailedError as error:
                if error.code == "cancelled":
                    raise
                found[mark] = Finding(detected=None, detail=str(error))
        return found

    def _by_triggers(self, model: str) -> Finding:
        result = self.client.verify_ownership(
            model=model, triggers=str(self.asked.triggers), certificate=self.asked.certificate
        ).result
        if result.decision is None:
            detail = "The service did not draw these triggers' labels, so they prove nothing."
            return Finding(detected=None, detail=detail)
        detail = f"{result.matches} of {result.count}"
        if model != self.asked.model and "network_not_fixed" in {n.code for n in result.warnings}:
            # An attack saves a `.pt2` as two files. A thief would ship one, as the owner does.
            return Finding(detected=result.matches >= self._threshold, detail=detail)
        return Finding(detected=result.decision == "detected", detail=detail)

    def _by_fingerprint(self, model: str) -> Finding:
        for match in self.client.trace(model=model, original=self._original).result.matches:
            if match.fingerprint == self.asked.fingerprint:
                detail = f"score {match.score:.1f}"
                return Finding(detected=match.decision == "detected", detail=detail)
        return Finding(detected=None, detail="The fingerprint was not made from `original`.")

    def _by_scores(self, model: str) -> Finding:
        result = self.client.verify_scores(model=model, mark=str(self.asked.mark)).result
        return Finding(detected=result.decision == "detected", detail=f"p {result.p_value:.2g}")
