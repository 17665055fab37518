"""Read a `.pt2` file as a model, with its own weights or with those of a safetensors file.

The second form is how a trained model is kept.
"""

import operator
import re
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from certmark_core.data.messages import listing, printable
from certmark_core.graph.file_graph import EVALUATION_MODE, PRECISION, read_graph
from certmark_core.graph.graph import Graph
from certmark_core.graph.operators import minds_strides
from certmark_core.graph.refusals import MAX_NODES, WITH_THE_FILE_ALONE, refusing, require_within
from certmark_core.graph.trace import Operand, Trace
from certmark_core.models.aten.lowering import Lowered, in_training_mode, lower, require_lowerings
from certmark_core.models.aten.trial_calls import require_same_calls
from certmark_core.models.fresh import with_new_head
from certmark_core.models.model import Model
from certmark_core.models.overlap import is_expanded, overlap_notices, overlaps_itself
from certmark_core.models.pt2.calls import (
    decode,
    decode_call,
    require_matching_signature,
    require_matching_tensors,
    stored_names,
    target,
)
from certmark_core.models.pt2.generated_code import require_distinct_attributes, require_plain_code
from certmark_core.models.pt2.guards import require_guards_hold
from certmark_core.models.pt2.memory_layouts import require_any_layout
from certmark_core.models.pt2.pt2_archive import DTYPES, Archive, unsupported
from certmark_core.models.pt2.replay import Program
from certmark_core.models.pt2.sample_inputs import require_plain_samples
from certmark_core.models.weights.layer_matching import is_counter
from certmark_core.models.weights.safetensors_file import are_equal, load_safetensors
from certmark_core.models.weights.state_dict import checked_copies
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile

_SCHEMA_MAJOR = 8
_SYMBOL = re.compile(r"Symbol\('(\w+)'[^()]*\)")

_ODD_KERNEL = Notice(
    code="odd_convolution",
    message="A grouped convolution has a kernel such as 3×1 that is computed, or stored in an "
    "unusual order. On a CPU, PyTorch can get that wrong for a batch with its channels last. "
    "Store the kernel as a contiguous parameter, or export the model as ONNX.",
)


def read_pt2(file: NamedFile, input_shape: tuple[int, ...] | None) -> Model:
    """`input_shape` is needed only where the file leaves sizes open."""
    with refusing(file.name), zipfile.ZipFile(file.path) as zipped:
        archive = Archive(zipped)
        program = archive.document("models/model.json")
        if (major := program["schema_version"]["major"]) != _SCHEMA_MAJOR:
            raise InputError(
                "unsupported_pt2",
                f"The file is from PyTorch {printable(program.get('torch_version', '?'), 40)}, "
                f"and has schema {printable(major)}, not {_SCHEMA_MAJOR}.",
                "Export it with a PyTorch from 2.9 to 2.14, or as ONNX.",
            )
        graph, signature = program["graph_module"]["graph"], program["graph_module"]["signature"]
        require_within(len(graph["nodes"]), MAX_NODES, "operators")
        require_lowerings([target(node) for node in graph["nodes"]])
        calls = [decode_call(node) for node in graph["nodes"]]
        input_name = _only(signature["input_specs"], "user_input")
        output_name = _only(signature["output_specs"], "user_output")
        if len(signature["output_specs"]) > 1:
            raise unsupported("The program changes its buffers or inputs when it runs.")
        require_plain_code(program)
        require_plain_samples(archive)
        require_distinct_attributes(archive.entries)
        require_matching_signature(program["graph_module"], calls)
        require_matching_tensors(signature, calls, archive.entries)
        meta = graph["tensor_values"][input_name]
        declared = _declared_shape(meta, program["range_constraints"], input_shape)
        views = archive.views()
        if odd := [name for name, view in views.items() if overlaps_itself(view)]:
            raise unsupported(f"These tensors overlap themselves, so clone them: {listing(odd)}.")
        stored = {value: views[name] for value, name in stored_names(signature).items()}
        expanded = [value for value, view in stored.items() if is_expanded(view)]
        # Names for one tensor give the same object, among the copies too.
        distinct = {id(view): view for view in views.values()}
        copies = {at: v.clone(memory_format=torch.contiguous_format) for at, v in distinct.items()}
        tensors = {name: copies[id(view)] for name, view in views.items()}

        by_batch: dict[int, tuple[Trace, list[Lowered]]] = {}

        def translate(trace: Trace) -> Operand:
            inputs = _stored_inputs(trace, signature["input_specs"], tensors)
            _, lowered = by_batch[trace.batch] = trace, []
            inputs[input_name] = trace.input
            return lower(trace, calls, inputs, output_name, lowered.append, expanded)

        reading = read_graph(translate, declared, input_shape)
        trace, lowered = by_batch[min(by_batch)]
        require_same_calls(trace, lowered)
        sizes = reading.graph.input_shape
        if len(sizes) < len(declared):
            sizes = _exported_size(meta["sizes"][0]), *sizes
        require_guards_hold(program.get("guards_code", []), sizes)
        dtypes = {DTYPES[meta["dtype"]], *(tensor.dtype for tensor in tensors.values())}
        dtypes |= {call.arguments.get("dtype") or torch.float32 for call in calls}
        repairs = [EVALUATION_MODE] * any(in_training_mode(call) for call in calls)
        repairs += [PRECISION] * any(d.is_floating_point and d != torch.float32 for d in dtypes)
        if not repairs:  # With either of those, no claim is about the program as it runs.
            require_any_layout(Program(program["graph_module"], views), reading.graph.input_shape)
        # One name for each tensor, and a weight's where it has one.
        names = {id(views[name]): name for name in (*views, *reading.graph.weights)}.values()
        repairs += overlap_notices({name: views[name] for name in names}, reading.graph.weights)
        repairs += [_ODD_KERNEL] * any(_has_odd_kernel(each, stored) for each in lowered)
        return Model(reading.graph, reading.describe("pt2", [*repairs, *trace.notices], []))


def _has_odd_kernel(lowered: Lowered, stored: Mapping[str, Tensor]) -> bool:
    """Whether a convolution minds its kernel's strides, and those may be other than the usual."""
    call, given = lowered
    if "groups" not in given or "weight" not in given:
        return False
    if not minds_strides(shape := given["weight"].shape, given["groups"]):
        return False
    layouts = torch.contiguous_format, (torch.channels_last, torch.channels_last_3d)[len(shape) > 4]
    usual = (torch.empty(shape, device="meta", memory_format=each).stride() for each in layouts)
    kernel = stored.get(call.arguments["weight"].name)
    return kernel is None or kernel.stride() not in usual


def _only(specs: list[Any], kind: str) -> str:
    found = [spec[kind]["arg"] for spec in specs if kind in spec]
    if len(found) != 1 or "as_tensor" not in found[0]:
        noun = kind.removeprefix("user_")
        raise InputError(
            "not_a_classifier",
            f"The program must have one tensor as its {noun}; it has {len(found)} {noun}s.",
            "Export a module that takes one batch of inputs and returns only its logits.",
        )
    return str(decode(found[0]).name)


def _exported_size(size: Any) -> int:
    return operator.index((size["as_expr"]["hint"] if "as_expr" in size else size)["as_int"])


def _declared_shape(meta: Any, ranges: Any, given: tuple[int, ...] | None) -> list[int | None]:
    """The input's sizes: None for a plain symbol, and the exported size for a formula.

    A formula for the batch is refused: the file would run at sizes that we had not read it at.
    """
    dtype = DTYPES.get(meta["dtype"])
    if dtype is None or not dtype.is_floating_point:
        raise InputError(
            "unsupported_input",
            "The model's input is not floating-point.",
            f"To be run, it must take real numbers. {WITH_THE_FILE_ALONE}",
        )
    declared: list[int | None] = []
    chosen: dict[str, int] = {}
    for axis, size in enumerate(meta["sizes"]):
        symbol = _SYMBOL.fullmatch(size["as_expr"]["expr_str"]) if "as_expr" in size else None
        if symbol is None:
            if axis == 0 and "as_expr" in size:
                raise unsupported(
                    "The batch size is a formula, such as twice a `Dim`. It must be fixed, or a "
                    "`Dim` of its own."
                )
            declared.append(_exported_size(size))
            continue
        declared.append(None)
        # An input of one axis has no batch.
        if given is not None and 0 <= (at := axis - (len(meta["sizes"]) > 1)) < len(given):
            # The exporter took the branches that hold in this range, and no others.
            wanted, bounds = given[at], ranges[symbol[1]]
            inside = (bounds["min_val"] or 0) <= wanted <= (bounds["max_val"] or wanted)
            if not inside or chosen.setdefault(symbol[1], wanted) != wanted:
                raise InputError(
                    "wrong_input_shape",
                    f"The program was not exported for a size of {wanted} on axis {axis}.",
                    "Give an `input_shape` within the exported ranges.",
                )
    return declared


def _stored_inputs(
    trace: Trace, specs: list[Any], tensors: Mapping[str, Tensor]
) -> dict[str, Operand]:
    """Parameters are weights, and persistent buffers are buffers, as in a `state_dict`.

    `specs` must have passed `require_matching_signature` and `require_matching_tensors`.
    """
    inputs: dict[str, Operand] = {}
    seen: dict[int, Operand] = {}
    # Parameters come first, so that a tensor shared with a buffer is still a weight.
    for spec in sorted(specs, key=lambda spec: "parameter" not in spec):
        ((kind, content),) = spec.items()
        if kind in ("user_input", "constant_input"):
            continue
        name = content[f"{kind}_name"]
        tensor = tensors[name]
        if id(tensor) not in seen:
            if kind == "parameter":
                if not tensor.is_floating_point():
                    raise unsupported(f"The parameter {printable(name)} is not floating-point.")
                seen[id(tensor)] = trace.weight(name, tensor)
            elif kind == "buffer" and content["persistent"]:
                seen[id(tensor)] = trace.buffer(name, tensor)
            else:
                seen[id(tensor)] = tensor
        inputs[content["arg"]["name"]] = seen[id(tensor)]
    return inputs


def read_reweighted(
    program: NamedFile, weights: NamedFile, input_shape: tuple[int, ...] | None
) -> Model:
    """`weights` must hold the program's whole state dict. Its last layer may have a new size."""
    model = read_pt2(program, input_shape)
    if any(repair.code == "repeated_weights" for repair in model.info.repairs):
        raise InputError(
            "unsupported_pt2",
            f"{printable(program.name)} holds a copy of some weights for each example of its "
            "batch, so it cannot take other weights.",
            "Export it with a batch of one.",
        )
    graph, tied = model.graph, tied_names(program, model.graph)
    tensors, conversions = checked_copies(load_safetensors(weights))
    stored = {**graph.weights, **graph.buffers}
    _refuse("Missing", [name for name in (*stored, *tied) if name not in tensors])
    _refuse("Left over", [name for name in tensors if name not in stored and name not in tied])
    _refuse("Tied, yet different", [n for n in tied if not are_equal(tensors[n], tensors[tied[n]])])
    graph = _sized_for(graph, tensors)
    stored = {**graph.weights, **graph.buffers}
    kinds = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    _refuse("Wrong shape or type", [n for n, t in stored.items() if kinds[n] != (t.shape, t.dtype)])
    # Whole numbers, such as indices, were built into the graph when it was read.
    built_in = [n for n, t in stored.items() if not t.is_floating_point() and not is_counter(n)]
    _refuse("Fixed, yet changed", [n for n in built_in if not are_equal(tensors[n], stored[n])])
    graph = replace(
        graph,
        # Only the program ties tensors, whatever the other file's header says.
        weights={name: tensors[name].clone() for name in graph.weights},
        buffers={name: tensors[name].clone() for name in graph.buffers},
    )
    message = (
        f"Read the graph from {printable(program.name)} and the weights from "
        f"{printable(weights.name)}."
    )
    replaced = Notice(code="weights_replaced", message=message)
    return model.revised(graph, *conversions, replaced, tied=tied)


def tied_names(program: NamedFile, graph: Graph) -> dict[str, str]:
    """Each further name that the file has for one of the graph's tensors, and the graph's name."""
    with refusing(program.name), zipfile.ZipFile(program.path) as zipped:
        tensors = Archive(zipped).views()
    held = {id(tensors[name]): name for name in (*graph.weights, *graph.buffers) if name in tensors}
    names = {name: held[id(tensor)] for name, tensor in tensors.items() if id(tensor) in held}
    return {name: first for name, first in names.items() if name != first}


def _sized_for(graph: Graph, tensors: dict[str, Tensor]) -> Graph:
    """With a new last layer, if the weights that differ in shape all differ by one new size."""
    sizes = {
        new
        for name, weight in graph.weights.items()
        for old, new in zip(weight.shape, tensors[name].shape, strict=False)
        if old == graph.classes != new
    }
    return with_new_head(graph, sizes.pop(), seed=0) if len(sizes) == 1 else graph


def _refuse(fault: str, names: list[str]) -> None:
    if names:
        raise InputError(
            "wrong_weights",
            f"The safetensors do not fit the .pt2 file. {fault}: {listing(names)}.",
            "Upload the whole state dict of the exported module, or the .pt2 alone.",
        )
