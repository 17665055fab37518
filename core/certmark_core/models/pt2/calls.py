"""Decode the JSON of an exported program's nodes, where PyTorch would decode it the same way."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from certmark_core.graph.refusals import UnsupportedVariantError, printable, refusing
from certmark_core.models.aten.program import Call, Ref, require_lowerings
from certmark_core.models.pt2.archive import DTYPES, STRIDED, require_real_device, unsupported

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
    return references(call)[0] if "_." in call.target else None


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
