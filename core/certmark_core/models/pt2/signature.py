"""Check that a program's signature, from which we take its inputs and output, fits its graph.

We bind values by the names in the signature. PyTorch builds the program from the graph's own
lists, so the two must agree.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from certmark_core.graph.refusals import printable
from certmark_core.models.aten.program import Call
from certmark_core.models.pt2.archive import Entry, unsupported
from certmark_core.models.pt2.calls import changed_in_place, decode, references
from certmark_core.models.pt2.generated_code import require_identifier, require_quotable

_STORED = ("parameter", "buffer", "tensor_constant")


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
    signature: Any, calls: Sequence[Call], entries: Mapping[str, Entry]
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
