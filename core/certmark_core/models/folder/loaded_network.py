"""Load a folder's network as its users do, and require it to be the one that we built."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from certmark_core.data.messages import printable, quoted
from certmark_core.models.folder import networks
from certmark_core.models.folder.files import IDLE, Folder
from certmark_core.models.folder.offline_copy import offline_copy, other_reading
from certmark_core.models.weights.layer_matching import is_counter
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.folders import CONFIG

_PLAIN = (bool, int, float, str, type(None), Tensor)
# We build with plain attention, and the second opinion runs the library's own.
_UNLIKE = re.compile("_.*|attn_implementation")


def require_same_network(
    folder: Folder, ours: nn.Module, tensors: Mapping[str, Tensor], *, in_float32: bool
) -> None:
    """Every layer's class, settings and tensors must be equal, whichever loader is used.

    Unless it is read as being `in_float32`, a loader may round the tensors to another type.
    """
    wanted = dict(_parts(ours))
    with offline_copy(folder, with_weights=True) as place:
        for library, theirs in _loaded(folder, place, tensors):
            found = dict(_parts(theirs))
            for name in sorted(wanted.keys() | found.keys()):
                if not _is_same(wanted.get(name), found.get(name), in_float32):
                    raise other_reading(f"{library} loads it with another {quoted(name)}")


def require_same_names(folder: Folder, ours: Sequence[str] | None, classes: int) -> None:
    """A pipeline answers with names. It may make its own up, if none of ours is among those."""
    from transformers import AutoConfig

    with offline_copy(folder) as place:
        try:
            table = AutoConfig.from_pretrained(place, trust_remote_code=False).id2label or {}
        except ValueError:  # It does not know this type, so it serves nothing.
            return
    made_up = [f"LABEL_{number}" for number in range(classes)]
    theirs = [printable(str(table.get(at, usual)), 100) for at, usual in enumerate(made_up)]
    for number, (our, their) in enumerate(zip(ours or made_up, theirs, strict=True)):
        if our != their and (theirs != made_up or our in made_up):
            raise other_reading(
                f"a pipeline calls class {number} {quoted(their)}, and not {quoted(our)}"
            )


def _loaded(
    folder: Folder, place: str, tensors: Mapping[str, Tensor]
) -> Iterator[tuple[str, nn.Module]]:
    """Each library that can load it, and what that gives. One of them must."""
    import transformers

    def guarded(load: Callable[..., Any], *given: Any, **more: Any) -> Any:
        # A loader registers each tensor as an outline first, and again once it is read.
        with networks.no_larger_than(tensors, times=3):
            return load(*given, **more).eval()

    config = folder.document(CONFIG)
    auto: Any = transformers.AutoModelForImageClassification
    if config.get("model_type") in networks.TEXT_TYPES:
        auto = transformers.AutoModelForSequenceClassification
    if not networks.is_timm(config):
        yield "transformers", guarded(auto.from_pretrained, place, trust_remote_code=False)
        return
    import timm

    def by_pipeline() -> Any:
        task: Any = "image-classification"
        return transformers.pipeline(task, place, device="cpu", trust_remote_code=False).model

    loaders: dict[str, Callable[[], nn.Module]] = {
        "timm": lambda: guarded(timm.create_model, f"local-dir:{place}", pretrained=True),
        "transformers": lambda: guarded(auto.from_pretrained, place, trust_remote_code=False),
        # It tries again in other ways where that fails.
        "a pipeline": lambda: guarded(by_pipeline),
    }
    failures = []
    for library, load in loaders.items():
        try:
            module = load()
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Each library takes only some of the other's folders.
            failures.append(error)
        else:
            yield library, getattr(module, "timm_model", module)
    if len(failures) == len(loaders):
        raise failures[0]


def _parts(module: nn.Module) -> Iterator[tuple[str, object]]:
    """All that its layers could go by, under the names that Python would reach them by."""
    for place, layer in module.named_modules(remove_duplicate=False):
        own = {key: each for key, each in vars(layer).items() if _is_plain(each)}
        own |= chain(layer.named_parameters(recurse=False), layer.named_buffers(recurse=False))
        if not place and hasattr(layer, "config"):
            own |= layer.config.to_dict() | {"dtype": None}
        yield place or "class", type(layer)
        for key, each in own.items():
            if not (_UNLIKE.fullmatch(key) or IDLE.fullmatch(key) or is_counter(key)):
                yield f"{place}.{key}".removeprefix("."), each


def _is_plain(value: object) -> bool:
    return isinstance(value, _PLAIN) or (
        isinstance(value, list | tuple) and all(isinstance(each, _PLAIN[:-1]) for each in value)
    )


def _is_same(ours: object, theirs: object, in_float32: bool) -> bool:
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        is_rounded = in_float32 and ours.dtype != theirs.dtype
        return not is_rounded and torch.equal(ours.to(theirs.dtype), theirs)
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return list(ours) == list(theirs)
    return type(ours) is type(theirs) and ours == theirs
