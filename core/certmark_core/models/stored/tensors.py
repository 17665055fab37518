"""Stored tensors, which are read a block of rows at a time so that their size does not matter."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from certmark_core.models.formats import Format
from certmark_core.schemas.files import NamedFile

# Large enough to hide the cost of each call, and small enough to stay in cache.
BLOCK_ELEMENTS = 1 << 18


def row_blocks(shape: Sequence[int], elements: int = BLOCK_ELEMENTS) -> Iterator[slice]:
    """Slices of axis 0, each of about so many elements and of at least one row."""
    step = max(1, elements // max(1, math.prod(shape[1:])))
    return (slice(at, min(at + step, shape[0])) for at in range(0, shape[0], step))


def raw_bytes(values: Tensor) -> memoryview:
    return values.contiguous().reshape(-1).view(torch.uint8).numpy().data


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """One that is `loaded`, or else one that lies at `offset` in `file`, row after row.

    For a loaded one, `offset` is where its whole storage lies, if the file holds that as it is.
    `view` is that tensor before any sign was applied, so it shows which numbers the file shares.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    file: NamedFile
    offset: int | None
    loaded: Tensor | None = None
    view: Tensor | None = None

    @classmethod
    def of(cls, loaded: Tensor, file: NamedFile, offset: int | None = None) -> "StoredTensor":
        # PyTorch may note a sign or a conjugate beside the stored bytes.
        offset = None if loaded.is_neg() or loaded.is_conj() else offset
        values = loaded.detach().resolve_conj().resolve_neg()
        return cls(tuple(loaded.shape), loaded.dtype, file, offset, values, loaded.detach())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def is_real(self) -> bool:
        """Eight-bit floats come with scales, and mean nothing without them."""
        return self.dtype.is_floating_point and self.dtype.itemsize > 1

    def rows(self, rows: slice) -> Tensor:
        """As (rows, everything else), in the stored type. It must not be changed in place."""
        count = rows.stop - rows.start
        if self.loaded is not None:
            return self.loaded.view(self.shape or (1,))[rows].reshape(count, -1)
        assert self.offset is not None
        # Read and not mapped, since mapped pages would count against the worker's memory.
        content = np.empty(count * self.row_bytes, np.uint8)
        with self.file.path.open("rb", buffering=0) as stream:
            stream.seek(self.offset + rows.start * self.row_bytes)
            if stream.readinto(content.data) != len(content):
                raise EOFError(f"{self.file.path} is shorter than its header says")
        return torch.from_numpy(content).view(self.dtype).view(count, -1)

    def blocks(self) -> Iterator[Tensor]:
        return map(self.rows, row_blocks(self.shape or (1,)))

    def whole(self) -> Tensor:
        if self.loaded is not None:
            return self.loaded
        return torch.cat(list(self.blocks())).view(self.shape)

    def equals(self, other: "StoredTensor") -> bool:
        if (self.shape, self.dtype) != (other.shape, other.dtype):
            return False
        return all(map(torch.equal, self.blocks(), other.blocks()))


def views_of(tensors: Mapping[str, StoredTensor]) -> dict[str, Tensor]:
    """Those that can share numbers. One that is read from its file has bytes of its own."""
    return {name: each.view for name, each in tensors.items() if each.view is not None}


@dataclass(frozen=True)
class TensorFiles:
    """A model's tensors by name, leaving out empty ones, and all its `files`.

    `key` is the set of weights that was chosen, and `others` are the tensors outside it, such as an
    average or an optimiser's state. `unread` counts the elements of those that cannot be read.
    `scaled` gives the names of a quantised tensor's scale and zero point, and their axis, where
    the file says which those are. `stale` are earlier values of `tensors`, which a `.pt2` holds
    when its weights come from a second file. `external_data` is as in `ModelInfo`.
    """

    format: Format
    files: Sequence[NamedFile]
    tensors: Mapping[str, StoredTensor]
    key: str = "."
    others: Mapping[str, StoredTensor] = field(default_factory=dict)
    unread: int = 0
    scaled: Mapping[str, tuple[str, str | None, int]] = field(default_factory=dict)
    stale: Mapping[str, StoredTensor] = field(default_factory=dict)
    external_data: dict[str, str] | None = None

    @property
    def beside(self) -> dict[str, StoredTensor]:
        """Every tensor that could stand in for those in `tensors`."""
        differing = {
            f"{name} in {each.file.name}": each
            for name, each in self.stale.items()
            if name not in self.tensors or not each.equals(self.tensors[name])
        }
        return {**self.others, **differing}

    @property
    def elements(self) -> int:
        """All that the files store."""
        return self.unread + sum(
            each.size for each in (*self.tensors.values(), *self.beside.values())
        )
