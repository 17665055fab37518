"""Capture one of our own modules as a graph. Nothing from an upload is ever run here."""

import operator
from typing import Any

import torch
from torch import fx, nn

from certmark_core.graph.finish import finish
from certmark_core.graph.graph import Graph
from certmark_core.graph.refusals import printable
from certmark_core.graph.trace import Operand, Trace
from certmark_core.models.aten.program import Call, Ref, lower, require_lowerings
from certmark_core.schemas.errors import InputError

# With one example, export could not tell the batch from any other axis of size one.
_BATCH = 2


def capture(module: nn.Module, input_shape: tuple[int, ...]) -> Graph:
    """`module` in evaluation mode, for any batch size. A lone logit gives (N, 1) and one class.

    Tensors keep their `state_dict` names and order, a shared one under its first name. They
    share memory with the module's own, which is left in evaluation mode.
    """
    trace = Trace((_BATCH, *input_shape), _BATCH)
    program = _export(module.eval(), trace.input.shape)
    stored: dict[int, Operand] = {
        id(tensor): trace.weight(name, tensor.detach())
        for name, tensor in module.named_parameters()
    }
    persistent = module.state_dict().keys()
    for name, buffer in module.named_buffers():
        stored[id(buffer)] = trace.buffer(name, buffer) if name in persistent else buffer
    by_name = {
        **program.constants,
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }
    inputs: dict[str, Any] = {}
    for spec in program.graph_signature.input_specs:
        tensor = trace.input if spec.target is None else by_name[spec.target]
        inputs[spec.arg.name] = stored.get(id(tensor), tensor)
    outputs = program.graph_signature.user_outputs
    if len(outputs) != 1:
        raise InputError(
            "not_a_classifier",
            f"The architecture has {len(outputs)} outputs.",
            "Choose one whose only output is a score for each class.",
        )
    nodes = [
        node
        for node in program.graph.nodes
        if node.op == "call_function" and node.target is not operator.getitem
    ]
    require_lowerings([_target(node) for node in nodes])
    return finish(trace, lower(trace, [_call(node) for node in nodes], inputs, str(outputs[0])))


def _export(module: nn.Module, shape: tuple[int, ...]) -> torch.export.ExportedProgram:
    try:
        return torch.export.export(module, (torch.zeros(shape),))
    except (AssertionError, IndexError, RuntimeError, ValueError) as error:
        reason = printable(str(error).strip().partition("\n")[0])
        raise InputError(
            "wrong_input_shape",
            f"The architecture cannot be captured for inputs of shape {shape[1:]}: {reason}.",
            "Give the `input_shape` that the model was trained on.",
        ) from error


def _target(node: fx.Node) -> str:
    return str(node.target).removeprefix("aten.")


def _call(node: Any) -> Call:
    names = [argument.name for argument in node.target._schema.arguments]
    arguments = dict(zip(names, node.args, strict=False)) | node.kwargs
    outputs: tuple[str | None, ...] = (node.name,)
    if isinstance(node.meta.get("val"), list | tuple):
        picked = {user.args[1]: user.name for user in node.users}
        outputs = tuple(picked.get(at) for at in range(len(node.meta["val"])))
    return Call(_target(node), {name: _plain(each) for name, each in arguments.items()}, outputs)


def _plain(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [_plain(item) for item in argument]
    return Ref(argument.name) if isinstance(argument, fx.Node) else argument
