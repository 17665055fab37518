"""Fit a file's shapes to a named architecture, before any weight is copied."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import nn

from certmark_core.models.architectures.catalogue import architecture_named
from certmark_core.models.weights.layers import Shapes, is_counter
from certmark_core.models.weights.matching import Match, match, same_names
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.models import Activation, ModelOptions

# A number of classes that is no other size in any network, so it marks the tensors that follow it.
_MARK = 1013


@dataclass(frozen=True)
class Fit:
    """How to build the module, and where in the file each of its tensors is."""

    build: Callable[[], nn.Module]
    match: Match
    input_shape: tuple[int, ...]
    activation: Activation | None = None
    repairs: tuple[Notice, ...] = ()
    assumptions: tuple[Notice, ...] = ()


def module_shapes(module: nn.Module) -> Shapes:
    tensors = module.state_dict()
    return {name: tuple(t.shape) for name, t in tensors.items() if not is_counter(name)}


def assumed_input_shape(input_shape: tuple[int, ...]) -> Notice:
    return Notice(
        code="input_shape",
        message=f"Took an input to be {','.join(map(str, input_shape))}, which the weights allow "
        "but do not fix. Set `input_shape` if it is not.",
    )


def fit_fixed(name: str, shapes: Shapes, options: ModelOptions, *, ordered: bool) -> Fit:
    """For an architecture whose only free sizes are its classes and its input's channels."""
    architecture = architecture_named(name, shapes)
    usual_classes = 1000 if ":" in name else 10
    marked = module_shapes(architecture.outline(architecture.input_shape, _MARK))
    head = next((key for key in reversed(list(marked)) if marked[key][:1] == (_MARK,)), None)
    first = next((key for key, shape in marked.items() if len(shape) == 4 and shape[1] == 3), None)
    classes = _size_in_file(head, 0, marked, shapes) or usual_classes
    channels = _size_in_file(first, 1, marked, shapes) or architecture.input_shape[0]
    if name.startswith("torchvision:"):
        channels = 3
    input_shape = options.input_shape or (channels, *architecture.input_shape[1:])
    outline = architecture.outline((channels, *input_shape[1:]), classes)
    found = match(module_shapes(outline), shapes, ordered=ordered)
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
        assumptions.append(assumed_input_shape(input_shape))
    if architecture.assumption:
        assumptions.append(Notice(code="structure", message=architecture.assumption))
    if options.mean is None and options.std is None:
        message = "Took inputs to be used as they are, since `mean` and `std` are not set."
        if architecture.usual_normalisation:
            mean, std = (",".join(f"{v:g}" for v in vs) for vs in architecture.usual_normalisation)
            message += f" The published weights of {name} need mean {mean} and std {std}."
        assumptions.append(Notice(code="normalisation", message=message))
    build = partial(architecture.build, input_shape, classes)
    return Fit(build, found, input_shape, None, tuple(repairs), tuple(assumptions))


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
