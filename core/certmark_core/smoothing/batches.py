"""Run many draws at once, for a GPU. The noise is drawn on the device.

Under `vmap`, linear layers become batched products and convolutions grouped ones. Such kernels
round differently by batch size, and the size follows free memory. So a draw in which any trigger
is close to a tie is run again by itself, and counts do not depend on the batches.
"""

import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from certmark_core.graph.graph import Graph
from certmark_core.graph.hits import batch_size, margin_of, margins
from certmark_core.graph.interpreter import ShrinkingBatches, interpret
from certmark_core.graph.kernels import norm_scale
from certmark_core.graph.operators import RULES
from certmark_core.graph.survey import Survey
from certmark_core.smoothing import sampler
from certmark_core.smoothing.cross_check import require_plain_agrees
from certmark_core.smoothing.sampler import Draws
from certmark_core.smoothing.selection import Selection
from certmark_core.statistics import Floats

T = TypeVar("T")

# As a share of the largest logit. Float32 kernels differ by about a hundredth of this.
_NEAR_TIE = 1e-4
_MOST_DRAWS = 1024


def _gamma(shape: float, like: Tensor, generator: torch.Generator) -> Tensor:
    """Marsaglia and Tsang's method, for shape ≥ 1. PyTorch's own uses float32 bits on CUDA."""
    d, out = shape - 1 / 3, torch.empty_like(like)
    waiting = torch.arange(len(out), device=out.device)
    while len(waiting):
        z = out.new_empty(len(waiting)).normal_(generator=generator)
        u = torch.empty_like(z).uniform_(generator=generator)
        v = (1 + z / math.sqrt(9 * d)) ** 3
        out[waiting] = d * v
        waiting = waiting[~((v > 0) & (u.log() < z * z / 2 + d - d * v + d * v.log()))]
    return out


def fill(draws: Draws, index: int, out: Tensor, generator: torch.Generator) -> None:
    """Overwrite the float64 vector `out` with one draw. CUDA's generator takes all 64 key bits."""
    rng, q = sampler.generator(draws.seed, draws.purpose, index), draws.noise.power
    generator.manual_seed(int(rng.bit_generator.random_raw()))
    scale = draws.noise.draw_scale(rng)
    if q == 2:
        out.normal_(std=scale, generator=generator)
    elif q == 1:
        # The difference of two exponentials is Laplace.
        first, second = (1 - torch.empty_like(out).uniform_(generator=generator) for _ in range(2))
        torch.log(first / second, out=out).mul_(scale)
    elif q == math.inf:
        out.uniform_(-scale, scale, generator=generator)
    else:
        # Uniform · Gamma(1 + 1/q)^(1/q) has density ∝ exp(−|g|^q), and does not underflow.
        out.uniform_(-1, 1, generator=generator).mul_(_gamma(1 + 1 / q, out, generator) ** (1 / q))
        if not draws.noise.is_normalised:
            out.mul_(scale * q ** (1 / q))
    if draws.noise.is_normalised:
        out.div_(out.abs().max())
        out.mul_(scale / torch.linalg.vector_norm(out, q))


def _batch_norm(
    x: Tensor,
    gain: Tensor | None,
    shift: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    *,
    eps: float,
    momentum: float,
) -> Tensor:
    """In plain arithmetic, because cuDNN's fails under `vmap` if the channels lie last."""
    shape = -1, *[1] * (x.ndim - 2)
    scaled = (x - mean.view(shape)) * norm_scale(gain, variance, eps=eps).view(shape)
    return scaled if shift is None else scaled + shift.view(shape)


_RULES = RULES | {"batch_norm": _batch_norm}


def free_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


class Batches:
    """`count` draws at a time: as many as fit half of `free` bytes, and fewer after running out."""

    def __init__(self, graph: Graph, selection: Selection, x: Tensor, y: Tensor, free: int) -> None:
        self._graph, self._selection, self._x, self._y = graph, selection, x, y
        self._clean, self._generator = selection.flatten(), torch.Generator(x.device)
        # Grouped kernels copy their weights and their inputs into another order.
        values = len(self._clean) + min(len(x), batch_size(x)) * Survey.of(graph, x).peak
        self._sizes = ShrinkingBatches(max(1, min(_MOST_DRAWS, free // 2 // (3 * 4 * values))))

    @property
    def count(self) -> int:
        return self._sizes.size

    def map(
        self,
        draws: Draws,
        also: Callable[[int, dict[str, Tensor]], T] | None,
        checked: bool = False,
    ) -> list[tuple[Floats, T | None]]:
        """For each draw in order, the triggers' margins and `also(index, noisy weights)`."""
        parts = self._sizes.map(
            len(draws.indices), lambda part: self._batch(draws, draws.indices[part], also, checked)
        )
        return [row for part in parts for row in part]

    def noisy(self, draws: Draws, indices: range) -> Tensor:
        """The weights, as (draws, d). The sum is taken in float64 and rounded once."""
        noise = torch.empty_like(self._clean, dtype=torch.float64)
        noisy = self._clean.new_empty(len(indices), len(noise))
        for row, index in zip(noisy, indices, strict=True):
            fill(draws, index, noise, self._generator)
            torch.add(noise, self._clean, out=row)
        return noisy

    @torch.no_grad()
    def _batch(
        self,
        draws: Draws,
        indices: range,
        also: Callable[[int, dict[str, Tensor]], T] | None,
        checked: bool,
    ) -> list[tuple[Floats, T | None]]:
        noisy, unflatten = self.noisy(draws, indices), self._selection.unflatten
        together = torch.vmap(
            lambda row, x: interpret(self._graph, _RULES, x, unflatten(row)), (0, None)
        )
        scores = torch.cat([together(noisy, x) for x in self._x.split(batch_size(self._x))], 1)
        if checked and indices[0] == draws.indices[0]:
            # The last of a batch, since a wrong stride between draws would spare the first.
            last = unflatten(noisy[-1])
            require_plain_agrees(self._graph, self._x, last, scores[-1], len(draws.indices))
        labels = self._y.repeat(len(noisy))
        found = margin_of(scores.flatten(0, 1), labels, self._graph.head).view(len(noisy), -1)
        # A logit that is not finite fails this comparison too.
        clear = (found.abs() > _NEAR_TIE * scores.abs().amax(2)).all(1)
        # A copy, since kernels also round by where in memory their operands start.
        for row in (~clear).nonzero().flatten().tolist():
            found[row] = margins(self._graph, self._x, self._y, unflatten(noisy[row].clone()))
        return [
            (each, None if also is None else also(index, unflatten(noisy[row].clone())))
            for row, (index, each) in enumerate(zip(indices, found.cpu().numpy(), strict=True))
        ]
