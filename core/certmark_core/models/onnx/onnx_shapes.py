"""ONNX's operators that move elements or work out shapes, and what all translations share.

Those that work out shapes take only constants, and are folded away.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from onnx import TensorProto
from torch import Tensor

from certmark_core.graph import shaping, whole_numbers
from certmark_core.graph.file_graph import EVALUATION_MODE, PRECISION
from certmark_core.graph.refusals import MAX_NODES, UnsupportedVariantError, require_within
from certmark_core.graph.trace import Operand, Trace, Value
from certmark_core.models.onnx.protobuf import HALVES, WHOLES, load, type_name
from certmark_core.schemas.base import Notice

Translation = Callable[..., Any]
_T = TypeVar("_T", bound=Translation)
Wholes = Operand | Sequence[int]

_PAD_MODES = {"edge": "replicate", "wrap": "circular"}
_WIDE_WHOLES = (TensorProto.BOOL, TensorProto.INT32, TensorProto.INT64)
_FLOATS: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.FLOAT16: torch.float16,
}


@dataclass(frozen=True)
class Context:
    """What a translation knows beside its operands.

    `outputs` is how many its node has, and `integers` says which of its inputs the file holds as
    integers or truth values, whose quotients and means are cut short.
    """

    trace: Trace
    opset: int
    outputs: int
    repairs: list[Notice]
    integers: Sequence[bool]


class Translations(dict[str, Translation]):
    """Functions that add our own operators to a trace, by the ONNX operator that each replaces.

    A translation takes the context, then the node's inputs in order and its attributes by name. So
    one parameter serves for `axes`, which later opsets moved from an attribute to an input, and an
    attribute that is not listed is refused, never ignored.
    """

    def translates(self, op_type: str) -> Callable[[_T], _T]:
        def register(translation: _T) -> _T:
            self[op_type] = translation
            return translation

        return register


def known(operand: Operand, what: str) -> Tensor:
    if isinstance(operand, Value):
        raise UnsupportedVariantError(f"{what} that depends on the input, a weight or rounding")
    return operand


def wholes(given: Wholes) -> list[int]:
    if not isinstance(given, Value | Tensor):
        return list(given)
    tensor = known(given, "a shape or an axis")
    require_within(tensor.numel(), MAX_NODES, "entries in one list")
    return [int(each) for each in tensor.flatten().tolist()]


def ordered_axes(given: Wholes | None, rank: int) -> Sequence[int]:
    """ONNX Runtime's optimiser may ignore `axes`, and take their sizes in the usual order."""
    dims = range(rank) if given is None else [shaping.axis(dim, rank) for dim in wholes(given)]
    if list(dims) != sorted(set(dims)):
        raise UnsupportedVariantError("`axes` that are not in rising order")
    return dims


def number(given: Operand | float, what: str) -> float:
    return known(given, what).item() if isinstance(given, Value | Tensor) else given


def is_whole(operand: Operand) -> bool:
    return isinstance(operand, Tensor) and not operand.is_floating_point()


TABLE = Translations(
    Identity=lambda c, x: x,
    Concat=lambda c, *parts, axis: shaping.cat(c.trace, parts, axis),
    Expand=lambda c, x, shape: shaping.expand(c.trace, x, wholes(shape)),
    Tile=lambda c, x, repeats: shaping.tile(c.trace, x, wholes(repeats)),
    Unsqueeze=lambda c, x, axes: shaping.unsqueeze(c.trace, x, wholes(axes)),
)


@TABLE.translates("Dropout")
def _dropout(
    c: Context,
    x: Operand,
    ratio: Operand | float | None = None,
    training_mode: Operand | None = None,
    seed: int = 0,
) -> Operand:
    if training_mode is not None and number(training_mode, "a mode"):
        c.repairs.append(EVALUATION_MODE)
    return x


@TABLE.translates("Reshape")
def _reshape(c: Context, x: Operand, shape: Operand, allowzero: int = 0) -> Operand:
    sizes = [size or (0 if allowzero else x.shape[dim]) for dim, size in enumerate(wholes(shape))]
    return shaping.reshape(c.trace, x, sizes)


@TABLE.translates("Flatten")
def _flatten(c: Context, x: Operand, axis: int = 1) -> Operand:
    return shaping.reshape(c.trace, x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@TABLE.translates("Squeeze")
def _squeeze(c: Context, x: Operand, axes: Wholes | None = None) -> Operand:
    dims = None if axes is None else wholes(axes) or None
    if any(x.shape[dim] != 1 for dim in dims or ()):
        raise ValueError("an axis longer than one cannot be squeezed")
    return shaping.squeeze(c.trace, x, dims)


@TABLE.translates("Transpose")
def _transpose(c: Context, x: Operand, perm: Sequence[int] | None = None) -> Operand:
    return shaping.permute(c.trace, x, range(x.ndim)[::-1] if perm is None else perm)


@TABLE.translates("Slice")
def _slice(
    c: Context,
    x: Operand,
    starts: Wholes,
    ends: Wholes,
    axes: Wholes | None = None,
    steps: Wholes | None = None,
) -> Operand:
    count = len(wholes(starts))
    dims = range(count) if axes is None else wholes(axes)
    strides = [1] * count if steps is None else wholes(steps)
    for dim, start, end, step in zip(dims, wholes(starts), wholes(ends), strides, strict=True):
        # ONNX Runtime takes the largest integer for "to the first element", and ONNX does not.
        if step < 0 and end >= 2**31 - 1:
            raise UnsupportedVariantError("a backward step towards the largest integer")
        # Going backwards, Python gives nothing from a start before the axis; ONNX clamps it.
        x = shaping.narrow(c.trace, x, dim, max(start, -x.shape[dim]), end, step)
    return x


@TABLE.translates("Split")
def _split(
    c: Context,
    x: Operand,
    split: Wholes | None = None,
    axis: int = 0,
    num_outputs: int | None = None,
) -> list[Operand]:
    if split is None:
        size = -(-x.shape[axis] // c.outputs)
        split = [size] * (c.outputs - 1) + [x.shape[axis] - size * (c.outputs - 1)]
    if len(wholes(split)) != c.outputs or num_outputs not in (None, c.outputs):
        raise ValueError("the parts do not match the outputs")
    return shaping.split(c.trace, x, axis, wholes(split))


@TABLE.translates("Pad")
def _pad(
    c: Context,
    x: Operand,
    pads: Wholes,
    value: Operand | float | None = None,
    axes: Wholes | None = None,
    mode: str = "constant",
) -> Operand:
    dims = ordered_axes(axes, x.ndim)
    sizes, widths = wholes(pads), [(0, 0)] * x.ndim
    for dim, before, after in zip(dims, sizes[: len(dims)], sizes[len(dims) :], strict=True):
        widths[dim] = (before, after)
    fill = 0.0 if value is None else number(value, "a value")
    return shaping.pad(c.trace, x, widths, _PAD_MODES.get(mode, mode), fill)


def fold(compute: Callable[..., Tensor], c: Context, *operands: Operand) -> Tensor:
    """An elementwise function of constants."""
    tensors = [known(operand, "an operand") for operand in operands]
    c.trace.reserve(torch.broadcast_shapes(*(tensor.shape for tensor in tensors)))
    return compute(*tensors)


TABLE.update(
    Floor=partial(fold, torch.floor),
    Ceil=partial(fold, torch.ceil),
    Shape=lambda c, x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
)


@TABLE.translates("Mod")
def _mod(c: Context, left: Operand, right: Operand, fmod: int = 0) -> Tensor:
    # The least integer divided by -1 traps in the processor.
    if (known(right, "a divisor") < 0).any():
        raise UnsupportedVariantError("a negative divisor")
    return fold(torch.fmod if fmod else torch.remainder, c, left, right)


@TABLE.translates("ConstantOfShape")
def _filled(c: Context, shape: Operand, value: TensorProto | None = None) -> Tensor:
    if value is not None and value.data_type in HALVES:
        c.repairs.append(PRECISION)
    fill = torch.zeros(()) if value is None else load(value).reshape(())
    c.trace.reserve(wholes(shape))
    return fill.expand(wholes(shape))


@TABLE.translates("Range")
def _range(c: Context, *ends: Operand, stash_type: int = 1) -> Tensor:
    start, limit, delta = (known(end, "an end").reshape(()) for end in ends)
    count = max(math.ceil((limit.item() - start.item()) / delta.item()), 0)
    c.trace.reserve([count])
    # One runtime multiplies and another keeps adding, which agree only if nothing is rounded.
    on_grid = [1024 * each.item() for each in (start, limit, delta)]
    if start.is_floating_point() and any(each % 1 or abs(each) > 2**23 for each in on_grid):
        raise UnsupportedVariantError("steps that are rounded")
    return start + torch.arange(count, dtype=start.dtype) * delta


@TABLE.translates("Cast")
def _cast(c: Context, x: Operand, to: int, saturate: int = 1, round_mode: str = "up") -> Operand:
    if isinstance(x, Value) and to in _WIDE_WHOLES and whole_numbers.is_whole(c.trace, x):
        return whole_numbers.truth(c.trace, x) if to == TensorProto.BOOL else x
    if to not in _FLOATS and (isinstance(x, Value) or to not in WHOLES):
        raise UnsupportedVariantError(f"the type {type_name(to)}")
    if isinstance(x, Value):
        if to != TensorProto.FLOAT:
            c.repairs.append(PRECISION)
        return x
    c.trace.reserve(x.shape)
    if to in HALVES:
        c.repairs.append(PRECISION)
        return x.to(_FLOATS[to]).float()
    if to in _FLOATS:
        return x.to(_FLOATS[to])
    whole = x.to(WHOLES[to])
    # ONNX leaves this undefined, and runtimes differ.
    if x.is_floating_point() and to != TensorProto.BOOL and (whole != x.trunc()).any():
        raise UnsupportedVariantError(f"a number that {type_name(to)} cannot hold")
    return whole


@TABLE.translates("CastLike")
def _cast_like(
    c: Context, x: Operand, like: Operand, saturate: int = 1, round_mode: str = "up"
) -> Operand:
    if isinstance(like, Value) and c.integers[1]:
        raise UnsupportedVariantError("the type of a token id or a mask")
    dtype = torch.float32 if isinstance(like, Value) else like.dtype
    return _cast(c, x, next(code for code, each in (_FLOATS | WHOLES).items() if each == dtype))
