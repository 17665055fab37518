"""Decode an exported program's calls and signature, where PyTorch would decode them the same way.

We bind values by the names in the signature. PyTorch builds the program from the graph's own
lists, so the two must agree.
"""

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from certmark_core.data.messages import printable
from certmark_core.graph.refusals import UnsupportedVariantError, refusing
from certmark_core.models.aten.lowering import Call, Ref, require_lowerings
from certmark_core.models.pt2.generated_code import require_identifier, require_quotable
from certmark_core.models.pt2.pt2_archive import (
    DTYPES,
    STRIDED,
    StoredTensor,
    require_real_device,
    unsupported,
)

_T = TypeVar("_T")

_LISTS = {
    "as_tensors": "as_tensor",
    "as_ints": "as_int",
    "as_floats": "as_float",
    "as_bools": "as_bool",
}
# PyTorch takes each of these for a whole number, and the reverse. The lowerings do not.
_ENUMERATIONS = {
    "ScalarType": "as_scalar_type",
    "Layout": "as_layout",
    "MemoryFormat": "as_memory_format",
    "Device": "as_device",
}
_RESULTS = {"Tensor": "as_tensor", "List[Tensor]": "as_tensors", "int": "as_sym_int"}
# torch.export's own numbering.
_POSITIONAL, _KEYWORD = 1, 2

_STORED = ("parameter", "buffer", "tensor_constant")


def target(node: Any) -> str:
    """The node's key in our table."""
    name = str(node["target"])
    if name.startswith("_operator."):
        return name[1:]
    return name.removeprefix("torch.ops.aten.")


def resolve(node: Any) -> Callable[..., Any]:
    """PyTorch's own function for the node. Only a target in our table is ever resolved."""
    require_lowerings([target(node)])
    name, _, overload = target(node).partition(".")
    found: Callable[..., Any] | None = None
    if node["target"] == f"_operator.{overload}":
        found = getattr(operator, overload)
    elif node["target"] == f"torch.ops.aten.{name}.{overload}":
        found = getattr(getattr(torch.ops.aten, name, None), overload, None)
    if found is None:
        raise unsupported(f"PyTorch has no operator {printable(node['target'])}.")
    return found


def decode_call(node: Any) -> Call:
    with refusing(target(node)):
        arguments = {each["name"]: decode(each["arg"]) for each in node["inputs"]}
        schema = getattr(resolve(node), "_schema", None)
        if fault := _argument_fault(node, schema) or _output_fault(node, schema):
            raise unsupported(f"A call of {target(node)} {fault}.")
        if schema is not None:
            order = [each.name for each in schema.arguments]
            arguments = {name: arguments[name] for name in order if name in arguments}
        outputs = [decode(each) for each in node["outputs"]]
        if len(outputs) == 1 and isinstance(outputs[0], list):
            outputs = outputs[0]
        return Call(target(node), arguments, tuple(each and each.name for each in outputs))


def references(call: Call) -> list[str]:
    """The values that a call takes, in the order of its operator's arguments."""
    lists = [each if isinstance(each, list) else [each] for each in call.arguments.values()]
    return [item.name for items in lists for item in items if isinstance(item, Ref)]


def changed_in_place(call: Call) -> str | None:
    """The value that a call such as `add_.Tensor` overwrites, which is its first."""
    return references(call)[0] if call.is_in_place else None


def decode(argument: Any) -> Any:
    """An argument is an object with one key, which names its type."""
    ((kind, content),) = argument.items()
    if kind in _LISTS:
        return [decode({_LISTS[kind]: item}) for item in _exactly(list, content)]
    match kind:
        case "as_none" | "as_memory_format":
            return None
        case "as_layout" if content == STRIDED:
            return None
        case "as_device":
            require_real_device(content)
            return None
        case "as_tensor":
            return Ref(_exactly(str, content["name"]))
        case "as_name":
            return Ref(_exactly(str, content))
        case "as_int":
            return _exactly(int, content)
        case "as_float":
            return float(content)
        case "as_bool":
            return _exactly(bool, content)
        case "as_string":
            return _exactly(str, content)
        case "as_scalar_type" if content in DTYPES:
            return DTYPES[content]
        case "as_sym_int" | "as_optional_tensor":
            return decode(content)
        case "as_sym_ints" | "as_optional_tensors":
            return [decode(item) for item in _exactly(list, content)]
    raise UnsupportedVariantError(f"an argument {kind}")


def _exactly(kind: type[_T], content: Any) -> _T:
    """PyTorch passes a value on as it is, whatever type the file declares for it."""
    if type(content) is not kind:
        raise unsupported(
            f"The program gives {printable(content)} where it declares {kind.__name__}."
        )
    return content


def _argument_fault(node: Any, schema: Any) -> str | None:
    """We bind arguments by name. Why PyTorch would bind them otherwise, if it would."""
    names = [each["name"] for each in node["inputs"]]
    if schema is None:
        # Python's operators take their arguments in the file's order.
        return None if names == ["a", "b"] else "does not list its arguments as a, b"
    given = dict(zip(names, node["inputs"], strict=True))
    if len(given) != len(names):
        return "gives one argument twice"
    if unknown := given.keys() - {each.name for each in schema.arguments}:
        return f"has the unknown argument {printable(min(unknown))}"
    positional = 0
    for place, expected in enumerate(schema.arguments):
        required = not expected.has_default_value()
        if expected.name not in given:
            if required:
                return f"lacks the argument {expected.name}"
            continue
        kind, (form,) = given[expected.name].get("kind"), given[expected.name]["arg"]
        if kind == _POSITIONAL or (kind != _KEYWORD and required and not expected.kwarg_only):
            # PyTorch closes any gap, which moves this argument to an earlier one's place.
            if place != positional or expected.kwarg_only:
                return f"gives {expected.name} in the place of another argument"
            positional += 1
        wanted = _ENUMERATIONS.get(str(expected.real_type).removeprefix("Optional[").rstrip("]"))
        if form not in (wanted, "as_none") and (wanted or form in _ENUMERATIONS.values()):
            return f"gives {expected.name} a value of the wrong type"
    return None


def _output_fault(node: Any, schema: Any) -> str | None:
    """PyTorch unpacks a result as the file lists it: a tensor listed as several gives its rows."""
    forms = [form for each in node["outputs"] for form in each]
    results = ["int"] if schema is None else [str(each.type) for each in schema.returns]
    wanted = [_RESULTS[result] for result in results]
    if len(forms) > 1:
        forms = ["as_tensor" if form == "as_none" else form for form in forms]
    if forms != wanted and (wanted or forms != ["as_none"]):
        return "does not list the outputs that its operator has"
    if forms in (["as_tensor"], ["as_sym_int"]):
        # Under another name, PyTorch could give this one to a later node as well.
        name = decode(node["outputs"][0]).name
        if (node.get("name") or name) != name:
            return "has another name than its output"
    return None


def stored_names(signature: Any) -> dict[str, str]:
    """For each input of the graph that is a stored tensor, that tensor's name in the archive."""
    return {
        content["arg"]["name"]: content[f"{kind}_name"]
        for spec in signature["input_specs"]
        for kind, content in spec.items()
        if kind in _STORED
    }


def require_matching_signature(module: Any, calls: Sequence[Call]) -> None:
    graph, signature = module["graph"], module["signature"]
    inputs = [_input(spec) for spec in signature["input_specs"]]
    if graph["inputs"] != [argument for _, argument in inputs]:
        raise unsupported("The graph's inputs are not those of its signature, in order.")
    outputs = [spec["user_output"]["arg"] for spec in signature["output_specs"]]
    if graph["outputs"] != outputs or graph.get("is_single_tensor_return"):
        raise unsupported("The graph's output is not that of its signature.")
    for value in map(decode, graph["inputs"]):
        if isinstance(value, str):
            require_quotable(value)
    for entry in module["module_call_graph"]:
        if inner := entry.get("signature"):
            # PyTorch would load a further graph from these. Decoding refuses one.
            for argument in (*inner["inputs"], *inner["outputs"]):
                decode(argument)
    names = [name for name, _ in inputs]
    names += [name for call in calls for name in call.outputs if name is not None]
    for name, count in Counter(names).items():
        require_identifier(name)
        if count > 1:
            raise unsupported(f"The program has two values named {printable(name)}.")


def require_matching_tensors(
    signature: Any, calls: Sequence[Call], entries: Mapping[str, StoredTensor]
) -> None:
    """Each stored input is where PyTorch looks for it, and is the same at every call."""
    for spec in signature["input_specs"]:
        ((kind, content),) = spec.items()
        if kind not in _STORED:
            continue
        name = content[f"{kind}_name"]
        in_state_dict = kind == "parameter" or (kind == "buffer" and content["persistent"])
        folder = "data/weights/" if in_state_dict else "data/constants/"
        if name not in entries or not entries[name].member.startswith(folder):
            raise unsupported(f"The tensor {printable(name)} is missing from {folder}.")
    # The lowerings let a count of batches grow, and refuse any other change of a stored tensor.
    stored = {value: entries[name] for value, name in stored_names(signature).items()}
    counts = {value: e.member for value, e in stored.items() if not e.dtype.is_floating_point}
    read: set[str | None] = set()
    for call in calls:
        used = references(call)
        read.update(counts.get(value) for value in (used[1:] if changed_in_place(call) else used))
    for value in map(changed_in_place, calls):
        if value in counts and counts[value] in read:
            raise unsupported(f"The program reads {printable(value)}, which it changes in place.")


def _input(spec: Any) -> tuple[str, Any]:
    """An input's name, and how the graph must list it."""
    ((kind, content),) = spec.items()
    if kind in _STORED:
        return content["arg"]["name"], {"as_tensor": content["arg"]}
    if kind == "user_input":
        return content["arg"]["as_tensor"]["name"], content["arg"]
    if kind == "constant_input":
        return content["name"], content["value"]
    raise unsupported(f"The program takes a {printable(kind)}.")
