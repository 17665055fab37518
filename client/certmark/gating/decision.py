"""What a policy made of a model."""

from dataclasses import dataclass, field

from certmark.gating.schema import Check
from certmark_core.schemas.spec import Verdict
from certmark_core.schemas.statement import Statement


@dataclass(frozen=True)
class Outcome:
    """One check. With no certificate that counts for it, `statement` is None and it fails.

    `certificate` is the id, or offline the name under which the envelope was given. `notes` say
    why others did not count, or what could not be checked. With any `objections` to how the model
    was read, it fails whatever its certificate's verdict.
    """

    check: Check
    certificate: str | None = None
    envelope: bytes | None = field(default=None, repr=False)
    statement: Statement | None = field(default=None, repr=False)
    notes: tuple[str, ...] = ()
    objections: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        if self.statement is None or self.objections:
            return False
        return bool(self.statement.predicate["verdict"] == "pass")


@dataclass(frozen=True)
class Decision:
    """True only for a pass. `refused` names each given certificate that did not hold up.

    `sha256` is of the model's files, and None if there were none to check.
    """

    model: str
    sha256: str | None
    outcomes: tuple[Outcome, ...]
    refused: tuple[str, ...] = ()
    revocations_checked: bool = False
    registry_note: str | None = None

    @property
    def passed(self) -> bool:
        return bool(self.outcomes) and all(o.passed for o in self.outcomes) and not self.refused

    @property
    def verdict(self) -> Verdict:
        return "pass" if self.passed else "fail"

    def __bool__(self) -> bool:
        return self.passed
