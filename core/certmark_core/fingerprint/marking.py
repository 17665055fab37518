"""Choose the tensors to mark, and add a key to them: w = w₀ + ρ·a·k, with a the rms of w₀'s row."""

import math
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from certmark_core.data.messages import listing, printable
from certmark_core.fingerprint.key import UNIT, Key
from certmark_core.models.model import Model
from certmark_core.models.stored.quantised import is_mask, quantised_names
from certmark_core.models.stored.tensors import StoredTensor, TensorFiles, row_blocks
from certmark_core.schemas.base import Notice, Schema
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.issued import Shapes

# Integer matrices up to this share of a model are taken for tables, and not for quantised weights.
_TABLES_SHARE = 0.02


class Marked(Schema):
    """`tied` takes each further name of a marked tensor to the one in `tensors`."""

    tensors: Shapes
    tied: dict[str, str]


def choose_marked(
    opened: TensorFiles, model: Model | None, patterns: Sequence[str] | None
) -> Marked:
    """Every floating-point matrix or kernel: with a `model`, those that its graph trains."""
    quantised = [name for name in quantised_names(opened) if not is_mask(opened.tensors[name])]
    if sum(opened.tensors[name].size for name in quantised) > _TABLES_SHARE * opened.elements:
        raise InputError(
            "quantised_original",
            f"These weights are quantised, and too coarse to mark: {listing(quantised)}.",
            "Fingerprint the floating-point model, and quantise the copy: its mark survives that.",
        )
    matrices = {name: each for name, each in opened.tensors.items() if _is_markable(each)}
    own = set(matrices) if model is None else matrices.keys() & trainable(model)
    firsts: dict[object, list[str]] = {}
    tied = {}
    # A format that cannot share a tensor stores it twice, so equal tensors count as one.
    for name in sorted(matrices, key=lambda name: (name not in own, name)):
        tensor = matrices[name]
        alike = firsts.setdefault((tensor.shape, float(next(tensor.blocks()).sum())), [])
        is_separate = model is not None and name in own
        if first := not is_separate and next((n for n in alike if tensor.equals(matrices[n])), ""):
            tied[name] = first
        elif name in own:
            alike.append(name)
    chosen = _matching({name: tied.get(name, name) for name in sorted({*own, *tied})}, patterns)
    if patterns is None:
        _require_mostly_markable(opened, sum(matrices[name].size for name in chosen))
    return Marked(
        tensors={name: matrices[name].shape for name in sorted(chosen)},
        tied={name: first for name, first in tied.items() if first in chosen},
    )


def _require_mostly_markable(opened: TensorFiles, marked: int) -> None:
    """A binarised or fixed-point network keeps its weights in what looks like masks or tables."""
    coarse = {
        name: each.size
        for name, each in opened.tensors.items()
        if is_masking(each) or not each.is_real
    }
    if (count := sum(coarse.values())) > marked:
        largest = sorted(coarse, key=lambda name: -coarse[name])
        raise InputError(
            "quantised_original",
            f"Only {marked:,} weights can be marked, beside {count:,} numbers that are whole or "
            f"take two values: {listing(largest, 4)}.",
            "Fingerprint the floating-point model. To mark the rest alone, set `parameters`, such "
            "as to `*`: its certificate then says so.",
        )


def is_masking(tensor: StoredTensor) -> bool:
    return len(tensor.shape) > 1 and is_mask(tensor)


def _is_markable(tensor: StoredTensor) -> bool:
    # A view that repeats its numbers has no room for a value of the key in each place.
    steps = () if tensor.loaded is None else zip(tensor.shape, tensor.loaded.stride(), strict=True)
    repeats = any(size > 1 and stride == 0 for size, stride in steps)
    return tensor.is_real and len(tensor.shape) > 1 and not repeats and not is_mask(tensor)


def trainable(model: Model) -> list[str]:
    """The graph's weights, less those that hold a copy for each example of a batch."""
    has_copies = any(repair.code == "repeated_weights" for repair in model.info.repairs)
    return [
        name
        for name, each in model.graph.weights.items()
        if not has_copies
        or not any(
            n > 1 and (each == each.narrow(at, 0, 1)).all() for at, n in enumerate(each.shape)
        )
    ]


def _matching(firsts: Mapping[str, str], patterns: Sequence[str] | None) -> set[str]:
    if not firsts:
        raise InputError(
            "too_small",
            "The model has no matrix of trained floating-point weights to mark.",
            "Upload a trained network. A linear model from scikit-learn has no such tensor.",
        )
    chosen = set()
    for pattern in patterns or ("*",):
        if not (matched := {first for name, first in firsts.items() if fnmatchcase(name, pattern)}):
            raise InputError(
                "no_such_parameter",
                f"The pattern {pattern!r} matches none of the model's weight matrices.",
                f"Use names such as {listing(firsts, 4)}, or `*` wildcards.",
            )
        chosen |= matched
    return chosen


def unmarked_tensors(opened: TensorFiles, marked: Sequence[StoredTensor]) -> list[StoredTensor]:
    """All that the files store beside `marked`, less repeats of a marked tensor."""
    return [
        tensor
        for tensor in (*opened.tensors.values(), *opened.beside.values())
        if tensor not in marked and not any(map(tensor.equals, marked))
    ]


def unmarked_weights(beside: Mapping[str, StoredTensor]) -> Iterator[Notice]:
    if names := [name for name, each in beside.items() if len(each.shape) > 1]:
        yield Notice(
            code="unmarked_weights",
            message=f"The files also hold matrices that are not marked: {listing(names, 4)}. If "
            "they are weights, such as an average, a recipient can use them in the copy's place. "
            "Save the weights that you ship by themselves.",
        )


def mostly_unmarked(
    opened: TensorFiles,
    marked: Sequence[StoredTensor],
    patterns: Sequence[str] | None,
    idle: int = 0,
) -> Iterator[Notice]:
    """Of all real numbers but masks, if they outnumber the `marked` less the `idle` among those."""
    if patterns is not None:
        return
    rest = unmarked_tensors(opened, marked)
    fixed = {
        name: each.size
        for name, each in opened.tensors.items()
        if each in rest and each.is_real and not is_masking(each)
    }
    if opened.unread:
        fixed["those outside any named tensor"] = opened.unread
    if (count := sum(fixed.values())) > (few := sum(each.size for each in marked) - idle):
        yield Notice(
            code="mostly_unmarked",
            message=f"The mark lies in {few:,} weights, beside {count:,} numbers that have none: "
            f"{listing(sorted(fixed, key=lambda name: -fixed[name]), 4)}. If those are the "
            "matrices of layers, make them parameters of that shape and fingerprint it again.",
        )


def row_sizes(rows: Tensor) -> Tensor:
    """a, as (rows, 1)."""
    sizes: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float64)
    return (sizes / math.sqrt(rows.shape[1])).to(rows.dtype)


def not_finite(name: str) -> InputError:
    return InputError(
        "non_finite_weights",
        f"The tensor {printable(name)} holds NaN, or values at or beyond the end of its type.",
        "Training probably diverged: upload an earlier checkpoint.",
    )


def marked_rows(rows: Tensor, name: str, first_row: int, key: Key, strength: float) -> Tensor:
    """Some rows of a tensor with the key added, in float32 at the least."""
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    sizes = row_sizes(rows)
    units = torch.from_numpy(key.units(name, first_row * rows.shape[1], rows.numel()))
    return torch.addcmul(rows, units.to(rows).view(rows.shape), sizes, value=strength * UNIT)


def marked_blocks(tensor: StoredTensor, name: str, key: Key, strength: float) -> Iterator[Tensor]:
    for rows in row_blocks(tensor.shape):
        yield marked_rows(tensor.rows(rows), name, rows.start, key, strength)


def marked_weights(
    weights: Mapping[str, Tensor], marked: Marked, key: Key, strength: float
) -> dict[str, Tensor]:
    """A graph's weights, with the key added to the marked ones."""
    return {
        name: marked_rows(each.flatten(1), name, 0, key, strength).view(each.shape)
        if name in marked.tensors
        else each
        for name, each in weights.items()
    }


def highest_score(opened: TensorFiles, marked: Marked) -> float:
    """Σa/‖w₀‖₂. A copy at strength ρ scores about ρ/√(1 + ρ²) times this."""
    total = squares = 0.0
    for name in marked.tensors:
        for block in map(Tensor.double, opened.tensors[name].blocks()):
            total += float(row_sizes(block).sum()) * block.shape[1]
            squares += float(block.square().sum())
    return total / math.sqrt(squares) if squares else 0.0


class Anchor:
    """Moves weights along the key, so that ⟨w, k⟩ returns to its value in `start`.

    That is one constraint among d directions, so training under it still finds the accuracy.
    """

    def __init__(self, start: Mapping[str, Tensor], marked: Marked, key: Key) -> None:
        self._keys = {name: key.like(name, start[name]) for name in marked.tensors}
        self._product, self._squares = self._along(start), self._along(self._keys)

    def _along(self, weights: Mapping[str, Tensor]) -> Tensor:
        sums = [(weights[name] * key).sum(dtype=torch.float64) for name, key in self._keys.items()]
        return torch.stack(sums).sum()

    @torch.no_grad()
    def __call__(self, weights: Mapping[str, Tensor]) -> None:
        step = float((self._product - self._along(weights)) / self._squares)
        for name, key in self._keys.items():
            weights[name].add_(key, alpha=step)
