"""ONNX's transposed convolution and resizing, and the indexing that Swin's masks are built with."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from certmark_core.graph import resampling, shaping
from certmark_core.graph.refusals import UnsupportedVariantError
from certmark_core.graph.trace import Operand
from certmark_core.models.onnx.onnx_shapes import Context, Translations, known, ordered_axes

TABLE = Translations()

# `Resize` has not changed since, and every supported runtime knows it.
_LAST_RESIZE_OPSET, _ITS_IR_VERSION = 19, 9
_RESIZE_SETTINGS = {
    "mode",
    "coordinate_transformation_mode",
    "nearest_mode",
    "cubic_coeff_a",
    "exclude_outside",
    "extrapolation_value",
    "antialias",
}


@TABLE.translates("ConvTranspose")
def _conv_transpose(
    c: Context,
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
) -> Operand:
    if kernel_shape is not None and tuple(kernel_shape) != weight.shape[2:]:
        raise ValueError("kernel_shape does not match the weight")
    count = x.ndim - 2
    pads, extra = pads or [0] * 2 * count, output_padding or [0] * count
    # Versions of ONNX disagree on which end these crop.
    if output_shape is not None or auto_pad != "NOTSET" or min(*pads, *extra) < 0:
        raise UnsupportedVariantError("output_shape, auto_pad or negative padding")
    ends = zip(pads[:count], pads[count:], extra, strict=True)
    crops = [(before, after - more) for before, after, more in ends]
    steps = {"stride": strides or [1] * count, "dilation": dilations or [1] * count}
    return resampling.transposed_convolution(c.trace, x, weight, bias, crops, groups=group, **steps)


@TABLE.translates("Upsample")
def _upsample(
    c: Context, x: Operand, scales: Operand | list[float], mode: str = "nearest"
) -> Operand:
    if c.opset > 9:
        raise UnsupportedVariantError("an opset above 9")
    return _resize(c, x, torch.tensor(scales) if isinstance(scales, list) else scales, mode=mode)


@TABLE.translates("Resize")
def _resize(
    c: Context,
    x: Operand,
    *operands: Operand | None,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    **settings: Any,
) -> Operand:
    # Opset 11 put a region of interest in front, which only cropping reads.
    scales, sizes, *_ = (*operands[c.opset > 10 :], None, None)
    by_scale = scales is not None and math.prod(scales.shape) > 0
    if unknown := settings.keys() - _RESIZE_SETTINGS:
        raise UnsupportedVariantError(", ".join(sorted(unknown)))
    is_cropping = settings.get("coordinate_transformation_mode", "").startswith("tf_")
    if is_cropping or keep_aspect_ratio_policy != "stretch":
        raise UnsupportedVariantError("TensorFlow's coordinates or a kept aspect ratio")
    if (given := scales if by_scale else sizes) is None or (by_scale and sizes is not None):
        raise ValueError("it needs either scales or sizes")
    unchanged = [1.0] * x.ndim if by_scale else list(x.shape)
    wanted = list(unchanged)
    dims = ordered_axes(axes or None, x.ndim)
    for dim, each in zip(dims, known(given, "a size").tolist(), strict=True):
        wanted[dim] = each
    if x.ndim < 3 or wanted[:2] != unchanged[:2] or min(wanted) <= 0:
        raise UnsupportedVariantError("anything but the axes after batch and channels")

    def kernel(probe: Tensor) -> Tensor:
        target = [1, 1, *wanted[2:]] if by_scale else [*probe.shape[:2], *wanted[2:]]
        return _resized_by_runtime(probe, target, by_scale, c.opset, settings)

    most = [size * each if by_scale else each for size, each in zip(x.shape, wanted, strict=True)]
    return resampling.resize(c.trace, x, kernel, most[2:])


def _resized_by_runtime(
    x: Tensor, target: Sequence[float], by_scale: bool, opset: int, settings: dict[str, Any]
) -> Tensor:
    """A model of our own making, with one node."""
    from certmark_core.models.onnx.runtime_process import new_session

    opset = min(max(opset, 9), _LAST_RESIZE_OPSET)
    arrays = {"to": np.array(target, np.float32 if by_scale else np.int64), "no": np.zeros(0, "f")}
    no = "no" if opset < 13 else ""
    names = ["to"] if opset < 11 else [no, "to"] if by_scale else [no, no, "to"]
    node = helper.make_node(
        "Upsample" if opset < 10 else "Resize", ["x", *names], ["y"], **settings
    )
    takes, gives = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy")
    tensors = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    model = helper.make_model(
        helper.make_graph([node], "probe", takes, gives, tensors),
        opset_imports=[helper.make_opsetid("", opset)],
        ir_version=_ITS_IR_VERSION,
    )
    (y,) = new_session(model.SerializeToString(), threads=1).run(None, {"x": x.numpy()})
    return torch.from_numpy(y)


def _rows_named(c: Context, x: Operand, indices: Operand) -> tuple[Operand, Tensor]:
    """`x` with the axes that `indices` run over as one, and the place of each index along that."""
    c.trace.reserve(indices.shape)
    index, depth = known(indices, "an index"), indices.shape[-1]
    sizes = torch.tensor(x.shape[:depth])
    if ((index < -sizes) | (index >= sizes)).any():
        raise IndexError("an index lies outside its axis")
    strides = torch.tensor([math.prod(x.shape[at + 1 : depth]) for at in range(depth)])
    rows = shaping.reshape(c.trace, x, (math.prod(x.shape[:depth]), *x.shape[depth:]))
    return rows, (index % sizes * strides).sum(-1)


@TABLE.translates("ScatterND")
def _scatter_nd(
    c: Context, x: Operand, indices: Operand, updates: Operand, reduction: str = "none"
) -> Operand:
    rows, places = _rows_named(c, x, indices)
    if updates.shape != (*places.shape, *rows.shape[1:]):
        raise ValueError("the updates do not match the indices")
    places = places.flatten()
    if reduction != "none" or len(places.unique()) < len(places):
        raise UnsupportedVariantError("a reduction, or two updates for one place")
    updates = shaping.reshape(c.trace, updates, (len(places), *rows.shape[1:]))
    if isinstance(rows, Tensor) and isinstance(updates, Tensor):
        c.trace.reserve(x.shape)
        return rows.index_copy(0, places, updates).reshape(x.shape)
    if (places.diff() != 1).any():
        raise UnsupportedVariantError("computed values anywhere but in one run of rows")
    c.trace.steps[-1].lengths.append(rows.shape[0])
    changed = shaping.with_part(c.trace, rows, updates, 0, int(places[0]))
    return shaping.reshape(c.trace, changed, x.shape)
