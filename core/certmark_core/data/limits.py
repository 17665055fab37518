"""How much an upload of data may hold. Each limit is checked before the memory is spent."""

from dataclasses import dataclass

from certmark_core.schemas.errors import InputError


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str
    remedy: str = "Upload a part of the data."

    def require(self, amount: int, subject: str) -> None:
        """Refuse `subject`, a noun phrase that can open a sentence, if `amount` is too much."""
        if amount > self.most:
            raise InputError(
                "too_large",
                f"{subject} is past the limit of {self.most:,} {self.unit}.",
                self.remedy,
            )


FILE_BYTES = Limit(4 * 2**30, "bytes in one file")
UNPACKED_BYTES = Limit(8 * 2**30, "bytes once unpacked")
MEMBERS = Limit(500_000, "files and folders")
DATA_BYTES = Limit(4 * 2**30, "bytes in memory (one for a uint8 element, four for any other)")
ROWS = Limit(10_000_000, "inputs")
CLASSES = Limit(100_000, "classes", "Check that the labels are classes, numbered from 0.")
