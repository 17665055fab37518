"""Two estimates of a trigger's radius that need no sampling. Neither is a proof."""

import math

import numpy as np
import torch
from scipy.special import gammaln
from torch import Tensor

from certmark_core.graph.interpreter import logits
from certmark_core.smoothing.counting import Trial
from certmark_core.smoothing.margins import margin_of
from certmark_core.statistics.confidence import Floats

# Each rival class costs a backward pass, so beyond this many only the closest are tried.
MOST_RIVALS = 16

_UNREACHABLE = 1e12
_LOG10_NEGLIGIBLE = -100


def log10_gradient_factor(sigma: float, dimension: int) -> float:
    """log₁₀(ω_d·σ^(d−1)), the factor of the gradient in equation 22 of Ren et al."""
    log_volume = dimension / 2 * math.log(math.pi) - float(gammaln(dimension / 2 + 1))
    return (log_volume + (dimension - 1) * math.log(sigma)) / math.log(10)


def published_radii(trial: Trial, sigma: float, a: float) -> Floats:
    """σ(ĝ_y − ĝ_runner-up)/2, where ĝ = f − ω_d·σ^(d−1)·a·∇f and f is the softmax output."""
    weights = trial.selection.tensors
    log10_factor = log10_gradient_factor(sigma, trial.selection.dimension)

    def softmax(tensors: dict[str, Tensor]) -> Tensor:
        return logits(trial.graph, trial.x, tensors).double().softmax(1)

    if log10_factor < _LOG10_NEGLIGIBLE:
        smoothed = softmax(weights)
    else:
        ones = {name: torch.ones_like(tensor) for name, tensor in weights.items()}
        f, slope = torch.func.jvp(softmax, (weights,), (ones,))[:2]
        slope = a * slope
        # A correction of 1 already takes ĝ to an end of [0, 1].
        size = 10 ** (slope.abs().log10() + log10_factor).clamp(max=0)
        smoothed = (f - slope.sign() * size).clamp(0, 1)
    return (sigma * margin_of(smoothed, trial.y).clamp(min=0) / 2).cpu().numpy()


def first_order_radii(trial: Trial, norm: float) -> Floats:
    """For each trigger, the least margin / ‖∇_w margin‖ in the dual norm; 0 for a miss."""
    dual = math.inf if norm == 1 else 1 / (1 - 1 / norm)
    flat = trial.selection.flatten().requires_grad_()
    radii = np.zeros(len(trial.y))
    for row, label in enumerate(trial.y.tolist()):
        scores = logits(trial.graph, trial.x[row : row + 1], trial.selection.unflatten(flat))
        if margin_of(scores.detach(), trial.y[row : row + 1]).item() <= 0:
            continue
        radii[row] = _UNREACHABLE
        if not scores.requires_grad:
            continue
        # The label has the largest logit, so the rest of the top are its closest rivals.
        rivals = scores[0].topk(min(trial.graph.classes, MOST_RIVALS + 1)).indices[1:]
        for margin in scores[0, label] - scores[0, rivals]:
            (gradient,) = torch.autograd.grad(margin, flat, retain_graph=True)
            if (steepness := _length(gradient, dual)) > 0:
                radii[row] = min(radii[row], margin.item() / steepness)
    return radii


def _length(vector: Tensor, norm: float) -> float:
    # Divide by the largest entry first, or its powers underflow.
    largest = float(vector.abs_().max())
    if not 0 < largest < math.inf:
        return 0.0 if largest == 0 else math.inf
    return largest * float(torch.linalg.vector_norm(vector.div_(largest), norm))
