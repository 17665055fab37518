"""What each reader hands back, and the check on the options that it has no use for."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from certmark_core.data.labels import Labels
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import InputError


@dataclass(frozen=True)
class Reading:
    format: str
    x: NDArray[Any]
    labels: Labels
    feature_names: tuple[str, ...] | None = None


def require_only(options: DatasetOptions, used: set[str], what: str) -> None:
    """Refuse an option that would change nothing, since the user expects something else."""
    for name in options.model_dump(exclude=used, exclude_none=True):
        raise InputError(
            "unused_option",
            f"The upload holds {what}, to which `{name}` does not apply.",
            "Leave it out.",
        )
