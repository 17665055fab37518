"""The set that an input may move in: an l_q ball, cut by the input range."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor


def dual_exponent(norm: float) -> float:
    """q*, with 1/q + 1/q* = 1."""
    if norm == 1:
        return math.inf
    return 1.0 if norm == math.inf else norm / (norm - 1)


def length(vectors: Tensor, norm: float) -> Tensor:
    """The norm along the last axis. Powers are taken of ratios, so it cannot underflow."""
    if norm == 1:
        return vectors.abs().sum(-1)
    largest = vectors.abs().amax(-1, keepdim=True)
    if norm == math.inf:
        return largest[..., 0]
    unit = torch.where(largest > 0, largest, 1).detach()
    result: Tensor = unit[..., 0] * torch.linalg.vector_norm(vectors / unit, norm, dim=-1)
    return result


@dataclass(frozen=True, eq=False)
class Ball:
    """Around each input x: every x′ with ‖x′ − x‖_norm ≤ epsilon and low ≤ x′ ≤ high.

    `epsilon` is one number, or a tensor (N,) with one for each input. `low` and `high` hold one
    number, or one for each feature of the flattened input, and may be infinite.
    """

    norm: float
    epsilon: float | Tensor
    low: tuple[float, ...] = (0.0,)
    high: tuple[float, ...] = (1.0,)

    @classmethod
    def within(
        cls, input_range: tuple[float, ...] | Literal["none"], norm: float, epsilon: float
    ) -> Self:
        """The ball inside a model's `input_range`.

        Inputs are float32, so an end such as 0.1 gives way to its float32 neighbour if that lies
        outside. A wider range only makes a proof cover more.
        """
        if input_range == "none":
            return cls(norm, epsilon, (-math.inf,), (math.inf,))
        ends = torch.tensor(input_range, dtype=torch.float64).reshape(-1, 2)
        rounded = ends.float().double()
        low, high = ends.minimum(rounded)[:, 0], ends.maximum(rounded)[:, 1]
        return cls(norm, epsilon, tuple(low.tolist()), tuple(high.tolist()))

    def of(self, chosen: Tensor | slice) -> Self:
        """The ball of some of the inputs."""
        if isinstance(self.epsilon, Tensor):
            return replace(self, epsilon=self.epsilon[chosen])
        return self

    def radii(self, x: Tensor) -> Tensor:
        """Each input's epsilon, as (N,)."""
        return torch.as_tensor(self.epsilon, dtype=x.dtype, device=x.device).expand(len(x))

    def room(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """How far each feature may fall and rise inside the range, each as (N, features)."""
        flat = x.reshape(len(x), -1)
        return flat - flat.new_tensor(self.low), flat.new_tensor(self.high) - flat

    def reach(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`room`, cut to epsilon: the smallest box around the set. For l∞ it is the set."""
        down, up = self.room(x)
        epsilon = self.radii(x)[:, None]
        return down.minimum(epsilon), up.minimum(epsilon)

    def in_range(self, x: Tensor) -> Tensor:
        """Whether each input lies in the range, as (N,). NaN does not."""
        down, up = self.room(x.double())
        return ((down >= 0) & (up >= 0)).all(1)
