"""Add token ids, masks and what a text model works out from them to a trace.

Values are float32 throughout, so whole numbers and truth values that depend on the input are held
as reals. That is the same only while they are whole and small, which `require_whole` proves from
the operators that made them. Constants keep their own types, and are worked out at once.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from certmark_core.data.tokens import MAX_VOCABULARY, PADDING
from certmark_core.graph import shaping
from certmark_core.graph.canonical import binary, clamp
from certmark_core.graph.graph import INPUT
from certmark_core.graph.operators import OPERATORS
from certmark_core.graph.refusals import UnsupportedVariantError
from certmark_core.graph.trace import Operand, Trace, Value, is_level

Number = Operand | float

_EXACT_IN_FLOAT32 = 2**24


@dataclass(frozen=True)
class TextInputs:
    """What a text model's own file takes. `types` numbers the texts of a pair, and so is 0."""

    ids: Operand
    mask: Operand
    types: Tensor


def text_inputs(trace: Trace, pad: int) -> TextInputs:
    """From the trace's input, which has PADDING where the file has `pad` and a mask of 0."""
    trace.wholes[INPUT] = MAX_VOCABULARY
    mask = compare(trace, operator.gt, trace.input, PADDING)
    ids = where(trace, mask, trace.input, pad)
    return TextInputs(ids, mask, torch.zeros(trace.input.shape, dtype=torch.int64))


def is_whole(trace: Trace, x: Number) -> bool:
    return _largest(trace, x) <= _EXACT_IN_FLOAT32


def require_whole(trace: Trace, *operands: Number) -> None:
    if not all(is_whole(trace, each) for each in operands):
        raise UnsupportedVariantError(
            "an operand that is not surely whole, such as a weight or a buffer of floats,"
        )


def _largest(trace: Trace, x: Number) -> float:
    """No element of `x` is larger in size. Infinite unless they are surely whole numbers."""
    if not isinstance(x, Value):
        numbers = torch.as_tensor(x).double()
        return math.inf if (numbers % 1 != 0).any() else float(numbers.abs().max())
    if x.name in trace.constants:
        return _largest(trace, trace.constants[x.name])
    if not trace.wholes or x.name not in trace.nodes:
        return trace.wholes.get(x.name, math.inf)
    if x.name not in trace.wholes:
        # Nodes stand in order, so each one's operands are settled before it.
        for name in [name for name in trace.nodes if name not in trace.wholes]:
            size = _result_size(trace, name)
            trace.wholes[name] = size if size <= _EXACT_IN_FLOAT32 else math.inf
    return trace.wholes[x.name]


def _result_size(trace: Trace, name: str) -> float:
    node = trace.nodes[name]
    operands = [trace.values[each] for each in node.inputs if each]
    sizes = [_largest(trace, each) for each in operands]
    sizes += [_largest(trace, node.attrs.get(key) or 0) for key in ("min", "max", "value")]
    if node.op == "is_nan":
        return 1
    if node.op == "clamp" and None not in node.attrs.values() and max(sizes) < math.inf:
        return max(sizes[1:])
    if node.op in ("add", "sub"):
        return sum(sizes)
    if node.op == "mul":
        return max(sizes[0], 1) * max(sizes[1], 1)
    if node.op in ("sum", "cumsum"):
        return sizes[0] * math.prod(operands[0].shape) // trace.batch
    keeps_size = node.op in ("abs", "relu", "clamp", "maximum", "minimum", "amax")
    return max(sizes) if keeps_size or OPERATORS[node.op].moves else math.inf


def _folded(trace: Trace, compute: Callable[..., Tensor], *operands: Any) -> Tensor | None:
    """An elementwise function of constants, or None if some operand is not one."""
    if any(isinstance(each, Value) for each in operands):
        return None
    trace.reserve(torch.broadcast_shapes(*(getattr(each, "shape", ()) for each in operands)))
    return compute(*operands)


def compare(trace: Trace, how: Callable[[Any, Any], Any], left: Operand, right: Number) -> Operand:
    """`how` is one of the six comparisons in `operator`. The result is 1 where it holds."""
    if (known := _folded(trace, how, left, right)) is not None:
        return known
    require_whole(trace, left, right)
    gap = binary(trace, "sub", left, right)
    require_whole(trace, gap)
    if how in (operator.eq, operator.ne):
        gap = trace.add("abs", gap)
    elif how in (operator.lt, operator.ge):
        gap = binary(trace, "mul", gap, -1.0)
    is_positive = clamp(trace, gap, 0.0, 1.0)
    is_strict = how in (operator.ne, operator.lt, operator.gt)
    return is_positive if is_strict else negation(trace, is_positive)


def truth(trace: Trace, x: Operand) -> Operand:
    """A cast to truth values."""
    return compare(trace, operator.ne, x, 0)


def _require_truths(trace: Trace, *operands: Number) -> None:
    if any(_largest(trace, each) > 1 for each in operands):
        raise UnsupportedVariantError("an operand that is not a truth value")


def negation(trace: Trace, x: Operand) -> Operand:
    if isinstance(x, Tensor):
        return ~x
    _require_truths(trace, x)
    return clamp(trace, binary(trace, "sub", 1.0, x), 0.0, 1.0)


def both(trace: Trace, left: Operand, right: Operand) -> Operand:
    if (known := _folded(trace, operator.and_, left, right)) is not None:
        return known
    _require_truths(trace, left, right)
    return trace.add("minimum", left, right)


def either(trace: Trace, left: Operand, right: Operand) -> Operand:
    if (known := _folded(trace, operator.or_, left, right)) is not None:
        return known
    _require_truths(trace, left, right)
    return trace.add("maximum", left, right)


def where(trace: Trace, test: Operand, yes: Number, no: Number) -> Operand:
    if (known := _folded(trace, torch.where, test, yes, no)) is not None:
        return known
    _require_truths(trace, test)
    return trace.add("where", test, *(_stored(trace, each) for each in (yes, no)))


def _stored(trace: Trace, x: Number) -> Operand:
    """Masks use −∞. No constant may be infinite, so it enters a graph as the logarithm of 0."""
    if isinstance(x, Value):
        return x
    x = torch.as_tensor(x)
    return trace.add("log", torch.zeros(x.shape)) if (x == -math.inf).all() else x


def is_masked_throughout(trace: Trace, shares: Operand) -> Operand:
    """Where a softmax gives NaN because its row is all −∞, which exported attention guards against.

    Any other NaN is left to spoil the output, since a runtime might not have had it.
    """
    if not trace.wholes:
        raise UnsupportedVariantError("a model that does not take text")
    if (node := trace.producer(shares, "softmax")) is None:
        raise UnsupportedVariantError("an operand that is not the result of a Softmax")
    scores = trace.values[str(node.inputs[0])]
    top = trace.add("relu", trace.add("amax", scores, dim=[node.attrs["dim"]], keepdim=True))
    is_spoilt = trace.add("is_nan", trace.add("sub", top, top))
    return both(trace, trace.add("is_nan", shares), negation(trace, is_spoilt))


def running_sum(trace: Trace, x: Operand, dim: int) -> Operand:
    require_whole(trace, x)
    dim = shaping.axis(dim, x.ndim)
    return x.cumsum(dim) if isinstance(x, Tensor) else trace.add("cumsum", x, dim=dim)


def look_up(trace: Trace, table: Operand, dim: int, index: Operand) -> Operand:
    """`shaping.take`, which for the rows of a fixed matrix also takes indices that vary."""
    if isinstance(index, Tensor) and trace.wholes and index.ndim == table.ndim == 2 and dim == 0:
        # Every text of a batch has the same positions, which need no table of their own.
        if len(index) > 1 and (index == index[0]).all():
            return shaping.expand(trace, look_up(trace, table, 0, index[:1]), (len(index), 1, 1))
        if _counts_up(index):
            first = shaping.narrow(trace, table, 0, 0, index.numel())
            return shaping.reshape(trace, first, (*index.shape, table.shape[1]))
    if isinstance(index, Tensor):
        # Exporters pick out every element of a mask in order, which only reshapes it.
        is_every = trace.wholes and dim == 0 and index.numel() == table.shape[0]
        return (
            at_indices(trace, table, [index])
            if is_every
            else shaping.take(trace, table, dim, index)
        )
    is_varying = isinstance(table, Value) and table.varies
    if is_varying or table.ndim != 2 or shaping.axis(dim, 2) or not is_whole(trace, index):
        raise UnsupportedVariantError("indices that are neither constants nor token ids")
    return trace.add("embedding", shaping.unsqueeze(trace, index, [-1]), table)


def _counts_up(index: Tensor) -> bool:
    """Whether it is 0, 1, 2 and so on, as positions are."""
    is_whole = index.dtype in (torch.int32, torch.int64)
    return is_whole and index.numel() > 1 and index.flatten().equal(torch.arange(index.numel()))


def elements(trace: Trace, x: Operand, dim: int, index: Operand) -> Operand:
    """PyTorch's `gather`. Indices may vary only where `x` is one number throughout."""
    if isinstance(x, Tensor) and isinstance(index, Tensor):
        trace.reserve(index.shape)
        return x.gather(dim, index.long())
    if isinstance(x, Tensor) and is_level(x):
        trace.reserve(index.shape)
        return x.flatten()[0].expand(index.shape)
    # Attention with relative positions picks the same entries of every head's matrix.
    is_last = x.ndim > 1 and shaping.axis(dim, x.ndim) == x.ndim - 1
    if not (isinstance(index, Tensor) and is_last and index.shape[:-1] == x.shape[:-1]):
        raise UnsupportedVariantError("indices that vary, or that are not along the last axis")
    one, (rows, columns) = index.reshape(-1, *index.shape[-2:])[0].long(), x.shape[-2:]
    if (index != one).any() or one.min() < 0 or one.max() >= columns:
        raise UnsupportedVariantError("indices that differ between matrices, or are out of range")
    flat = shaping.reshape(trace, x, (*x.shape[:-2], rows * columns))
    return shaping.take(trace, flat, -1, one + columns * torch.arange(rows)[:, None])


# PyTorch takes indices of these types for a mask.
_MASKS = torch.bool, torch.uint8


def at_indices(trace: Trace, x: Operand, indices: Sequence[Operand]) -> Operand:
    """`x[indices]`, with a constant tensor of indices for each of its first axes."""
    known = [each.long() for each in indices if isinstance(each, Tensor)]
    if len(known) < len(indices) or any(each.dtype in _MASKS for each in indices):  # type: ignore[union-attr]
        raise UnsupportedVariantError("indices that are not constant whole numbers")
    trace.reserve(torch.broadcast_shapes(*(each.shape for each in known)))
    sizes, rest = x.shape[: len(known)], x.shape[len(known) :]
    pairs = list(zip(known, sizes, strict=True))
    if any(((each < -size) | (each >= size)).any() for each, size in pairs):
        raise IndexError("an index lies outside its axis")
    flat = reduce(lambda at, pair: at * pair[1] + pair[0] % pair[1], pairs, torch.tensor(0))
    if flat.numel() == math.prod(sizes) and _counts_up(flat):
        return shaping.reshape(trace, x, (*flat.shape, *rest))
    return shaping.take(trace, shaping.reshape(trace, x, (math.prod(sizes), *rest)), 0, flat)
