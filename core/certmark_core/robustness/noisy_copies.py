"""Noisy copies of inputs, and how many of them get their label."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from certmark_core.graph.graph import Graph
from certmark_core.graph.hits import batch_size, margins
from certmark_core.noise.gaussian import Gaussian
from certmark_core.smoothing import sampler
from certmark_core.smoothing.cross_check import spread

# One stream of the sampler makes a block of copies. A change to these needs a new sampler version.
_BLOCK_VALUES, _MOST_IN_BLOCK = 1 << 15, 256
_CHECKED = 8


@dataclass(frozen=True)
class Copies:
    """The copies numbered `indices` of one input `x`, which is on the CPU.

    Copy i depends on (seed, row, i) alone. Its noise is drawn on the CPU in float64, added there,
    and rounded once, so every device and every way of cutting the work sees the same copies.
    """

    x: Tensor
    label: int
    std: float
    seed: int
    row: int
    indices: range

    def between(self, start: int, stop: int) -> Tensor:
        size = self.x.numel()
        block = max(1, min(_MOST_IN_BLOCK, _BLOCK_VALUES // size))
        first, last = start // block, (stop - 1) // block
        clean = np.tile(self.x.numpy().ravel(), block)
        noisy = np.empty((last + 1 - first, len(clean)), np.float32)
        for number, out in enumerate(noisy, first):
            stream = sampler.generator(self.seed, f"input {self.row}", number)
            sampler.Draw(Gaussian(self.std, 2, len(clean)), stream).add(clean, out)
        whole = torch.from_numpy(noisy).view(-1, *self.x.shape)
        return whole[start - first * block : stop - first * block]

    def batches(self, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """The copies and their labels."""
        size = batch_size(self.x[None])
        for start in self.indices[::size]:
            x = self.between(start, min(start + size, self.indices.stop)).to(device)
            yield x, torch.full((len(x),), self.label, device=device)


def margins_of(graph: Graph, copies: Copies, device: torch.device) -> Tensor:
    """On the CPU, and positive for a hit. `graph` is on `device`."""
    return torch.cat([margins(graph, x, y) for x, y in copies.batches(device)]).cpu()


def confirmed_hits(
    work: Sequence[Copies],
    found: Sequence[Tensor],
    answers: Callable[[Tensor], Tensor],
    device: torch.device,
) -> list[int]:
    """The hits among the margins `found` for each of `work`, held against a second opinion.

    It `answers` some evenly spread copies, and the narrowest hits, which rounding would turn first.
    If it denies any hit, it is asked about every copy, and only the hits that it confirms count.
    """
    flat, places = torch.cat(list(found)), [(each, i) for each in work for i in each.indices]
    narrowest = flat.where(flat > 0, torch.inf).argsort()[:_CHECKED]
    checked = torch.cat([narrowest, spread(len(flat), _CHECKED)]).unique()
    chosen = [places[at] for at in checked.tolist()]
    x = torch.cat([each.between(i, i + 1) for each, i in chosen]).to(device)
    is_confirmed = answers(x).cpu() == torch.tensor([each.label for each, _ in chosen])
    if is_confirmed[flat[checked] > 0].all():
        return [int((margin > 0).sum()) for margin in found]
    theirs = (torch.cat([answers(x) == y for x, y in each.batches(device)]) for each in work)
    return [
        int((hit.cpu() & (margin > 0)).sum()) for hit, margin in zip(theirs, found, strict=True)
    ]
