"""ONNX's layers: products, normalisation, attention, convolution and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from onnx import TensorProto

from certmark_core.graph import canonical, resampling, shaping
from certmark_core.graph.file_graph import EVALUATION_MODE
from certmark_core.graph.refusals import UnsupportedVariantError
from certmark_core.graph.trace import Operand, Value
from certmark_core.models.onnx.onnx_shapes import Context, Translations

TABLE = Translations(
    MatMul=lambda c, left, right: canonical.matmul(c.trace, left, right),
    GlobalAveragePool=lambda c, x: _global("mean", c, x),
    GlobalMaxPool=lambda c, x: _global("amax", c, x),
)


@TABLE.translates("Gemm")
def _gemm(
    c: Context,
    left: Operand,
    right: Operand,
    bias: Operand | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Operand:
    if (left.ndim, right.ndim) != (2, 2):
        raise UnsupportedVariantError(
            "operands that are not matrices (use `flatten(1)` in place of a bare `squeeze()`)"
        )
    left = shaping.transpose(c.trace, left) if transA else left
    right = shaping.transpose(c.trace, right) if transB else right
    product = canonical.scaled_product(c.trace, left, right, alpha)
    if bias is None:
        return product
    return canonical.binary(c.trace, "add", product, canonical.scaled(c.trace, bias, beta))


@TABLE.translates("BatchNormalization")
def _batch_norm(
    c: Context,
    x: Operand,
    scale: Operand,
    bias: Operand,
    mean: Operand,
    variance: Operand,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Operand:
    if spatial != 1:
        raise UnsupportedVariantError("statistics for each position")
    if training_mode or c.outputs > 1:
        c.repairs.append(EVALUATION_MODE)
    # ONNX's momentum weighs the old statistics, and PyTorch's the new.
    return canonical.batch_norm(c.trace, x, (scale, bias), (mean, variance), epsilon, 1 - momentum)


def _require_full_precision(stash_type: int) -> None:
    if stash_type not in (TensorProto.UNDEFINED, TensorProto.FLOAT, TensorProto.DOUBLE):
        raise UnsupportedVariantError("statistics in a narrower type")


@TABLE.translates("LayerNormalization")
def _layer_norm(
    c: Context,
    x: Operand,
    scale: Operand,
    bias: Operand | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Operand:
    _require_full_precision(stash_type)
    shape = x.shape[shaping.axis(axis, x.ndim) :]
    if any(each is not None and each.shape != shape for each in (scale, bias)):
        raise UnsupportedVariantError("a scale or bias that is broadcast")
    return c.trace.add("layer_norm", x, scale, bias, shape=shape, eps=epsilon)


@TABLE.translates("InstanceNormalization")
def _instance_norm(
    c: Context, x: Operand, scale: Operand, bias: Operand, epsilon: float = 1e-5
) -> Operand:
    return c.trace.add("group_norm", x, scale, bias, groups=x.shape[1], eps=epsilon)


@TABLE.translates("GroupNormalization")
def _group_norm(
    c: Context,
    x: Operand,
    scale: Operand,
    bias: Operand,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Operand:
    _require_full_precision(stash_type)
    if scale.shape != x.shape[1:2]:
        raise UnsupportedVariantError("one scale for each group")
    return c.trace.add("group_norm", x, scale, bias, groups=num_groups, eps=epsilon)


@TABLE.translates("Attention")
def _attention(
    c: Context,
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None = None,
    *cache: Operand | None,
    scale: float | None = None,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    softmax_precision: int | None = None,
    **options: Any,
) -> Operand:
    if chosen := [name for name, option in options.items() if option]:
        raise UnsupportedVariantError(", ".join(chosen))
    _require_full_precision(softmax_precision or TensorProto.FLOAT)
    if any(each is not None for each in cache) or any("window" in name for name in options):
        raise UnsupportedVariantError("a cache or a window")
    if query.ndim != 4 or query.shape[:2] != key.shape[:2]:
        raise UnsupportedVariantError("packed or grouped heads")
    if isinstance(mask, Value) and c.integers[3]:
        raise UnsupportedVariantError("a boolean mask")
    if mask is not None and mask.shape[-1] != key.shape[2]:
        raise UnsupportedVariantError("a short mask")
    return canonical.attention(c.trace, query, key, value, mask, scale)


def _global(op: str, c: Context, x: Operand) -> Operand:
    return canonical.reduce(c.trace, op, x, range(2, x.ndim), keep=True) if x.ndim > 2 else x


@dataclass(frozen=True)
class _Window:
    """How a convolution or a pooling slides. `widths` pad each axis before and after."""

    kernel: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    widths: list[tuple[int, int]]

    @property
    def pools_natively(self) -> bool:
        """PyTorch pads both sides alike, by at most half the kernel."""
        pairs = zip(self.widths, self.kernel, strict=True)
        return all(before == after <= size // 2 for (before, after), size in pairs)

    def attrs(self, *, padded: bool) -> dict[str, Any]:
        padding = [0 if padded else before for before, _ in self.widths]
        return {"kernel_size": self.kernel, "stride": self.stride, "padding": padding}


def _window(
    x: Operand,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
) -> _Window:
    count = x.ndim - 2
    strides, dilations = strides or [1] * count, dilations or [1] * count
    # ONNX Runtime pads by the one, and works out shapes by the other.
    if pads and auto_pad != "NOTSET" and (any(pads) or auto_pad != "VALID"):
        raise UnsupportedVariantError("both pads and auto_pad")
    if auto_pad in ("NOTSET", "VALID"):
        pads = pads or [0] * 2 * count
        if min(pads, default=0) < 0:
            raise UnsupportedVariantError("negative padding")
        widths = list(zip(pads[:count], pads[count:], strict=True))
        return _Window(kernel_shape, strides, dilations, widths)
    widths = []
    for size, k, stride, d in zip(x.shape[2:], kernel_shape, strides, dilations, strict=True):
        total = (-(-size // stride) - 1) * stride + (k - 1) * d + 1 - size
        # Where windows do not cover the input, ONNX Runtime may skip its first elements.
        if total < (-1 if auto_pad == "SAME_UPPER" else -2):
            raise UnsupportedVariantError(f"{auto_pad} and a stride well above the kernel's size")
        total = max(total, 0)
        before = {"SAME_UPPER": total // 2, "SAME_LOWER": total - total // 2}[auto_pad]
        widths.append((before, total - before))
    return _Window(kernel_shape, strides, dilations, widths)


@TABLE.translates("Conv")
def _conv(
    c: Context,
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    **attrs: Any,
) -> Operand:
    if kernel_shape is not None and tuple(kernel_shape) != weight.shape[2:]:
        raise ValueError("kernel_shape does not match the weight")
    window = _window(x, weight.shape[2:], **attrs)
    steps = {"stride": window.stride, "dilation": window.dilation}
    return canonical.convolution(c.trace, x, weight, bias, window.widths, groups=group, **steps)


def _padded_first(window: _Window, ceil_mode: int, auto_pad: str | None) -> bool:
    """Whether the padding must be a node of its own."""
    if ceil_mode and auto_pad not in (None, "NOTSET"):
        raise UnsupportedVariantError("both ceil_mode and auto_pad")
    if window.pools_natively:
        return False
    too_wide = any(max(pair) >= k for pair, k in zip(window.widths, window.kernel, strict=True))
    if ceil_mode or too_wide or max(window.dilation) > 1:
        raise UnsupportedVariantError("uneven or wide padding beside ceil_mode or dilation")
    return True


@TABLE.translates("MaxPool")
def _max_pool(
    c: Context, x: Operand, ceil_mode: int = 0, storage_order: int = 0, **attrs: Any
) -> Operand:
    window = _window(x, **attrs)
    # ONNX Runtime works out that padding as if there were no dilation.
    if max(window.dilation) > 1 and attrs.get("auto_pad", "").startswith("SAME"):
        raise UnsupportedVariantError(f"dilation and {attrs['auto_pad']}")
    if padded := _padded_first(window, ceil_mode, attrs.get("auto_pad")):
        # A window that reaches into the padding also holds the edge, so its copies change nothing.
        x = shaping.pad(c.trace, x, window.widths, "replicate")
    options = {"dilation": window.dilation, "ceil_mode": bool(ceil_mode)}
    return resampling.pool(c.trace, "max_pool2d", x, **window.attrs(padded=padded), **options)


@TABLE.translates("AveragePool")
def _average_pool(
    c: Context, x: Operand, ceil_mode: int = 0, count_include_pad: int = 0, **attrs: Any
) -> Operand:
    window = _window(x, **attrs)
    if max(window.dilation) > 1:
        raise UnsupportedVariantError("dilation")
    padded = _padded_first(window, ceil_mode, attrs.get("auto_pad"))

    def average(operand: Operand) -> Operand:
        operand = shaping.pad(c.trace, operand, window.widths) if padded else operand
        options = {"ceil_mode": bool(ceil_mode), "count_include_pad": bool(count_include_pad)}
        return resampling.pool(
            c.trace, "avg_pool2d", operand, **window.attrs(padded=padded), **options
        )

    if count_include_pad or not padded:
        return average(x)
    c.trace.reserve(x.shape[2:])
    return c.trace.add("div", average(x), average(torch.ones(1, 1, *x.shape[2:])))
