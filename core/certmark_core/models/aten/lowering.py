"""Run through a list of calls to ATen, PyTorch's operator library, adding each to a trace."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from certmark_core.graph import open_batch, shaping
from certmark_core.graph.refusals import UnsupportedVariantError, refusing, unsupported_operators
from certmark_core.graph.trace import Operand, Trace, Value, fits_float32
from certmark_core.models.aten import (
    aten_arithmetic,
    aten_assignments,
    aten_layers,
    aten_resampling,
    aten_shapes,
    aten_wholes,
)
from certmark_core.models.aten.aten_arithmetic import is_real

LOWERINGS = aten_arithmetic.TABLE | aten_layers.TABLE | aten_shapes.TABLE | aten_shapes.VIEWS
LOWERINGS = aten_assignments.TABLE | aten_resampling.TABLE | aten_wholes.TABLE | LOWERINGS
# Export leaves `.contiguous()` out wherever its example does not need it.
MAKE_DENSE = "(first call `.clone(memory_format=torch.contiguous_format)` on it)"

# The arguments in which an open batch's size may end up, and the operators that it may pass.
_SHAPES = ("size", "sizes", "shape", "repeats")
_EXPANDS = ("expand.default", "expand_as.default")
_PLACEMENT = ("device", "layout", "memory_format", "pin_memory")
# In place, these read an operand's element only to write the one at its own place.
_BY_ELEMENT = ("add", "sub", "mul", "div", "addcmul", "copy")
_ON_SIZES = {"operator.mul": open_batch.product, "operator.floordiv": open_batch.quotient}


@dataclass(frozen=True)
class Ref:
    """An argument that an input or an earlier call yields."""

    name: str


@dataclass(frozen=True)
class Call:
    """`target` is such as `add.Tensor`; `arguments` go by their names in its ATen schema."""

    target: str
    arguments: Mapping[str, Any]
    outputs: tuple[str | None, ...]

    @property
    def is_in_place(self) -> bool:
        return pure(self.target) != self.target


class Lowered(NamedTuple):
    """A call, and what its lowering was given."""

    call: Call
    given: Mapping[str, Any]


def require_lowerings(targets: Sequence[str]) -> None:
    if missing := {target for target in targets if pure(target) not in LOWERINGS}:
        has_block = any(name.endswith("wrap_with_set_grad_enabled") for name in missing)
        advice = "Export it with no `torch.no_grad()` inside `forward`, or as ONNX. " * has_block
        raise unsupported_operators(missing, advice)


def lower(
    trace: Trace,
    calls: Sequence[Call],
    inputs: Mapping[str, Operand],
    output: str,
    record: Callable[[Lowered], None] = lambda _: None,
    expanded: Collection[str] = (),
) -> Operand:
    """Add `calls` to the trace, and return the value named `output`.

    `expanded` are the inputs that PyTorch holds with repeated elements.
    """
    scope = _Scope(inputs, record)
    scope.expanded.update(expanded)
    for call in calls:
        with refusing(call.target):
            scope.run(trace, call)
    with refusing("The output"):
        result: Operand = scope.resolve(Ref(output))
    return result


def in_training_mode(call: Call) -> bool:
    """Whether the call asks for dropout or batch statistics, which the lowerings leave out."""
    given = call.arguments.get
    batch_statistics = given("training") and given("running_mean")
    return bool(batch_statistics or given("dropout_p") or (given("train") and given("p")))


def pure(target: str) -> str:
    """`add_.Tensor` computes what `add.Tensor` does."""
    return target if target.startswith("__") else target.replace("_.", ".", 1)


class _Scope:
    """Values by name, and which of them may share memory.

    Our operators change nothing in place. That matches PyTorch as long as no other view of the
    changed memory is read, then or afterwards, so such a read is refused. Only a change to a plain
    slice is carried over to the tensor that it was cut from.
    """

    def __init__(self, inputs: Mapping[str, Operand], record: Callable[[Lowered], None]) -> None:
        self.record = record
        self.values: dict[str, Any] = dict(inputs)
        self.sharing = {name: {name} for name in inputs}
        self.stored = {
            name for name, each in inputs.items() if not (isinstance(each, Value) and each.varies)
        }
        self.stale: set[str] = set()
        # Results with memory of their own, in which no two elements can be one.
        self.owners: set[str] = set()
        # Results of `expand`, and their views, in which several elements can be one.
        self.expanded: set[str] = set()
        # For each slice of an owner, or of such a slice: its source, its axis and its start.
        self.slices: dict[str, tuple[str, int, int]] = {}
        # For each slice, and each result in place: its uncut source, and its places on each axis.
        self.regions: dict[str, tuple[str, list[range]]] = {}

    def resolve(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return [self.resolve(item) for item in argument]
        if not isinstance(argument, Ref):
            return argument
        if argument.name in self.stale:
            raise UnsupportedVariantError(
                "a tensor that was changed in place through a view (use a slice like `h[:, 0:1]`)"
            )
        return self.values[argument.name]

    def run(self, trace: Trace, call: Call) -> None:
        plain = pure(call.target)
        arguments = {
            "x" if name in ("self", "input") else name: argument
            for name, argument in call.arguments.items()
        }
        # PyTorch's CPU kernel can scramble its result for such a query.
        if "query" in arguments and arguments["query"].name in self.expanded:
            raise UnsupportedVariantError(f"a query that may be expanded {MAKE_DENSE}")
        # Some kernels keep it in float64. Our rounding of such a one could change much.
        if (eps := arguments.get("eps")) and not (eps > 0 and fits_float32(eps)):
            raise UnsupportedVariantError("an epsilon that is no ordinary positive float32")
        step, given = trace.begin(call.target), {k: self.resolve(v) for k, v in arguments.items()}
        result = LOWERINGS[plain](trace, **given)
        self.record(Lowered(call, given))
        if isinstance(result, Tensor) and plain not in aten_shapes.VIEWS:
            result = _as_pytorch_folds(call, given, result)
        results = result if isinstance(result, list) else [result]
        operands = list(flat([given[name] for name in sorted(given) if name not in _SHAPES]))
        step.record(_ON_SIZES[plain](operands, result) if plain in _ON_SIZES else operands, results)
        sharing: set[str] = set()
        if call.target == "add_.Tensor" and self._is_counter(arguments["x"].name):
            self.stale |= self.sharing[arguments["x"].name]
            return
        if call.is_in_place:
            changed = arguments["x"].name
            others = [each for name, each in arguments.items() if name != "x"]
            self._require_no_overlap(changed, others, plain.split(".")[0] in _BY_ELEMENT)
            if plain in aten_shapes.VIEWS and result is not given["x"]:
                # `t_` and its like move no number, so this is no part of its source any more.
                self.slices.pop(changed, None)
                self.regions[changed] = str(call.outputs[0]), list(map(range, result.shape))
            sharing = self._overwrite(changed, result)
            sharing |= self._carry_over(trace, changed)
            self.regions[str(call.outputs[0])] = self._region(changed)
        elif plain in aten_shapes.VIEWS:
            sharing = self.sharing[arguments["x"].name]
            is_expanded = arguments["x"].name in self.expanded and plain != "contiguous.default"
            if is_expanded or (plain in _EXPANDS and result is not given["x"]):
                self.expanded.update(filter(None, call.outputs))
            if plain == "slice.Tensor":
                self._note_slice(str(call.outputs[0]), arguments["x"].name, given)
        else:
            self.owners.update(filter(None, call.outputs))
        # Outputs past those that a lowering gives stay undefined, so reading one is refused.
        for name, value in zip(call.outputs, results, strict=False):
            if name in self.values:
                raise ValueError(f"{name} is defined twice")
            if name is not None:
                self.values[name] = value
                self.sharing[name] = sharing or set()
                self.sharing[name].add(name)

    def _note_slice(self, name: str, source: str, given: Mapping[str, Any]) -> None:
        dim, cut = given.get("dim", 0), slice(*map(given.get, ("start", "end", "step")))
        if cut.step in (None, 1) and (source in self.owners or source in self.slices):
            self.slices[name] = source, dim, range(given["x"].shape[dim])[cut].start
        uncut, places = self._region(source)
        places[dim] = places[dim][cut]
        self.regions[name] = uncut, places

    def _region(self, name: str) -> tuple[str, list[range]]:
        uncut, places = self.regions.get(name, (name, map(range, self.values[name].shape)))
        return uncut, list(places)

    def _require_no_overlap(self, changed: str, others: list[Any], is_by_element: bool) -> None:
        """PyTorch may read an element of another operand after it has written there."""
        uncut, places = self._region(changed)
        for name in {each.name for each in flat(others) if isinstance(each, Ref)}:
            is_itself = self.values[name] is self.values[changed]
            if name not in self.sharing[changed] or (is_by_element and is_itself):
                continue
            its_uncut, its_places = self._region(name)
            is_apart = uncut in self.owners and any(
                a[-1] < b[0] or b[-1] < a[0] for a, b in zip(places, its_places, strict=False)
            )
            if its_uncut != uncut or not (is_apart or (is_by_element and its_places == places)):
                raise UnsupportedVariantError("an operand that overlaps what it changes in place")

    def _carry_over(self, trace: Trace, name: str) -> set[str]:
        """Put a changed slice back into its sources, and name them. They can be read again."""
        sources = set()
        while name in self.slices:
            part, (name, dim, start) = self.values[name], self.slices[name]
            self.values[name] = shaping.with_part(trace, self.values[name], part, dim, start)
            sources.add(name)
        self.stale -= sources
        return sources

    def _is_counter(self, name: str) -> bool:
        """BatchNorm counts its batches in training. That is harmless while nothing reads it."""
        return name in self.stored and not is_real(self.values[name])

    def _overwrite(self, name: str, result: Operand) -> set[str]:
        sharing, before = self.sharing[name], self.values[name]
        if sharing & self.stored:
            raise UnsupportedVariantError("a weight or buffer that it changes in place")
        if name in self.expanded:
            raise UnsupportedVariantError("an expanded tensor that it changes in place")
        if is_real(before) != is_real(result):
            raise UnsupportedVariantError("a change of type in place")
        self.stale |= sharing - {name}
        self.values[name] = result
        sharing.intersection_update({name})
        return sharing


def flat(arguments: list[Any]) -> Iterator[Any]:
    for argument in arguments:
        yield from flat(argument) if isinstance(argument, list) else [argument]


def _as_pytorch_folds(call: Call, given: Mapping[str, Any], ours: Tensor) -> Tensor:
    """A call on constants, as PyTorch's own operator works it out.

    Its type decides where a whole number wraps round, and a lowering of several steps may round
    otherwise. The lowering has run, so the call is known and its result is small enough.
    """
    operands = [each for each in flat(list(given.values())) if isinstance(each, Tensor | Value)]
    are_real = all(map(is_real, (*operands, ours)))
    if any(isinstance(each, Value) for each in operands) or (are_real and in_training_mode(call)):
        return ours
    if not isinstance(result := in_pytorch(call, given), Tensor):
        return ours
    return result.to(ours.dtype) if are_real else result


def in_pytorch(call: Call, given: Mapping[str, Any]) -> Any:
    """What PyTorch's own operator gives for a call that has a lowering. It changes no operand."""
    name, overload = call.target.split(".")
    arguments = {
        key: each.clone() if key == "self" and call.is_in_place else each
        for key, each in zip(call.arguments, given.values(), strict=True)
        if key not in _PLACEMENT
    }
    return getattr(getattr(torch.ops.aten, name), overload)(**arguments)
