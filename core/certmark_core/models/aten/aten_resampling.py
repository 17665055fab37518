"""ATen's resizing, which `F.interpolate` and `nn.Upsample` become."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from certmark_core.graph import resampling
from certmark_core.graph.trace import Operand, Trace
from certmark_core.models.aten.aten_shapes import Lowerings

TABLE = Lowerings()

_KERNELS = (
    *(
        f"{kind}{axes}d"
        for kind in ("upsample_nearest", "_upsample_nearest_exact")
        for axes in "123"
    ),
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
    *(f"_upsample_{kind}2d_aa" for kind in ("bilinear", "bicubic")),
)


def _resize(
    name: str,
    trace: Trace,
    x: Operand,
    output_size: Sequence[int] | None,
    scale_factors: Sequence[float] | None,
    **corners: bool,
) -> Operand:
    def kernel(probe: Tensor) -> Tensor:
        resized: Tensor = getattr(torch.ops.aten, name).vec(
            probe, output_size, scale_factors=scale_factors, **corners
        )
        return resized

    factors = zip(x.shape[2:], scale_factors or (), strict=True)
    return resampling.resize(trace, x, kernel, output_size or [size * by for size, by in factors])


for _name in _KERNELS:
    TABLE.lowers(f"{_name}.vec")(partial(_resize, _name))
