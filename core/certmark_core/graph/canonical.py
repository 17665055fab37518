"""Add layers and arithmetic to a trace, in the one form that every file format is brought to."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from certmark_core.graph.refusals import UnsupportedVariantError
from certmark_core.graph.shaping import axis, narrow, pad, reshape, squeeze, transpose, unsqueeze
from certmark_core.graph.trace import Operand, Trace, Value
from certmark_core.schemas.errors import InputError

Widths = Sequence[tuple[int, int]]

# A product's own bounds leave float32 this much room, wherever a kernel applies a factor.
MOST_MERGED = 2.0**30


def binary(trace: Trace, op: str, left: Operand | float, right: Operand | float) -> Operand:
    """An elementwise operator on two operands. A bias added to a `linear` joins it."""
    first, second = _as_operand(left, right), _as_operand(right, left)
    for product, bias in ((first, second), (second, first)) if op == "add" else ():
        node = trace.producer(product, "linear")
        row = (1,) * (min(bias.ndim, product.ndim) - 1) + tuple(product.shape[-1:])
        if node and node.inputs[2] is None and _fixed(bias) and bias.shape == row:
            x, weight = (trace.values[str(name)] for name in node.inputs[:2])
            return trace.add("linear", x, weight, reshape(trace, bias, row[-1:]))
    return trace.add(op, first, second)


def _as_operand(given: Operand | float, beside: Operand | float) -> Operand:
    """A plain number takes the type of the constant beside it, which may be float64."""
    if not isinstance(given, int | float):
        return given
    if isinstance(beside, torch.Tensor):
        dtype = torch.result_type(beside, given)
        return torch.tensor(given, dtype=dtype if dtype.is_floating_point else None)
    return torch.tensor(given)


def scaled(trace: Trace, x: Operand, factor: float) -> Operand:
    return x if factor == 1 else binary(trace, "mul", x, factor)


def inner_factor(factor: float) -> float:
    """One that belongs to an operator, whose kernel may apply it before a product or after it."""
    if factor and not 1 / MOST_MERGED <= abs(factor) <= MOST_MERGED:
        raise UnsupportedVariantError(f"a factor as far from 1 as {factor:.3g}")
    return factor


def scaled_product(trace: Trace, left: Operand, right: Operand, factor: float) -> Operand:
    return scaled(trace, matmul(trace, left, right), inner_factor(factor))


def matmul(trace: Trace, left: Operand, right: Operand) -> Operand:
    """NumPy's product. With a matrix that does not depend on the input, it is a `linear`."""
    if right.ndim == 1:
        return squeeze(trace, matmul(trace, left, unsqueeze(trace, right, [1])), [-1])
    if right.ndim == 2 and _fixed(right):
        return trace.add("linear", left, transpose(trace, right), None)
    if left.ndim == 1:
        return squeeze(trace, matmul(trace, unsqueeze(trace, left, [0]), right), [-2])
    return trace.add("matmul", left, right)


def linear(trace: Trace, x: Operand, weight: Operand, bias: Operand | None = None) -> Operand:
    if weight.ndim == 2 and _fixed(weight):
        product = trace.add("linear", x, weight, None)
    else:
        product = matmul(trace, x, transpose(trace, weight) if weight.ndim > 1 else weight)
    return product if bias is None else binary(trace, "add", product, bias)


class Windows(NamedTuple):
    """A convolution's `spans`, and the two cases that `convolution` keeps from oneDNN.

    With channels last, oneDNN can crash on a window that sees only padding, and can give wrong
    values for a strided last axis with room for one window. `only_padding` errs towards True.
    """

    spans: list[int]
    only_padding: bool
    one_window: bool


def windows(
    x: Operand, weight: Operand, widths: Widths, stride: Sequence[int], gaps: Sequence[int]
) -> Windows:
    spans = [(size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], gaps, strict=True)]
    only_padding = any(
        before >= span or (before > 0 and gap > size)
        for (before, _), size, span, gap in zip(widths, x.shape[2:], spans, gaps, strict=True)
    )
    one_window = stride[-1] > 1 and 0 <= x.shape[-1] + sum(widths[-1]) - spans[-1] < stride[-1]
    return Windows(spans, only_padding, one_window)


def convolution(
    trace: Trace,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    widths: Widths,
    **attrs: Any,
) -> Operand:
    """`attrs` are `stride`, `dilation` and `groups`."""
    if not x.ndim == weight.ndim == len(widths) + 2:
        raise UnsupportedVariantError("an input that is not (batch, channels, ...)")
    if min(attrs["groups"], *attrs["stride"], *attrs["dilation"]) < 1:
        raise ValueError("strides, dilations and groups must be positive")
    stride = attrs["stride"]
    spans, only_padding, one_window = windows(x, weight, widths, stride, attrs["dilation"])
    if only_padding or one_window or any(before != after for before, after in widths):
        x, widths = pad(trace, x, widths), [(0, 0)] * len(widths)
    if one_window:
        x, attrs["stride"] = narrow(trace, x, -1, 0, spans[-1]), [*stride[:-1], 1]
    padding = [before for before, _ in widths]
    return trace.add("convolution", x, weight, bias, padding=padding, **attrs)


def batch_norm(
    trace: Trace,
    x: Operand,
    affine: tuple[Operand | None, Operand | None],
    statistics: tuple[Operand, Operand],
    eps: float,
    momentum: float,
) -> Operand:
    """BatchNorm by its running mean and variance."""
    names = [each.name if isinstance(each, Value) else "" for each in statistics]
    if any(each is not None and each.shape != x.shape[1:2] for each in (*affine, *statistics)):
        raise ValueError("BatchNorm needs one number for each channel")
    stored = trace.buffers.get(names[1], statistics[1])
    if isinstance(stored, torch.Tensor) and (stored + eps <= 0).any():
        raise InputError(
            "damaged_model",
            f"The variance {names[1] or 'of a BatchNorm'} is not positive.",
            "Export the model again from a sound checkpoint.",
        )
    if names[0] != names[1] and all(name in trace.buffers for name in names):
        return trace.add("batch_norm", x, *affine, *statistics, eps=eps, momentum=momentum)
    # Training updates statistics in place, which only buffers allow. These ones stay frozen.
    mean, variance = (per_channel(trace, each, x) for each in statistics)
    deviation = trace.add("sqrt", binary(trace, "add", variance, eps))
    x = trace.add("div", trace.add("sub", x, mean), deviation)
    for op, each in zip(("mul", "add"), affine, strict=True):
        x = x if each is None else trace.add(op, x, per_channel(trace, each, x))
    return x


def per_channel(trace: Trace, vector: Operand, like: Operand) -> Operand:
    return reshape(trace, vector, (-1, *(1,) * (like.ndim - 2)))


def reduce(trace: Trace, op: str, x: Operand, dims: Sequence[int] | None, keep: bool) -> Operand:
    """`mean`, `sum` or `amax` over `dims`, or over every axis if there are none."""
    if 0 in x.shape:
        raise UnsupportedVariantError("an empty tensor")
    chosen = sorted({axis(dim, x.ndim) for dim in dims or range(x.ndim)})
    reduced = trace.add(op, x, dim=chosen, keepdim=True) if chosen else x
    return reduced if keep else squeeze(trace, reduced, chosen)


def clamp(trace: Trace, x: Operand, low: float | None, high: float | None) -> Operand:
    low, high = (None if low == -math.inf else low), (None if high == math.inf else high)
    if high is None and low in (None, 0):
        return x if low is None else trace.add("relu", x)
    return trace.add("clamp", x, min=low, max=high)


def hard_sigmoid(trace: Trace, x: Operand, slope: float, offset: float) -> Operand:
    return clamp(trace, binary(trace, "add", scaled(trace, x, slope), offset), 0.0, 1.0)


def prelu(trace: Trace, x: Operand, slope: Operand) -> Operand:
    below = trace.add("mul", clamp(trace, x, None, 0.0), slope)
    return trace.add("add", trace.add("relu", x), below)


def mish(trace: Trace, x: Operand) -> Operand:
    return trace.add("mul", x, trace.add("tanh", trace.add("softplus", x)))


def l2_norm(trace: Trace, x: Operand, dims: Sequence[int] | None, keep: bool) -> Operand:
    return trace.add("sqrt", reduce(trace, "sum", trace.add("pow", x, exponent=2), dims, keep))


def attention(
    trace: Trace,
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None,
    scale: float | None,
) -> Operand:
    """softmax(scale · query keyᵀ + mask) value."""
    if isinstance(mask, torch.Tensor) and not mask.is_floating_point():
        raise UnsupportedVariantError("a boolean mask")
    if scale == 0:  # That would hide a product of query and key that overflows in the kernel.
        raise UnsupportedVariantError("a scale of 0")
    factor = 1 / math.sqrt(query.shape[-1]) if scale is None else inner_factor(scale)
    scores = matmul(trace, scaled(trace, query, factor), transpose(trace, key))
    if mask is not None:
        scores = trace.add("add", scores, mask)
    return matmul(trace, trace.add("softmax", scores, dim=scores.ndim - 1), value)


def pool(trace: Trace, op: str, x: Operand, **attrs: Any) -> Operand:
    """`max_pool2d` or `avg_pool2d` over one or two axes, with a list entry for each."""
    if x.ndim not in (3, 4) or len(attrs["kernel_size"]) != x.ndim - 2:
        raise UnsupportedVariantError("anything but one or two axes after batch and channels")
    if op == "max_pool2d" and _may_miss(x.shape[2:], attrs):
        raise UnsupportedVariantError("padding, and a dilation wider than its input")
    if x.ndim == 4:
        return trace.add(op, x, **attrs)
    for name in attrs.keys() & {"kernel_size", "stride", "dilation", "padding"}:
        attrs[name] = [int(name != "padding"), *attrs[name]]
    return squeeze(trace, trace.add(op, unsqueeze(trace, x, [2]), **attrs), [2])


def _may_miss(sizes: Sequence[int], window: dict[str, Any]) -> bool:
    """Whether a window can step over all of its input, and so hold nothing but padding."""
    axes = zip(sizes, window.get("dilation", ()), window.get("padding", ()), strict=False)
    return any(padding and dilation > size for size, dilation, padding in axes)


def _fixed(operand: Operand) -> bool:
    return not (isinstance(operand, Value) and operand.varies)
