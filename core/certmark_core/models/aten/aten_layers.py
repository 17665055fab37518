"""ATen's layers: products, convolutions, normalisation, pooling and attention."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from certmark_core.graph import canonical, resampling, shaping
from certmark_core.graph.refusals import UnsupportedVariantError
from certmark_core.graph.trace import Operand, Trace, Value
from certmark_core.models.aten.aten_shapes import Lowerings
from certmark_core.schemas.base import Notice

_ODD_CONVOLUTION = Notice(
    code="odd_convolution",
    message="A convolution has a stride along its last axis and room there for one window, or a "
    "window that sees only padding. On a CPU, PyTorch can get those wrong for a batch with its "
    "channels last. Export the model as ONNX, or change that layer's stride or padding.",
)

TABLE = Lowerings()
TABLE.lowers("linear")(canonical.linear)
TABLE.lowers("matmul")(lambda trace, x, other: canonical.matmul(trace, x, other))
TABLE.lowers("mm", "bmm")(lambda trace, x, mat2: canonical.matmul(trace, x, mat2))


def _each(sizes: Sequence[int] | int, count: int) -> list[int]:
    """ATen lets one size stand for all axes."""
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    return listed * count if len(listed) == 1 else listed


@TABLE.lowers("addmm")
def _addmm(
    trace: Trace, x: Operand, mat1: Operand, mat2: Operand, beta: float = 1, alpha: float = 1
) -> Operand:
    product = canonical.scaled_product(trace, mat1, mat2, alpha)
    return canonical.binary(trace, "add", product, canonical.scaled(trace, x, beta))


@TABLE.lowers("convolution", *(f"conv{n}d.{o}" for n in "123" for o in ("default", "padding")))
def _convolution(
    trace: Trace,
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
    transposed: bool = False,
    output_padding: Sequence[int] = (),
) -> Operand:
    count = weight.ndim - 2
    stride, dilation = _each(stride, count), _each(dilation, count)
    steps: dict[str, Any] = {"stride": stride, "dilation": dilation, "groups": groups}
    if isinstance(padding, str):
        share = {"valid": 0, "same": 1}[padding]
        spans = [share * d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
        widths = [(span // 2, span - span // 2) for span in spans]
    else:
        widths = [(width, width) for width in _each(padding, count)]
    if transposed:
        extra = _each(output_padding or 0, count)
        widths = [(a, b - more) for (a, b), more in zip(widths, extra, strict=True)]
    slide = resampling.transposed_convolution if transposed else _watched_convolution
    return _batched(trace, x, count, lambda x: slide(trace, x, weight, bias, widths, **steps))


def _watched_convolution(
    trace: Trace,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    widths: canonical.Widths,
    **steps: Any,
) -> Operand:
    """Where the file ships, PyTorch hands oneDNN the cases that our own kernels avoid.

    The wrong values need several rows of one window each.
    """
    result = canonical.convolution(trace, x, weight, bias, widths, **steps)
    found = canonical.windows(x, weight, widths, steps["stride"], steps["dilation"])
    sizes = (each.shape[2:] for each in (x, weight, result))
    axes = zip(*sizes, widths, steps["stride"], steps["dilation"], strict=True)
    only_padding = found.only_padding and any(_misses_input(*axis) for axis in axes)
    if only_padding or (found.one_window and math.prod(result.shape[2:]) > 1):
        trace.notices.add(_ODD_CONVOLUTION)
    return result


def _misses_input(
    size: int, taps: int, places: int, widths: tuple[int, int], stride: int, gap: int
) -> bool:
    """Whether some window along one axis reads nothing but padding."""
    starts = np.arange(places) * stride - widths[0]
    first_inside = np.maximum(0, -(starts // gap))
    return bool(((first_inside >= taps) | (starts + first_inside * gap >= size)).any())


TABLE.lowers("conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input")(
    partial(_convolution, transposed=True)
)


def _batched(trace: Trace, x: Operand, count: int, layer: Callable[[Operand], Operand]) -> Operand:
    """A layer that slides along `count` axes also takes one example with no batch axis."""
    if x.ndim != count + 1:
        return layer(x)
    return shaping.squeeze(trace, layer(shaping.unsqueeze(trace, x, [0])), [0])


@TABLE.lowers("_weight_norm")
def _weight_norm(trace: Trace, v: Operand, g: Operand, dim: int = 0) -> Operand:
    """With `dim` at -1, PyTorch takes the norm of the whole tensor."""
    others = [at for at in range(v.ndim) if dim == -1 or at != shaping.axis(dim, v.ndim)]
    # Intervals have a rule for a product, and none for a power.
    squares = trace.add("mul", v, v)
    total = canonical.reduce(trace, "sum", squares, others, keep=True) if others else squares
    # PyTorch's fused kernel takes one gain for each slice, where we would broadcast.
    if tuple(g.shape) != tuple(total.shape) and (dim != -1 or g.ndim):
        raise UnsupportedVariantError("gains of another shape than the norms")
    return trace.add("mul", v, trace.add("div", g, trace.add("sqrt", total)))


@TABLE.lowers("batch_norm", "_native_batch_norm_legit_no_training")
def _batch_norm(
    trace: Trace,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    running_mean: Operand | None,
    running_var: Operand | None,
    momentum: float,
    eps: float,
    training: bool = False,
    cudnn_enabled: bool = False,
) -> Operand:
    if running_mean is None or running_var is None:
        return _standardised(trace, x, weight, bias, eps)
    return canonical.batch_norm(
        trace, x, (weight, bias), (running_mean, running_var), eps, momentum
    )


def _standardised(
    trace: Trace, x: Operand, weight: Operand | None, bias: Operand | None, eps: float
) -> Operand:
    """BatchNorm by its operand's own statistics, which is how timm standardises a kernel."""
    if isinstance(x, Value) and x.varies:
        raise UnsupportedVariantError("no running statistics")
    others = [0, *range(2, x.ndim)]
    mean = canonical.reduce(trace, "mean", x, others, keep=False)
    centred = trace.add("sub", x, canonical.per_channel(trace, mean, x))
    variance = canonical.reduce(trace, "mean", trace.add("pow", centred, exponent=2), others, False)
    return canonical.batch_norm(trace, x, (weight, bias), (mean, variance), eps, momentum=0)


@TABLE.lowers("layer_norm", "native_layer_norm")
def _layer_norm(
    trace: Trace,
    x: Operand,
    normalized_shape: Sequence[int],
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = False,
) -> Operand:
    return trace.add("layer_norm", x, weight, bias, shape=normalized_shape, eps=eps)


@TABLE.lowers("rms_norm")
def _rms_norm(
    trace: Trace,
    x: Operand,
    normalized_shape: Sequence[int],
    weight: Operand | None = None,
    eps: float | None = None,
) -> Operand:
    squares, axes = trace.add("pow", x, exponent=2), range(-len(normalized_shape), 0)
    mean = canonical.reduce(trace, "mean", squares, axes, keep=True)
    floored = canonical.binary(trace, "add", mean, 2.0**-23 if eps is None else eps)
    scaled = trace.add("mul", x, trace.add("pow", floored, exponent=-0.5))
    return scaled if weight is None else trace.add("mul", scaled, weight)


@TABLE.lowers("group_norm")
def _group_norm(
    trace: Trace,
    x: Operand,
    num_groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = False,
) -> Operand:
    return trace.add("group_norm", x, weight, bias, groups=num_groups, eps=eps)


@TABLE.lowers("instance_norm")
def _instance_norm(
    trace: Trace,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    running_mean: Operand | None,
    running_var: Operand | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = False,
) -> Operand:
    if running_mean is not None or not use_input_stats:
        raise UnsupportedVariantError("running statistics")
    if eps <= 0:  # PyTorch then takes 0/0 to be 0.
        raise UnsupportedVariantError("no epsilon")
    return trace.add("group_norm", x, weight, bias, groups=x.shape[1], eps=eps)


def _window(
    count: int, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int]
) -> dict[str, Any]:
    return {
        "kernel_size": _each(kernel, count),
        "stride": _each(stride or kernel, count),
        "padding": _each(padding, count),
    }


def _max_pool(
    count: int,
    trace: Trace,
    x: Operand,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Operand:
    window = _window(count, kernel_size, stride, padding)
    window["dilation"] = _each(dilation, count)
    pool = partial(resampling.pool, trace, "max_pool2d", **window, ceil_mode=ceil_mode)
    return _batched(trace, x, count, pool)


def _avg_pool(
    count: int,
    trace: Trace,
    x: Operand,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Operand:
    if divisor_override is not None:
        raise UnsupportedVariantError("its own divisor")
    window = _window(count, kernel_size, stride, padding)
    options: dict[str, Any] = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    pool = partial(resampling.pool, trace, "avg_pool2d", **window, **options)
    return _batched(trace, x, count, pool)


def _adaptive_pool(
    op: str, count: int, trace: Trace, x: Operand, output_size: Sequence[int]
) -> Operand:
    sizes = _each(output_size, count)
    if sizes == list(x.shape[-count:]):
        return x
    if sizes == [1] * count:
        return canonical.reduce(trace, op, x, range(-count, 0), keep=True)
    if (op, count, x.ndim) != ("mean", 2, 4):
        raise UnsupportedVariantError("an output of more than one position (try ONNX)")
    return trace.add("adaptive_avg_pool2d", x, output_size=sizes)


for _count in (1, 2, 3):
    TABLE.lowers(f"max_pool{_count}d", f"max_pool{_count}d_with_indices")(
        partial(_max_pool, _count)
    )
    TABLE.lowers(f"avg_pool{_count}d")(partial(_avg_pool, _count))
    TABLE.lowers(f"adaptive_avg_pool{_count}d")(partial(_adaptive_pool, "mean", _count))
    TABLE.lowers(f"adaptive_max_pool{_count}d")(partial(_adaptive_pool, "amax", _count))
TABLE.lowers("_adaptive_avg_pool2d")(partial(_adaptive_pool, "mean", 2))


@TABLE.lowers("scaled_dot_product_attention")
def _attention(
    trace: Trace,
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Operand:
    if is_causal or enable_gqa:
        raise UnsupportedVariantError("a causal mask or grouped queries")
    return canonical.attention(trace, query, key, value, attn_mask, scale)
