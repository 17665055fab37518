"""Run a `.pt2` file's program with PyTorch's own operators, as a second opinion on our reading.

Neither our lowerings nor `torch.export.load` take part. The program is decoded as data, and only
operators in our table are called, so nothing from the file is run as code.
"""

import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from certmark_core.graph.refusals import refusing
from certmark_core.models.aten.lowering import Call, Ref
from certmark_core.models.aten.trial_calls import results_of
from certmark_core.models.pt2.calls import decode_call, references, resolve, stored_names
from certmark_core.models.pt2.pt2_archive import DTYPES, Archive
from certmark_core.schemas.files import NamedFile

# torch.export's own numbering.
_MEMORY_FORMATS = {
    1: torch.contiguous_format,
    2: torch.channels_last,
    3: torch.channels_last_3d,
    4: torch.preserve_format,
}
_VIEWS = ("view.default", "_unsafe_view.default", "view_as.default")


@dataclass(frozen=True)
class Step:
    """A call, with PyTorch's function for it and the arguments as that takes them."""

    call: Call
    function: Callable[..., Any]
    arguments: Mapping[str, Any]

    def perform(self, arguments: Mapping[str, Any]) -> Any:
        if self.call.target.startswith("operator."):
            return self.function(*arguments.values())
        return self.function(**arguments)

    def in_any_layout(self) -> Self:
        """With a `reshape` in place of a `view`, which needs its operand in a certain layout."""
        return replace(self, function=_reshaped) if self.call.target in _VIEWS else self


class Program:
    """The `graph_module` of a file that `read_pt2` has lowered, over its stored `tensors`.

    `axes` are those of the exported input, outermost in memory first. What a run changes in the
    stored tensors stays changed, as in PyTorch, so a later run can show it.
    """

    def __init__(self, module: Any, tensors: Mapping[str, Tensor]) -> None:
        graph, signature = module["graph"], module["signature"]
        (given,) = (spec["user_input"] for spec in signature["input_specs"] if "user_input" in spec)
        self._input = given["arg"]["as_tensor"]["name"]
        (self._output,) = (output["as_tensor"]["name"] for output in graph["outputs"])
        meta = graph["tensor_values"][self._input]
        self._dtype, self.axes = DTYPES[meta["dtype"]], _axes_in_memory(meta)
        self.batch: int | None = meta["sizes"][0].get("as_int")
        self._steps = [_step(node, meta["device"]["type"] == "cpu") for node in graph["nodes"]]
        self._spent = _last_uses(self._steps, self._output)
        self._stored = {value: tensors[name] for value, name in stored_names(signature).items()}

    @torch.no_grad()
    def run(
        self,
        x: Tensor,
        axes: tuple[int, ...] | None = None,
        perform: Callable[[Step, Mapping[str, Any]], Any] = Step.perform,
    ) -> Tensor:
        """The output for `x`, with its `axes` in that order in memory, or as the example had."""
        values: dict[str, Any] = dict(self._stored)
        # A copy, since the program may change its input in place.
        laid_out = torch.empty_permuted(x.shape, axes or self.axes, dtype=self._dtype)
        values[self._input] = laid_out.copy_(x)
        for step, spent in zip(self._steps, self._spent, strict=True):
            arguments = {name: _looked_up(each, values) for name, each in step.arguments.items()}
            named = zip(step.call.outputs, results_of(perform(step, arguments)), strict=False)
            values.update({name: value for name, value in named if name is not None})
            for name in spent:
                values.pop(name, None)
        output: Tensor = values[self._output]
        return output


def open_program(
    file: NamedFile, weights: Mapping[str, Tensor] | None = None, rank: int | None = None
) -> tuple[Callable[[Tensor], Tensor], int | None]:
    """The program as a function of a batch, and the batch size that it fixes, if it does.

    `read_pt2` must have accepted the file. The function takes float32 on the CPU and returns the
    program's own output, in its own type and with any final softmax or sigmoid.
    `weights` are written over the stored tensors of their names, and so over any that share them.
    `rank` is that of one input, which tells whether the program has a batch axis.
    """
    with refusing(file.name), zipfile.ZipFile(file.path) as zipped:
        archive = Archive(zipped)
        tensors = archive.views()
        for name, tensor in (weights or {}).items():
            # Writing by index also suits a view that repeats its elements.
            tensors[name][torch.ones_like(tensor, dtype=torch.bool)] = tensor.flatten().to(
                tensors[name]
            )
        program = Program(archive.document("models/model.json")["graph_module"], tensors)
    if len(program.axes) == rank:
        return lambda batch: program.run(batch[0]), 1
    return program.run, program.batch


def _step(node: Any, exported_on_cpu: bool) -> Step:
    call = decode_call(node)
    arguments = dict(call.arguments)
    for each in node["inputs"]:
        match each["arg"]:
            case {"as_device": _}:
                arguments[each["name"]] = torch.device("cpu")
            case {"as_layout": _}:
                arguments[each["name"]] = torch.strided
            case {"as_memory_format": number}:
                arguments[each["name"]] = _MEMORY_FORMATS[number]
    arguments.pop("pin_memory", None)
    step = Step(call, resolve(node), arguments)
    # The CPU may lay a result out so that another device's view of it fails.
    return step if exported_on_cpu else step.in_any_layout()


def _reshaped(self: Tensor, size: Any = None, other: Tensor | None = None) -> Tensor:
    return self.reshape(size if other is None else other.shape)


def _axes_in_memory(meta: Any) -> tuple[int, ...]:
    """The axes of the exported input, outermost first. A `view` may rely on that order."""
    strides = [
        (stride["as_expr"]["hint"] if "as_expr" in stride else stride)["as_int"]
        for stride in meta["strides"]
    ]
    # An example that was expanded along an axis has no order to keep.
    axes = range(len(strides))
    return tuple(sorted(axes, key=lambda axis: -strides[axis]) if all(strides) else axes)


def _last_uses(steps: list[Step], output_name: str) -> list[list[str]]:
    """For each step, the values that nothing needs after it."""
    last = {
        name: at
        for at, step in enumerate(steps)
        for name in (*references(step.call), *step.call.outputs)
    }
    spent: list[list[str]] = [[] for _ in steps]
    for name, at in last.items():
        if name is not None and name != output_name:
            spent[at].append(name)
    return spent


def _looked_up(argument: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(argument, list):
        return [_looked_up(item, values) for item in argument]
    return values[argument.name] if isinstance(argument, Ref) else argument
