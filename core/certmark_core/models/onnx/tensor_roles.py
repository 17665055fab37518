"""Tell weights from buffers and constants, which ONNX stores all alike.

A real tensor is a weight unless its use gives a reason against it.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import Enum, auto

import onnx
from torch import Tensor

from certmark_core.data.messages import listing, printable
from certmark_core.graph.refusals import MAX_RANK, WITH_THE_FILE_ALONE
from certmark_core.models.onnx.protobuf import REALS
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError


class Role(Enum):
    """What a stored tensor is for. Of several roles, a tensor takes the first in this order."""

    WEIGHT = auto()
    STATISTIC = auto()
    PREPROCESSING = auto()
    DECLARED_BUFFER = auto()
    SCALAR = auto()
    SETTING = auto()


BUFFERS = {Role.STATISTIC, Role.PREPROCESSING, Role.DECLARED_BUFFER}

_RELABELS = {"Identity", "Cast", "CastLike", "Reshape", "Transpose", "Squeeze", "Unsqueeze"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}
_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu"} | {
    f"{kind}Normalization" for kind in ("Batch", "Layer", "Group", "Instance")
}
_SETTINGS = {"Clip", "Pad", "Pow", "Dropout", "CastLike", "Resize", "Upsample"}
_COMPARISONS = {"Equal", "Less", "Greater"}
_MAX_CHANNELS = 4
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
# What PyTorch's two exporters and tf2onnx call the result of folding.
_FOLDED_NAME = re.compile(r"weight_bias$|^onnx::Conv_\d+$|_fused_bn")


def assign_roles(
    graph: onnx.GraphProto,
    nodes: Sequence[onnx.NodeProto],
    tensors: Mapping[str, Tensor],
    input_name: str,
    input_size: int,
    *,
    has_scalers: bool = False,
) -> dict[str, Role]:
    """A role for each tensor. One with several uses is a weight if any of them makes it one.

    With `has_scalers`, the input may be scaled and shifted by a fixed number for each feature.
    """
    kinds = {
        value.name: entry.value
        for value in (*graph.value_info, *graph.input)
        for entry in value.metadata_props
        if entry.key == _KIND
    }
    parameters = {name for name, kind in kinds.items() if kind == "PARAMETER"}
    # The stored tensor that each name is a mere cast or view of.
    origins = {name: name for name in tensors}
    # The input, and what fixed shifts and scales have made of it.
    raw = {input_name}
    products: set[str] = set()
    uses: defaultdict[str, set[Role]] = defaultdict(set)
    compared = _compared(nodes)
    for node in nodes:
        first = node.input[0] if node.input else ""
        for at, name in enumerate(node.input):
            if name not in origins:
                continue
            tensor = tensors[origins[name]]
            if not tensor.is_floating_point():
                _refuse_quantised(node, origins[name], tensor)
            if at == 0 and node.op_type in _RELABELS:
                origins[node.output[0]] = origins[name]
                continue
            role = _role(node, at, tensor, kinds.get(origins[name]), raw, products)
            if has_scalers and tensor.numel() > 1 and _on_input(node, raw):
                role = Role.PREPROCESSING
            # Prototypes are subtracted from the input too, but there is one for each class.
            if role is Role.PREPROCESSING and tensor.numel() > input_size:
                role = Role.WEIGHT
            is_mask = not compared.isdisjoint(node.output) and origins[name] not in parameters
            uses[origins[name]].add(Role.SETTING if is_mask and role is Role.WEIGHT else role)
            if role is not Role.WEIGHT and _on_input(node, raw):
                raw.add(node.output[0])
        if node.op_type in _RELABELS and first in raw:
            raw.add(node.output[0])
        if node.op_type in ("MatMul", "Gemm", "Conv"):
            products.add(node.output[0])
    return {
        name: min(uses[name], key=lambda role: role.value, default=Role.SETTING)
        if tensor.is_floating_point()
        else Role.SETTING
        for name, tensor in tensors.items()
    }


def _compared(nodes: Sequence[onnx.NodeProto]) -> set[str]:
    """The values that `ScatterND` builds on the way to a comparison, as it builds a mask."""
    found: set[str] = set()
    for node in reversed(nodes):
        if node.op_type in _COMPARISONS or (node.op_type != "Shape" and found & {*node.output}):
            found.update(node.input)
    return found & {name for node in nodes if node.op_type == "ScatterND" for name in node.output}


def _role(
    node: onnx.NodeProto,
    at: int,
    tensor: Tensor,
    kind: str | None,
    raw: set[str],
    products: set[str],
) -> Role:
    if node.op_type == "BatchNormalization" and at >= 3:
        return Role.STATISTIC
    if node.op_type in ("Shape", "Range") or (node.op_type in _SETTINGS and at):
        return Role.WEIGHT if kind == "PARAMETER" else Role.SETTING
    if node.op_type in _LAYERS or kind == "PARAMETER":
        return Role.WEIGHT
    if tensor.numel() <= 1:
        is_bias = node.op_type == "Add" and tensor.ndim and products & {*node.input}
        return Role.WEIGHT if is_bias else Role.SCALAR
    if kind in ("BUFFER", "CONSTANT_TENSOR"):
        return Role.DECLARED_BUFFER
    if _on_input(node, raw) and (node.op_type in ("Sub", "Div") or tensor.numel() <= _MAX_CHANNELS):
        return Role.PREPROCESSING
    return Role.WEIGHT


def _on_input(node: onnx.NodeProto, raw: set[str]) -> bool:
    return node.op_type in _ARITHMETIC and not raw.isdisjoint(node.input)


def _refuse_quantised(node: onnx.NodeProto, name: str, tensor: Tensor) -> None:
    """Whole numbers are folded as constants, which would hide weights stored as such."""
    to_real = node.op_type == "CastLike" or any(
        node.op_type == "Cast" and each.name == "to" and each.i in REALS for each in node.attribute
    )
    if to_real and tensor.numel() > MAX_RANK:
        raise InputError(
            "unsupported_operator",
            f"{node.op_type} makes real numbers of {printable(name)}, as in a quantised model.",
            f"Use the model from before quantisation. {WITH_THE_FILE_ALONE}",
        )


def role_warnings(graph: onnx.GraphProto, roles: Mapping[str, Role]) -> list[Notice]:
    initializers = {proto.name for proto in graph.initializer}
    reasons = {
        Role.PREPROCESSING: "they shift or scale the raw input, so leave `mean` and `std` out",
        Role.DECLARED_BUFFER: "the exporter marked them as buffers",
        Role.SCALAR: "each is a single number outside any layer",
    }
    warnings = []
    for role, reason in reasons.items():
        named = [name for name, each in roles.items() if each is role]
        # A single number in a Constant node is a literal of the source code.
        if named := [name for name in named if role is not Role.SCALAR or name in initializers]:
            names = listing(sorted(named), 50)
            message = f"Held fixed and not counted as weights, as {reason}: {names}."
            warnings.append(Notice(code=f"fixed_{role.name.lower()}", message=message))
    signature = "".join(entry.value for entry in graph.metadata_props if entry.key == _SIGNATURE)
    lost_statistics = any(
        name not in initializers for name in re.findall(r"'([^']{0,500}running_mean)'", signature)
    ) and not any(role is Role.STATISTIC for role in roles.values())
    if lost_statistics or any(_FOLDED_NAME.search(name) for name in roles):
        message = (
            "The exporter folded BatchNorm into the layers before it, so these weights are not "
            "the trained ones and a radius does not carry over to the checkpoint. Export with "
            "`optimize=False` to keep BatchNorm."
        )
        warnings.append(Notice(code="batch_norm_folded", message=message))
    return warnings
