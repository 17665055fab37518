"""What the readers tell the user: refusals, repairs and warnings.

Text from a user's files is never trusted, and reaches a message only through `printable`.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from certmark_core.schemas.base import Notice
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import InputError


def printable(text: object, most: int = 200) -> str:
    """`text` at a bounded length, with `?` for whatever a terminal or a database could obey."""
    whole = str(text)
    if len(whole) > most:
        whole = f"{whole[: most // 2]}…{whole[1 - most // 2 :]}"
    return "".join(character if character.isprintable() else "?" for character in whole)


def quoted(text: str) -> str:
    return f"`{printable(text, 100)}`"


def listing(names: Iterable[str], most: int = 8) -> str:
    """The first few names, and how many more there are."""
    every = list(names)
    first = ", ".join(map(printable, every[:most]))
    return first if len(every) <= most else f"{first} and {len(every) - most:,} more"


def listed(names: Iterable[str], most: int = 6) -> str:
    """`listing`, with each name quoted."""
    return listing(map(quoted, names), most)


def shape_text(shape: Sequence[int]) -> str:
    return printable("×".join(map(str, shape))) or "a scalar"


def damaged(name: str, reason: str) -> InputError:
    return InputError(
        "damaged_file",
        f"{quoted(name)} is damaged or cut short: {reason}.",
        "Save it again, and upload the whole file.",
    )


@contextmanager
def refusing_damage(name: str, *, is_wrapped: bool = False) -> Iterator[None]:
    """Refuse the file as damaged, whatever a library raises on it: bad bytes can cause any error.

    `is_wrapped` says that the library raises its own error over the one that gives the reason.
    """
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = (error.__context__ or error) if is_wrapped else error
        reason = str(cause).strip().partition("\n")[0].rstrip(".") or "it cannot be decoded"
        raise damaged(name, printable(reason)) from error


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
