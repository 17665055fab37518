"""The rules for plain values. They define what each operator means.

A rule takes the node's operands in order and its attributes by name, and changes no operand.
In every value that depends on the input, axis 0 is the batch, and no node acts across it.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    no_output_padding = [0] * len(stride)
    return torch.convolution(
        x, weight, bias, stride, padding, dilation, False, no_output_padding, groups
    )


def batch_norm(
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


def slice_(x: Tensor, *, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    return x[(slice(None),) * dim + (slice(start, end, step),)]


def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *, shape: Sequence[int], eps: float
) -> Tensor:
    return F.layer_norm(x, shape, weight, bias, eps)


def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *, groups: int, eps: float
) -> Tensor:
    return torch.group_norm(x, groups, weight, bias, eps)


def expand_batch(fixed: Tensor, like: Tensor) -> Tensor:
    """`fixed` (1, ...), once for each input. Only the length of `like` is read."""
    return fixed.expand(like.shape[0], *fixed.shape[1:])


# Each output element depends on the operands' elements at the same place, after broadcasting.
ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "relu": torch.relu,
    "leaky_relu": F.leaky_relu,
    "clamp": torch.clamp,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": F.gelu,
    "silu": F.silu,
    "hardswish": F.hardswish,
    "elu": F.elu,
    "softplus": F.softplus,
    "erf": torch.erf,
    "exp": torch.exp,
    "log": torch.log,
    "sqrt": torch.sqrt,
    "abs": torch.abs,
    "pow": torch.pow,
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
}

RULES: dict[str, Callable[..., Tensor]] = ELEMENTWISE | {
    "linear": F.linear,
    "convolution": convolution,
    "matmul": torch.matmul,
    "batch_norm": batch_norm,
    "layer_norm": layer_norm,
    "group_norm": group_norm,
    "max_pool2d": F.max_pool2d,
    "avg_pool2d": F.avg_pool2d,
    "adaptive_avg_pool2d": F.adaptive_avg_pool2d,
    "mean": torch.mean,
    "sum": torch.sum,
    "amax": torch.amax,
    "softmax": torch.softmax,
    "log_softmax": torch.log_softmax,
    "reshape": torch.reshape,
    "permute": torch.permute,
    "slice": slice_,
    "index_select": lambda x, index, *, dim: torch.index_select(x, dim, index),
    "pad": F.pad,
    "cat": lambda *parts, dim: torch.cat(parts, dim),
    "expand": lambda x, *, shape: x.expand(shape),
    "expand_batch": expand_batch,
}

TRAINING_RULES = RULES | {"batch_norm": partial(batch_norm, training=True)}
