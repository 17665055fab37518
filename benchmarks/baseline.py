"""The published way to count hits: noise in place, all triggers as one batch, weights restored.

It uses every core and float32 noise, and holds the weights as one vector so each step is one call.
"""

import math

import torch
from torch import Tensor, nn

from certmark_core.noise.gaussian import Gaussian
from certmark_core.noise.law import Noise


def _fill(noise: Noise, out: Tensor) -> float:
    """Overwrite `out`, and return c: the draw is c·out."""

    def gamma(shape: float) -> torch.distributions.Gamma:
        return torch.distributions.Gamma(out.new_tensor(shape), out.new_tensor(1.0))

    d, q = noise.dimension, noise.norm
    if isinstance(noise, Gaussian):
        out.normal_()
        return noise.sigma
    if q == 1:
        out.uniform_(torch.finfo(out.dtype).eps - 1, 1)
        torch.copysign(out.abs().neg_().log1p_(), out, out=out)
        return noise.sigma
    if q == math.inf:
        out.uniform_(-1, 1)
        return noise.sigma * float(gamma(d + 1).sample())
    if q == 2:
        out.normal_()
    else:
        out.uniform_(-1, 1).mul_(gamma(1 + 1 / q).sample(out.shape).pow_(1 / q))
    return noise.sigma * float(gamma(d).sample() / torch.linalg.vector_norm(out, q))


class Baseline:
    def __init__(self, module: nn.Module, x: Tensor, y: Tensor) -> None:
        self._module, self._x, self._y = module.eval(), x, y
        self._weights = nn.utils.parameters_to_vector(module.parameters()).detach()
        nn.utils.vector_to_parameters(self._weights, module.parameters())
        self._clean, self._noise = self._weights.clone(), torch.empty_like(self._weights)

    @torch.inference_mode()
    def count(self, noise: Noise, draws: int) -> list[int]:
        hits = torch.zeros_like(self._y)
        for _ in range(draws):
            self._weights.add_(self._noise, alpha=_fill(noise, self._noise))
            hits += self._module(self._x).argmax(1) == self._y
            self._weights.copy_(self._clean)
        return hits.tolist()
