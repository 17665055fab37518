"""ONNX's operators that move elements or leave them as they are."""

import math
from collections.abc import Sequence

from certmark_core.graph import shaping
from certmark_core.graph.reading import EVALUATION_MODE
from certmark_core.graph.refusals import UnsupportedVariantError
from certmark_core.graph.trace import Operand
from certmark_core.models.onnx.operators.table import Context, Table, Wholes, number, wholes

TABLE = Table(
    Identity=lambda c, x: x,
    Concat=lambda c, *parts, axis: shaping.cat(c.trace, parts, axis),
    Expand=lambda c, x, shape: shaping.expand(c.trace, x, wholes(shape)),
    Gather=lambda c, x, indices, axis=0: shaping.take(c.trace, x, axis, indices),
    Tile=lambda c, x, repeats: shaping.tile(c.trace, x, wholes(repeats)),
    Unsqueeze=lambda c, x, axes: shaping.unsqueeze(c.trace, x, wholes(axes)),
)

_PAD_MODES = {"edge": "replicate", "wrap": "circular"}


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
    dims = range(x.ndim) if axes is None else wholes(axes)
    sizes, widths = wholes(pads), [(0, 0)] * x.ndim
    for dim, before, after in zip(dims, sizes[: len(dims)], sizes[len(dims) :], strict=True):
        widths[dim] = (before, after)
    fill = 0.0 if value is None else number(value, "a value")
    if not math.isfinite(fill):
        raise UnsupportedVariantError("an infinite value")
    return shaping.pad(c.trace, x, widths, _PAD_MODES.get(mode, mode), fill)
