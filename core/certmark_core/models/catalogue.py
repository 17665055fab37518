"""Architectures of fixed size, by name. No name ever causes a download."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from typing import Any

import torch
from torch import nn

from certmark_core.data.messages import printable, shape_text
from certmark_core.models.formats import OR_EXPORT
from certmark_core.models.networks import BLOCKS_PER_STAGE, cifar_resnet, cifar_resnet18, seeded
from certmark_core.schemas.errors import InputError

PLAIN = ("mlp", "cnn")
RESNETS = (*BLOCKS_PER_STAGE, "resnet18-cifar")
CHOICES = f"{', '.join((*PLAIN, *RESNETS))}, torchvision:NAME or timm:NAME"

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Architecture:
    """`make(input_shape, classes)` builds it. `input_shape` is the one that it usually takes."""

    name: str
    make: Callable[[Shape, int], nn.Module]
    input_shape: Shape
    usual_normalisation: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    assumption: str | None = None

    def outline(self, input_shape: Shape, classes: int) -> nn.Module:
        """The module with shapes in place of weights, so that it takes no memory."""
        # torchvision's RegNets work out their widths in tensors, which the meta device forbids.
        with _empty_parameters() if self.name.startswith("torchvision:") else torch.device("meta"):
            return self.build(input_shape, classes)

    def build(self, input_shape: Shape, classes: int, seed: int = 0) -> nn.Module:
        if len(input_shape) != 3:
            raise InputError(
                "bad_input_shape",
                f"{self.name} takes images, and the input shape is {shape_text(input_shape)}.",
                "Give `input_shape` as channels,height,width.",
            )
        try:
            with seeded(seed):
                return self.make(input_shape, classes).eval()
        except Exception as error:  # The libraries refuse sizes with assertions, among others.
            raise InputError(
                "bad_architecture",
                f"{self.name} cannot be built for inputs of {shape_text(input_shape)} and "
                f"{classes:,} classes ({printable(error)}).",
                f"Check `architecture` and `input_shape`. {OR_EXPORT}",
            ) from error


@contextmanager
def _empty_parameters() -> Iterator[None]:
    """Move each parameter to the meta device as this thread's modules register it."""
    thread = threading.get_ident()

    def emptied(_module: nn.Module, _name: str, weight: nn.Parameter) -> Any:
        if weight.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(weight.detach().to("meta"), weight.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(emptied):
        yield


def architecture_named(name: str, tensor_names: Iterable[str] = ()) -> Architecture:
    """`tensor_names`, from a file, tell whether optional parts were saved."""
    library, _, model = name.partition(":")
    if name in BLOCKS_PER_STAGE:
        return Architecture(name, lambda s, classes: cifar_resnet(name, s[0], classes), (3, 32, 32))
    if name == "resnet18-cifar":
        return Architecture(name, lambda s, classes: cifar_resnet18(s[0], classes), (3, 32, 32))
    # timm reads `hf-hub:…` and `local-dir:…` as places to load from. A bare name is a table's key.
    if re.fullmatch(r"[a-z0-9_]+(\.[a-z0-9_-]+)?", model):
        if library == "torchvision":
            return _torchvision(model, tensor_names)
        if library == "timm":
            return _timm(model)
    raise InputError(
        "unknown_architecture",
        f"`{name}` is not an architecture, and nothing is ever fetched from a hub or a folder.",
        f"Use {CHOICES}. {OR_EXPORT}",
    )


def _unknown(library: str, model: str, known: Iterable[str]) -> InputError:
    close = [f"{library}:{name}" for name in get_close_matches(model, list(known))]
    return InputError(
        "unknown_architecture",
        f"{library} has no classifier named `{model}`.",
        f"The closest names are {', '.join(close)}." if close else OR_EXPORT,
    )


def _torchvision(model: str, tensor_names: Iterable[str]) -> Architecture:
    from torchvision import models

    if model not in (known := models.list_models(module=models)):
        raise _unknown("torchvision", model, known)
    preset = next(iter(models.get_model_weights(model))).transforms()
    settings: dict[str, object] = {}
    assumption = None
    if model in ("googlenet", "inception_v3"):
        auxiliary = any(re.search(r"\b(aux1|AuxLogits)\.", name) for name in tensor_names)
        settings = {"aux_logits": auxiliary, "init_weights": False}
        assumption = (
            f"Built {model} with transform_input=False. torchvision's pretrained weights set it, "
            "which equals a `mean` and `std` of 0.5."
        )
    build = partial(models.get_model, model, weights=None, **settings)

    def make(input_shape: Shape, classes: int) -> nn.Module:
        if input_shape[0] != 3:
            raise ValueError("torchvision's networks take 3 channels, and timm's any number")
        size = {"image_size": input_shape[-1]} if model.startswith("vit_") else {}
        module: nn.Module = build(num_classes=classes, **size)
        return module

    side = 224 if model.startswith("vit_") else preset.crop_size[0]
    usual = tuple(preset.mean), tuple(preset.std)
    return Architecture(f"torchvision:{model}", make, (3, side, side), usual, assumption)


def _timm(model: str) -> Architecture:
    import timm

    if not timm.is_model(model):
        raise _unknown("timm", model, timm.list_models())
    if "." in model and model not in (tagged := timm.list_pretrained()):
        raise _unknown("timm", model, tagged)
    config = timm.models.get_pretrained_cfg(model) or timm.models.PretrainedCfg()

    def make(input_shape: Shape, classes: int) -> nn.Module:
        resized = config.fixed_input_size and input_shape[1:] != tuple(config.input_size[1:])
        size = {"img_size": input_shape[1:]} if resized else {}
        module: nn.Module = timm.create_model(
            model, pretrained=False, num_classes=classes, in_chans=input_shape[0], **size
        )
        return module

    usual = tuple(config.mean), tuple(config.std)
    return Architecture(f"timm:{model}", make, tuple(config.input_size), usual)
