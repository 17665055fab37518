"""Read bare weights into the architecture that the options name."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from certmark_core.data.messages import listing
from certmark_core.graph.graph import Graph
from certmark_core.graph.refusals import MAX_VALUE_ELEMENTS, require_within
from certmark_core.models.aten.capture import capture_plain, capture_with_notices
from certmark_core.models.catalogue import CHOICES, PLAIN, RESNETS, architecture_named
from certmark_core.models.formats import OR_EXPORT, Format
from certmark_core.models.model import Model, sizes_of
from certmark_core.models.overlap import overlap_notices, unclear_notices
from certmark_core.models.weights.fit import Fit, fit_architecture, fitting_architectures
from certmark_core.models.weights.layer_matching import MisfitError, counter_beside, name_repairs
from certmark_core.models.weights.state_dict import StateDict, checked_copies, open_state_dict
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelInfo, ModelOptions


def read_weights(file: NamedFile, kind: Format, options: ModelOptions) -> Model:
    """The network alone, with no normalisation. Its tensors keep the file's names."""
    state, unwrapping = open_state_dict(file, kind, options.checkpoint_key)
    fit = _fit(state, options)
    tensors, conversions = checked_copies(state.tensors)
    require_within(math.prod(fit.input_shape), MAX_VALUE_ELEMENTS, "elements in one input")
    module = fit.build()
    slots = {
        fit.names.get(our): id(each) for our, each in module.state_dict(keep_vars=True).items()
    }
    tied = _fill(module, {our: tensors[their] for our, their in fit.names.items()}, fit.names)
    if options.architecture in PLAIN:
        captured, of_kernels = capture_plain(module, fit.input_shape), set[Notice]()
    else:
        captured, of_kernels = capture_with_notices(module, fit.input_shape)
    graph = under_file_names(captured, fit.names, tensors)
    repairs = (*unwrapping, *conversions, *name_repairs(fit.names), *fit.repairs, *of_kernels)
    loose = [n for n, first in tied.items() if first in graph.weights and slots[n] != slots[first]]
    held = {name: each for name, each in state.tensors.items() if name in graph.tensors}
    shared = overlap_notices(held, graph.weights)
    # A buffer may be a weight in the file, and must not move with it.
    graph = replace(graph, buffers={name: each.clone() for name, each in graph.buffers.items()})
    repairs += tuple(shared or unclear_notices(sorted({*loose, *(tied[name] for name in loose)})))
    if tied:
        message = f"These are other tensors under a second name, and count once: {listing(tied)}."
        repairs += (Notice(code="weights_tied", message=message),)
    info = ModelInfo(
        format=kind,
        architecture=options.architecture,
        activation=fit.activation,
        input_shape=graph.input_shape,
        tied=tied,
        plainest_key=state.plainest_key,
        repairs=repairs,
        assumptions=fit.assumptions,
        **sizes_of(graph),
    )
    return Model(graph, info)


def _fit(state: StateDict, options: ModelOptions) -> Fit:
    name = options.architecture
    allowed = (None, "relu") if name in RESNETS else (None,)
    if name not in (None, *PLAIN) and options.activation not in allowed:
        raise InputError(
            "bad_option",
            f"{name} has its own activations, which `activation` cannot change.",
            f"Leave `activation` out. {OR_EXPORT}",
        )
    if name is None:
        code, cause = "architecture_needed", "The file holds weights, but not the network."
    else:
        try:
            return fit_architecture(name, state.shapes, options, ordered=state.ordered)
        except MisfitError as misfit:
            code, cause = "wrong_architecture", f"The weights do not fit {name}. {misfit}"
    bare = " For a fingerprint alone, `architecture` can be `none`." * (name is None)
    if fitting := fitting_architectures(state.shapes, ordered=state.ordered):
        raise InputError(code, cause, _suggestion(fitting, state, options) + bare)
    raise InputError(
        code,
        cause,
        f"Set `architecture` to the one that they were saved from: {CHOICES}. If the network is "
        f"only a part of the file, set `checkpoint_key` to its prefix. {OR_EXPORT}{bare}",
    )


def _suggestion(fitting: Sequence[str], state: StateDict, options: ModelOptions) -> str:
    """All that these architectures need to be read, and to be the network that was trained."""
    name, names = fitting[0], " and ".join(fitting)
    text = f"They fit {names}: set `architecture` if that is what they were saved from."
    try:
        sized = ModelOptions(input_shape=options.input_shape)
        fit_architecture(name, state.shapes, sized, ordered=state.ordered)
    except InputError as error:
        if error.code == "ambiguous_layers":
            return f"They have the shapes of {names}, but naming it is not enough. {error}"
        text += f" {error}"
    if name in PLAIN:
        between = "convolutions of stride 2 with no pooling, and " * (name == "cnn")
        text += f" It has {between}ReLU after each hidden layer unless `activation` is set."
    text += " Set `mean` and `std` as in training, or the answers may be no better than chance"
    if ":" in name and (usual := architecture_named(name).usual_normalisation):
        mean, std = (",".join(f"{value:g}" for value in values) for values in usual)
        text += f": the published weights take {mean} and {std}"
    return f"{text}. {OR_EXPORT}"


def _fill(
    module: nn.Module, tensors: Mapping[str, Tensor], names: Mapping[str, str]
) -> dict[str, str]:
    """Put `tensors` into the module, and give the file's name for each repeat of a tensor.

    What either the module or the file ties becomes one weight.
    """
    slots = module.state_dict(keep_vars=True)
    if wrong := [n for n, t in tensors.items() if t.dtype != slots[n].dtype]:
        raise InputError(
            "unsupported_tensor",
            "These tensors hold integers in place of floating-point numbers, or the reverse: "
            f"{listing(names[name] for name in wrong)}.",
            "Save the model as it was before any quantisation.",
        )
    if negative := [n for n, t in tensors.items() if n.endswith("running_var") and t.min() < 0]:
        raise InputError(
            "bad_weights",
            f"These variances are negative: {listing(names[name] for name in negative)}.",
            "The file is probably damaged: save it again.",
        )
    first_of_slot: dict[int, str] = {}
    made: dict[int, Tensor] = {}
    for name, tensor in tensors.items():
        first = first_of_slot.setdefault(id(slots[name]), name)
        if first != name and not torch.equal(tensor, tensors[first]):
            raise InputError(
                "wrong_architecture",
                f"{names[first]} and {names[name]} differ, but are one tensor in the architecture.",
                OR_EXPORT,
            )
        value = tensors[first]
        if isinstance(slots[name], nn.Parameter):
            value = made.setdefault(id(value), nn.Parameter(value))
        layer, _, leaf = name.rpartition(".")
        setattr(module.get_submodule(layer), leaf, value)
    firsts: dict[int, str] = {}
    held = {
        names[name]: firsts.setdefault(id(tensor), names[name])
        for name, tensor in module.state_dict(keep_vars=True).items()
        if name in names
    }
    return {name: first for name, first in held.items() if name != first}


def under_file_names(
    graph: Graph, names: Mapping[str, str], tensors: Mapping[str, Tensor]
) -> Graph:
    """The graph under the file's names. Buffers that the file does not hold become constants."""
    counters = {counter_beside(our): counter_beside(their) for our, their in names.items()}
    known = {**{our: their for our, their in counters.items() if their in tensors}, **names}
    unsaved = {name: f"%buffer.{name}" for name in graph.buffers if name not in known}
    new = known | unsaved
    return replace(
        graph,
        nodes=tuple(
            replace(node, inputs=tuple(name and new.get(name, name) for name in node.inputs))
            for node in graph.nodes
        ),
        weights={new[name]: tensor for name, tensor in graph.weights.items()},
        buffers={new[name]: tensors[new[name]] for name in graph.buffers if name in known},
        constants={**graph.constants, **{unsaved[name]: graph.buffers[name] for name in unsaved}},
    )
