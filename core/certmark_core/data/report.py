"""What a reader changed or doubted on the way to a data set."""

from collections.abc import Collection
from dataclasses import dataclass, field

from certmark_core.data.messages import listed
from certmark_core.schemas.base import Notice


@dataclass
class Report:
    repairs: list[Notice] = field(default_factory=list)
    warnings: list[Notice] = field(default_factory=list)

    def repair(self, code: str, message: str) -> None:
        self.repairs.append(Notice(code=code, message=message))

    def warn(self, code: str, message: str) -> None:
        self.warnings.append(Notice(code=code, message=message))

    def skipped(self, code: str, what: str, names: Collection[str]) -> None:
        if names:
            self.repair(code, f"Ignored {what}: {listed(names)}.")
