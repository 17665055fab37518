"""Labelled inputs, and the cache that keeps them once read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from certmark_core.schemas.datasets import DatasetInfo


@dataclass(frozen=True)
class Dataset:
    """`x` is uint8 pixels or finite float32 values, one row per input; `y` is a class for each."""

    x: NDArray[Any]
    y: NDArray[np.int64]
    info: DatasetInfo

    def __len__(self) -> int:
        return len(self.y)

    def save(self, folder: Path) -> None:
        np.save(folder / "x.npy", self.x)
        np.save(folder / "y.npy", self.y)
        (folder / "info.json").write_text(self.info.model_dump_json(), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Open what `save` wrote. The inputs are mapped, so only the rows used are read."""
        return cls(
            np.load(folder / "x.npy", mmap_mode="r"),
            np.load(folder / "y.npy"),
            DatasetInfo.model_validate_json((folder / "info.json").read_bytes()),
        )
