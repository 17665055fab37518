"""Find the scores that decide an ONNX model's label output, as skl2onnx writes one.

Such a file has probabilities too, but nothing ties them to the label, and the label is the answer.
So the label is followed back to the values of which it takes the largest, and those are read.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from certmark_core.data.limits import CLASSES
from certmark_core.data.messages import listing
from certmark_core.graph.refusals import UnsupportedVariantError, require_within
from certmark_core.models.onnx.protobuf import stored_tensors
from certmark_core.models.onnx.translate import attributes_of, operator_of, producers_of
from certmark_core.schemas.base import Notice

LINEAR = "ai.onnx.ml.LinearClassifier"
LOOKUP = "ai.onnx.ml.ArrayFeatureExtractor"

_LABEL_TYPES = {TensorProto.INT32, TensorProto.INT64, TensorProto.FLOAT, TensorProto.DOUBLE}
_KEEP_ORDER = ("Identity", "Softmax", "LogSoftmax")
_SIGMOIDS = "certmark.sigmoids"

# A pattern is (operator, attributes, *operands), a stored number, or a name for one value.
Pattern = tuple[Any, ...]
_ONE_OF_TWO: Pattern = ("Sigmoid", {}, "z")
_BOTH_OF_TWO: Pattern = ("Concat", {"axis": 1}, ("Sub", {}, 1, _ONE_OF_TWO), _ONE_OF_TWO)
_EACH: Pattern = ("Reciprocal", {}, ("Add", {}, ("Exp", {}, ("Mul", {}, "z", -1)), 1))
_TOTAL: Pattern = ("ReduceSum", {}, _EACH, 1)
_IS_ZERO: Pattern = ("Cast", {"to": 1}, ("Not", {}, ("Cast", {"to": 9}, _TOTAL)))


def _shares(classes: int) -> Pattern:
    """Each class's sigmoid over their sum, which keeps any lead that the sigmoids have."""
    divisor: Pattern = ("Add", {}, _TOTAL, ("Mul", {}, _IS_ZERO, classes))
    return "Div", {}, ("Add", {}, _EACH, _IS_ZERO), divisor


@dataclass(frozen=True)
class Labels:
    """`names` are what the `output` gives for each class, or None if that is the class's number.

    `scored` is the file with the deciding scores as its only output, one row for each input. With
    `is_single` they are one sigmoid, which gives the second class above ½.
    """

    output: str
    names: tuple[str, ...] | None
    scored: onnx.ModelProto
    is_single: bool

    def require_fitting(self, shape: tuple[int, ...]) -> None:
        """`shape` is that of the scores."""
        fits = len(shape) == 2 and (shape[1] == 1) == self.is_single
        if not fits or (self.names and len(self.names) != max(shape[1], 2)):
            raise UnsupportedVariantError(
                "a label that is not the best of one score for each class"
            )

    def number_of(self, label: str | float) -> int:
        """The class for which the output gives `label`."""
        name = label if isinstance(label, str) else str(int(label))
        return self.names.index(name) if self.names else int(name)

    @property
    def class_names(self) -> tuple[str, ...] | None:
        is_numbering = all(name == str(at) for at, name in enumerate(self.names or ()))
        return None if is_numbering else self.names

    @property
    def notice(self) -> Notice:
        message = (
            f"Results are about the label output, {listing([self.output])}, which was read as the "
            "scores that decide it."
        )
        if self.class_names:
            message += f" Classes 0, 1, … are its labels {listing(self.class_names)}."
        return Notice(code="label_read", message=message)


def labels_of(model: onnx.ModelProto) -> Labels | None:
    """None unless exactly one output is a label. The first must be that, or its scores."""
    made, stored = producers_of(model), stored_tensors(model.graph)
    found = {
        output.name: choice
        for output in model.graph.output
        if (choice := _choice_behind(output.name, made, stored))
    }
    if len(found) != 1:
        return None
    if any(each.domain in ("", "ai.onnx", "ai.onnx.ml") for each in model.functions):
        raise UnsupportedVariantError("its own definition of a standard operator")
    ((output, (choice, names)),) = found.items()
    first = model.graph.output[0].name
    is_alike = _ranked(first, made) == _ranked(_scores_of(choice), made)
    # A `LinearClassifier` transforms its scores after it has chosen.
    if first != output and (operator_of(choice) == LINEAR or not is_alike):
        raise UnsupportedVariantError("a label that is not the best class of its first output")
    scored = onnx.ModelProto()
    scored.CopyFrom(model)
    is_single = False
    if operator_of(choice) == LINEAR:
        # The label is chosen before the transform, which therefore cannot make it tie.
        twin = scored.graph.node[list(model.graph.node).index(choice)]
        for attribute in twin.attribute:
            if attribute.name == "post_transform":
                attribute.s = b"NONE"
        scores = _scores_of(choice)
    else:
        scores, logits = _scores_of(choice), dict[str, str]()
        is_single = _matches(_BOTH_OF_TWO, scores, made, stored, logits)
        if is_single or _matches(_shares(len(names or ())), scores, made, stored, logits := {}):
            scores = _SIGMOIDS
            scored.graph.node.append(helper.make_node("Sigmoid", [logits["z"]], [scores]))
    del scored.graph.output[:]
    scored.graph.output.add().name = scores
    return Labels(output, names, scored, is_single)


def _scores_of(choice: onnx.NodeProto) -> str:
    name: str = choice.output[1] if operator_of(choice) == LINEAR else choice.input[0]
    return name


def _ranked(name: str, made: Mapping[str, onnx.NodeProto]) -> str:
    """The value behind any last steps that keep the classes in their order."""
    while (node := made.get(name)) and operator_of(node) in _KEEP_ORDER:
        if attributes_of(node).get("axis", 1) not in (1, -1):
            break
        name = node.input[0]
    return name


def _choice_behind(
    name: str, made: Mapping[str, onnx.NodeProto], stored: Mapping[str, TensorProto]
) -> tuple[onnx.NodeProto, tuple[str, ...] | None] | None:
    """The node that picks a class for the value `name`, and what each class then becomes."""
    table, types = None, set()
    while node := made.get(name):
        kind, is_first = operator_of(node), name == node.output[0]
        name = next(iter(node.input), "")
        attrs = attributes_of(node) if kind in ("Cast", "ArgMax", LINEAR) else {}
        if kind == "Cast":
            types.add(attrs["to"])
        elif kind == LOOKUP and table is None and _is_inline(stored.get(name), ranks=(1,)):
            table, name = numpy_helper.to_array(stored[name]), node.input[1]
            if operator_of(made.get(name, node)) != "ArgMax":
                return None
        elif kind == "ArgMax" and attrs.get("axis") in (1, -1):
            return node, _names(table, types)
        elif kind == LINEAR and is_first:
            given = attrs.get("classlabels_strings") or attrs["classlabels_ints"]
            return node, _names(
                np.array(given, object if isinstance(given[0], bytes) else None), types
            )
        elif kind not in ("Identity", "Reshape"):
            return None
    return None


def _names(table: Any, types: set[int]) -> tuple[str, ...] | None:
    """`types` are those that the labels are cast to, none of which may change one."""
    is_text = table is not None and table.dtype == object
    if types - ({TensorProto.STRING} if is_text else _LABEL_TYPES):
        raise UnsupportedVariantError("a label that is cast to a narrow type")
    if table is None:
        return None
    require_within(len(table), CLASSES.most, "classes")
    if is_text:
        names = tuple(each.decode() if isinstance(each, bytes) else each for each in table)
    else:
        casts = (table.astype(helper.tensor_dtype_to_np_dtype(each)) for each in types)
        if any(each.tolist() != table.tolist() for each in (*casts, table.astype(np.int64))):
            raise UnsupportedVariantError("labels that are fractions, or that a cast changes")
        names = tuple(str(int(each)) for each in table)
    if len(set(names)) < len(names):
        raise UnsupportedVariantError("one label for two classes")
    return names


def _is_inline(proto: TensorProto | None, ranks: tuple[int, ...]) -> bool:
    is_stored = proto is not None and proto.data_location != TensorProto.EXTERNAL
    return proto is not None and is_stored and len(proto.dims) in ranks


def _matches(
    pattern: Any,
    name: str,
    made: Mapping[str, onnx.NodeProto],
    stored: Mapping[str, TensorProto],
    bound: dict[str, str],
) -> bool:
    if isinstance(pattern, str):
        return bound.setdefault(pattern, name) == name
    if isinstance(pattern, int):
        is_number = _is_inline(stored.get(name), ranks=(0, 1))
        return is_number and numpy_helper.to_array(stored[name]).flatten().tolist() == [pattern]
    kind, attrs, *operands = pattern
    node = made.get(name)
    if node is None or (operator_of(node), len(node.input)) != (kind, len(operands)):
        return False
    return attributes_of(node) == attrs and all(
        _matches(each, source, made, stored, bound)
        for each, source in zip(operands, node.input, strict=True)
    )
