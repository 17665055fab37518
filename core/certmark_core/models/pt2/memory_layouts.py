"""Refuse a program whose results hang on how its values lie in memory.

Our graphs know nothing of strides. A few of PyTorch's kernels go wrong on unusual ones, and which
strides a call meets depends on the layout of the batch that the program is given. The known faults
are refused by rule, in any layout. This trial looks for others.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import compute_required_storage_length, suggest_memory_format
from torch._prims_common import make_contiguous_strides_for as dense_strides
from torch.utils._pytree import tree_map_only

from certmark_core.graph.refusals import UnsupportedVariantError, refusing
from certmark_core.models.aten.aten_shapes import VIEWS
from certmark_core.models.aten.lowering import MAKE_DENSE, flat, pure
from certmark_core.models.aten.trial_calls import agree, results_of
from certmark_core.models.pt2.replay import Program, Step


def require_any_layout(program: Program, input_shape: tuple[int, ...]) -> None:
    """Run it on a batch in each usual layout, and try every call that meets unusual strides."""
    generator, tried = torch.Generator().manual_seed(0), set()

    def perform(step: Step, arguments: Mapping[str, Any]) -> Any:
        target = pure(step.call.target)
        if target in VIEWS:
            # The trial goes on even where this layout, or our guess at it, allows no `view`.
            return step.in_any_layout().perform(arguments)
        if "conv" in target:
            return _convolved(step, arguments)
        is_dense = all(t.stride() == dense_strides(t.shape) for t in _tensors(arguments))
        if not is_dense and (form := repr((target, _each_tensor(arguments, _form)))) not in tried:
            # Other operands are not drawn again, so one such call says nothing of the next.
            if all(map(Tensor.is_floating_point, _tensors(arguments))):
                tried.add(form)
            _try(step, arguments, generator)
        return step.perform(arguments)

    batches = [(program.batch,)] if program.batch else [(1,), (2,)]
    for batch in [()] if len(input_shape) == len(program.axes) else batches:
        x = torch.rand((*batch, *input_shape), generator=generator)
        for axes in _usual_orders(program.axes):
            # A program may fail at one of these sizes. It then gives no answer, so no wrong one.
            with suppress(RuntimeError, IndexError):
                program.run(x, axes, perform)


def _usual_orders(exported: tuple[int, ...]) -> set[tuple[int, ...]]:
    """Of the axes in memory: the example's, the plain one, and channels or table rows last."""
    plain = tuple(range(len(exported)))
    return {exported, plain, plain[::-1] if len(plain) < 3 else (0, *plain[2:], 1)}


def _try(step: Step, arguments: Mapping[str, Any], generator: torch.Generator) -> None:
    """Compare the call on random numbers with these strides, and on dense copies of them."""

    def redrawn(tensor: Tensor) -> Tensor:
        span = compute_required_storage_length(tensor.shape, tensor.stride(), 0)
        memory = tensor.as_strided((span,), (1,)).clone()
        if memory.is_floating_point():
            memory.normal_(generator=generator)
        return memory.as_strided(tensor.shape, tensor.stride())

    strided = _each_tensor(arguments, redrawn)
    with refusing(step.call.target):
        wanted = results_of(step.perform(_each_tensor(strided, _dense)))[0]
        found = results_of(step.perform(strided))[0]
        if isinstance(wanted, Tensor) and not agree(found, wanted):
            raise UnsupportedVariantError(
                f"an operand whose layout in memory changes PyTorch's result {MAKE_DENSE}"
            )


def _convolved(step: Step, arguments: Mapping[str, Any]) -> Tensor:
    """Computed densely, since it can crash with channels last. `odd_convolution` tells of those."""
    result: Tensor = step.perform(_each_tensor(arguments, _dense))
    is_last = any(suggest_memory_format(t) != torch.contiguous_format for t in _tensors(arguments))
    return result.movedim(1, -1).contiguous().movedim(-1, 1) if is_last else result


def _dense(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _form(tensor: Tensor) -> list[tuple[int, int]]:
    return list(zip(tensor.shape, tensor.stride(), strict=True))


def _tensors(arguments: Mapping[str, Any]) -> list[Tensor]:
    return [each for each in flat(list(arguments.values())) if isinstance(each, Tensor)]


def _each_tensor(arguments: Mapping[str, Any], change: Callable[[Tensor], Any]) -> dict[str, Any]:
    changed: dict[str, Any] = tree_map_only(Tensor, change, dict(arguments))
    return changed
