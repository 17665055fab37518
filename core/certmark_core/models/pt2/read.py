"""A `.pt2` file as a model."""

import operator
import re
import zipfile
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from certmark_core.graph.reading import EVALUATION_MODE, PRECISION, read_graph
from certmark_core.graph.refusals import MAX_NODES, printable, refusing, require_within
from certmark_core.graph.trace import Operand, Trace
from certmark_core.models.aten.program import in_training_mode, lower, require_lowerings
from certmark_core.models.model import Model
from certmark_core.models.pt2.archive import DTYPES, Archive, unsupported
from certmark_core.models.pt2.calls import decode, decode_call, target
from certmark_core.models.pt2.generated_code import require_distinct_attributes, require_plain_code
from certmark_core.models.pt2.sample_inputs import require_plain_samples
from certmark_core.models.pt2.signature import require_matching_signature, require_matching_tensors
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile

_SCHEMA_MAJOR = 8
_SYMBOL = re.compile(r"Symbol\('(\w+)'[^()]*\)")


def read_pt2(file: NamedFile, input_shape: tuple[int, ...] | None) -> Model:
    """`input_shape` is needed only where the file leaves sizes open."""
    with refusing(file.name), zipfile.ZipFile(file.path) as zipped:
        archive = Archive(zipped)
        program = archive.document("models/model.json")
        if (major := program["schema_version"]["major"]) != _SCHEMA_MAJOR:
            raise unsupported(f"The file has schema {printable(major)}, not {_SCHEMA_MAJOR}.")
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
        tensors = archive.tensors()

        def translate(trace: Trace) -> Operand:
            inputs = _stored_inputs(trace, signature["input_specs"], tensors)
            return lower(trace, calls, inputs | {input_name: trace.input}, output_name)

        reading = read_graph(translate, declared, input_shape)
        dtypes = {DTYPES[meta["dtype"]], *(tensor.dtype for tensor in tensors.values())}
        dtypes |= {call.arguments.get("dtype") or torch.float32 for call in calls}
        repairs = [EVALUATION_MODE] * any(in_training_mode(call) for call in calls)
        repairs += [PRECISION] * any(d.is_floating_point and d != torch.float32 for d in dtypes)
        return Model(reading.graph, reading.describe("pt2", repairs, []))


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


def _declared_shape(meta: Any, ranges: Any, given: tuple[int, ...] | None) -> list[int | None]:
    """A size is open where it is a plain symbol. A formula is held at the exported size.

    The batch cannot be held so: the file would be deployed at sizes that we had not read it at.
    """
    dtype = DTYPES.get(meta["dtype"])
    if dtype is None or not dtype.is_floating_point:
        raise InputError(
            "unsupported_input",
            "The model's input is not floating-point.",
            "Export it with a float32 input.",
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
            fixed = size["as_expr"]["hint"] if "as_expr" in size else size
            declared.append(operator.index(fixed["as_int"]))
            continue
        declared.append(None)
        if given is not None and 0 < axis <= len(given):
            # The exporter took the branches that hold in this range, and no others.
            wanted, bounds = given[axis - 1], ranges[symbol[1]]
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
    """Parameters are weights, and persistent buffers are buffers, as in a `state_dict`."""
    inputs: dict[str, Operand] = {}
    seen: dict[int, Operand] = {}
    # Parameters come first, so that a tensor shared with a buffer is still a weight.
    for spec in sorted(specs, key=lambda spec: "parameter" not in spec):
        ((kind, content),) = spec.items()
        if kind in ("user_input", "constant_input"):
            continue
        if kind not in ("parameter", "buffer", "tensor_constant"):
            raise unsupported(f"The program takes a {printable(kind)}.")
        name = content[f"{kind}_name"]
        if name not in tensors:
            raise unsupported(f"The tensor {printable(name)} is missing from the archive.")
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
