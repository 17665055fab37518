"""What the translations share.

A translation takes the context, then the node's inputs in order and its attributes by name. So
one parameter serves for `axes`, which later opsets moved from an attribute to an input, and an
attribute that is not listed is refused, never ignored.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from certmark_core.graph.refusals import MAX_NODES, UnsupportedVariantError, require_within
from certmark_core.graph.trace import Operand, Trace, Value
from certmark_core.schemas.base import Notice

Translation = Callable[..., Any]
_T = TypeVar("_T", bound=Translation)
Wholes = Operand | Sequence[int]


@dataclass(frozen=True)
class Context:
    trace: Trace
    opset: int
    outputs: int
    repairs: list[Notice]


class Table(dict[str, Translation]):
    def translates(self, op_type: str) -> Callable[[_T], _T]:
        def register(translation: _T) -> _T:
            self[op_type] = translation
            return translation

        return register


def known(operand: Operand, what: str) -> Tensor:
    if isinstance(operand, Value):
        raise UnsupportedVariantError(f"{what} that depends on the input or a weight")
    return operand


def wholes(given: Wholes) -> list[int]:
    if not isinstance(given, Value | Tensor):
        return list(given)
    tensor = known(given, "a shape or an axis")
    require_within(tensor.numel(), MAX_NODES, "entries in one list")
    return [int(each) for each in tensor.flatten().tolist()]


def number(given: Operand | float, what: str) -> float:
    return known(given, what).item() if isinstance(given, Value | Tensor) else given


def is_whole(operand: Operand) -> bool:
    return isinstance(operand, Tensor) and not operand.is_floating_point()
