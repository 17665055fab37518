"""Two planes that enclose a product of two values, element by element or as matrices.

Write a = m + s·g and b = n + t·h, for the middles m and n and the half-widths g and h of their
boxes. Then a·b is its tangent at the middles plus g·h·s·t, and for |α| + |β| ≤ 1,

    −1 − (α + β)(s + t)  ≤  s·t  ≤  1 + (β − α)(t − s).

These are blends of McCormick's planes, and all leave the same volume. With α = β = 0 they are
parallel. Otherwise they lean towards a corner, and touch the product there.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from certmark_core.bounds.linear.windowed_rows import Rows
from certmark_core.bounds.regions import Box, magnitude

MULTIPLY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"mul": torch.mul, "matmul": torch.matmul}

Leaning = tuple[Tensor, Tensor]


@torch.no_grad()
def leaning(op: str, left: Box, right: Box) -> Leaning:
    """α and β that lean each plane towards the corner where the product is most extreme.

    The factor that is farther from 0, for its width, decides where the other one goes. In a matrix
    product, all the terms that share a place along the summed axis are judged together.
    """
    sizes = [left.centre.abs(), left.half_width, right.centre.abs(), right.half_width]
    if op == "matmul":
        sizes[:2] = [each.mean(-2, keepdim=True) for each in sizes[:2]]
        sizes[2:] = [each.mean(-1, keepdim=True).mT for each in sizes[2:]]
    m, g, n, h = sizes
    whole = m * h + n * g + g * h
    first, second = (part / (whole + (whole == 0)) for part in (m * h, n * g))
    return left.centre.sign() * first, right.centre.sign() * (second if op == "mul" else second.mT)


@dataclass(frozen=True)
class ProductPlanes:
    """The planes for `op` over the boxes of its operands. `lean` is (α, β), and None for 0."""

    op: str
    left: Box
    right: Box
    lean: Leaning | None = None

    @property
    def _slopes(self) -> tuple[Tensor, Tensor]:
        """Of the plane halfway between the two: in a, and in b."""
        if self.lean is None:
            return self.right.centre, self.left.centre
        return (
            self.right.centre - self.lean[1] * self.right.half_width,
            self.left.centre - self.lean[0] * self.left.half_width,
        )

    def at(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """The mean of the two planes at one point, and half the gap between them."""
        multiply, left, right = MULTIPLY[self.op], self.left, self.right
        a, b, (of_a, of_b) = a - left.centre, b - right.centre, self._slopes
        mean = multiply(left.centre, right.centre) + multiply(a, of_a) + multiply(of_b, b)
        gap = multiply(left.half_width, right.half_width)
        if self.lean is not None:
            gap = gap + multiply(self.lean[0] * a, right.half_width)
            gap = gap + multiply(left.half_width, self.lean[1] * b)
        return mean, gap

    def reach(self, a: Tensor, b: Tensor) -> Tensor:
        """The most that either plane moves when the operands move by up to `a` and `b`."""
        of_b, of_a = (
            magnitude(box if self.lean else box.centre) for box in (self.left, self.right)
        )
        return MULTIPLY[self.op](a, of_a) + MULTIPLY[self.op](of_b, b)

    def transposed(self, rows: Rows) -> tuple[Rows, Rows]:
        """`rows` over the result, as rows over each operand, which may have been broadcast.

        A positive weight takes the lower plane, and a negative one the upper.
        """
        shapes = [box.centre.shape[1:] for box in (self.left, self.right)]
        if self.op == "matmul" or shapes[0] != shapes[1]:
            rows = rows.dense()

        def carried(weights: Tensor, of_a: Tensor, of_b: Tensor) -> list[Tensor]:
            of_a, of_b = rows.take(of_a), rows.take(of_b)
            if self.op == "mul":
                return [weights * of_a, of_b * weights]
            return [weights @ of_a.mT, of_b.mT @ weights]

        moved = carried(rows.weights, *self._slopes)
        if self.lean is not None:
            tilts = carried(rows.weights.abs(), self.right.half_width, self.left.half_width)
            moved = [moved[at] - rows.take(self.lean[at]) * tilts[at] for at in (0, 1)]
        one, two = (
            rows.holding(each)
            if rows.window
            else Rows(each.sum_to_size(len(each), *shape), shape, rows.origin)
            for each, shape in zip(moved, shapes, strict=True)
        )
        return one, two
