"""The file of counterexamples: `index` into the data set, `x` as the model takes it, and `y`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap
from torch import Tensor

FILE_NAME = "counterexamples.npz"


def save_part(path: Path, index: Tensor, points: Tensor, labels: Tensor) -> None:
    np.savez(path, index=index.cpu().numpy(), x=points.cpu().numpy(), y=labels.cpu().numpy())


def join_parts(parts: Sequence[Path], folder: Path) -> Path:
    """One file in the data set's order, with only one part in memory at a time."""
    indices, labels = [], []
    for part in parts:
        with np.load(part) as arrays:
            indices.append(arrays["index"])
            labels.append(arrays["y"])
    with np.load(parts[0]) as arrays:
        shape = arrays["x"].shape[1:]
    index = np.concatenate(indices)
    order = index.argsort()
    scratch = folder / "points.npy"
    points = open_memmap(scratch, "w+", np.float32, (len(index), *shape))
    for part, rows in zip(parts, indices, strict=True):
        with np.load(part) as arrays:
            points[index.searchsorted(rows, sorter=order)] = arrays["x"]
    np.savez(folder / FILE_NAME, index=index[order], x=points, y=np.concatenate(labels)[order])
    del points
    scratch.unlink()
    return folder / FILE_NAME
