"""The rows that a job takes of a data set, and whether they stand for the whole."""

import numpy as np
from numpy.typing import NDArray

from certmark_core.schemas.inputs import CertifyInputs, Coverage


def taken_rows(spec: CertifyInputs, size: int, seed: int) -> NDArray[np.int64]:
    """In rising order: the first `limit`, a `sample` drawn without replacement, or all."""
    if spec.sample is None or spec.sample >= size:
        return np.arange(min(size, spec.limit or size))
    return np.sort(np.random.default_rng(seed).choice(size, spec.sample, replace=False))


def coverage(spec: CertifyInputs, labels: NDArray[np.int64], rows: NDArray[np.int64]) -> Coverage:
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
