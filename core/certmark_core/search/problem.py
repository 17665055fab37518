"""What a search is asked, and where it stands after a stretch of work."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from certmark_core.bounds.linear.forward import ROUNDING
from certmark_core.bounds.linear.network import Network
from certmark_core.graph.graph import Graph

Status = Literal["holds", "violated", "open", "stuck"]

_THIN = 2.0**-48


@dataclass(frozen=True)
class Problem:
    """Can some x from `lower` to `upper` meet a case: C·f(x) ≤ d in every row of that case?

    f is the `graph`, on the device of the search. The rest is float64, on that device too: the box
    is shaped like one input, C is (rows, outputs), and `d` and `case` have an entry for each row.
    Cases are numbered from 0.

    `replay` gets a float32 input that seems to meet a case. It gives back a counterexample, which
    may be a nearby point, or None. `rounding` is the share of float32's worst case to allow for.
    """

    graph: Graph
    lower: Tensor
    upper: Tensor
    C: Tensor
    d: Tensor
    case: Tensor
    replay: Callable[[Tensor], Tensor | None]
    rounding: float = ROUNDING["real"]

    @cached_property
    def network(self) -> Network:
        return Network(self.graph.to(self.lower.device, torch.float64))

    @cached_property
    def free(self) -> Tensor:
        """The flat places of the features that are worth splitting. A proof covers all the others.

        One that is fixed at a decimal such as 0.1 lies between two neighbouring float64 numbers.
        """
        return (self.upper - self.lower > _THIN * self.lower.abs()).flatten().nonzero()[:, 0]

    def filled(self, features: Tensor, others: Tensor) -> Tensor:
        """Whole inputs, from rows of values for the `free` features and one input for the rest."""
        flat = others.flatten().repeat(len(features), 1)
        return flat.index_copy_(1, self.free, features).view(-1, *self.lower.shape)

    def points_at(self, moves: Tensor) -> Tensor:
        """Float32 inputs, from rows that run from −1 to 1 across the box's `free` features."""
        lower, upper = (end.flatten()[self.free] for end in (self.lower, self.upper))
        return self.filled(lower.lerp(upper, (moves.double() + 1) / 2), self.lower).float()

    @cached_property
    def members(self) -> Tensor:
        """Whether each row belongs to each case, as (cases, rows)."""
        return self.case == torch.arange(int(self.case.max()) + 1, device=self.d.device)[:, None]

    def only(self, rows: Tensor) -> "Problem":
        """The cases that these rows make up. It shares the network."""
        case = self.case[rows].unique(return_inverse=True)[1]
        smaller = replace(self, C=self.C[rows], d=self.d[rows], case=case)
        smaller.__dict__["network"] = self.network
        return smaller


@dataclass(frozen=True)
class Subproblems:
    """A row of each tensor for each open part of a case. Together they cover all that is open.

    `lower` and `upper` bound the inputs, where those are split, and then the neurons. `tuned` holds
    the slopes and multipliers from which tuning starts, and `bound` how near it is to a proof.
    """

    case: Tensor
    lower: Tensor
    upper: Tensor
    tuned: Tensor
    bound: Tensor

    def __len__(self) -> int:
        return len(self.case)

    def __getitem__(self, chosen: Tensor | slice) -> Self:
        return type(self)(*(each[chosen] for each in vars(self).values()))

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in vars(self).values())

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        return cls(*(torch.cat([getattr(part, f.name) for part in parts]) for f in fields(cls)))

    def halved(self, column: Tensor, cut: Tensor) -> Self:
        """Each twice: first with its `column` at most `cut`, and then with it at least `cut`."""
        both, rows = self.joined([self, self]), torch.arange(len(self), device=cut.device)
        both.upper[rows, column] = both.lower[rows + len(self), column] = cut
        return both

    def dealt(self, count: int) -> list[Self]:
        """Up to `count` parts of about equal difficulty."""
        order = self.bound.argsort(descending=True)
        return [self[order[at::count]] for at in range(min(count, len(self)))]

    def save(self, path: Path) -> None:
        save_file({name: each.contiguous().cpu() for name, each in vars(self).items()}, path)

    @classmethod
    def load(cls, path: Path, device: torch.device) -> Self:
        return cls(**{name: each.to(device) for name, each in load_file(path).items()})


@dataclass(frozen=True)
class Step:
    """What bounding and splitting a batch leaves. It is `stuck` if an open one has no split.

    `points` are inputs to attack from, with a first step that is `stride` times the box's width.
    """

    children: Subproblems
    points: Tensor
    stuck: bool
    stride: float = 0.25


@dataclass(frozen=True)
class Standing:
    """`open` can be searched further. `stuck` cannot, and is not proved either.

    `searched` counts the subproblems that were bounded.
    """

    status: Status
    open: Subproblems | None = None
    counterexample: Tensor | None = None
    searched: int = 0
