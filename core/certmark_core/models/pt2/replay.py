"""Run a `.pt2` file's program with PyTorch's own operators, as a second opinion on our reading.

Neither our lowerings nor `torch.export.load` take part. The program is decoded as data, and only
operators in our table are called, so nothing from the file is run as code.
"""

import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certmark_core.graph.refusals import refusing
from certmark_core.models.aten.lowering import Call, Ref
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
class _Step:
    call: Call
    function: Callable[..., Any]
    arguments: Mapping[str, Any]

    def run(self, values: dict[str, Any]) -> None:
        arguments = {name: _looked_up(each, values) for name, each in self.arguments.items()}
        if self.call.target.startswith("operator."):
            result = self.function(*arguments.values())
        else:
            result = self.function(**arguments)
        results = result if isinstance(result, list | tuple) else [result]
        named = zip(self.call.outputs, results, strict=False)
        values.update({name: value for name, value in named if name is not None})


def open_program(
    file: NamedFile, weights: Mapping[str, Tensor] | None = None, rank: int | None = None
) -> tuple[Callable[[Tensor], Tensor], int | None]:
    """The program as a function of a batch, and the batch size that it fixes, if it does.

    `read_pt2` must have accepted the file. The function takes float32 on the CPU and returns the
    program's own output, in its own type and with any final softmax or sigmoid. What a call
    changes in the stored tensors stays changed, as in PyTorch, so a later call can show it.
    `weights` are written over the stored tensors of their names, and so over any that share them.
    `rank` is that of one input, which tells whether the program has a batch axis.
    """
    with refusing(file.name), zipfile.ZipFile(file.path) as zipped:
        archive = Archive(zipped)
        module = archive.document("models/model.json")["graph_module"]
        graph, signature = module["graph"], module["signature"]
        (given,) = (spec["user_input"] for spec in signature["input_specs"] if "user_input" in spec)
        input_name = given["arg"]["as_tensor"]["name"]
        (output_name,) = (output["as_tensor"]["name"] for output in graph["outputs"])
        meta = graph["tensor_values"][input_name]
        dtype, axes = DTYPES[meta["dtype"]], _axes_in_memory(meta)
        steps = [_step(node, meta["device"]["type"] == "cpu") for node in graph["nodes"]]
        tensors = archive.views()
        for name, tensor in (weights or {}).items():
            # Writing by index also suits a view that repeats its elements.
            tensors[name][torch.ones_like(tensor, dtype=torch.bool)] = tensor.flatten().to(
                tensors[name]
            )
        stored = {value: tensors[name] for value, name in stored_names(signature).items()}
    spent = _last_uses(steps, output_name)

    is_unbatched = len(axes) == rank

    @torch.no_grad()
    def run(batch: Tensor) -> Tensor:
        batch = batch[0] if is_unbatched else batch
        values: dict[str, Any] = dict(stored)
        # A copy, since the program may change its input in place.
        values[input_name] = torch.empty_permuted(batch.shape, axes, dtype=dtype).copy_(batch)
        for step, names in zip(steps, spent, strict=True):
            step.run(values)
            for name in names:
                values.pop(name, None)
        output: Tensor = values[output_name]
        return output

    return run, 1 if is_unbatched else meta["sizes"][0].get("as_int")


def _step(node: Any, exported_on_cpu: bool) -> _Step:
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
    if call.target in _VIEWS and not exported_on_cpu:
        return _Step(call, _reshaped, arguments)
    return _Step(call, resolve(node), arguments)


def _reshaped(self: Tensor, size: Any = None, other: Tensor | None = None) -> Tensor:
    """A view's values. The CPU may lay a result out so that another device's view of it fails."""
    return self.reshape(size if other is None else other.shape)


def _axes_in_memory(meta: Any) -> list[int]:
    """The axes of the exported input, outermost first. A `view` may rely on that order."""
    strides = [
        (stride["as_expr"]["hint"] if "as_expr" in stride else stride)["as_int"]
        for stride in meta["strides"]
    ]
    # An example that was expanded along an axis has no order to keep.
    return sorted(range(len(strides)), key=lambda axis: -strides[axis] if all(strides) else axis)


def _last_uses(steps: list[_Step], output_name: str) -> list[list[str]]:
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
