"""ONNX's products, normalisation and attention."""

from typing import Any

from certmark_core.graph import layers, shaping
from certmark_core.graph.reading import EVALUATION_MODE
from certmark_core.graph.refusals import UnsupportedVariantError
from certmark_core.graph.trace import Operand
from certmark_core.models.onnx.operators.table import Context, Table

TABLE = Table(MatMul=lambda c, left, right: layers.matmul(c.trace, left, right))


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
        raise UnsupportedVariantError("operands that are not matrices")
    left = shaping.transpose(c.trace, left) if transA else left
    right = shaping.transpose(c.trace, right) if transB else right
    product = layers.scaled(c.trace, layers.matmul(c.trace, left, right), alpha)
    if bias is None:
        return product
    return layers.binary(c.trace, "add", product, layers.scaled(c.trace, bias, beta))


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
) -> Operand:
    if training_mode or c.outputs > 1:
        c.repairs.append(EVALUATION_MODE)
    # ONNX's momentum weighs the old statistics, and PyTorch's the new.
    return layers.batch_norm(c.trace, x, (scale, bias), (mean, variance), epsilon, 1 - momentum)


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
    if any(each is not None for each in cache) or any("window" in name for name in options):
        raise UnsupportedVariantError("a cache or a window")
    if query.ndim != 4 or query.shape[:2] != key.shape[:2]:
        raise UnsupportedVariantError("packed or grouped heads")
    if mask is not None and mask.shape[-1] != key.shape[2]:
        raise UnsupportedVariantError("a short mask")
    return layers.attention(c.trace, query, key, value, mask, scale)
