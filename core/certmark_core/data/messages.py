"""Words for the user about their files, whose own text is never trusted."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

from certmark_core.schemas.errors import InputError

MAX_SHOWN = 100


def printable(text: str) -> str:
    """`text` at a bounded length, with `?` for whatever a terminal or a database could obey."""
    if len(text) > MAX_SHOWN:
        text = f"{text[: MAX_SHOWN // 2]}…{text[1 - MAX_SHOWN // 2 :]}"
    return "".join(character if character.isprintable() else "?" for character in text)


def quoted(text: str) -> str:
    return f"`{printable(text)}`"


def listed(names: Collection[str], most: int = 6) -> str:
    """The first few names, and how many more there are."""
    first = ", ".join(quoted(name) for name in islice(names, most))
    return first if len(names) <= most else f"{first} and {len(names) - most:,} more"


def shape_text(shape: Sequence[int]) -> str:
    return printable("×".join(map(str, shape))) or "a single number"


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
