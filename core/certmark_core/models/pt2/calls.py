"""Decode the JSON of an exported program's nodes."""

import operator
from typing import Any

from certmark_core.graph.refusals import UnsupportedVariantError, refusing
from certmark_core.models.aten.program import Call, Ref
from certmark_core.models.pt2.archive import DTYPES

_LISTS = {
    "as_tensors": "as_tensor",
    "as_ints": "as_int",
    "as_floats": "as_float",
    "as_bools": "as_bool",
}


def target(node: Any) -> str:
    """The node's key in our table. It is only ever looked up, never resolved to an object."""
    name = str(node["target"])
    if name.startswith("_operator."):
        return name[1:]
    return name.removeprefix("torch.ops.aten.")


def decode_call(node: Any) -> Call:
    with refusing(target(node)):
        arguments = {each["name"]: decode(each["arg"]) for each in node["inputs"]}
        outputs = [decode(each) for each in node["outputs"]]
        if len(outputs) == 1 and isinstance(outputs[0], list):
            outputs = outputs[0]
        return Call(target(node), arguments, tuple(each and each.name for each in outputs))


def decode(argument: Any) -> Any:
    """An argument is an object with one key, which names its type."""
    ((kind, content),) = argument.items()
    if kind in _LISTS:
        return [decode({_LISTS[kind]: item}) for item in content]
    match kind:
        case "as_none" | "as_device" | "as_layout" | "as_memory_format":
            return None
        case "as_tensor":
            return Ref(str(content["name"]))
        case "as_name":
            return Ref(str(content))
        case "as_int":
            return operator.index(content)
        case "as_float":
            return float(content)
        case "as_bool":
            return bool(content)
        case "as_string":
            return str(content)
        case "as_scalar_type" if content in DTYPES:
            return DTYPES[content]
        case "as_sym_int" | "as_optional_tensor":
            return decode(content)
        case "as_sym_ints" | "as_optional_tensors":
            return [decode(item) for item in content]
    raise UnsupportedVariantError(f"an argument {kind}")
