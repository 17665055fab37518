"""ONNX's convolution and pooling, which slide a window over a padded input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from certmark_core.graph import layers, shaping
from certmark_core.graph.refusals import UnsupportedVariantError
from certmark_core.graph.trace import Operand
from certmark_core.models.onnx.operators.table import Context, Table

TABLE = Table(
    GlobalAveragePool=lambda c, x: _global("mean", c, x),
    GlobalMaxPool=lambda c, x: _global("amax", c, x),
)


def _global(op: str, c: Context, x: Operand) -> Operand:
    return layers.reduce(c.trace, op, x, range(2, x.ndim), keep=True) if x.ndim > 2 else x


@dataclass(frozen=True)
class _Window:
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
    if auto_pad in ("NOTSET", "VALID"):
        pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * count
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
    return layers.convolution(c.trace, x, weight, bias, window.widths, groups=group, **steps)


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
    return layers.pool(c.trace, "max_pool2d", x, **window.attrs(padded=padded), **options)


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
        return layers.pool(c.trace, "avg_pool2d", operand, **window.attrs(padded=padded), **options)

    if count_include_pad or not padded:
        return average(x)
    c.trace.reserve(x.shape[2:])
    return c.trace.add("div", average(x), average(torch.ones(1, 1, *x.shape[2:])))
