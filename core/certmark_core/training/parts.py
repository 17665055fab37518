"""Take a step's batch in parts, when it does not fit a GPU's memory.

A part is run once for its results, and once more for its gradients, which autograd adds up. So
only one part's activations are held at a time, while a recipe still sees the results of the whole
batch: its loss and its random draws are those of a step that is not split.

BatchNorm in training is the exception, since its rows are not independent. It takes each part's
own statistics.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from certmark_core.graph.graph import Graph
from certmark_core.graph.interpreter import logits

T = TypeVar("T")
Tensors = Mapping[str, Tensor]
# From the tensors, and then some rows of each of a batch's values, to a result for each row.
RowWork = Callable[..., Tensor]


@dataclass
class Parts:
    """Into how many parts a pass is cut: a `normalised` one trains BatchNorm, a `plain` one not.

    The two grow apart, so that bounds or attacks that need the memory leave BatchNorm whole.
    """

    plain: int = 1
    normalised: int = 1
    # Whether the latest pass was normalised, and its number of rows.
    _latest: tuple[bool, int] = field(default=(False, 0), init=False, compare=False)

    def until_it_fits(self, work: Callable[[], T]) -> T:
        """Call `work`, halving the parts whenever memory runs out. It must be safe to repeat."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if not self._halve():
                    raise

    def _halve(self) -> bool:
        """Once anything is split, passes hold memory in turn, so the latest is the one to cut."""
        is_normalised, rows = self._latest
        if self.plain == 1 or (not is_normalised and self.plain < rows):
            self.plain *= 2
        elif is_normalised and self.normalised < rows // 2:
            self.normalised *= 2
        else:
            return False
        return True

    def map(self, work: RowWork, tensors: Tensors, *rows: Tensor) -> Tensor:
        """`work(tensors, *rows)`, which treats each row by itself, draws nothing and keeps nothing.

        Gradients reach only `tensors`, which must stay as they are until the backward pass.
        """
        if self.plain == 1:
            return work(tensors, *rows)
        return self._joined(False, min(self.plain, len(rows[0])), work, work, tensors, rows)

    def logits(self, graph: Graph, x: Tensor, tensors: Tensors, training: bool = False) -> Tensor:
        """As the interpreter's. Running statistics forget as much of their past as in one pass."""
        if self.plain == 1 or not (training and any(n.op == "batch_norm" for n in graph.nodes)):
            return self.map(partial(_logits, graph, training), tensors, x)
        count = max(1, min(self.normalised, len(x) // 2))  # BatchNorm needs two rows.
        first, again = (partial(_logits, _slowed(graph, share), True) for share in (1 / count, 0))
        return self._joined(True, count, first, again, tensors, [x])

    def _joined(
        self,
        is_normalised: bool,
        count: int,
        first: RowWork,
        again: RowWork,
        tensors: Tensors,
        rows: Sequence[Tensor],
    ) -> Tensor:
        moving = {name: each for name, each in tensors.items() if each.requires_grad}

        def run(work: RowWork, part: Sequence[Tensor], *values: Tensor) -> Tensor:
            self._latest = is_normalised, len(rows[0])
            return work({**tensors, **dict(zip(moving, values, strict=True))}, *part)

        return torch.cat(
            [
                _RunTwice.apply(*(partial(run, w, part) for w in (first, again)), *moving.values())
                for part in zip(*(each.tensor_split(count) for each in rows), strict=True)
            ]
        )


def _logits(graph: Graph, training: bool, tensors: Tensors, x: Tensor) -> Tensor:
    return logits(graph, x, tensors, training=training)


def _slowed(graph: Graph, share: float) -> Graph:
    """The same graph, in which a pass moves the running statistics by `share` of a step."""
    nodes = (
        replace(
            node, attrs={**node.attrs, "momentum": 1 - abs(1 - node.attrs["momentum"]) ** share}
        )
        if node.op == "batch_norm"
        else node
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


class _RunTwice(torch.autograd.Function):
    """`first(*values)`, keeping no activations. The gradient is that of `again(*values)`."""

    @staticmethod
    def forward(ctx: Any, first: RowWork, again: RowWork, *values: Tensor) -> Tensor:
        ctx.again = again
        ctx.save_for_backward(*values)
        return first(*values)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        leaves = [each.detach().requires_grad_() for each in ctx.saved_tensors]
        with torch.enable_grad():
            result = ctx.again(*leaves)
        if not result.requires_grad:
            return (None,) * (2 + len(leaves))
        return None, None, *torch.autograd.grad(result, leaves, slope, allow_unused=True)
