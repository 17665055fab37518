"""ATen's resizing, which `F.interpolate` and `nn.Upsample` become."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from certmark_core.graph import resampling
from certmark_core.graph.refusals import UnsupportedVariantError
from certmark_core.graph.trace import Operand, Trace
from certmark_core.models.aten.aten_shapes import Lowerings

TABLE = Lowerings()

_VECTOR_CHANNELS = 4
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
    most: Sequence[float] = output_size or [size * by for size, by in factors]
    resized = resampling.resize(trace, x, kernel, most)
    _require_any_layout_alike(kernel, x.shape[2:])
    return resized


def _require_any_layout_alike(kernel: Callable[[Tensor], Tensor], sizes: Sequence[int]) -> None:
    """PyTorch has another kernel for channels last, which can round a position the other way.

    It takes that only for several channels, but their number can follow an open batch's size.
    """
    probe = torch.rand(1, *sizes, 1, generator=torch.Generator().manual_seed(0))
    alone = kernel(probe.movedim(-1, 1).contiguous())
    interleaved = kernel(probe.repeat_interleave(_VECTOR_CHANNELS, -1).movedim(-1, 1))
    if not torch.allclose(interleaved, alone, rtol=0, atol=1e-3):
        raise UnsupportedVariantError(
            "sizes at which PyTorch picks other pixels when the channels are last in memory"
        )


for _name in _KERNELS:
    TABLE.lowers(f"{_name}.vec")(partial(_resize, _name))
