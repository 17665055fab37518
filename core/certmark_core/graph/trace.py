"""A model under translation: our operators, at the fixed batch size of its file.

Shapes come from each operator's record or from meta tensors, so nothing large is ever allocated.
"""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from certmark_core.data.messages import printable
from certmark_core.graph import refusals
from certmark_core.graph.graph import INPUT, Node
from certmark_core.graph.operators import (
    OPERATORS,
    RULES,
    Attrs,
    Operator,
    Shape,
    mixed_axes,
    operations,
)
from certmark_core.graph.refusals import UnsupportedVariantError, require_within
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError

_REAL_SETTINGS = ("min", "max", "value")


@dataclass(frozen=True)
class Value:
    """Real numbers known only when the graph runs. `varies` if they depend on the input."""

    name: str
    shape: tuple[int, ...]
    varies: bool

    @property
    def ndim(self) -> int:
        return len(self.shape)


# A Tensor is a constant, known while translating. Weights are always Values, so never folded.
Operand = Value | Tensor


@dataclass
class Step:
    """One operator of the file, as far as the size of its batch could matter to it.

    `fixed` holds the constants that it computes with, and `lengths` the sizes of the axes that it
    acts across. Neither may change with the batch's size.
    """

    subject: str
    fixed: list[Any] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)

    def record(self, operands: Sequence[Any], results: Sequence[Any]) -> None:
        self.fixed = [operand for operand in operands if not isinstance(operand, Value)]
        self.results = list(results)


class Trace:
    """Collects nodes. `shape` is the whole input's, for `batch` examples along axis 0.

    `folds_all` works out every operator on constants, as may be done where PyTorch is the runtime.
    """

    def __init__(self, shape: Sequence[int], batch: int, *, folds_all: bool = False) -> None:
        self.batch, self._folds_all = batch, folds_all
        self.nodes: dict[str, Node] = {}
        self.values: dict[str, Value] = {}
        self.weights: dict[str, Tensor] = {}
        self.buffers: dict[str, Tensor] = {}
        self.constants: dict[str, Tensor] = {}
        # Weights that the file holds once for each example of its batch, and along which axis.
        self.repeated: dict[str, int] = {}
        self.steps = [Step("The model")]
        # What the operators have to say about the file's own runtime.
        self.notices: set[Notice] = set()
        # In a text model: the largest size of each value that is known to hold whole numbers.
        self.wholes: dict[str, float] = {}
        self._folded = 0
        # What each folded reciprocal is the reciprocal of, by its own first number.
        self._divisors: defaultdict[float, list[Tensor]] = defaultdict(list)
        self._shapes: dict[str, tuple[int, ...]] = {}
        self.input = self.declare(INPUT, shape, varies=True)

    def weight(self, name: str, tensor: Tensor) -> Value:
        self.weights[name] = _stored(name, tensor)
        return self.declare(name, tensor.shape, varies=False)

    def buffer(self, name: str, tensor: Tensor) -> Operand:
        """Whole numbers, such as indices and counters, are kept but read as constants."""
        self.buffers[name] = _stored(name, tensor)
        if not tensor.is_floating_point():
            return tensor
        return self.declare(name, tensor.shape, varies=False)

    def begin(self, subject: str) -> Step:
        """Start on the file's next operator."""
        self.steps.append(Step(subject))
        return self.steps[-1]

    def add(self, op: str, *operands: Operand | None, **attrs: Any) -> Operand:
        """The operator's result: a node, or a constant if every runtime computes the same one."""
        attrs = json.loads(json.dumps(attrs, allow_nan=False))
        shape = self._shape(op, operands, attrs)
        if OPERATORS[op].across and (first := operands[0]) is not None:
            across = mixed_axes(op, attrs, 0, first.ndim)
            self.steps[-1].lengths += [first.shape[axis] for axis in sorted(across)]
        if not any(isinstance(operand, Value) for operand in operands):
            self.reserve(shape)
            shapes = [tuple(each.shape) for each in operands if each is not None]
            self.reserve([operations(op, attrs, shapes, shape) - math.prod(shape)])
            result = RULES[op](*operands, **attrs)
            if self._folds_all:
                return result
            if _is_reproducible(op, operands, attrs, result) and not self._regroups(op, operands):
                if not OPERATORS[op].moves:
                    require_finite(result)
                if op == "div" and _is_one(operands[0]) and result.numel():
                    self._divisors[float(result.flatten()[0])].append(torch.as_tensor(operands[1]))
                return result
            if result.dtype != torch.float32:
                raise UnsupportedVariantError("constants whose result hangs on their rounding")
        require_within(len(self.nodes) + 1, refusals.MAX_NODES, "or more operators")
        inputs = [
            None if each is None else self.value(each, index=OPERATORS[op].role(at) == "index")
            for at, each in enumerate(operands)
        ]
        attrs = {key: _in_float32(key, setting) for key, setting in attrs.items()}
        name = f"%{len(self.nodes)}"
        self.nodes[name] = Node(
            name, op, tuple(each.name if each else None for each in inputs), attrs
        )
        return self.declare(name, shape, varies=any(each and each.varies for each in inputs))

    def _regroups(self, op: str, operands: Sequence[Any]) -> bool:
        """Whether this is a · (1 / b), and not the a / b that an optimiser may make of it."""
        if op != "mul" or not all(each.numel() for each in operands):
            return False
        for a, inverse in (operands, operands[::-1]):
            for b in self._divisors.get(float(inverse.flatten()[0]), ()):
                is_whole_of_it = b.numel() == inverse.numel()
                if not is_whole_of_it or (a / b.reshape(inverse.shape) != a * inverse).any():
                    return True
        return False

    def value(self, operand: Operand, *, index: bool = False) -> Value:
        """The operand under a name that a node can read."""
        if isinstance(operand, Value):
            return operand
        self.reserve(operand.shape)
        name = f"%constant{len(self.constants)}"
        constant = operand.to(torch.int64 if index else torch.float32, copy=True).contiguous()
        require_finite(constant)
        self.constants[name] = constant
        return self.declare(name, constant.shape, varies=False)

    def reserve(self, shape: Sequence[int]) -> None:
        """Count a constant against the limit, before it is computed."""
        require_within(len(shape), refusals.MAX_RANK, "axes in one value")
        self._folded += math.prod(abs(size) for size in shape)
        require_within(self._folded, refusals.MAX_FOLDED_ELEMENTS, "or more constant elements")

    def producer(self, operand: Operand, op: str) -> Node | None:
        """The node that yields `operand`, if its operator is `op`."""
        node = self.nodes.get(operand.name) if isinstance(operand, Value) else None
        return node if node and node.op == op else None

    def needed_for(self, output: Value, given: Collection[str] = ()) -> list[Node]:
        """The nodes that `output` depends on, in order, back to any values that are `given`."""
        return self._behind([output], given)

    def _behind(self, outputs: Sequence[Value], given: Collection[str] = ()) -> list[Node]:
        needed: set[str | None] = {output.name for output in outputs}
        found = []
        for node in reversed(self.nodes.values()):
            if node.name in needed and node.name not in given:
                needed.update(node.inputs)
                found.append(node)
        return found[::-1]

    def worked_out(self, values: Sequence[Value]) -> dict[str, Tensor]:
        """By name, the numbers of values that do not vary, at the stored weights."""
        numbers: dict[Any, Any] = {None: None, **self.weights, **self.buffers, **self.constants}
        for node in self._behind(values):
            numbers[node.name] = RULES[node.op](*map(numbers.get, node.inputs), **node.attrs)
        return {value.name: numbers[value.name] for value in values}

    def declare(self, name: str, shape: Sequence[int], *, varies: bool) -> Value:
        """A value that the caller gives its numbers, or that a node is about to."""
        if name in self.values:
            raise ValueError(f"{name} is defined twice")
        if min(shape, default=1) < 1:
            raise UnsupportedVariantError("an empty tensor")
        require_within(len(shape), refusals.MAX_RANK, "axes in one value")
        if varies or name in self.nodes:
            each = math.prod(shape) // (self.batch if varies else 1)
            require_within(each, refusals.MAX_VALUE_ELEMENTS, "elements in one value")
        self.values[name] = Value(name, tuple(shape), varies)
        return self.values[name]

    def _shape(self, op: str, operands: Sequence[Operand | None], attrs: dict[str, Any]) -> Shape:
        shapes = [None if operand is None else tuple(operand.shape) for operand in operands]
        if (plain := _plain_shape(OPERATORS[op], shapes, attrs)) is not None:
            return plain
        key = repr((op, shapes, attrs))
        if key not in self._shapes:
            blanks = [None if each is None else torch.empty(each, device="meta") for each in shapes]
            for at, blank in enumerate(blanks):
                if blank is not None and OPERATORS[op].role(at) == "index":
                    blanks[at] = blank.long()
            self._shapes[key] = tuple(RULES[op](*blanks, **attrs).shape)
        return self._shapes[key]


def fits_float32(number: float) -> bool:
    """Whether it is 0 or in float32's normal range, where rounding changes it only a little."""
    limits = torch.finfo(torch.float32)
    return not number or limits.tiny <= abs(number) <= limits.max


def _in_float32(name: str, setting: Any) -> Any:
    """A number must mean the same as a setting and as an operand, also where we work in float64."""
    is_real = type(setting) is float or (type(setting) is int and name in _REAL_SETTINGS)
    if name == "exponent" and not (fits_float32(setting) and abs(setting) <= 2**24):
        raise UnsupportedVariantError("an exponent that float32 would make 0, or even")
    if not is_real or name == "exponent":  # Some of PyTorch's kernels keep every digit of that.
        return setting
    largest = torch.finfo(torch.float32).max
    if abs(setting) > largest and name not in ("min", "max"):
        raise UnsupportedVariantError(f"a setting, `{name}`, that is too large for float32")
    return type(setting)(np.float32(max(-largest, min(setting, largest))))


def _is_one(operand: Any) -> bool:
    return bool(operand.is_floating_point() and operand.numel() == 1 and operand == 1)


def is_level(tensor: Tensor, dim: int | None = None) -> bool:
    """Whether all slices along `dim` are the same, or without one all elements.

    The sign of a zero counts, since dividing by it shows that.
    """
    first = tensor.flatten()[:1] if dim is None else tensor.narrow(dim, 0, 1)
    return bool(((tensor == first) & (tensor.signbit() == first.signbit())).all())


def require_finite(constant: Tensor) -> None:
    """Runtimes differ on a zero's sign and on clipping infinity, and a later step can show it."""
    if not constant.isfinite().all():
        raise UnsupportedVariantError("a constant that is NaN or infinite")


def _is_reproducible(op: str, operands: Sequence[Any], attrs: Attrs, result: Tensor) -> bool:
    """Whether a result on constants is exact, or rounded once as IEEE 754 prescribes.

    Any other stays a node, so that bounds allow for its rounding as they do for a layer's.
    """
    if op == "sqrt" and result.dtype == torch.float32:  # Runtimes differ in its last digit.
        return bool((result.double() ** 2 == operands[0]).all())
    if OPERATORS[op].moves or OPERATORS[op].rounds_once:
        return True
    if op not in ("sum", "pow") or not all((each % 1 == 0).all() for each in (*operands, result)):
        return False
    sizes = RULES[op](*(each.double().abs() for each in operands), **attrs)
    return bool((sizes <= 2**24).all()) or (op == "sum" and not result.is_floating_point())


def varying(output: Operand) -> Value:
    if not (isinstance(output, Value) and output.varies):
        raise InputError(
            "not_a_classifier",
            "The model's output does not depend on its input.",
            "certmark reads only classifiers, which map an input to one score for each class.",
        )
    return output


def _plain_shape(
    operator: Operator, shapes: Sequence[Shape | None], attrs: dict[str, Any]
) -> Shape | None:
    """The record's own answer, unless anything about the operands or the result is unusual."""
    try:
        shape = operator.shape(attrs, *shapes)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None
    sizes = [size for each in (shape, *shapes) for size in each or ()]
    is_usual = all(type(size) is int and size > 0 for size in sizes)
    return shape if is_usual and math.prod(shape or ()) < 2**40 else None


def _stored(name: str, tensor: Tensor) -> Tensor:
    reserved = name.startswith("%") or name == "__metadata__"
    if reserved or not name.isprintable() or not 0 < len(name) <= refusals.MAX_NAME_LENGTH:
        raise InputError(
            "bad_tensor_name",
            f"The tensor name '{printable(name)}' is empty, too long, unprintable or reserved.",
            "Rename the tensor; names may not start with %.",
        )
    if tensor.is_floating_point():
        tensor = tensor.float()
        if tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
            raise InputError(
                "non_finite_weights",
                f"The tensor {name} holds NaN or infinity.",
                "Use a checkpoint from before the training diverged. In an attention mask, put "
                "-10000 in place of minus infinity.",
            )
    return tensor.contiguous()
