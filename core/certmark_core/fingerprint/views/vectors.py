"""φ in each view, a block at a time and in the order of the original's marked weights."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from certmark_core.claims.fingerprint.figures import LEAST_VALUE, MOST_VALUE
from certmark_core.models.stored.opening import open_tensors
from certmark_core.models.stored.quantised import with_real_values
from certmark_core.models.stored.tensors import StoredTensor, TensorFiles, row_blocks
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.fingerprint import View

T = TypeVar("T")
# From a marked tensor's name to what stands in its place, if anything does.
Source = Callable[[str], StoredTensor | None]

_OF_SIGNS = ("signs", "aligned_signs")


def open_suspect(files: Sequence[NamedFile], originals_key: str | None) -> TensorFiles:
    """A suspect's real values. The options of its upload are the claimant's, and play no part."""
    files = sorted(files, key=lambda file: file.name)
    return with_real_values(open_tensors(files, originals_key, or_first=True))


def by_name(tensors: Mapping[str, StoredTensor]) -> Source:
    return tensors.get


def under_first_names(by_name: Mapping[str, T], tied: Mapping[str, str]) -> dict[str, T]:
    """Saving a model may keep any one name of a tied tensor, so the others stand in for it."""
    present = sorted(tied.keys() & by_name.keys(), reverse=True)
    return {**{tied[name]: by_name[name] for name in present}, **by_name}


def plain_views(suspect: TensorFiles, tied: Mapping[str, str]) -> dict[View, Source]:
    """The views that need neither the original nor any fitting."""
    source = by_name(under_first_names(suspect.tensors, tied))
    return {"values": source, "signs": source}


def usable(block: Tensor) -> Tensor:
    """In float64, with 0 for whatever is not finite or has no finite, non-zero square."""
    values = block.double()
    if block.dtype != torch.float64 and math.isfinite(values.sum()):
        return values
    sizes = values.abs()
    return torch.where((sizes > LEAST_VALUE) & (sizes < MOST_VALUE), values, 0)


def blocks_of(
    sources: Mapping[View, Source], shapes: Mapping[str, tuple[int, ...]], all_of_it: bool = False
) -> Iterator[tuple[str, int, Tensor]]:
    """A tensor's name, an element's number in it, and φ from there on as (views, elements).

    A tensor that is missing or has another shape is zeros, and is skipped unless `all_of_it`.
    """
    for name, shape in shapes.items():
        found = {source: source(name) for source in set(sources.values())}
        fitting = {source: each for source, each in found.items() if each and each.shape == shape}
        width = math.prod(shape[1:])
        for rows in row_blocks(shape) if fitting or all_of_it else ():
            read = {source: usable(each.rows(rows)).reshape(-1) for source, each in fitting.items()}
            count = (rows.stop - rows.start) * width
            vectors = [
                torch.zeros(count, dtype=torch.float64)
                if source not in read
                else read[source].sign()
                if view in _OF_SIGNS
                else read[source]
                for view, source in sources.items()
            ]
            together = torch.stack(vectors) if len(vectors) > 1 else vectors[0][None]
            yield name, rows.start * width, together
