"""Prove that a file with an open batch computes the same for one input at every batch size.

The file is translated at several sizes, and its steps are compared. Every number that is known
while translating must be either fixed or a whole multiple of the batch's size, and such a multiple
may end up in a shape and nowhere else. No allowed step turns a multiple into a fixed number, so
what holds at two sizes holds at all of them. That includes the proof that examples do not mix, once
it has followed the batch along the one axis of each value that grows with it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import count, dropwhile
from typing import Any

import torch
from torch import Tensor

from certmark_core.data.messages import printable
from certmark_core.graph.graph import INPUT
from certmark_core.graph.independence import batch_axes, single_example
from certmark_core.graph.operators import mixed_axes
from certmark_core.graph.refusals import MAX_BATCH
from certmark_core.graph.trace import Operand, Step, Trace, Value, is_level, varying
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError

Translate = Callable[[Trace], Operand]

ONE_AT_A_TIME = Notice(
    code="one_input_at_a_time",
    message="The file calls its batch open, but does not take two inputs at once. Results are "
    "about each input when it is sent by itself, and cover no larger batch.",
)

# The whole numbers that each type holds exactly.
_EXACT = {torch.int64: 2**62, torch.float64: 2**53, torch.int32: 2**31, torch.float32: 2**24}
_MOST_OTHER_SIZES = 64


def require_any_batch_alike(translate: Translate, one: Trace, output: Value) -> list[Notice]:
    """`one` is the file at a batch of one, which is how it is read. Returns any warning."""
    (two, of_two), (three, of_three) = (_probe(translate, one, size) for size in (2, 3))
    if of_two is not None:
        single, result = single_example(two, of_two, batch_first=True)
    for first, second in zip(two.steps, three.steps, strict=False):
        if first.lengths != second.lengths or not _alike(first, second, (2, 3)):
            raise dependent(f"{printable(first.subject)} computes with the batch's size")
    if of_two is None or of_three is None:
        # Many files call their batch open, yet run at size one alone, where nothing can mix.
        stop = min(len(two.steps), len(three.steps))
        if of_two or of_three or _gets_past(translate, one, stop):
            raise dependent("it runs at some batch sizes and not at others")
        return [ONE_AT_A_TIME]
    single_example(three, of_three, batch_first=True)
    _require_batch_where_it_grows(two, of_two, three, of_three)
    pairs = list(zip(one.steps, two.steps, strict=True))
    for first, second in pairs:
        if not _alike(first, second, (1, 2), any_rank=True):
            raise dependent(f"{printable(first.subject)} treats a batch of one differently")
    # A squeeze of every axis of one takes the batch's axis too, and renumbers the others.
    loses_axis = any(_ranks(first) != _ranks(second) for first, second in pairs)
    if math.prod(output.shape) != math.prod(result.shape) or (
        loses_axis and [*_outline(one, output)] != [*_outline(single, result)]
    ):
        raise dependent("it treats a batch of one differently")
    return []


def _require_batch_where_it_grows(two: Trace, of_two: Value, three: Trace, of_three: Value) -> None:
    """At one size, a fixed axis can be taken for the batch. It must be the only one that grows."""
    nodes = two.needed_for(of_two), three.needed_for(of_three)
    if [node.op for node in nodes[0]] != [node.op for node in nodes[1]]:
        raise dependent("it takes other steps for two inputs than for three")
    axes = batch_axes(two, of_two)
    for first, second in zip(*nodes, strict=True):
        shapes = two.values[first.name].shape, three.values[second.name].shape
        sizes = enumerate(zip(*shapes, strict=True), start=-len(shapes[0]))
        grown = [axis for axis, (a, b) in sizes if a != b]
        if len(grown) > 1 or (first.name in axes and grown != [axes[first.name]]):
            raise dependent(f"its {first.op} lays the batch out otherwise at each size")


def _probe(translate: Translate, one: Trace, size: int) -> tuple[Trace, Value | None]:
    """The output is None if the file's shapes do not fit together at this size."""
    trace = Trace((size, *one.input.shape[1:]), size)
    try:
        return trace, varying(translate(trace))
    except InputError as error:
        if error.code != "damaged_model":
            raise
        return trace, None


def _gets_past(translate: Translate, one: Trace, stop: int) -> bool:
    """Whether some larger batch may get through the step at which small ones stop.

    It would have to be broadcast against an axis of that step's result, or to divide its size.
    """
    shapes = [getattr(result, "shape", ()) for result in one.steps[stop - 1].results]
    sizes = {size for shape in shapes for size in (*shape, *_prime_factors(math.prod(shape)))}
    if len(sizes) > _MOST_OTHER_SIZES:
        return True
    try:
        probes = (_probe(translate, one, size) for size in sorted(sizes - {0, 1, 2, 3}))
        return any(output or len(trace.steps) > stop for trace, output in probes)
    except InputError as error:
        raise dependent("its batch is called open, but it does not run at size two") from error


def _prime_factors(number: int) -> Iterator[int]:
    for factor in range(2, math.isqrt(number) + 1):
        while number % factor == 0:
            number //= factor
            yield factor
    yield number


def _ranks(step: Step) -> list[int]:
    return [getattr(result, "ndim", 0) for result in step.results]


def _alike(first: Step, second: Step, sizes: tuple[int, int], *, any_rank: bool = False) -> bool:
    if len(first.fixed) != len(second.fixed):
        return False
    fixed = zip(first.fixed, second.fixed, strict=True)
    if not all(_matches(*pair, sizes, may_scale=False) for pair in fixed):
        return False
    return all(
        (any_rank and isinstance(a, Value) and a.varies and a.ndim != b.ndim)
        or _matches(a, b, sizes, may_scale=True)
        for a, b in zip(first.results, second.results, strict=False)
    )


def _matches(a: Any, b: Any, sizes: tuple[int, int], *, may_scale: bool) -> bool:
    """Whether two constants are equal, or with `may_scale` the same multiple of their `sizes`."""
    if a is b:
        return True
    if type(a) is int and type(b) is int:
        return a == b or (may_scale and a % sizes[0] == 0 and a * sizes[1] == b * sizes[0])
    if not (isinstance(a, Value | Tensor) and isinstance(b, Value | Tensor)):
        return bool(a == b)
    if a.ndim != b.ndim:
        return False
    if not all(_matches(*pair, sizes, may_scale=True) for pair in zip(a.shape, b.shape)):  # noqa: B905
        return False
    if isinstance(a, Value) or isinstance(b, Value):
        return True
    for dim in [dim for dim in range(a.ndim) if a.shape[dim] != b.shape[dim]]:
        # A constant with a slice for each example must have the same one for all.
        if not (is_level(a, dim) and is_level(b, dim)):
            return False
        a, b = a.narrow(dim, 0, 1), b.narrow(dim, 0, 1)
    if not (differs := a != b).any():
        return True
    multiple = a[differs].double() / sizes[0]
    is_exact = (multiple == multiple.round()) & (
        multiple.abs() * MAX_BATCH <= _EXACT.get(a.dtype, 0)
    )
    return may_scale and bool((is_exact & (multiple * sizes[1] == b[differs])).all())


def _outline(trace: Trace, output: Value) -> Iterator[tuple[object, ...]]:
    """All that the nodes do to one example, in terms that a leading axis of one does not change."""
    nodes = [node for node in trace.needed_for(output) if trace.values[node.name].varies]
    operands = {trace.values[name] for node in nodes for name in node.inputs if name}
    fixed = trace.worked_out([each for each in operands if not each.varies])
    # A fixed value goes by its numbers, and any other by the place of its node in the outline.
    known: dict[str | None, object] = {name: hash(t.numpy().tobytes()) for name, t in fixed.items()}
    known |= {None: None, INPUT: INPUT}
    places = count()

    def sizes(name: str | None) -> list[int]:
        return list(dropwhile(lambda size: size == 1, trace.values[name].shape if name else ()))

    for node in nodes:
        value, first = trace.values[node.name], node.inputs[0]
        if node.op == "reshape" or (node.op == "expand" and sizes(first) == sizes(node.name)):
            known[node.name] = known[first]
            continue
        if node.op == "permute":
            moves = enumerate(node.attrs["dims"])
            axes: set[Any] = {(to - value.ndim, at - value.ndim) for to, at in moves if to != at}
        else:
            axes = mixed_axes(node.op, node.attrs, 0, value.ndim)
        known[node.name] = next(places)
        settings = {k: v for k, v in node.attrs.items() if k not in ("dim", "dims", "shape")}
        given = [(known[name], sizes(name)) for name in node.inputs]
        yield node.op, axes, settings, given, sizes(node.name)
    yield (known[output.name],)


def dependent(how: str) -> InputError:
    return InputError(
        "batch_dependent",
        f"One input's logits may depend on the size of its batch: {how}.",
        "Deploy it with a fixed batch of one. For ONNX, `python -m "
        "onnxruntime.tools.make_dynamic_shape_fixed` makes that from the file alone.",
    )


# The operators through which a batch's size may pass on its way into a shape. A rule takes constant
# operands and their result, and gives the operands that must be the same at every batch size.
Rule = Callable[[Sequence[Any], Any], Sequence[Any]]


def _is_whole(number: Any) -> bool:
    return bool((number % 1 == 0).all()) if torch.is_tensor(number) else number % 1 == 0


def moved(operands: Sequence[Any], result: Any) -> Sequence[Any]:
    """The first operand's elements are only moved, or only its shape is read."""
    return operands[1:]


def joined(operands: Sequence[Any], result: Any) -> Sequence[Any]:
    return []


def chosen(operands: Sequence[Any], result: Any) -> Sequence[Any]:
    """The first operand chooses among the others."""
    return operands[:1]


def converted(operands: Sequence[Any], result: Any) -> Sequence[Any]:
    """A cast or a rounding, which must leave every value as it was."""
    return [] if (operands[0].double() == result.double()).all() else operands


def product(operands: Sequence[Any], result: Any) -> Sequence[Any]:
    return [] if all(map(_is_whole, operands)) else operands


def quotient(operands: Sequence[Any], result: Any) -> Sequence[Any]:
    """By a fixed number, and with nothing left over."""
    left, right = operands
    is_exact = torch.as_tensor(result * right == left).all()
    return [right] if is_exact and all(map(_is_whole, (left, right, result))) else operands


def compared(operands: Sequence[Any], result: Any) -> Sequence[Any]:
    """Exporters look for -1 among sizes, and no batch's size is that."""
    left, right = operands
    return [left.clamp(max=0), right] if (right < 0).all() else operands
