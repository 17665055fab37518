"""Cut the graph that ONNX Runtime's optimiser leaves, and our trace, at the same values.

The optimiser keeps the file's name for each value that it still computes. So a piece ends at such a
value and starts at the nearest ones before it: it is one node, or several that were fused or moved.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx
from onnx import TensorProto, helper

from certmark_core.graph.graph import INPUT
from certmark_core.graph.trace import Operand, Trace, Value
from certmark_core.graph.whole_numbers import is_whole

_OF_SHAPES = ("Shape", "Size")


@dataclass(frozen=True)
class Translation:
    """The file at one shape of its input. `operands` are by the file's names."""

    trace: Trace
    operands: Mapping[str, Operand]


@dataclass(frozen=True)
class Piece:
    """`model` is the runtime's side. `ours` and `theirs` are the trace's values that each takes."""

    model: onnx.ModelProto
    ours: set[str]
    theirs: set[str]


class Cutter:
    """`model` is the file as the runtime is to run it."""

    def __init__(self, model: onnx.ModelProto, translation: Translation) -> None:
        self._model, self._translation = model, translation
        self._stored = {proto.name: proto for proto in model.graph.initializer}
        self.inputs = {v.name: v for v in model.graph.input if v.name not in self._stored}
        self._nodes = list(model.graph.node)
        self._makers = {name: at for at, n in enumerate(self._nodes) for name in n.output if name}
        # From the file's name for each value at which a piece may start, to the trace's.
        self._cuts: dict[str, str] = {}

    def ends(self) -> dict[str, Value]:
        """In order, the values that both sides compute from the input."""
        found = {name: self._translation.operands.get(name) for name in self._makers}
        return {name: v for name, v in found.items() if isinstance(v, Value) and v.varies}

    def cut_at(self, name: str, value: Value) -> None:
        """Let later pieces start at this value, which holds float32 numbers."""
        self._cuts[name] = value.name

    def pieces(self, name: str, value: Value) -> Iterator[Piece]:
        """The smallest piece that ends at a value, and then each wider one that may be needed.

        Both sides must start further back where one skips a value that the other starts at, or
        computes it again. To ask for a value's shape is no use of its numbers.
        """
        starts, trace = set(self._cuts.values()), self._translation.trace

        def form(each: str) -> object:
            return trace.nodes[each].op, trace.values[each].shape

        while True:
            yield (piece := self._piece(name, value, starts))
            within = {form(node.name) for node in trace.needed_for(value, starts)[:-1]}
            nodes = (node for node in piece.model.graph.node if node.op_type not in _OF_SHAPES)
            read = {name, *(each for node in nodes for each in node.input)}
            theirs = piece.theirs & {self._cuts.get(each) for each in read}
            later = [each for each in trace.values if each in piece.ours or each in theirs][1:]
            skipped = [each for each in later if each in piece.ours ^ theirs]
            repeated = [each for each in later if form(each) in within]
            if not (doubted := skipped or repeated or later * (piece.ours != theirs)):
                return
            starts.remove(doubted[-1])

    def _piece(self, name: str, value: Value, starts: set[str]) -> Piece:
        model = self._part([name], lambda each: self._cuts.get(each) in starts)
        theirs = {self._cuts[each.name] for each in model.graph.input if each.name in self._cuts}
        nodes = self._translation.trace.needed_for(value, starts)
        read = {value.name, *(each for node in nodes for each in node.inputs)}
        return Piece(model, {INPUT, *starts} & read, theirs)

    def constants(self) -> onnx.ModelProto:
        """The part whose outputs are worked out without the input's numbers, and then meet them."""
        operands = self._translation.operands
        varying = {name for name, v in operands.items() if isinstance(v, Value) and v.varies}
        read = {name for n in self._nodes if varying.intersection(n.output) for name in n.input}
        made = {name for name, at in self._makers.items() if self._nodes[at].op_type != "Constant"}
        # Ids and masks have other types than float32, and are worked out again from the inputs.
        real = {name for name in varying if not is_whole(self._translation.trace, operands[name])}
        return self._part(sorted(read & made - varying), real.__contains__)

    def _part(self, ends: Sequence[str], is_start: Callable[[str], bool]) -> onnx.ModelProto:
        def operands(name: str) -> Iterable[str]:
            is_made = name in self._makers and not is_start(name)
            return filter(None, self._nodes[self._makers[name]].input) if is_made else ()

        behind = _reached(ends, operands)
        starts = set(filter(is_start, behind)) - self.inputs.keys()
        behind -= starts
        inputs = [helper.make_tensor_value_info(each, TensorProto.FLOAT, None) for each in starts]
        inputs += [self.inputs[each] for each in behind & self.inputs.keys()]
        places = sorted({self._makers[each] for each in behind if each in self._makers})
        graph = helper.make_graph(
            [self._nodes[at] for at in places],
            "piece",
            inputs,
            [onnx.ValueInfoProto(name=name) for name in ends],
            [self._stored[each] for each in behind if each in self._stored],
        )
        # From version 4, a stored tensor need not be an input too.
        version, opsets = max(self._model.ir_version, 4), self._model.opset_import
        return helper.make_model(graph, ir_version=version, opset_imports=opsets)


def _reached(first: Sequence[str], following: Callable[[str], Iterable[str]]) -> set[str]:
    found, waiting = set(first), list(first)
    while waiting:
        new = set(following(waiting.pop())) - found
        found |= new
        waiting += new
    return found
