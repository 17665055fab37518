"""Try each call of an uploaded program alone on random numbers, in PyTorch and as it was lowered.

A comparison of whole programs misses a misread call wherever its operands are zero or its result is
shut out, and a file can arrange both for the inputs of a job.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from certmark_core.graph.operators import RULES
from certmark_core.graph.refusals import UnsupportedVariantError, refusing
from certmark_core.graph.trace import Trace, Value
from certmark_core.models.aten.aten_shapes import convert
from certmark_core.models.aten.lowering import (
    LOWERINGS,
    Lowered,
    flat,
    in_pytorch,
    in_training_mode,
    pure,
)

# Of 1, or of a result's largest number. This looks for another function, not for other rounding.
_CLOSE = 1e-3


def require_same_calls(trace: Trace, lowered: Iterable[Lowered]) -> None:
    """Refuse a program if one of the calls that were `lowered` into `trace` is misread."""
    generator, tried = torch.Generator().manual_seed(0), set()
    for call, given in lowered:
        operands = [each for each in flat(list(given.values())) if isinstance(each, Value | Tensor)]
        is_left_out = in_training_mode(call) or LOWERINGS[pure(call.target)] is convert
        # Whole numbers were worked out by PyTorch itself, and sizes by Python.
        is_real = any(isinstance(each, Value) or each.is_floating_point() for each in operands)
        form = repr((call.target, {name: _form(each) for name, each in given.items()}))
        if is_left_out or not is_real or form in tried or not any(call.outputs):
            continue
        tried.add(form)
        with refusing(call.target), torch.no_grad():
            _try(trace, Lowered(call, given), generator)


def _form(argument: Any) -> Any:
    """Calls whose arguments have the same forms are lowered alike."""
    if isinstance(argument, list):
        return list(map(_form, argument))
    if isinstance(argument, Value):
        return argument.shape, argument.varies
    return id(argument) if isinstance(argument, Tensor) else argument


def _try(whole: Trace, lowered: Lowered, generator: torch.Generator) -> None:
    call, given = lowered
    trace = Trace((1,), whole.batch)
    numbers: dict[str | None, Any] = {None: None}

    def alone(argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(alone, argument))
        if not isinstance(argument, Value):
            return argument
        name = f"operand {len(numbers)}"
        numbers[name] = torch.randn(argument.shape, generator=generator)
        if argument is given.get("running_var"):
            numbers[name].abs_()
        if argument.name in whole.buffers:
            return trace.buffer(name, numbers[name])
        return trace.declare(name, argument.shape, varies=argument.varies)

    def filled(argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(filled, argument))
        if isinstance(argument, torch.dtype) and argument.is_floating_point:
            return torch.float32
        if isinstance(argument, Tensor) and argument.is_floating_point():
            return argument.float()
        return numbers[argument.name] if isinstance(argument, Value) else argument

    arguments = {name: alone(each) for name, each in given.items()}
    ours = LOWERINGS[pure(call.target)](trace, **arguments)
    numbers.update(trace.constants.items())
    for node in trace.nodes.values():
        numbers[node.name] = RULES[node.op](*(numbers[name] for name in node.inputs), **node.attrs)
    plain = {name: filled(each) for name, each in arguments.items()}
    layouts = [plain]
    # A convolution can crash with channels last. `odd_convolution` tells of those.
    is_safe = all(node.op != "convolution" for node in trace.nodes.values())
    if is_safe and any(map(_has_layouts, plain.values())):
        layouts.insert(0, {name: _channels_last(each) for name, each in plain.items()})
    for operands in layouts:
        try:
            theirs = in_pytorch(call, operands)
        except (RuntimeError, IndexError):
            continue  # Nor does the file run with these, as its second opinion will say.
        for found, wanted in zip(results_of(filled(ours)), results_of(theirs), strict=False):
            if isinstance(wanted, Tensor) and not agree(found, wanted):
                raise UnsupportedVariantError("operands on which PyTorch and certmark differ")


def _has_layouts(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.ndim in (4, 5)


def _channels_last(argument: Any) -> Any:
    """The same numbers in the order of memory for which PyTorch has kernels of its own."""
    if not _has_layouts(argument):
        return argument
    return argument.movedim(1, -1).contiguous().movedim(-1, 1)


def results_of(result: Any) -> Any:
    """A call gives one result or several."""
    return result if isinstance(result, list | tuple) else [result]


def agree(found: Tensor, wanted: Tensor) -> bool:
    """Whether two results of one call differ by no more than rounding."""
    if found.shape != wanted.shape or not wanted.numel():
        return found.shape == wanted.shape
    if not (found.is_floating_point() or wanted.is_floating_point()):
        return bool((found == wanted).all())
    near = _CLOSE * max(1.0, float(wanted.float().nan_to_num(0, 0, 0).abs().max()))
    return torch.allclose(found.float(), wanted.float(), rtol=0, atol=near, equal_nan=True)
