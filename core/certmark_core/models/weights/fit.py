"""Size a named architecture for a file's shapes, or find the architectures that would fit them.

Only shapes are read here, so no weight is copied before it is known to have a place.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from certmark_core.data.messages import listing, shape_text
from certmark_core.graph.refusals import require_within
from certmark_core.models.catalogue import PLAIN, RESNETS, architecture_named
from certmark_core.models.networks import KERNEL, flat_features, plain_network
from certmark_core.models.weights.layer_matching import (
    MisfitError,
    Shapes,
    by_layer,
    chain_order,
    is_counter,
    joined,
    match,
    name_repairs,
    same_names,
)
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.models import Activation, ModelOptions

MAX_PLAIN_LAYERS = 500

# A number of classes that is no other size in any network, so it marks the tensors that follow it.
_MARK = 1013

# Fewer than the smallest of torchvision's classifiers has without its last layer.
_FEWEST_IN_TORCHVISION = 300_000
_UNSUPPORTED_IN_TORCHVISION = ("maxvit_t",)
_USUAL_SIDES = (8, 16, 28, 32, 48, 64, 96, 128, 224, 256)
_BUFFERS = ("running_mean", "running_var", "relative_position_index", "relative_coords_table")


@dataclass(frozen=True)
class Fit:
    """How to build the module, and in `names` the file's name for each of its tensors."""

    build: Callable[[], nn.Module]
    names: dict[str, str]
    input_shape: tuple[int, ...]
    activation: Activation | None = None
    repairs: tuple[Notice, ...] = ()
    assumptions: tuple[Notice, ...] = ()


def fit_architecture(name: str, shapes: Shapes, options: ModelOptions, *, ordered: bool) -> Fit:
    """Raises `MisfitError` if the tensors are not those of the architecture `name`."""
    return (_fit_plain if name in PLAIN else _fit_fixed)(name, shapes, options, ordered=ordered)


def _module_shapes(module: nn.Module) -> Shapes:
    tensors = module.state_dict()
    return {name: tuple(t.shape) for name, t in tensors.items() if not is_counter(name)}


def _assumed_input_shape(input_shape: tuple[int, ...]) -> Notice:
    return Notice(
        code="input_shape",
        message=f"Took an input to be {','.join(map(str, input_shape))}, which the weights allow "
        "but do not fix. Set `input_shape` if it is not.",
    )


def _fit_fixed(name: str, shapes: Shapes, options: ModelOptions, *, ordered: bool) -> Fit:
    """For an architecture whose only free sizes are its classes and its input's channels."""
    architecture = architecture_named(name, shapes)
    usual_classes = 1000 if ":" in name else 10
    marked = _module_shapes(architecture.outline(architecture.input_shape, _MARK))
    head = next((key for key in reversed(list(marked)) if marked[key][:1] == (_MARK,)), None)
    first = next((key for key, shape in marked.items() if len(shape) == 4 and shape[1] == 3), None)
    classes = _size_in_file(head, 0, marked, shapes) or usual_classes
    channels = _size_in_file(first, 1, marked, shapes) or architecture.input_shape[0]
    if name.startswith("torchvision:"):
        channels = 3
    input_shape = options.input_shape or (channels, *architecture.input_shape[1:])
    outline = architecture.outline((channels, *input_shape[1:]), classes)
    names = match(_module_shapes(outline), shapes, ordered=ordered)
    if input_shape[0] != channels:
        raise InputError(
            "bad_input_shape",
            f"The first layer takes {channels} channels, but `input_shape` has {input_shape[0]}.",
            "Give `input_shape` as channels,height,width.",
        )

    repairs, assumptions = [], []
    if classes != usual_classes:
        message = f"Sized the last layer of {name} for the file's {classes:,} outputs."
        repairs.append(Notice(code="classes_changed", message=message))
    if channels != architecture.input_shape[0]:
        message = f"Sized the first layer of {name} for the file's {channels} input channels."
        repairs.append(Notice(code="channels_changed", message=message))
    if options.input_shape is None:
        assumptions.append(_assumed_input_shape(input_shape))
    if architecture.assumption:
        assumptions.append(Notice(code="structure", message=architecture.assumption))
    if options.mean is None and options.std is None:
        message = "Took inputs to be used as they are, since `mean` and `std` are not set."
        if architecture.usual_normalisation:
            mean, std = (",".join(f"{v:g}" for v in vs) for vs in architecture.usual_normalisation)
            message += f" The published weights of {name} need mean {mean} and std {std}."
        assumptions.append(Notice(code="normalisation", message=message))
    build = partial(architecture.build, input_shape, classes)
    return Fit(build, names, input_shape, None, tuple(repairs), tuple(assumptions))


def _size_in_file(name: str | None, axis: int, ours: Shapes, theirs: Shapes) -> int | None:
    """The file's size along `axis` of our tensor `name`. A wrong guess fails the match later."""
    if name is None:
        return None
    shape = ours[name]

    def fits(other: tuple[int, ...]) -> bool:
        others = [at for at in range(len(shape)) if at != axis]
        return len(other) == len(shape) and all(other[at] == shape[at] for at in others)

    spare = Counter(theirs.values()) - Counter(s for key, s in ours.items() if key != name)
    guesses = [other for other in spare if fits(other)]
    namesake = same_names(ours, theirs).get(name)
    if len(guesses) != 1 and namesake and fits(theirs[namesake]):
        return theirs[namesake][axis]
    return guesses[0][axis] if guesses else None


def _fit_plain(name: str, shapes: Shapes, options: ModelOptions, *, ordered: bool) -> Fit:
    """For an `mlp` or a `cnn`, whose depth and every size are read from the tensors."""
    weights, bias = _weights(name, shapes)
    order = _order(weights, ordered)
    convolutions = [weights[layer] for layer in order if len(weights[layer]) == 4]
    linears = [weights[layer] for layer in order if len(weights[layer]) == 2]
    if not linears or (name == "cnn" and not convolutions):
        raise MisfitError(f"Missing: a {'convolution' if linears else 'linear layer'}.")
    channels, widths = _sizes(convolutions), _sizes(linears)
    input_shape = _input_shape(channels, widths[0], options.input_shape)
    padding = int(not channels or flat_features(channels, *input_shape[1:]) == widths[0])
    activation = options.activation or "relu"
    with torch.device("meta"):
        module = plain_network(channels, widths, activation, bias=bias, padding=padding).eval()
    names = {
        joined(our, leaf): joined(their, leaf)
        for (our, leaves), their in zip(
            by_layer(_module_shapes(module)).items(), order, strict=True
        )
        for leaf in leaves
    }

    structure = f"Took the layers to run one after another: {listing(order)}."
    if convolutions:
        structure += f" Each convolution has stride 2 and padding {padding}, with no pooling."
    assumptions = [Notice(code="structure", message=structure)]
    if options.activation is None and len(order) > 1:
        message = "Took the activation to be relu. Set `activation` if it is sigmoid or tanh."
        assumptions.append(Notice(code="activation", message=message))
    if options.input_shape is None:
        assumptions.append(_assumed_input_shape(input_shape))
        assumptions += _likelier_size(channels, widths[0], input_shape[-1]) if channels else []
    return Fit(lambda: module, names, input_shape, activation, assumptions=tuple(assumptions))


def _weights(name: str, shapes: Shapes) -> tuple[Shapes, bool]:
    """Each layer's weight's shape, and whether the layers have biases: all do, or none."""
    layers = by_layer(shapes)
    weights, missing, left = {}, [], []
    for layer, leaves in layers.items():
        shape = leaves.get("weight", ())
        if len(shape) == 2 or (name == "cnn" and shape[2:] == (KERNEL, KERNEL)):
            weights[layer] = shape
            fitting = {"weight": shape, "bias": shape[:1]}
            left += [joined(layer, leaf) for leaf, s in leaves.items() if fitting.get(leaf) != s]
        elif list(leaves) == ["bias"]:
            missing.append(joined(layer, "weight"))
        else:
            left += [joined(layer, leaf) for leaf in leaves]
    bias = any("bias" in layers[layer] for layer in weights)
    missing += [joined(layer, "bias") for layer in weights if bias and "bias" not in layers[layer]]
    found = {"Missing": missing, "Left over": [f"{n} ({shape_text(shapes[n])})" for n in left]}
    if missing or left:
        raise MisfitError(" ".join(f"{title}: {listing(v, 5)}." for title, v in found.items() if v))
    require_within(len(weights), MAX_PLAIN_LAYERS, "layers")
    return weights, bias


def _order(weights: Shapes, ordered: bool) -> list[str]:
    def feeds(one: str, following: str) -> bool:
        before, after = weights[one], weights[following]
        if len(before) == len(after):
            return before[0] == after[1]
        return len(before) == 4 and after[1] % before[0] == 0

    order = chain_order(list(weights), feeds, ordered=ordered)
    if order is None:
        shown = listing(f"{layer} ({shape_text(shape)})" for layer, shape in weights.items())
        raise MisfitError(f"In no order does each of these layers feed the next: {shown}.")
    return order


def _sizes(weights: Sequence[tuple[int, ...]]) -> list[int]:
    return [weights[0][1], *(shape[0] for shape in weights)] if weights else []


def _input_shape(
    channels: Sequence[int], features: int, given: tuple[int, ...] | None
) -> tuple[int, ...]:
    if not channels:
        if given is None or math.prod(given) == features:
            return given or (features,)
        takes = f"{features:,} numbers"
    else:
        side = math.isqrt(features // channels[-1]) << (len(channels) - 1)
        shape = given or (channels[0], side, side)
        fitting = len(shape) == 3 and shape[0] == channels[0]
        # For one size of input, at most one padding fits.
        paddings = (1, 0) if given and fitting else (1,) * fitting
        if any(flat_features(channels, shape[1], shape[2], p) == features for p in paddings):
            return shape
        takes = f"images of {channels[0]} channels that its convolutions turn into {features:,} "
        takes += "numbers"
    problem = f"{shape_text(given)} does not fit" if given else "no square image fits"
    raise InputError(
        "bad_input_shape",
        f"The network takes {takes}, and {problem}.",
        "Set `input_shape` to the shape of one input, with channels first and no batch.",
    )


def _likelier_size(channels: Sequence[int], features: int, side: int) -> list[Notice]:
    """A warning, where the guessed `side` is odd and a usual one fits without padding.

    Data resized to a wrong guess would run, in a network that was never trained.
    """
    unpadded = [n for n in _USUAL_SIDES if flat_features(channels, n, n, padding=0) == features]
    if not unpadded or side in _USUAL_SIDES:
        return []
    message = (
        f"Took the convolutions to be padded, for images of {side}×{side}. With no padding the "
        "weights fit a more usual size. Set `input_shape` to the size that the model was trained "
        f"on, such as {channels[0]},{unpadded[0]},{unpadded[0]}. Do not resize the data to fit."
    )
    return [Notice(code="padding_assumed", message=message)]


def fitting_architectures(shapes: Shapes, *, ordered: bool) -> list[str]:
    """Those of ours that fit, or failing that of torchvision's. timm has too many to try."""

    def fits(name: str) -> bool:
        try:
            fit = fit_architecture(name, shapes, ModelOptions(), ordered=ordered)
        except MisfitError:
            return False
        except InputError as error:
            return ":" not in name and error.code in ("ambiguous_layers", "bad_input_shape")
        # Other libraries have networks of the same shapes that compute something else.
        return ":" not in name or all(r.code != "layers_matched" for r in name_repairs(fit.names))

    if ours := next((name for name in (*PLAIN, *RESNETS) if fits(name)), None):
        return [ours]
    return [name for name in _same_size_in_torchvision(shapes) if fits(name)]


def _same_size_in_torchvision(shapes: Shapes) -> list[str]:
    """The networks whose published number of parameters the file would have with 1,000 classes."""
    total = sum(math.prod(shape) for name, shape in shapes.items() if not name.endswith(_BUFFERS))
    if total < _FEWEST_IN_TORCHVISION:
        return []
    from torchvision import models

    totals = {total + (1000 - s[0]) * (s[1] + 1) for s in shapes.values() if len(s) >= 2}
    return [
        f"torchvision:{name}"
        for name in models.list_models(module=models)
        if name not in _UNSUPPORTED_IN_TORCHVISION
        and next(iter(models.get_model_weights(name))).meta["num_params"] in totals
    ]
