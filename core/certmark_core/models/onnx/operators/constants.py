"""ONNX's operators that are supported only for working out shapes, and so are folded away."""

import math
from collections.abc import Callable
from functools import partial

import torch
from onnx import TensorProto
from torch import Tensor

from certmark_core.graph.reading import PRECISION
from certmark_core.graph.refusals import UnsupportedVariantError
from certmark_core.graph.trace import Operand, Value
from certmark_core.models.onnx.operators.table import Context, Table, known, wholes
from certmark_core.models.onnx.tensors import HALVES, WHOLES, load, type_name

TABLE = Table()

_FLOATS: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.FLOAT16: torch.float16,
}


def fold(compute: Callable[..., Tensor], c: Context, *operands: Operand) -> Tensor:
    """An elementwise function of constants."""
    tensors = [known(operand, "an operand") for operand in operands]
    c.trace.reserve(torch.broadcast_shapes(*(tensor.shape for tensor in tensors)))
    return compute(*tensors)


TABLE.update(
    Equal=partial(fold, torch.eq),
    Less=partial(fold, torch.lt),
    Greater=partial(fold, torch.gt),
    Not=partial(fold, torch.logical_not),
    Where=partial(fold, torch.where),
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
    return start + torch.arange(count, dtype=start.dtype) * delta


@TABLE.translates("Cast")
def _cast(c: Context, x: Operand, to: int, saturate: int = 1, round_mode: str = "up") -> Operand:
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
    dtype = torch.float32 if isinstance(like, Value) else like.dtype
    return _cast(c, x, next(code for code, each in (_FLOATS | WHOLES).items() if each == dtype))
