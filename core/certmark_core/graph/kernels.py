"""Rules that only a rewritten graph uses: quicker ways to the same values, on a CPU.

oneDNN's fused ReLU is left alone, because it turns NaN into 0 and could make a miss a hit.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from certmark_core.graph.operators import RULES

HAS_ONEDNN: bool = torch.backends.mkldnn.is_available()

Ints = Sequence[int]


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else bias.contiguous()
    result: Tensor = torch.ops.mkldnn._linear_pointwise(
        x.contiguous(), weight, bias, "none", [], ""
    )
    return result


def _window(*, stride: Ints, padding: Ints, dilation: Ints, groups: int) -> tuple[Any, ...]:
    """A convolution's attributes in oneDNN's order."""
    return padding, stride, dilation, groups


def onednn_weight(weight: Tensor, *, shape: Ints, **attrs: Any) -> Tensor:
    """A convolution's weight in the order that oneDNN wants for inputs of `shape`."""
    result: Tensor = torch.ops.mkldnn._reorder_convolution_weight(weight, *_window(**attrs), shape)
    return result


def onednn_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, **attrs: Any) -> Tensor:
    bias = None if bias is None else bias.contiguous()
    result: Tensor = torch.ops.mkldnn._convolution_pointwise(
        channels_last(x), weight, bias, *_window(**attrs), "none", [], ""
    )
    return result


def onednn_convolution_plus(
    other: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, **attrs: Any
) -> Tensor:
    """Adds the convolution to `other`, which it may overwrite."""
    bias, window = None if bias is None else bias.contiguous(), _window(**attrs)
    result: Tensor = torch.ops.mkldnn._convolution_pointwise_.binary(
        channels_last(other), channels_last(x), weight, bias, *window, "add", None, None, [], None
    )
    return result


def patches(x: Tensor, *, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> Tensor:
    """What a convolution sees at each place, as (N, H, W, channels·kernel)."""
    x = F.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    for axis, size, step, gap in zip((2, 3), kernel, stride, dilation, strict=True):
        x = x.unfold(axis, (size - 1) * gap + 1, step)[..., ::gap]
    return x.permute(0, 2, 3, 1, 4, 5).flatten(3).contiguous()


def patch_convolution(patches: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return onednn_linear(patches, weight.flatten(1).contiguous(), bias).permute(0, 3, 1, 2)


def norm_scale(gain: Tensor | None, variance: Tensor, *, eps: float) -> Tensor:
    """BatchNorm multiplies each channel by this."""
    return (1 if gain is None else gain) / (variance + eps).sqrt()


def folded_bias(bias: Tensor | None, shift: Tensor | None, mean: Tensor, scale: Tensor) -> Tensor:
    centred = (-mean if bias is None else bias - mean) * scale
    return centred if shift is None else centred + shift


KERNELS: dict[str, Callable[..., Tensor]] = RULES | {
    "contiguous": Tensor.contiguous,
    "onednn_linear": onednn_linear,
    "onednn_weight": onednn_weight,
    "onednn_convolution": onednn_convolution,
    "onednn_convolution_plus": onednn_convolution_plus,
    "patches": patches,
    "patch_convolution": patch_convolution,
    "norm_scale": norm_scale,
    "folded_weight": lambda weight, scale: weight * scale.view(-1, *[1] * (weight.ndim - 1)),
    "folded_bias": folded_bias,
    "relu_": torch.relu_,
    "add_": Tensor.add_,
}
