"""Quantised tensors: telling them from others, and reading them as their real values."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from certmark_core.models.stored.tensors import StoredTensor, TensorFiles

# Masks often hold the least finite number of their type in place of −∞.
_MINUS_INFINITY = -1e30
# What quantisers put after a weight's name, for its integers and for their scale.
_INTEGERS = ("_quantized", "._data")
_SCALES = ("_scale", "._scale", "_scale_inv")


def is_mask(tensor: StoredTensor) -> bool:
    """Whether it holds at most two values beside −∞, as an attention mask does."""
    seen: set[float] = set()
    for block in map(Tensor.double, tensor.blocks()):
        high = block.max()
        block = block.where(~(block < _MINUS_INFINITY), high)
        low = block.min()
        seen |= {float(low), float(high)}
        if len(seen) > 2 or not ((block == low) | (block == high)).all():
            return False
    return True


def quantised_names(opened: TensorFiles) -> list[str]:
    """Matrices of bytes, of 8-bit floats, or of wider integers that are called weights.

    Their values play no part, or a small change could alter how a suspect is read.
    """
    return [
        name
        for name, each in opened.tensors.items()
        if len(each.shape) > 1
        and not each.is_real
        and (each.dtype.itemsize == 1 or "weight" in name)
    ]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Scaled(StoredTensor):
    """(stored − zero) · scale, where both of those have the stored tensor's number of axes."""

    stored: StoredTensor
    scale: Tensor
    zero: Tensor

    def rows(self, rows: slice) -> Tensor:
        values = self.stored.rows(rows).float().view(-1, *self.shape[1:])
        scale, zero = (self._spread(each, rows) for each in (self.scale, self.zero))
        return ((values - zero) * scale).flatten(1)

    def _spread(self, coarse: Tensor, rows: slice) -> Tensor:
        """Along each axis, one number stands for an equal block of elements."""
        for axis, (size, count) in enumerate(zip(self.shape, coarse.shape, strict=True)):
            if count > 1:
                places = torch.arange(size) if axis else torch.arange(rows.start, rows.stop)
                coarse = coarse.index_select(axis, places // -(-size // count))
        return coarse


def with_real_values(opened: TensorFiles) -> TensorFiles:
    """Each quantised matrix as float32, under the name that it had before it was quantised.

    One whose scale is not found is taken as it is, which keeps its signs.
    """
    tensors = dict(opened.tensors)
    for name in quantised_names(opened):
        stored = tensors.pop(name)
        stem = next((name.removesuffix(end) for end in _INTEGERS if name.endswith(end)), name)
        guessed = next((stem + end for end in _SCALES if stem + end in opened.tensors), None)
        *names, axis = opened.scaled.get(name, (guessed, f"{stem}_zero_point", None))
        # ONNX keeps a matrix with its outputs last, and PyTorch with them first.
        usual = len(stored.shape) - 1 if opened.format == "onnx" and len(stored.shape) == 2 else 0
        scale, zero = (
            _parameter(opened.tensors.get(each or ""), stored, usual if axis is None else axis, one)
            for each, one in zip(names, (1.0, 0.0), strict=True)
        )
        tensors[name if stem in tensors else stem] = _Scaled(
            stored.shape, torch.float32, stored.file, None, stored=stored, scale=scale, zero=zero
        )
    return replace(opened, tensors=tensors)


def _parameter(
    found: StoredTensor | None, stored: StoredTensor, axis: int, default: float
) -> Tensor:
    shape = [1] * len(stored.shape)
    if found is None or found.size > stored.size:
        return torch.full(shape, default)
    if len(found.shape) == len(shape):
        return found.whole().float()
    if found.size > 1:
        axes = [axis % len(shape), *range(len(shape))]
        if not (fitting := [each for each in axes if stored.shape[each] == found.size]):
            return torch.full(shape, default)
        shape[fitting[0]] = found.size
    return found.whole().float().reshape(shape)
