"""What the readers tell the user: refusals, repairs and warnings.

Text from a user's files is never trusted, and reaches a message only through `printable`.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from certmark_core.schemas.base import Notice
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import InputError

MAX_SHOWN = 100


def printable(text: str) -> str:
    """`text` at a bounded length, with `?` for whatever a terminal or a database could obey."""
    if len(text) > MAX_SHOWN:
        text = f"{text[: MAX_SHOWN // 2]}…{text[1 - MAX_SHOWN // 2 :]}"
    return "".join(character if character.isprintable() else "?" for character in text)


def quoted(text: str) -> str:
    return f"`{printable(text)}`"


def listed(names: Iterable[str], most: int = 6, shown: Callable[[str], str] = quoted) -> str:
    """The first few names, and how many more there are."""
    every = list(names)
    first = ", ".join(map(shown, every[:most]))
    return first if len(every) <= most else f"{first} and {len(every) - most:,} more"


def shape_text(shape: Sequence[int]) -> str:
    return printable("×".join(map(str, shape))) or "a scalar"


def damaged(name: str, reason: str) -> InputError:
    return InputError(
        "damaged_file",
        f"{quoted(name)} is damaged or incomplete: {reason}.",
        "Save it again, and upload the whole file.",
    )


@contextmanager
def refusing_damage(name: str) -> Iterator[None]:
    """Blame the file for whatever a decoder raises: they raise most anything on bad bytes."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise damaged(name, printable(str(error).rstrip(".") or "it cannot be decoded")) from error


@dataclass
class Report:
    """What a reader changed or doubted on the way to a data set."""

    repairs: list[Notice] = field(default_factory=list)
    warnings: list[Notice] = field(default_factory=list)

    def repair(self, code: str, message: str) -> None:
        self.repairs.append(Notice(code=code, message=message))

    def warn(self, code: str, message: str) -> None:
        self.warnings.append(Notice(code=code, message=message))

    def skipped(self, code: str, what: str, names: Collection[str]) -> None:
        if names:
            self.repair(code, f"Ignored {what}: {listed(names)}.")


def require_only(options: DatasetOptions, used: set[str], what: str) -> None:
    """Refuse an option that would change nothing, since the user expects something else."""
    for name in options.model_dump(exclude=used, exclude_none=True):
        raise InputError(
            "unused_option",
            f"The upload holds {what}, to which `{name}` does not apply.",
            "Leave it out.",
        )
