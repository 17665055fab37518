"""Capture a module that we built as a graph. Nothing from an upload is ever run here."""

import operator
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import fx, nn

from certmark_core.data.messages import printable
from certmark_core.graph.batching import batched_graph
from certmark_core.graph.graph import INPUT, Graph
from certmark_core.graph.refusals import refusing
from certmark_core.graph.trace import Operand, Trace
from certmark_core.graph.whole_numbers import text_inputs
from certmark_core.models.aten.lowering import Call, Ref, in_training_mode, lower, require_lowerings
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError

# With one example, export could not tell the batch from any other axis of size one.
_BATCH, _TOKENS = 2, 7
# The call that each layer of a plain network makes, and the attributes that it passes on.
_PLAIN_CALLS: dict[type, tuple[str, tuple[str, ...]]] = {
    nn.Conv2d: ("conv2d.default", ("stride", "padding")),
    nn.Linear: ("linear.default", ()),
    nn.Flatten: ("flatten.using_ints", ("start_dim",)),
    nn.ReLU: ("relu.default", ()),
    nn.Sigmoid: ("sigmoid.default", ()),
    nn.Tanh: ("tanh.default", ()),
}


def capture_with_notices(
    module: nn.Module, input_shape: tuple[int, ...], batch: int = _BATCH
) -> tuple[Graph, set[Notice]]:
    """`module` in evaluation mode, for any batch size, and where PyTorch may run it otherwise.

    A lone logit gives (N, 1) and one class. Tensors keep their `state_dict` names and order, a
    shared one under its first name. They share memory with the module's own, which is left in
    evaluation mode. A `batch` of one skips the proof that inputs are independent, for a network
    that is known to keep them so.
    """
    trace = Trace((batch, *input_shape), batch)
    program = _export(module.eval(), trace.input.shape)
    return _lowered(trace, module, program, [trace.input]), trace.notices


def capture_text(module: nn.Module, most: int, pad: int) -> Callable[[int], Graph]:
    """For a module of `input_ids` and `attention_mask`: its graph at any length up to `most`."""
    length = {1: torch.export.Dim("tokens", min=min(most - 1, 4), max=most)}
    examples = tuple(torch.ones(1, min(most, _TOKENS), dtype=torch.int64) for _ in range(2))
    with refusing("The architecture"):
        program = torch.export.export(module.eval(), examples, dynamic_shapes=(length, length))

    def at_length(tokens: int) -> Graph:
        trace = Trace((1, tokens), 1, folds_all=True)
        given = text_inputs(trace, pad)
        return _lowered(trace, module, program, [given.ids, given.mask])

    return at_length


def _lowered(
    trace: Trace, module: nn.Module, program: torch.export.ExportedProgram, given: list[Operand]
) -> Graph:
    """`given` are the arguments of the module's `forward`."""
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
        tensor = given.pop(0) if spec.target is None else by_name[spec.target]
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
    if any(map(in_training_mode, calls := [_call(node) for node in nodes])):
        raise InputError(
            "unsupported_operator",
            "The architecture uses dropout or batch statistics even in evaluation mode.",
            "Choose one that gives an input the same scores every time.",
        )
    return batched_graph(trace, lower(trace, calls, inputs, str(outputs[0])))


def capture_plain(module: nn.Module, input_shape: tuple[int, ...]) -> Graph:
    """What exporting gives for a `plain_network`, without the seconds of importing the exporter."""
    trace = Trace((_BATCH, *input_shape), _BATCH)
    weights = {id(t): trace.weight(name, t.detach()) for name, t in module.named_parameters()}
    inputs = {name: weights[id(t)] for name, t in module.named_parameters(remove_duplicate=False)}
    calls, last = [], INPUT
    for name, layer in module.named_children():
        target, attributes = _PLAIN_CALLS[type(layer)]
        arguments = {leaf: Ref(f"{name}.{leaf}") for leaf, _ in layer.named_parameters()}
        arguments |= {attribute: getattr(layer, attribute) for attribute in attributes}
        calls.append(Call(target, {"input": Ref(last), **arguments}, (name,)))
        last = name
    return batched_graph(trace, lower(trace, calls, inputs | {INPUT: trace.input}, last))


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
    except (AttributeError, KeyError, TypeError) as error:
        reason = printable(str(error).strip().partition("\n")[0])
        raise InputError(
            "damaged_model",
            f"The network's own library fails to run it ({type(error).__name__}: {reason}).",
            "Check that it runs there. In a folder's `config.json`, `return_dict` must be true.",
        ) from error


def _target(node: fx.Node) -> str:
    if isinstance(node.target, BuiltinFunctionType):
        return f"operator.{node.target.__name__}"
    return str(node.target).removeprefix("aten.")


def _call(node: Any) -> Call:
    schema = getattr(node.target, "_schema", None)
    names = [argument.name for argument in schema.arguments] if schema else ["a", "b"]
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
