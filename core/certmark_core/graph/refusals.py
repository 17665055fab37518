"""Limits on a graph, and how a model that cannot be translated is refused."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from certmark_core.data.messages import listing, printable
from certmark_core.schemas.errors import InputError

MAX_NODES = 20_000
MAX_TENSORS = 20_000
MAX_RANK = 8
MAX_NAME_LENGTH = 1_000
MAX_BATCH = 65_536
MAX_STORED_ELEMENTS = 500_000_000
MAX_FOLDED_ELEMENTS = 2**25
# The last three are for one input.
MAX_VALUE_ELEMENTS = 2**26
MAX_LIVE_ELEMENTS = 2**28
MAX_OPERATIONS = 10**12

WITH_THE_FILE_ALONE = (
    "The file as it is can still be fingerprinted and traced, and `verify-ownership` takes its "
    "answers as `predictions`."
)
_SUPPORTED = (
    "To be run, the network must be built from what docs/reference/operators.md lists. "
    "A `.pt2` is best saved without `run_decompositions()`. " + WITH_THE_FILE_ALONE
)


class UnsupportedVariantError(Exception):
    """A known operator in a form that has no translation. The text follows "Conv with"."""


def require_within(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(
            "too_large",
            f"The model has {count:,} {what}; the limit is {limit:,}.",
            "Use a smaller model or a smaller input.",
        )


def unsupported_operators(names: Iterable[str], advice: str = "") -> InputError:
    return InputError(
        "unsupported_operator",
        f"The model needs operators that are not supported: {listing(sorted(set(names)), 50)}.",
        advice + _SUPPORTED,
    )


@contextmanager
def refusing(subject: str) -> Iterator[None]:
    """Turn any failure in reading `subject` into a refusal that names it.

    A damaged file can break a parser or a kernel in any way, so no narrower class would do.
    """
    try:
        yield
    except InputError:
        raise
    except UnsupportedVariantError as variant:
        cause = f"{printable(subject)} with {printable(variant)} is not supported."
        raise InputError("unsupported_operator", cause, _SUPPORTED) from None
    except Exception as error:
        reason = printable(str(error).strip().partition("\n")[0])
        raise InputError(
            "damaged_model",
            f"{printable(subject)} cannot be read ({type(error).__name__}: {reason}).",
            "Check that the file is complete and runs in its own library, and that any "
            "`input_shape` is right.",
        ) from error
