"""The sets that bounds range over: a box of any tensor, and a region around each input."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

# The share of the features that one step moves in l1, where the steepest step moves only one.
_SPARSE_SHARE = 0.01


@dataclass(frozen=True)
class Box:
    """Every tensor within `half_width` of `centre`, element by element. Both have one shape.

    NaN in either says that nothing is known of that element, not even that it is finite.
    """

    centre: Tensor
    half_width: Tensor

    @classmethod
    def around(cls, centre: Tensor, half_width: Tensor | float) -> Self:
        """`half_width` is broadcast, so one number takes no memory."""
        width = torch.as_tensor(half_width, dtype=centre.dtype, device=centre.device)
        return cls(centre, width.expand(centre.shape))

    @classmethod
    def between(cls, lower: Tensor, upper: Tensor) -> Self:
        return cls((upper + lower) / 2, (upper - lower) / 2)

    @property
    def lower(self) -> Tensor:
        return self.centre - self.half_width

    @property
    def upper(self) -> Tensor:
        return self.centre + self.half_width


# A plain tensor is known exactly.
Enclosure = Box | Tensor


def as_box(value: Enclosure) -> Box:
    return value if isinstance(value, Box) else Box.around(value, 0.0)


def centre_of(value: Enclosure) -> Tensor:
    return value.centre if isinstance(value, Box) else value


def magnitude(value: Enclosure) -> Tensor:
    """The largest absolute value that each element can take."""
    return value.centre.abs() + value.half_width if isinstance(value, Box) else value.abs()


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

    `low` and `high` hold one number, or one for each feature of the flattened input, and may be
    infinite. A tensor gives each input its own: (N,) for `epsilon`, and (N, features) for an end.

    In l∞, `scale` gives each feature a unit of its own: feature k moves by up to
    epsilon · scale[k], so not at all where that is 0. Every radius is then in those units.
    """

    norm: float
    epsilon: float | Tensor
    low: tuple[float, ...] | Tensor = (0.0,)
    high: tuple[float, ...] | Tensor = (1.0,)
    scale: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        if self.scale is not None and self.norm != math.inf:
            raise ValueError("only an l∞ ball has a scale for each feature")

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
        parts: list[Any] = [v[chosen] if isinstance(v, Tensor) else v for v in vars(self).values()]
        return type(self)(*parts)

    def radii(self, x: Tensor) -> Tensor:
        """Each input's epsilon, as (N,)."""
        return torch.as_tensor(self.epsilon, dtype=x.dtype, device=x.device).expand(len(x))

    def units(self, x: Tensor) -> Tensor:
        """`scale` in the type of `x`, as (features,), or else (1,) holding 1."""
        return torch.as_tensor(self.scale or (1.0,), dtype=x.dtype, device=x.device)

    def widths(self, x: Tensor) -> Tensor:
        """The most that each feature moves if no range is in the way, as (N, features or 1)."""
        epsilon = self.radii(x)[:, None]
        return epsilon if self.scale is None else epsilon * self.units(x)

    def distance(self, points: Tensor, x: Tensor) -> Tensor:
        """From each input to its point in float64, as (N,). Infinite if a fixed feature moved."""
        move = (points.double() - x.double()).reshape(len(x), -1)
        return length((move / self.units(move)).masked_fill(move == 0, 0), self.norm)

    def room(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """How far each feature may fall and rise inside the range, each as (N, features)."""
        flat = x.reshape(len(x), -1)
        low, high = (
            torch.as_tensor(end, dtype=x.dtype, device=x.device) for end in (self.low, self.high)
        )
        return flat - low, high - flat

    def reach(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`room`, cut to `widths`: the smallest box around the set. For l∞ it is the set."""
        (down, up), widths = self.room(x), self.widths(x)
        return down.minimum(widths), up.minimum(widths)

    def in_range(self, x: Tensor) -> Tensor:
        """Whether each input lies in the range, as (N,). NaN does not."""
        down, up = self.room(x.double())
        return ((down >= 0) & (up >= 0)).all(1)


@dataclass(frozen=True, eq=False)
class Region:
    """For each row of a batch, the `ball` around its input in `x`, which must lie in the range."""

    x: Tensor
    ball: Ball

    @classmethod
    def box(cls, lower: Tensor, upper: Tensor) -> Self:
        """Row i may lie anywhere from lower[i] to upper[i]. Both are shaped like a batch."""
        width = upper - lower
        if lower.shape != upper.shape or not (width.isfinite() & (width >= 0)).all():
            raise ValueError("a box needs finite ends of one shape, with lower ≤ upper")
        # A box is a range, with an l∞ ball that is just large enough to cut nothing from it.
        x, uncut = lower + width / 2, Ball(math.inf, math.inf, lower.flatten(1), upper.flatten(1))
        return cls(x, replace(uncut, epsilon=torch.maximum(*uncut.room(x)).amax(1)))

    def of(self, chosen: Tensor | slice) -> Self:
        return replace(self, x=self.x[chosen], ball=self.ball.of(chosen))


def steepest(gradient: Tensor, norm: float) -> Tensor:
    """The direction of length 1, along the last axis, in which a loss rises fastest."""
    if norm == math.inf:
        return gradient.sign()
    size = gradient.abs()
    if norm == 1:
        count = math.ceil(_SPARSE_SHARE * size.shape[-1])
        direction = gradient * (size >= size.topk(count).values[..., -1:])
    else:
        direction = gradient.sign() * (size / size.amax(-1, keepdim=True)) ** (1 / (norm - 1))
    return (direction / length(direction, norm)[..., None]).nan_to_num(0)
