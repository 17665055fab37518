"""A stand-in for a GPU, which computes on the CPU and enforces CUDA's rules.

PyTorch's own fake tensors have no values, and jobs branch on values. Here a "CUDA tensor" is a CPU
tensor whose storage is marked, so views, `vmap` and autograd work as they are. Where CUDA's rule
has exceptions, the stand-in is the stricter. It does not round as a GPU does, and cannot show a
fault inside a kernel.
"""

import math
import os
import threading
import weakref
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch

import torch
from torch import Tensor
from torch._C import _functorch
from torch._native.ops.bmm_outer_product.triton_impl import _is_outer_product
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from certmark_worker import TORCH_ENVIRONMENT

aten = torch.ops.aten

_PROPERTIES = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}
_ANY_DEVICES = {"copy_", "view_as", "expand_as", "reshape_as"}
# These take a single number on the CPU beside CUDA tensors, unless they are to write to it.
_TAKE_A_NUMBER = {
    *("add", "sub", "rsub", "mul", "div", "truediv", "rdiv", "pow", "foreach_mul"),
    *("eq", "ne", "lt", "le", "gt", "ge", "where", "fill", "masked_fill", "setitem"),
}
_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.mv, aten.dot}


class DeviceFault(BaseException):
    """What would fail on a GPU. No `except Exception` in a job can take it for a bad upload."""


@contextmanager
def fake_cuda(capacity=math.inf):
    """Lend a worker a `Card` of so many bytes as "cuda", in this thread and in new ones."""
    card, run = Card(capacity), threading.Thread.run

    def run_with_card(thread):
        with card:
            run(thread)

    replaced = {
        "threading.Thread.run": run_with_card,
        "torch.Generator": _Generator,
        "torch.cuda.mem_get_info": lambda _: (min(card.capacity, 1 << 32) - card.used, None),
        "torch.cuda.memory_allocated": lambda _: card.used,
        "torch.cuda.memory_reserved": lambda _: card.used,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, TORCH_ENVIRONMENT))
        for name, value in replaced.items():
            stack.enter_context(patch(name, value))
        yield stack.enter_context(card)


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        made = super().__new__(cls)
        made.is_cuda = _is_cuda(device)
        return made


def _is_cuda(device):
    return torch.device(device).type == "cuda"


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage() if is_plain else None


def _on_card(tensor):
    return hasattr(_storage(tensor), "on_card")


class Card(TorchFunctionMode):
    """Sees each call from Python. `used` and `peak` count the bytes of its live tensors."""

    def __init__(self, capacity):
        self.capacity, self.used, self.peak, self.refusals = capacity, 0, 0, 0
        self._kernels = _Kernels(self)

    def hold(self, tensor):
        if (storage := _storage(tensor)) is None or hasattr(storage, "on_card"):
            return tensor
        if self.used + (size := storage.nbytes()) > self.capacity:
            self.refusals += 1
            raise torch.OutOfMemoryError("CUDA out of memory.")
        storage.on_card = weakref.finalize(storage, self._free, size)
        self.used += size
        self.peak = max(self.peak, self.used)
        return tensor

    def _free(self, size):
        self.used -= size

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            asked = getattr(function.__self__, "__name__", "")
            is_ours = asked in _PROPERTIES and _on_card(args[0])
            return _PROPERTIES[asked] if is_ours else function(*args)
        if name in ("to", "type_as", "cpu", "cuda") and isinstance(args[0], Tensor):
            return self._move(name, *args, **kwargs)
        tensors = list(_tensors((*args, *kwargs.values())))
        at_home = [each for each in tensors if not _on_card(each)]
        device = kwargs.get("device")
        is_cuda = len(at_home) < len(tensors) if device is None else _is_cuda(device)
        if (generator := kwargs.get("generator")) is not None:
            _require(getattr(generator, "is_cuda", False) == is_cuda, name, "another's generator")
        if device is not None or name == "new_tensor":
            made = function(*args, **kwargs | ({"device": "cpu"} if is_cuda else {}))
            return self._placed(made, is_cuda, tensors) if isinstance(made, Tensor) else made
        if not is_cuda:
            return function(*args, **kwargs)
        _check(name, args, kwargs, at_home)
        _push_mode(self._kernels)
        try:
            return function(*args, **kwargs)
        finally:
            _pop_mode()

    def _move(self, name, tensor, *args, **kwargs):
        if name in ("cpu", "cuda"):
            return self._placed(tensor, name == "cuda", [tensor])
        is_cuda = _on_card(tensor)

        def on_cpu(value):
            nonlocal is_cuda
            if isinstance(value, Tensor):
                is_cuda = _on_card(value)
            elif isinstance(value, str | torch.device) and (is_cuda := _is_cuda(value)):
                return "cpu"
            return value

        moved = tensor.to(*map(on_cpu, args), **{key: on_cpu(v) for key, v in kwargs.items()})
        return self._placed(moved, is_cuda, [tensor])

    def _placed(self, tensor, is_cuda, sources):
        """A tensor that changes its device shares no memory with its `sources`."""
        if _on_card(tensor) == is_cuda:
            return tensor
        if any(_storage(tensor) is _storage(each) for each in sources):
            tensor = tensor.clone()
        return self.hold(tensor) if is_cuda else tensor


def _require(is_allowed, name, what):
    if not is_allowed:
        raise DeviceFault(f"{name} on CUDA cannot take {what}")


def _check(name, args, kwargs, at_home):
    """For a call with some CUDA tensor. `at_home` are its tensors on the CPU."""
    _require(name not in ("numpy", "__array__"), name, "a tensor to NumPy")
    if name == "batch_norm":
        # It fails if the channels lie last, and cuDNN's convolutions choose their own layout.
        _require(args[0].ndim < 4 or not _functorch.is_batchedtensor(args[0]), name, "vmap")
    if not at_home or name in _ANY_DEVICES:
        return
    if name in ("__getitem__", "__setitem__") and _on_card(args[0]):
        at_home = [each for each in _tensors(args[2:]) if not _on_card(each)]
    is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    written = [kwargs.get("out"), args[0] if is_in_place or name == "__setitem__" else None]
    takes_a_number = name.removeprefix("__i").strip("_") in _TAKE_A_NUMBER
    for each in at_home:
        is_number = each.ndim == 0 and all(each is not one for one in written)
        _require(takes_a_number and is_number, name, "a tensor on the CPU")


class _Kernels(TorchDispatchMode):
    """Sees each kernel of a call on the card, those of a backward pass included."""

    def __init__(self, card):
        super().__init__()
        self._card = card

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, kernel.overloadpacket
        if name is aten.matmul:  # It comes whole in inference mode.
            with self:
                return kernel._op_dk(
                    torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs
                )
        _require(_runs_on_cuda(kernel), name, "anything, having no kernel there")
        if name in _PRODUCTS:
            _require(args[0].is_floating_point(), name, "integers")
        if name is aten.bmm and os.environ.get("TORCH_DISABLE_NATIVE_JIT") != "1":
            _require(not _is_outer_product(*args[:2]), name, "outer products without Triton")
        result = kernel(*args, **kwargs)
        given = [_storage(each) for each in _tensors(args)]
        for each in _tensors([result]):
            if not any(_storage(each) is one for one in given):
                self._card.hold(each)
        return result


@cache
def _runs_on_cuda(kernel):
    """By the wheel's own table. One that was built without CUDA can only tell oneDNN's apart."""
    if not torch.backends.cuda.is_built():
        return "mkldnn" not in kernel.name()
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(kernel.name(), "CUDA")
