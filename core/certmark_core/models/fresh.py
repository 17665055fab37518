"""A newly initialised model of a named architecture, as files."""

import math
from pathlib import Path

from torch import nn

from certmark_core.graph.refusals import MAX_STORED_ELEMENTS, require_within
from certmark_core.models.architectures.catalogue import CHOICES, PLAIN, architecture_named
from certmark_core.models.architectures.plain import flat_features, plain_network
from certmark_core.models.architectures.seeding import seeded
from certmark_core.models.head import check_classes
from certmark_core.models.messages import shape_text
from certmark_core.models.weights.safetensors_file import save_safetensors
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions

MLP_HIDDEN = 1024
CNN_CHANNELS = (16, 32)
CNN_HIDDEN = 100


def fresh_model(
    options: ModelOptions, input_shape: tuple[int, ...], classes: int, seed: int, folder: Path
) -> tuple[list[NamedFile], ModelOptions]:
    """Safetensors in `folder`, and the options that read them.

    `input_shape` has its channels first, or none for a grey image. One in `options` overrides it.
    """
    name = options.architecture
    if name is None:
        raise InputError(
            "architecture_needed",
            "A new model needs an architecture.",
            f"Set `architecture` to {CHOICES}.",
        )
    check_classes(classes)
    shape = options.input_shape or tuple(input_shape)
    if name != "mlp" and len(shape) == 2:
        shape = (1, *shape)
    if name in PLAIN:
        options = options.model_copy(update={"activation": options.activation or "relu"})
        module = _plain(options, shape, classes, seed)
    else:
        architecture = architecture_named(name)
        size = sum(weight.numel() for weight in architecture.outline(shape, classes).parameters())
        require_within(size, MAX_STORED_ELEMENTS, "elements")
        module = architecture.build(shape, classes, seed)
    file = NamedFile("model.safetensors", folder / "model.safetensors")
    save_safetensors(module.state_dict(), file.path)
    return [file], options.model_copy(update={"input_shape": shape, "checkpoint_key": None})


def _plain(options: ModelOptions, shape: tuple[int, ...], classes: int, seed: int) -> nn.Module:
    channels: tuple[int, ...] = ()
    widths = [math.prod(shape), MLP_HIDDEN, classes]
    if options.architecture == "cnn":
        channels = (shape[0], *CNN_CHANNELS)
        if len(shape) != 3 or not flat_features(channels, *shape[1:]):
            raise InputError(
                "bad_input_shape",
                f"A cnn takes images of 4×4 pixels or more, and an input is {shape_text(shape)}.",
                "Use `mlp`, or give `input_shape` as channels,height,width.",
            )
        widths = [flat_features(channels, *shape[1:]), CNN_HIDDEN, classes]
    require_within(widths[1] * (widths[0] + classes), MAX_STORED_ELEMENTS, "or more elements")
    with seeded(seed):
        return plain_network(channels, widths, options.activation or "relu")
