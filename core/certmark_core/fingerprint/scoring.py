"""Where a suspect's views meet the keys. Sums are taken in float64, a block at a time."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch

from certmark_core.certificates.envelope import expect
from certmark_core.claims.fingerprint.evidence import Named
from certmark_core.claims.fingerprint.figures import score_of
from certmark_core.fingerprint.key import UNIT, Key
from certmark_core.fingerprint.views.vectors import (
    Source,
    blocks_of,
    by_name,
    open_suspect,
    plain_views,
)
from certmark_core.models.stored.tensors import StoredTensor, raw_bytes
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.fingerprint import Sums, View
from certmark_core.schemas.issued import Opening, Shapes


def scores(
    sources: Mapping[View, Source], shapes: Shapes, keys: Sequence[Key]
) -> list[dict[View, float]]:
    """For each key, its score z in each view."""
    products = torch.zeros(len(keys), len(sources), dtype=torch.float64)
    squares = torch.zeros(len(sources), dtype=torch.float64)
    for name, start, vectors in blocks_of(sources, shapes):
        squares += torch.linalg.vecdot(vectors, vectors)
        for row, key in zip(products, keys, strict=True):
            row.addmv_(vectors, torch.from_numpy(key.units(name, start, vectors.shape[1])).double())
    return [
        dict(zip(sources, map(score_of, row, squares.tolist()), strict=True))
        for row in (products * UNIT).tolist()
    ]


def sums_of(tensors: Mapping[str, StoredTensor], shapes: Shapes, key: Key) -> Sums:
    """What the radius of the `values` view follows from."""
    product = squares = 0.0
    above = np.zeros(6, np.int64)
    for name, start, (values,) in blocks_of({"values": by_name(tensors)}, shapes, all_of_it=True):
        sizes = np.abs(units := key.units(name, start, len(values)))
        product += float(values @ torch.from_numpy(units).double())
        squares += float(values @ values)
        above[:5] += [np.count_nonzero(sizes >= size) for size in range(5)]
    return Sums(product=product * UNIT, squares=squares, key_sizes=(-np.diff(above)).tolist())


def digests_of(tensors: Mapping[str, StoredTensor], names: Iterable[str]) -> dict[str, str]:
    """The SHA-256 of each named tensor's type, shape and values."""
    found = {}
    for name in names:
        digest = hashlib.sha256(f"{tensors[name].dtype}{list(tensors[name].shape)}".encode())
        for block in tensors[name].blocks():
            digest.update(raw_bytes(block))
        found[name] = digest.hexdigest()
    return found


def require_same_scores(suspect: Sequence[NamedFile], named: Named, opening: Opening) -> None:
    """Raise CheckError unless the views that need no fitting give the signed scores."""
    made = named.commitment
    views = plain_views(open_suspect(suspect, made.model.read_as.get("checkpoint_key")), made.tied)
    [found] = scores(views, made.tensors, [Key.of(opening)])
    for view, score in found.items():
        holds = math.isclose(named.scores.get(view, math.nan), score, rel_tol=1e-6, abs_tol=1e-6)
        expect(holds, f"The suspect's `{view}` score is {score:.4g}, and not the signed one.")
