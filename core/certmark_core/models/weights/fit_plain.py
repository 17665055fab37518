"""Read the sizes of an `mlp` or a `cnn` from its tensors."""

import math
from collections.abc import Sequence

import torch

from certmark_core.graph.refusals import require_within
from certmark_core.models.architectures.plain import KERNEL, flat_features, plain_network
from certmark_core.models.messages import listed, shape_text
from certmark_core.models.weights.chain import chain_order
from certmark_core.models.weights.fit import Fit, assumed_input_shape, module_shapes
from certmark_core.models.weights.layers import Shapes, by_layer, joined
from certmark_core.models.weights.limits import MAX_PLAIN_LAYERS
from certmark_core.models.weights.matching import Match, MisfitError, name_repairs
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.models import ModelOptions


def fit_plain(name: str, shapes: Shapes, options: ModelOptions, *, ordered: bool) -> Fit:
    weights, bias = _weights(name, shapes)
    order = _order(weights, ordered)
    convolutions = [weights[layer] for layer in order if len(weights[layer]) == 4]
    linears = [weights[layer] for layer in order if len(weights[layer]) == 2]
    if not linears or (name == "cnn" and not convolutions):
        raise MisfitError(f"Missing: a {'convolution' if linears else 'linear layer'}.")
    channels, widths = _sizes(convolutions), _sizes(linears)
    input_shape = _input_shape(channels, widths[0], options.input_shape)
    activation = options.activation or "relu"
    with torch.device("meta"):
        module = plain_network(channels, widths, activation, bias=bias).eval()
    names = {
        joined(our, leaf): joined(their, leaf)
        for (our, leaves), their in zip(by_layer(module_shapes(module)).items(), order, strict=True)
        for leaf in leaves
    }

    structure = f"Took the layers to run one after another: {listed(order)}."
    if convolutions:
        structure += " Each convolution has stride 2 and padding 1, with no pooling."
    assumptions = [Notice(code="structure", message=structure)]
    if options.activation is None and len(order) > 1:
        message = "Took the activation to be relu. Set `activation` if it is sigmoid or tanh."
        assumptions.append(Notice(code="activation", message=message))
    if options.input_shape is None:
        assumptions.append(assumed_input_shape(input_shape))
    found = Match(names, name_repairs(names))
    return Fit(lambda: module, found, input_shape, activation, assumptions=tuple(assumptions))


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
        raise MisfitError(" ".join(f"{title}: {listed(v, 5)}." for title, v in found.items() if v))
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
        shown = listed(f"{layer} ({shape_text(shape)})" for layer, shape in weights.items())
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
        if fitting and flat_features(channels, *shape[1:]) == features:
            return shape
        takes = f"images of {channels[0]} channels that its convolutions turn into {features:,} "
        takes += "numbers"
    problem = f"{shape_text(given)} does not fit" if given else "no square image fits"
    raise InputError(
        "bad_input_shape",
        f"The network takes {takes}, and {problem}.",
        "Set `input_shape` to the shape of one input, with channels first and no batch.",
    )
