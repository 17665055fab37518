"""Hold a checkpoint's pickle to the forms that `torch.save` writes, before PyTorch gets it.

PyTorch's `weights_only` loader runs no foreign code, but it lets a pickle resize tensors, take an
offset from memory that is not filled yet, and replace methods. What such a file holds depends on
who loads it. So the pickle is first run on dummies, which do nothing but check their arguments.
"""

import pickle
from collections import Counter, OrderedDict
from dataclasses import dataclass
from functools import cache
from typing import Any, BinaryIO, Self

from torch.nn import Parameter
from torch.serialization import StorageType

from certmark_core.graph.operators import Shape

_TENSORS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_qtensor")
_DICTIONARIES = ("OrderedDict", "AttributeDict", "Counter", "defaultdict")
# What may be given attributes, and the class whose own those may not replace.
_WITH_ATTRIBUTES: dict[str, type] = {
    "OrderedDict": OrderedDict,
    "AttributeDict": OrderedDict,
    "Counter": Counter,
    "Namespace": object,
    "SimpleNamespace": object,
}
# NumPy's types and arrays, which take a state of their own kind.
_WITH_STATE = ("dtype", "_reconstruct")


@dataclass(frozen=True, eq=False)
class Storage:
    """`size` counts its elements. `layouts` are each tensor's offset, shape and strides in it."""

    kind: str
    size: int
    layouts: set[tuple[int, Shape, Shape]]

    @property
    def nbytes(self) -> int:
        return self.size * int(StorageType(self.kind).dtype.itemsize)

    def __setstate__(self, state: object) -> None:
        raise ValueError("its pickle changes a storage")


class _Dummy:
    """Each class or function that the pickle names is a subclass, and its result an instance."""

    def __new__(cls, *arguments: Any) -> Self:
        _require_usual_call(cls.__name__, *arguments)
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        if (name := type(self).__name__) not in _WITH_STATE:
            _require(name in _WITH_ATTRIBUTES, f"changes the result of {name}")
            _require_attributes(state, _WITH_ATTRIBUTES[name])

    def __setitem__(self, key: object, value: object) -> None:
        """PyTorch's loader allows this only on a dictionary."""


@cache
def _dummy(name: str) -> type:
    return type(name, (_Dummy,), {})


class DryRun(pickle.Unpickler):
    """`load` raises for anything unusual. `storages` then holds those that were named, by key."""

    def __init__(self, stream: BinaryIO) -> None:
        super().__init__(stream, encoding="utf-8")
        self.storages: dict[str, Storage] = {}

    def find_class(self, module: str, name: str) -> type:
        # PyTorch joins the two with a dot, wherever the file has split them.
        return _dummy(name.rpartition(".")[2])

    def persistent_load(self, named: Any) -> Storage:
        tag, kind, key, device, size, *views = named
        is_plain = tag == "storage" and isinstance(key, str) and _are_counts([size])
        _require(is_plain and not any(views), "names a storage in an unusual way")
        _require(not device.startswith("meta"), "places a tensor on the meta device")
        storage = self.storages.setdefault(key, Storage(kind.__name__, size, set()))
        _require((storage.kind, storage.size) == (kind.__name__, size), "gives a storage two forms")
        return storage


def _require_usual_call(name: str, *arguments: Any) -> None:
    """The other callables that a checkpoint may name give nothing that weights can come from."""
    if name in _TENSORS:
        _require_layout(*arguments[:4])
    elif name.startswith("_rebuild_parameter"):
        _require(type(arguments[0]).__name__ in _TENSORS, "makes a parameter of no tensor")
        for state in arguments[3:]:
            _require_attributes(state, Parameter)
    elif name in _DICTIONARIES:
        # The order of a set, and so which of two entries wins, changes from load to load.
        for entries in arguments[name == "defaultdict" :]:
            is_listed = type(entries) is list and all(type(e) in (list, tuple) for e in entries)
            _require(is_listed or type(entries) is dict, "fills a dictionary in an unusual way")
    elif name == "encode":
        _require(arguments[1:] == ("latin1",), "uses a codec")
    elif name == "scalar":  # An older NumPy would give back any other object as it is.
        _require(type(arguments[1]).__name__ in ("encode", "bytes", "str"), "wraps an object")


def _require_layout(storage: object, offset: int, shape: Any, strides: Any) -> None:
    is_plain = type(shape) is type(strides) is tuple and _are_counts([offset, *shape, *strides])
    if not (is_plain and isinstance(storage, Storage)):
        raise ValueError("its pickle lays out a tensor by other means than plain numbers")
    last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    _require(0 in shape or last < storage.size, "has a tensor that reaches past its data")
    storage.layouts.add((offset, shape, strides))


def _require_attributes(state: Any, owner: type) -> None:
    _require(type(state) is dict, "sets attributes in an unusual way")
    for name in state:
        _require(not hasattr(owner, name), f"replaces `{name}` on one of its objects")


def _are_counts(numbers: list[object]) -> bool:
    return all(type(number) is int and number >= 0 for number in numbers)


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(f"its pickle {fault}")
