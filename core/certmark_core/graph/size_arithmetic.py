"""The operators through which the size of an open batch may pass on its way into a shape.

Each rule takes an operator's constant operands and its result, and gives the operands that must
still be the same at every batch size. `open_batch` compares those, and checks the result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Rule = Callable[[Sequence[Any], Any], Sequence[Any]]


def _is_whole(number: Any) -> bool:
    return bool((number % 1 == 0).all()) if torch.is_tensor(number) else number % 1 == 0


def moved(operands: Sequence[Any], result: Any) -> Sequence[Any]:
    """The first operand's elements are only moved, or only its shape is read."""
    return operands[1:]


def joined(operands: Sequence[Any], result: Any) -> Sequence[Any]:
    return []


def chosen(operands: Sequence[Any], result: Any) -> Sequence[Any]:
    """The first operand chooses among the others."""
    return operands[:1]


def converted(operands: Sequence[Any], result: Any) -> Sequence[Any]:
    """A cast or a rounding, which must leave every value as it was."""
    return [] if (operands[0].double() == result.double()).all() else operands


def product(operands: Sequence[Any], result: Any) -> Sequence[Any]:
    return [] if all(map(_is_whole, operands)) else operands


def quotient(operands: Sequence[Any], result: Any) -> Sequence[Any]:
    """By a fixed number, and with nothing left over."""
    left, right = operands
    is_exact = torch.as_tensor(result * right == left).all()
    return [right] if is_exact and all(map(_is_whole, (left, right, result))) else operands


def compared(operands: Sequence[Any], result: Any) -> Sequence[Any]:
    """Exporters look for -1 among sizes, and no batch's size is that."""
    left, right = operands
    return [left.clamp(max=0), right] if (right < 0).all() else operands
