"""Where what was certified may not be what the model's file computes in its own runtime."""

from collections.abc import Mapping
from typing import Any

from certmark_core.schemas.base import Notice
from certmark_core.schemas.models import NO_GRAPH
from certmark_core.schemas.statement import ARCHITECTURE, Basis

_OF_REPAIRS = {
    "evaluation_mode": "the file is in training mode, and was run in evaluation mode",
    "precision_changed": "the file holds half- or double-precision numbers, and was run in float32",
    "weights_replaced": "its weights come from a second file, and are not those in its .pt2",
    "resized_first": "its image processor resizes or crops a picture before the network gets it",
    "normalisation_replaced": "the `mean` or `std` option is not that of its image processor",
    "nearly_gelu": "it rounds a constant of a GELU, which ONNX Runtime may take for the exact one",
    "unused_nodes": "it has nodes that its scores do not need, and that could fail or change them",
    "odd_convolution": "it has a convolution of a shape that PyTorch can get wrong on a CPU",
    "no_runtime": "its own runtime could not run the file on random inputs, to confirm our reading",
    "output_stated": "only the `output` option says whether its output is a logit or a probability",
}


def departures_of(read_as: Mapping[str, Any]) -> tuple[Notice, ...]:
    """Those that follow from how a model was read. Each message is a clause."""
    found = []
    if (name := read_as.get("architecture")) not in (None, NO_GRAPH):
        activation = f" with {read_as['activation']}" if read_as.get("activation") else ""
        message = f"the file holds only weights, which were put in certmark's `{name}`{activation}"
        found.append(Notice(code=ARCHITECTURE, message=message))
    repaired = {repair["code"] for repair in read_as.get("repairs", ())}
    return (*found, *(Notice(code=c, message=m) for c, m in _OF_REPAIRS.items() if c in repaired))


def basis_of(read_as: Mapping[str, Any]) -> Basis:
    """Of a signed statement. One that does not say what it was compared with had no comparison."""
    departures = read_as.get("departures", departures_of(read_as))
    return Basis(compared_with=read_as.get("compared_with", ()), departures=departures)


def which_model(basis: Basis | None) -> str:
    """What a claim calls a model to which no noise was added."""
    return "the model as " + ("certmark read it" if basis and basis.departures else "deployed")


def caveat(basis: Basis | None) -> str:
    """A sentence to put after the claim, with its leading space, or nothing."""
    if basis is None or not basis.departures:
        return ""
    return f" What ships may differ: {'; '.join(each.message for each in basis.departures)}."
