"""Two estimates of a trigger's radius that need no sampling. Neither is a proof."""

import math

import torch
from scipy.special import gammaln
from torch import Tensor

from certmark_core.bounds.regions import dual_exponent
from certmark_core.graph.hits import margin_of, scores
from certmark_core.graph.interpreter import logits
from certmark_core.smoothing.counting import Trial
from certmark_core.statistics import Floats
from certmark_core.watermark.steepness import margin_steepness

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
    dual = dual_exponent(norm)
    found = scores(trial.graph, trial.x)
    hit = margin_of(found, trial.y) > 0
    radii = found.new_zeros(len(hit), dtype=torch.float64)
    if hit.any():
        # The label has the largest logit, so the rest of the top are its closest rivals.
        top, classes = found[hit].double().topk(min(trial.graph.classes, MOST_RIVALS + 1))
        steepness = margin_steepness(trial.graph, trial.selection, trial.x[hit], classes, dual)
        radii[hit] = ((top[:, :1] - top[:, 1:]) / steepness).amin(1).clamp(max=_UNREACHABLE)
    return radii.cpu().numpy()
