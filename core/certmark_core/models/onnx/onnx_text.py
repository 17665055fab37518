"""What an ONNX text model needs: its inputs by their roles, and operators on ids and masks."""

import operator
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import onnx
from onnx import TensorProto
from torch import Tensor

from certmark_core.data.messages import listing
from certmark_core.graph import whole_numbers
from certmark_core.graph.refusals import UnsupportedVariantError, refusing
from certmark_core.graph.trace import Operand
from certmark_core.models.onnx.onnx_shapes import Context, Translations, known, wholes
from certmark_core.schemas.errors import InputError

InputRole = Literal["ids", "mask", "types"]

# TensorFlow's exporter and PyTorch's older one put a prefix or a number on a name.
_SETTLED = re.compile(
    r"(serving_default_)?((?P<mask>attention_mask|input_mask)|(token|input)_type_ids|segment_ids)"
    r"([:.]\d+)?",
    re.IGNORECASE,
)


def text_inputs_of(inputs: Sequence[onnx.ValueInfoProto]) -> dict[InputRole, onnx.ValueInfoProto]:
    """Empty unless the model takes a row of whole numbers for each input."""
    rows = [each for each in inputs if len(each.type.tensor_type.shape.dim) == 2]
    whole = (TensorProto.INT32, TensorProto.INT64)
    if not any(each.type.tensor_type.elem_type in whole for each in rows):
        return {}
    roles = {_role(each.name): each for each in rows}
    is_clear = len(roles) == len(inputs) and "ids" in roles
    if not (is_clear and roles["ids"].type.tensor_type.elem_type in whole):
        raise InputError(
            "unsupported_input",
            f"The model's inputs are {listing(each.name for each in inputs)}.",
            "A text model may take `input_ids`, `attention_mask` and `token_type_ids`, each shaped "
            "(batch, tokens), with 1 in the mask for a token and 0 for padding. Any other model "
            "must take one input, of real numbers.",
        )
    wide = (*whole, TensorProto.BOOL, TensorProto.FLOAT)
    if narrow := [each.name for each in rows if each.type.tensor_type.elem_type not in wide]:
        raise InputError(
            "unsupported_input",
            f"Arithmetic could wrap round or be rounded in the type of {listing(narrow)}.",
            "Export the model with int64 inputs.",
        )
    return roles


def _role(name: str) -> InputRole:
    """Only names whose meaning is settled count. Other masks often have 1 for padding."""
    if settled := _SETTLED.fullmatch(name):
        return "mask" if settled["mask"] else "types"
    return "ids"


def require_guards_of_softmax(nodes: Sequence[onnx.NodeProto]) -> None:
    """Runtimes differ on how far a NaN spreads, so no file may ask for more than attention does."""
    softmaxes = {node.output[0] for node in nodes if node.op_type == "Softmax"}
    tested = {node.output[0]: node.input[0] for node in nodes if node.op_type == "IsNaN"}
    readers = (node for node in nodes if not tested.keys().isdisjoint(node.input))
    guards = (n.op_type == "Where" and tested.get(n.input[0]) == n.input[2] for n in readers)
    if not (softmaxes.issuperset(tested.values()) and all(guards)):
        with refusing("IsNaN"):
            raise UnsupportedVariantError("any use but to replace the NaNs of a Softmax")


def fixed_sizes(ids: onnx.ValueInfoProto) -> tuple[int | None, int | None]:
    """The batch's size and the number of tokens, where the file fixes them."""
    batch, tokens = (max(dim.dim_value, 0) or None for dim in ids.type.tensor_type.shape.dim)
    return batch, tokens


def _compare(how: Callable[[Any, Any], Any], c: Context, left: Operand, right: Operand) -> Operand:
    return whole_numbers.compare(c.trace, how, left, right)


TABLE = Translations(
    Equal=partial(_compare, operator.eq),
    Less=partial(_compare, operator.lt),
    LessOrEqual=partial(_compare, operator.le),
    Greater=partial(_compare, operator.gt),
    GreaterOrEqual=partial(_compare, operator.ge),
    Not=lambda c, x: whole_numbers.negation(c.trace, x),
    And=lambda c, left, right: whole_numbers.both(c.trace, left, right),
    Or=lambda c, left, right: whole_numbers.either(c.trace, left, right),
    Where=lambda c, test, yes, no: whole_numbers.where(c.trace, test, yes, no),
    IsNaN=lambda c, x: whole_numbers.is_masked_throughout(c.trace, x),
    Gather=lambda c, x, indices, axis=0: whole_numbers.look_up(c.trace, x, axis, indices),
    GatherElements=lambda c, x, indices, axis=0: whole_numbers.elements(c.trace, x, axis, indices),
)


@TABLE.translates("CumSum")
def _cumsum(c: Context, x: Operand, axis: Operand, exclusive: int = 0, reverse: int = 0) -> Operand:
    if exclusive or reverse:
        raise UnsupportedVariantError("`exclusive` or `reverse`")
    (dim,) = wholes(axis)
    return whole_numbers.running_sum(c.trace, x, dim)


@TABLE.translates("GatherND")
def _gather_nd(c: Context, x: Operand, indices: Operand, batch_dims: int = 0) -> Operand:
    if batch_dims:
        raise UnsupportedVariantError("`batch_dims`")
    each: Sequence[Tensor] = known(indices, "an index").unbind(-1)
    return whole_numbers.at_indices(c.trace, x, each)
