"""Our own networks: `mlp`, `cnn`, and the ResNets for small images of He et al. 2016.

`mlp` and `cnn` are called plain: each is a chain of layers, with one activation between them.
"""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from certmark_core.schemas.models import Activation

_GLOBAL_GENERATOR = threading.RLock()

KERNEL = 4

_ACTIVATIONS = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh}

BLOCKS_PER_STAGE = {f"resnet{6 * blocks + 2}": blocks for blocks in (3, 5, 7, 9, 18)}


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw on the CPU from `seed`, and afterwards put the generator back as it was."""
    # PyTorch keeps a seed's low 32 bits alone. After hashing, the others count too.
    folded = int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:4])
    with _GLOBAL_GENERATOR, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(folded)
        yield


def plain_network(
    channels: Sequence[int],
    widths: Sequence[int],
    activation: Activation,
    *,
    bias: bool = True,
    padding: int = 1,
) -> nn.Module:
    """Convolutions `conv1`… through `channels`, then linear layers `fc1`… through `widths`.

    Each convolution is 4×4 with stride 2. With `padding` 1 it halves a side, rounding down.
    """
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for at, (before, after) in enumerate(pairwise(channels), 1):
        layers[f"conv{at}"] = nn.Conv2d(before, after, KERNEL, stride=2, padding=padding, bias=bias)
        layers[f"conv{at}_activation"] = _ACTIVATIONS[activation]()
    layers["flatten"] = nn.Flatten()
    for at, (before, after) in enumerate(pairwise(widths), 1):
        layers[f"fc{at}"] = nn.Linear(before, after, bias=bias)
        layers[f"fc{at}_activation"] = _ACTIVATIONS[activation]()
    layers.popitem()
    return nn.Sequential(layers)


def flat_features(channels: Sequence[int], height: int, width: int, padding: int = 1) -> int:
    """How many numbers the convolutions hand to the first linear layer."""
    for _ in channels[1:]:
        height, width = (max(side // 2 - 1 + padding, 0) for side in (height, width))
    return channels[-1] * height * width


class _PaddedShortcut(nn.Module):
    """Every other pixel, with zeros for the new channels, half of them on each side."""

    def __init__(self, added: int) -> None:
        super().__init__()
        self.side = added // 2

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.side, self.side))


class _Block(nn.Module):
    """A block that widens also halves the image."""

    def __init__(self, before: int, after: int, *, projects: bool) -> None:
        super().__init__()
        self.conv1 = _convolution(before, after, 3, stride=1 if before == after else 2)
        self.bn1 = nn.BatchNorm2d(after)
        self.conv2 = _convolution(after, after, 3, stride=1)
        self.bn2 = nn.BatchNorm2d(after)
        self.downsample: nn.Module = nn.Identity()
        if before != after and projects:
            projection = _convolution(before, after, 1, stride=2)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(after))
        elif before != after:
            self.downsample = _PaddedShortcut(after - before)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        return F.relu(residual + self.downsample(x))


def _convolution(before: int, after: int, kernel: int, stride: int) -> nn.Conv2d:
    layer = nn.Conv2d(before, after, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return layer


def _network(
    channels: int, widths: Sequence[int], blocks: int, *, projects: bool
) -> OrderedDict[str, nn.Module]:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=_convolution(channels, widths[0], 3, stride=1),
        bn1=nn.BatchNorm2d(widths[0]),
        relu=nn.ReLU(),
    )
    for stage, (before, width) in enumerate(zip([widths[0], *widths], widths, strict=False), 1):
        entering = [before] + [width] * (blocks - 1)
        layers[f"layer{stage}"] = nn.Sequential(
            *(_Block(size, width, projects=projects) for size in entering)
        )
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
    return layers


def cifar_resnet(name: str, channels: int, classes: int) -> nn.Module:
    """`resnet20` to `resnet110`: the paper's §4.2, whose shortcuts have no weights."""
    layers = _network(channels, (16, 32, 64), BLOCKS_PER_STAGE[name], projects=False)
    layers["linear"] = nn.Linear(64, classes)
    return nn.Sequential(layers)


def cifar_resnet18(channels: int, classes: int) -> nn.Module:
    """ResNet-18 with a 3×3 first convolution of stride 1, and no max-pooling after it."""
    layers = _network(channels, (64, 128, 256, 512), 2, projects=True)
    layers["fc"] = nn.Linear(512, classes)
    return nn.Sequential(layers)
