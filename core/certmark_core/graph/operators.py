"""One record for each operator of a graph: what it computes, and what the passes need to know.

In every value that depends on the input, axis 0 is the batch, and no node acts across it.
docs/architecture.md gives the steps to add an operator.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Attrs = Mapping[str, Any]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Operator:
    """Only `rule` and `across` are needed. An attribute that holds axes must be named `dim`."""

    # Defines the operator. It takes the operands in order and the attributes by name, and
    # changes no operand.
    rule: Callable[..., Tensor]
    # From (attributes, an operand's position, its rank): the axes along which that operand's
    # elements are combined, moved or told apart, counted from the end. Along any other axis each
    # slice must be treated alone and alike. The proof that inputs are independent rests on this.
    # None for an operator that only relabels axes, which that proof follows by itself.
    across: Callable[[Attrs, int, int], set[int]] | None
    training_rule: Callable[..., Tensor] | None = None
    # From (attributes, *operands' shapes): the result's shape, or None to ask PyTorch's meta
    # kernel, which also words every refusal, but takes over a second to load.
    shape: Callable[..., Shape | None] = lambda attrs, *operands: None
    # From (attributes, *operands' shapes): the multiplications or comparisons for each output.
    cost: Callable[..., int] = lambda attrs, *operands: 1
    # From (*operands' shapes, result=its shape): the elements that a kernel may hold meanwhile.
    scratch: Callable[..., int] = lambda *operands, result: 0
    # The roles of the operands after the first.
    parameters: tuple[str, ...] = ()
    # What messages call it, if it multiplies its input by a matrix.
    layer: str | None = None
    # Each output depends on the operands' elements at the same place, after broadcasting.
    elementwise: bool = False
    # Operands are aligned from the last axis, and any may depend on the input, not only the first.
    aligned: bool = False
    # The kernel takes (N, C, ...) and no further leading axis.
    channel_first: bool = False
    normalises: bool = False
    # It only copies elements, and so rounds nothing.
    moves: bool = False
    # Every library gives the exact result, rounded at most once.
    rounds_once: bool = False
    # Libraries compute it to a fixed number of decimal places, however small the result.
    absolute_error: bool = False
    # Its result is never a view, so a later node may overwrite it.
    allocates: bool = False

    def role(self, position: int) -> str:
        return self.parameters[position - 1] if 0 < position <= len(self.parameters) else "data"


def mixed_axes(op: str, attrs: Attrs, position: int, rank: int) -> set[int]:
    if (across := OPERATORS[op].across) is None:
        raise LookupError(f"the axes of {op} are not known")
    return across(attrs, position, rank)


def operations(op: str, attrs: Attrs, operands: Sequence[Shape], result: Shape) -> int:
    """Roughly how many multiplications or comparisons one node takes."""
    return max(math.prod(result) * OPERATORS[op].cost(attrs, *operands), math.prod(operands[0]))


def along_dim(attrs: Attrs, position: int, rank: int) -> set[int]:
    """The `across` of an operator that acts along its attribute `dim`: an axis, or a list."""
    dims = attrs["dim"]
    return {dim - rank for dim in (dims if isinstance(dims, list | tuple) else [dims])}


def _broadcast_shape(attrs: Attrs, first: Shape, second: Shape = ()) -> Shape | None:
    pairs = list(zip_longest(first[::-1], second[::-1], fillvalue=1))[::-1]
    fits = not attrs and all(a == b or 1 in (a, b) for a, b in pairs)
    return tuple(a if b == 1 else b for a, b in pairs) if fits else None


def _linear_shape(attrs: Attrs, x: Shape, weight: Shape, bias: Shape | None) -> Shape | None:
    fits = len(weight) == 2 and x[-1:] == weight[1:] and bias in (None, weight[:1])
    return (*x[:-1], weight[0]) if fits else None


def _convolution_shape(attrs: Attrs, x: Shape, weight: Shape, bias: Shape | None) -> Shape | None:
    window = attrs["stride"], attrs["padding"], attrs["dilation"]
    is_plain = attrs["groups"] == 1 and all(0 <= n < 2**16 for each in window for n in each)
    fits = len(x) == 4 and x[1] == weight[1] and bias in (None, weight[:1])
    if not (is_plain and fits and all(attrs["dilation"])):
        return None
    sides = zip(x[2:], weight[2:], *window, strict=True)
    places = ((n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in sides)
    return x[0], weight[0], *places


def minds_strides(kernel: Sequence[int], groups: int) -> bool:
    """Whether oneDNN misreads a kernel of this shape if an axis of one has an unusual stride."""
    return groups > 1 and kernel[1] > 1 and min(kernel[2:]) == 1 < max(kernel[2:])


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    if minds_strides(weight.shape, groups):
        weight = weight.clone(memory_format=torch.contiguous_format)
    no_output_padding = [0] * len(stride)
    return torch.convolution(
        x, weight, bias, stride, padding, dilation, False, no_output_padding, groups
    )


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    *,
    eps: float,
    momentum: float,
    training: bool = False,
) -> Tensor:
    return F.batch_norm(x, mean, variance, weight, bias, training, momentum, eps)


def _slice(x: Tensor, *, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    return x[(slice(None),) * dim + (slice(start, end, step),)]


def _resample(x: Tensor, index: Tensor, shares: Tensor, *, dim: int) -> Tensor:
    """Along `dim`, element i becomes the sum over j of shares[i, j] · x[index[i, j]]."""
    taken: Tensor = x.index_select(dim, index.flatten()).unflatten(dim, index.shape)
    return (taken * shares.reshape(*index.shape, *[1] * (x.ndim - dim - 1))).sum(dim + 1)


def _expand_batch(fixed: Tensor, like: Tensor) -> Tensor:
    """`fixed` (1, ...), once for each input. Only the length of `like` is read."""
    return fixed.expand(like.shape[0], *fixed.shape[1:])


def _elementwise(rule: Callable[..., Tensor], **facts: Any) -> Operator:
    return Operator(
        rule, lambda *_: set(), shape=_broadcast_shape, elementwise=True, aligned=True, **facts
    )


def _channel_first(rule: Callable[..., Tensor], **facts: Any) -> Operator:
    return Operator(rule, lambda _, at, rank: set(range(1 - rank, 0)), channel_first=True, **facts)


_AFFINE = ("weight", "bias")

OPERATORS: dict[str, Operator] = {
    "relu": _elementwise(torch.relu, rounds_once=True, allocates=True),
    "leaky_relu": _elementwise(F.leaky_relu),
    "clamp": _elementwise(torch.clamp, rounds_once=True),
    "sigmoid": _elementwise(torch.sigmoid, absolute_error=True),
    "tanh": _elementwise(torch.tanh, absolute_error=True),
    "gelu": _elementwise(F.gelu, absolute_error=True),
    "silu": _elementwise(F.silu, absolute_error=True),
    "hardswish": _elementwise(F.hardswish, absolute_error=True),
    "elu": _elementwise(F.elu, absolute_error=True),
    "softplus": _elementwise(F.softplus, absolute_error=True),
    "erf": _elementwise(torch.erf, absolute_error=True),
    "cos": _elementwise(torch.cos, absolute_error=True),
    "exp": _elementwise(torch.exp),
    "log": _elementwise(torch.log),
    "sqrt": _elementwise(torch.sqrt, rounds_once=True),
    "abs": _elementwise(torch.abs, rounds_once=True),
    "pow": _elementwise(torch.pow),
    "add": _elementwise(torch.add, rounds_once=True, allocates=True),
    "sub": _elementwise(torch.sub, rounds_once=True),
    "mul": _elementwise(torch.mul, rounds_once=True),
    "div": _elementwise(torch.div, rounds_once=True),
    "maximum": _elementwise(torch.maximum, rounds_once=True),
    "minimum": _elementwise(torch.minimum, rounds_once=True),
    # A condition is 0 or 1.
    "where": _elementwise(lambda test, yes, no: torch.where(test != 0, yes, no), moves=True),
    "is_nan": _elementwise(lambda x: x.isnan().to(x.dtype), moves=True),
    "cumsum": Operator(torch.cumsum, along_dim),
    # Each id, which has a last axis of one to itself, gives way to that row of the table.
    "embedding": Operator(
        lambda ids, table: F.embedding(ids.squeeze(-1).long(), table),
        lambda *_: {-1},
        shape=lambda attrs, ids, table: (*ids[:-1], table[1]),
        parameters=("weight",),
        layer="table of embeddings",
        moves=True,
    ),
    "linear": Operator(
        F.linear,
        lambda *_: {-1},
        shape=_linear_shape,
        cost=lambda attrs, x, *_: x[-1],
        parameters=_AFFINE,
        layer="linear layer",
        allocates=True,
    ),
    "convolution": _channel_first(
        _convolution,
        shape=_convolution_shape,
        cost=lambda attrs, x, weight, *_: math.prod(weight[1:]),
        # It may unfold its input into one column for each output position.
        scratch=lambda x, weight, *_, result: math.prod(weight[1:] + result[2:]),
        parameters=_AFFINE,
        layer="convolution",
        allocates=True,
    ),
    "matmul": Operator(
        torch.matmul,
        lambda _, at, rank: {-2 if at else -1},
        cost=lambda attrs, left, right: left[-1],
        layer="matrix product",
        aligned=True,
    ),
    "batch_norm": _channel_first(
        _batch_norm,
        training_rule=partial(_batch_norm, training=True),
        parameters=(*_AFFINE, "mean", "variance"),
        normalises=True,
        allocates=True,
    ),
    "layer_norm": Operator(
        lambda x, weight, bias, *, shape, eps: F.layer_norm(x, shape, weight, bias, eps),
        lambda attrs, *_: set(range(-len(attrs["shape"]), 0)),
        parameters=_AFFINE,
        normalises=True,
    ),
    "group_norm": _channel_first(
        lambda x, weight, bias, *, groups, eps: torch.group_norm(x, groups, weight, bias, eps),
        parameters=_AFFINE,
        normalises=True,
    ),
    "max_pool2d": _channel_first(F.max_pool2d, cost=lambda a, x: math.prod(a["kernel_size"])),
    "avg_pool2d": _channel_first(F.avg_pool2d, cost=lambda a, x: math.prod(a["kernel_size"])),
    "adaptive_avg_pool2d": _channel_first(F.adaptive_avg_pool2d),
    "mean": Operator(torch.mean, along_dim),
    "sum": Operator(torch.sum, along_dim),
    "amax": Operator(torch.amax, along_dim, rounds_once=True),
    "softmax": Operator(torch.softmax, along_dim),
    "log_softmax": Operator(torch.log_softmax, along_dim),
    "reshape": Operator(torch.reshape, None, moves=True),
    "permute": Operator(torch.permute, None, moves=True),
    "slice": Operator(_slice, along_dim, moves=True),
    "index_select": Operator(
        lambda x, index, *, dim: torch.index_select(x, dim, index),
        along_dim,
        parameters=("index",),
        moves=True,
    ),
    "resample": Operator(
        _resample,
        along_dim,
        cost=lambda attrs, x, index, shares: index[1],
        scratch=lambda x, index, shares, result: 2 * index[1] * math.prod(result),
        parameters=("index", "shares"),
    ),
    "pad": Operator(F.pad, lambda attrs, *_: set(range(-len(attrs["pad"]) // 2, 0)), moves=True),
    "cat": Operator(lambda *parts, dim: torch.cat(parts, dim), along_dim, aligned=True, moves=True),
    "expand": Operator(
        lambda x, *, shape: x.expand(shape), lambda *_: set(), aligned=True, moves=True
    ),
    "expand_batch": Operator(_expand_batch, None, moves=True),
}

RULES = {op: each.rule for op, each in OPERATORS.items()}
TRAINING_RULES = {op: each.training_rule or each.rule for op, each in OPERATORS.items()}
ELEMENTWISE = frozenset(op for op, each in OPERATORS.items() if each.elementwise)
