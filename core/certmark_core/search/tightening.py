"""Tighten the neurons' own bounds, layer by layer, each with slopes that are tuned for it alone."""

import time
from dataclasses import replace

import torch

from certmark_core.search.reduced import Layer, Reduced
from certmark_core.search.tuning import Batch, tune

_NEURONS_AT_ONCE, _STEPS = 96, 12


def tightened(net: Reduced, deadline: float) -> Reduced:
    """It stops short at the `deadline`, on the monotonic clock."""
    done = 0
    while done < len(net.layers) and time.monotonic() < deadline:
        layer, count = net.layers[done], len(net.layers)
        if net.weights[layer.span].any():
            net = _with_layer_tightened(net, layer, deadline).without_stable(layer)
        # A layer with no unstable neuron left is gone.
        done += len(net.layers) == count
    return net


def _with_layer_tightened(net: Reduced, layer: Layer, deadline: float) -> Reduced:
    lower, upper = net.lower.clone(), net.upper.clone()
    neurons = torch.arange(layer.start, layer.stop, device=lower.device)
    for chosen in neurons.tensor_split(-(-len(neurons) // _NEURONS_AT_ONCE)):
        if time.monotonic() > deadline:
            break
        part, signs = net.up_to(layer, chosen), torch.eye(len(chosen), device=lower.device)
        top = torch.cat([signs, -signs])
        ends = [end.expand(len(top), -1) for end in (part.lower, part.upper)]
        batch = Batch(part.quick, ends[0].float(), ends[1].float(), top, top > 1)
        # A ReLU that proves stable needs no closer bounds.
        enough = top.new_full((len(top),), 0 if layer.op == "relu" else torch.inf)
        # Only the neurons' multipliers are tuning's to choose. If it overflows it finds none.
        mu = tune(batch, batch.first_guess(), _STEPS, enough).mu[:, : part.neurons]
        proved = part.proved(torch.cat([mu, top], 1), *ends)
        low, high = proved.where(proved.isfinite(), -torch.inf).chunk(2)
        lower[chosen], upper[chosen] = lower[chosen].maximum(low), upper[chosen].minimum(-high)
    return replace(net, lower=lower, upper=upper)
