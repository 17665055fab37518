"""Labelled inputs, the cache that keeps them once read, and the rows that a job takes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from certmark_core.data.class_numbers import Labels
from certmark_core.data.messages import Report
from certmark_core.data.tokens import is_text
from certmark_core.schemas.base import Notice
from certmark_core.schemas.datasets import DatasetInfo, Matching
from certmark_core.schemas.inputs import CertifyInputs, Coverage


@dataclass(frozen=True)
class Dataset:
    """`x` is uint8 pixels, finite float32 values or texts, one row per input; `y` is its class.

    The other fields are set once it is `matched` to a model: whether its "columns" and its
    "classes" were `compared` with the model's names, what that changed, and what it has to say.
    """

    x: NDArray[Any]
    y: NDArray[np.int64]
    info: DatasetInfo
    compared: frozenset[str] = frozenset()
    matching: Matching | None = None
    notices: tuple[Notice, ...] = ()

    @classmethod
    def of(
        cls,
        format: str,
        x: NDArray[Any],
        labels: Labels,
        report: Report,
        feature_names: tuple[str, ...] | None = None,
    ) -> Self:
        info = DatasetInfo(
            format=format,
            count=len(x),
            shape=x.shape[1:],
            dtype="text" if is_text(x) else x.dtype.name,
            classes=labels.classes,
            class_names=labels.names,
            feature_names=feature_names,
            repairs=tuple(report.repairs),
            warnings=tuple(report.warnings),
        )
        return cls(x, labels.y, info)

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


def taken_rows(spec: CertifyInputs, size: int, seed: int) -> NDArray[np.int64]:
    """In rising order: the first `limit`, a `sample` drawn without replacement, or all."""
    if spec.sample is None or spec.sample >= size:
        return np.arange(min(size, spec.limit or size))
    return np.sort(np.random.default_rng(seed).choice(size, spec.sample, replace=False))


def coverage(spec: CertifyInputs, labels: NDArray[np.int64], rows: NDArray[np.int64]) -> Coverage:
    """How well `rows` stand for a data set with these `labels`."""
    classes, whole = np.unique(labels, return_counts=True)
    taken = np.bincount(classes.searchsorted(labels[rows]), minlength=len(classes))
    needed = spec.require.accuracy if spec.require else np.inf
    return Coverage(
        rows=len(labels),
        classes=len(classes),
        classes_taken=int((taken > 0).sum()),
        labels_taken=classes[taken > 0].tolist(),
        is_easy=bool(((taken / len(rows) >= needed) & (whole / len(labels) < needed)).any()),
    )
