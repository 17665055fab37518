"""`mlp` and `cnn`: chains of layers, with one activation between them."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from certmark_core.schemas.models import Activation

KERNEL = 4

_ACTIVATIONS = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh}


def plain_network(
    channels: Sequence[int], widths: Sequence[int], activation: Activation, *, bias: bool = True
) -> nn.Module:
    """Convolutions `conv1`… through `channels`, then linear layers `fc1`… through `widths`.

    Each convolution is 4×4 with stride 2 and padding 1, so it halves a side, rounding down.
    """
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for at, (before, after) in enumerate(pairwise(channels), 1):
        layers[f"conv{at}"] = nn.Conv2d(before, after, KERNEL, stride=2, padding=1, bias=bias)
        layers[f"conv{at}_activation"] = _ACTIVATIONS[activation]()
    layers["flatten"] = nn.Flatten()
    for at, (before, after) in enumerate(pairwise(widths), 1):
        layers[f"fc{at}"] = nn.Linear(before, after, bias=bias)
        layers[f"fc{at}_activation"] = _ACTIVATIONS[activation]()
    layers.popitem()
    return nn.Sequential(layers)


def flat_features(channels: Sequence[int], height: int, width: int) -> int:
    """How many numbers the convolutions hand to the first linear layer."""
    halvings = len(channels) - 1
    return channels[-1] * (height >> halvings) * (width >> halvings)
