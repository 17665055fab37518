"""The bodies of MLflow's `/invocations` and of the Open Inference Protocol, in their JSON forms.

A reply may repeat a request's credentials. So only its numbers are kept, and no message quotes it.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from certmark_core.data.tokens import is_text
from certmark_core.schemas.base import Name
from certmark_core.schemas.endpoints import Output
from certmark_core.schemas.errors import InputError

_TYPES = ("FP16", "FP32", "FP64", "BYTES")
_MOST_CLASS_DIGITS = 9


class ServedInput(BaseModel):
    """The input of a model, as its Open Inference server describes it. An open size is −1."""

    name: Name = "input-0"
    datatype: str = "FP32"
    shape: tuple[int, ...] = Field((), max_length=6)

    @property
    def row_shape(self) -> tuple[int, ...] | None:
        """The shape of one input, if the server fixes it."""
        return self.shape[1:] if self.shape[1:] and min(self.shape[1:]) > 0 else None


class _Metadata(BaseModel):
    inputs: list[ServedInput] | None = None


class _Tensor(BaseModel):
    shape: list[int]
    data: list[Any]


class _Inference(BaseModel):
    outputs: list[_Tensor]


class _Invocation(BaseModel):
    predictions: list[Any] | dict[str, Any]


def nonsense(how: str) -> InputError:
    return InputError(
        "endpoint_nonsense",
        f"The endpoint's reply cannot be used: {how}. Nothing was counted.",
        "Check that the URL serves this classifier. For a server of another kind, collect its "
        "answers yourself and give them to `verify-ownership` as `predictions`.",
    )


def served_input(metadata: bytes) -> ServedInput:
    """Some servers list no input, and take any name."""
    try:
        inputs = _Metadata.model_validate_json(metadata).inputs or [ServedInput()]
    except ValidationError:
        raise nonsense("it does not describe a model's inputs") from None
    if len(inputs) > 1 or inputs[0].datatype not in _TYPES:
        raise nonsense("the model does not take one input, of real numbers or of text")
    return inputs[0]


def request_body(x: NDArray[Any], described: ServedInput | None) -> bytes:
    """For a batch of numbers or texts. With no `described` input, it is MLflow's."""
    values = np.char.decode(x, "utf-8") if is_text(x) else x
    if described is None:
        return json.dumps({"inputs": values.tolist()}).encode()
    datatype, shape = described.datatype, x.shape
    if is_text(x):
        datatype, shape = "BYTES", (len(x), *[1] * (len(described.shape) - 1))
    tensor = {"name": described.name, "datatype": datatype, "shape": shape}
    return json.dumps({"inputs": [tensor | {"data": values.ravel().tolist()}]}).encode()


def outputs_in(
    reply: bytes,
    rows: int,
    class_names: Sequence[str],
    *,
    is_mlflow: bool,
    has_many_classes: bool = False,
) -> tuple[Output, ...]:
    """One for each of `rows` inputs. Of several outputs, the first with scores is taken.

    With over two classes one number cannot be a score, so `3.0` is then the class 3.
    """
    try:
        columns = _invoked(reply, class_names) if is_mlflow else _inferred(reply)
    except ValueError:
        raise nonsense(f"it is not {'MLflow' if is_mlflow else 'the protocol'}'s JSON") from None
    if not (fitting := [column for column in columns if len(column) == rows]):
        raise nonsense(f"it does not hold one answer for each of the {rows} input(s)")
    scored = (each for each in fitting if isinstance(each[0], list) and len(each[0]) > 1)
    return tuple(
        _output(value, class_names, has_many_classes) for value in next(scored, fitting[0])
    )


def _invoked(reply: bytes, class_names: Sequence[str]) -> list[list[Any]]:
    found = _Invocation.model_validate_json(reply).predictions
    if isinstance(found, dict):
        return [each for each in found.values() if isinstance(each, list)]
    if not (found and all(isinstance(row, dict) for row in found)):
        return [found]
    return [[_of_frame(row, class_names) for row in found]]


def _of_frame(row: dict[str, Any], class_names: Sequence[str]) -> Any:
    """A pipeline's `label` beside its `score`, a single column, or one named for each class."""
    if "label" in row:
        return row["label"]
    if len(row) < 2:
        return list(row.values())
    try:
        by_class = {_class_of(name, class_names): value for name, value in row.items()}
        return [by_class[number] for number in range(len(row))]
    except (InputError, KeyError):
        raise nonsense("its columns are not `label`, or one named for each class") from None


def _inferred(reply: bytes) -> list[list[Any]]:
    return [
        np.array(each.data, object).reshape(each.shape[0], -1).tolist()
        for each in _Inference.model_validate_json(reply).outputs
        if each.shape
    ]


def _output(value: object, class_names: Sequence[str], has_many_classes: bool) -> Output:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if has_many_classes and isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, list) and value and all(map(_is_number, value)):
        return tuple(map(float, value))
    if isinstance(value, float) and _is_number(value):
        return value
    if isinstance(value, str | int):
        return _class_of(str(value), class_names)
    raise nonsense("an answer is neither a class nor finite scores")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e100


def _class_of(label: str, class_names: Sequence[str]) -> int:
    """A name comes before a number, since a model whose classes are 1, 2 and 3 answers so."""
    for spelt in (str, str.casefold):
        if spelt(label) in (names := list(map(spelt, class_names))):
            return names.index(spelt(label))
    number = {"False": "0", "True": "1"}.get(label, label.removeprefix("LABEL_"))
    if number.isascii() and number.isdigit() and len(number) <= _MOST_CLASS_DIGITS:
        return int(number)
    raise nonsense("an answer is neither a class's number nor one of the classes' names")
