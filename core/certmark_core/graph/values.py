"""The rules for plain values. They define what each operator means.

A rule takes the node's operands in order and its attributes by name, and changes no operand.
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


RULES: dict[str, Callable[..., Tensor]] = {
    "linear": F.linear,
    "convolution": convolution,
    "batch_norm": batch_norm,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "matmul": torch.matmul,
    "max_pool2d": F.max_pool2d,
    "avg_pool2d": F.avg_pool2d,
    "adaptive_avg_pool2d": F.adaptive_avg_pool2d,
    "mean": torch.mean,
    "reshape": torch.reshape,
    "permute": torch.permute,
    "slice": slice_,
    "pad": F.pad,
    "cat": lambda *parts, dim: torch.cat(parts, dim),
}

TRAINING_RULES = RULES | {"batch_norm": partial(batch_norm, training=True)}
