"""A table of lowerings, keyed by ATen operator and overload.

A lowering takes the trace, then the operator's arguments under their ATen names, with `x` for
`self` or `input`. An argument that it does not list is refused, never ignored.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Lowering = Callable[..., Any]
_L = TypeVar("_L", bound=Lowering)


class Table(dict[str, Lowering]):
    def lowers(self, *targets: str) -> Callable[[_L], _L]:
        """Register a function. A target without an overload means the default one."""

        def register(lowering: _L) -> _L:
            self.update({t if "." in t else f"{t}.default": lowering for t in targets})
            return lowering

        return register
