"""Give a model's own runtime a job's noise too, since draws are counted with our kernels.

Noise takes weights across zero and values far from their usual sizes, where a runtime may spread
a NaN, clip an infinity or round otherwise than we do.
"""

import torch
from torch import Tensor

from certmark_core.graph.graph import Graph
from certmark_core.graph.trace import is_level
from certmark_core.jobs.protocol import Inputs
from certmark_core.jobs.second_opinion import PLAIN, UNDER_NOISE, SecondOpinion
from certmark_core.schemas.statement import Basis
from certmark_core.smoothing import sampler
from certmark_core.smoothing.counting import Trial
from certmark_core.smoothing.sampler import Draws

# Starting a runtime on other weights takes as long as dozens of draws.
_DRAWS_PER_RUNTIME_RUN = 500
# A near tie can fall the other way by chance, but hardly for the same trigger again and again.
_FURTHER_RUNS, _MOST_LOSSES = 8, 2


def require_runtime_agrees(trial: Trial, draws: Draws, basis: Basis | None, inputs: Inputs) -> None:
    """For a share of `draws` that starts at the job's first. `basis` is the job's own."""
    chosen = [index for index in draws.indices if index % _DRAWS_PER_RUNTIME_RUN == 0]
    if not chosen or basis is None or basis.compared_with == (PLAIN,):
        return
    opinion = SecondOpinion.of(inputs, trial.x)
    opinion.require_basis(basis)

    def lost(index: int) -> Tensor:
        noisy = _with_noise(trial, draws, index)
        hits = torch.from_numpy(noisy.margins_as_drawn(draws.noise) > 0)
        return opinion.lost_hits(noisy.graph.weights, trial.x, trial.y, hits)

    for index in chosen:
        if (doubted := lost(index)).any():
            further = torch.stack([lost(index + 1 + run) for run in range(_FURTHER_RUNS)])
            if (further.sum(0) + doubted > _MOST_LOSSES).any():
                raise opinion.disagreement(f"{UNDER_NOISE}a label that wins for us loses there")


def _with_noise(trial: Trial, draws: Draws, index: int) -> Trial:
    clean = trial.selection.flatten().cpu()
    vector, rng = torch.empty_like(clean), sampler.generator(draws.seed, "runtime", index)
    sampler.Draw(draws.noise, rng).add(clean.numpy(), vector.numpy())
    noisy = trial.selection.unflatten(vector.to(trial.x.device))
    return trial.with_weights({name: _as_copies(trial.graph, name, noisy[name]) for name in noisy})


def _as_copies(graph: Graph, name: str, noisy: Tensor) -> Tensor:
    """A file may hold a weight once for each input of its batch, and we read only the first."""
    match [node for node in graph.nodes if name in node.inputs]:
        case [node] if node.op == "slice" and (node.attrs["start"], node.attrs["end"]) == (0, 1):
            if is_level(graph.weights[name], dim := node.attrs["dim"]):
                return noisy.narrow(dim, 0, 1).expand_as(noisy).contiguous()
    return noisy
