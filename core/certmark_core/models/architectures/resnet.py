"""Residual networks for small images (He et al. 2016)."""

from collections import OrderedDict
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

BLOCKS_PER_STAGE = {f"resnet{6 * blocks + 2}": blocks for blocks in (3, 5, 7, 9, 18)}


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
