"""Try each piece of an ONNX file alone on random numbers, in ONNX Runtime and as it was translated.

A comparison of whole models misses a fault wherever its operands are zero or its result is shut
out, and a file can arrange both for the inputs of a job.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from certmark_core.data.messages import printable
from certmark_core.data.tokens import PADDING, Tokens
from certmark_core.graph.agreement import unexplained_gap
from certmark_core.graph.canonical import MOST_MERGED
from certmark_core.graph.graph import INPUT
from certmark_core.graph.interpreter import Rules
from certmark_core.graph.operators import OPERATORS, RULES
from certmark_core.graph.refusals import refusing
from certmark_core.graph.trace import Operand, Value, require_finite, varying
from certmark_core.graph.whole_numbers import is_whole
from certmark_core.models.onnx.fusions import misrun
from certmark_core.models.onnx.labels import labels_of
from certmark_core.models.onnx.pieces import Cutter, Piece, Translation
from certmark_core.models.onnx.protobuf import parse_model
from certmark_core.models.onnx.runtime_process import (
    NAME,
    new_session,
    plain_session,
    saving_session,
)
from certmark_core.models.onnx.session import as_declared, self_contained
from certmark_core.models.onnx.translate import attributes_of
from certmark_core.models.onnx.unused_nodes import has_unread_steps
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile

# Large operands open a ReLU that a piece's own bias shuts, and small ones show a wrong epsilon.
_SIZES = (1.0, 1e3, 1e-3)
# This looks for another function, not for other rounding.
_CLOSE = 1e-3
# Runtimes compute a sigmoid or a softmax to a fixed number of decimal places.
_UNDERFLOW = 1e-6
# Rounding is asked to explain this many elements of a result, or up to half of a larger one.
_FEW = 4096
_BLOCKED_LAYOUT = "com.microsoft.nchwc"
_NORM = "LayerNormalization"
_NOT_RUN = Notice(code="no_runtime", message=f"{NAME} could not run the file on random inputs.")

# Numbers for some of the trace's values.
Given = Mapping[str, Tensor]
T = TypeVar("T")


def require_same_pieces(
    main: NamedFile,
    others: Sequence[NamedFile],
    translations: Sequence[Translation],
    tokens: Tokens | None,
) -> list[Notice]:
    """Refuse a file if the runtime runs a piece of it otherwise than it was translated.

    A file that it does not run as a whole either gets a notice instead.
    """
    trials = [
        _Trial(translation, tokens, sizes)
        for translation, sizes in zip(translations, (_SIZES, _SIZES[:1]), strict=False)
    ]

    def whole() -> onnx.ModelProto:
        model = self_contained(parse_model(main.path), others)
        return labels.scored if (labels := labels_of(model)) else model

    def wrong_in(model: onnx.ModelProto, trial_of: Callable[..., str | None]) -> list[Notice]:
        for trial in trials:
            with torch.no_grad():
                if (name := trial_of(trial, model)) is not None:
                    if trial.runs(whole()):
                        raise _disagreement(name)
                    return [_NOT_RUN]
        return []

    # A file that does not load is left to its second opinion, which will quote the reason.
    if (model := _optimised(whole, with_layouts=True)) is None:
        return []
    _require_tame_factors(model)
    found = wrong_in(model, _Trial.first_wrong_piece)
    # Convolutions in the processor's own layout lose their names, and so make one large piece.
    is_blocked = any(node.domain == _BLOCKED_LAYOUT for node in model.graph.node)
    has_unread = has_unread_steps(model)
    del model
    if is_blocked and not found and (model := _optimised(whole, with_layouts=False)):
        found = wrong_in(model, _Trial.first_wrong_piece)
        del model
    if has_unread and not found:
        del (model := whole()).graph.output[1:]
        found = [] if all(trial.runs(model) for trial in trials) else [_NOT_RUN]
    return found or wrong_in(whole(), _Trial.first_wrong_constant)


def _require_tame_factors(optimised: onnx.ModelProto) -> None:
    """The optimiser merges the constant factors around a layer, and may leave float32's range."""
    nodes = optimised.graph.node
    scales = [attributes_of(n).get("alpha", 1) for n in nodes if n.op_type == "FusedMatMul"]
    layers = {n.input[1] for n in nodes if n.op_type.endswith(("Conv", "Gemm"))}
    weights = (numpy_helper.to_array(p) for p in optimised.graph.initializer if p.name in layers)
    is_tame = all(1 / MOST_MERGED <= abs(scale) <= MOST_MERGED for scale in scales)
    if not (is_tame and all(np.isfinite(weight).all() for weight in weights)):
        raise misrun(
            "has huge or tiny constant factors beside a layer",
            "Multiply them into the layer's weights, and export it again.",
        )


def _optimised(
    whole: Callable[[], onnx.ModelProto], *, with_layouts: bool
) -> onnx.ModelProto | None:
    """None if the runtime does not take the file."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "optimised.onnx")
        if _result_of(
            lambda: bool(saving_session(whole().SerializeToString(), path, with_layouts))
        ):
            return onnx.load(path)
    if _result_of(lambda: new_session(whole().SerializeToString(), 1)):
        raise OSError(f"{NAME} could not save its graph in the temporary folder")
    return None


def _result_of(call: Callable[[], T]) -> T | None:
    """None if the runtime fails. It has error types of its own."""
    try:
        return call()
    except (MemoryError, OSError):
        raise
    except Exception:
        return None


def _finite(op: str, *operands: Any, **attrs: Any) -> Tensor:
    result: Tensor = RULES[op](*operands, **attrs)
    require_finite(result)
    return result


_FINITE = {op: rule if OPERATORS[op].moves else partial(_finite, op) for op, rule in RULES.items()}


class _Trial:
    def __init__(
        self, translation: Translation, tokens: Tokens | None, sizes: Sequence[float]
    ) -> None:
        self._translation, self._trace, self._sizes = translation, translation.trace, sizes
        # By the runtime's nodes of each piece that agreed: the type of its result.
        self._agreed: dict[tuple[bytes, ...], torch.dtype] = {}
        self._generator = torch.Generator().manual_seed(0)
        self._stored = {**self._trace.weights, **self._trace.buffers, **self._trace.constants}
        # Ids and masks are never random numbers. Each piece works its own out from these texts.
        self._texts = {INPUT: self._random_texts(tokens)} if tokens else {}

    def _random_texts(self, tokens: Tokens) -> Tensor:
        ids = torch.randint(tokens.vocabulary, self._trace.input.shape, generator=self._generator)
        ids[:, max(1, ids.shape[1] * 2 // 3) :] = PADDING
        return ids.float()

    def runs(self, model: onnx.ModelProto) -> bool:
        return self._theirs(model, [self._drawn([INPUT], 1)], new_session) is not None

    def first_wrong_piece(self, optimised: onnx.ModelProto) -> str | None:
        cutter = Cutter(optimised, self._translation)
        for name in () if self._texts else cutter.inputs:
            cutter.cut_at(name, varying(self._translation.operands[name]))
        for name, value in cutter.ends().items():
            kinds = (self._kind_if_same(piece, value) for piece in cutter.pieces(name, value))
            if (kind := next(filter(None, kinds), None)) is None:
                return name
            if kind == torch.float32 and not is_whole(self._trace, value):
                cutter.cut_at(name, value)
        return None

    def first_wrong_constant(self, model: onnx.ModelProto) -> str | None:
        """No random operand need show a wrong bound or offset. What we folded must be exact."""
        part, operands = Cutter(model, self._translation).constants(), self._translation.operands
        names: list[str] = [each.name for each in part.graph.output]
        if not names:
            return None
        starts = (operands[each.name] for each in part.graph.input)
        reals = (v for v in starts if isinstance(v, Value) and not is_whole(self._trace, v))
        given = self._drawn({each.name for each in reals}, 1)
        for start in (plain_session, new_session):
            if not (results := self._theirs(part, [given], start)):
                return names[0]
            for name, theirs in zip(names, results[0], strict=True):
                with refusing(f"The value {printable(name)}"):
                    if not self._is_same_constant(operands[name], theirs):
                        return name
        return None

    def _is_same_constant(self, ours: Operand, theirs: Tensor) -> bool:
        if not isinstance(ours, Value):
            return torch.equal(ours.double(), theirs.double())
        self._ours(ours, {}, _FINITE)
        return self._agrees(ours, theirs, {})

    def _kind_if_same(self, piece: Piece, value: Value) -> torch.dtype | None:
        """The type of the runtime's result, if that is the `value` which we compute."""
        graph = piece.model.graph
        key = tuple(each.SerializeToString() for each in (*graph.node, *graph.output))
        if key not in self._agreed:
            given = [self._drawn(piece.ours | piece.theirs, size) for size in self._sizes]
            kind = self._kind_for(piece.model, value, given)
            if kind and (redrawn := self._redraw_norms(piece.model)):
                kind = self._kind_for(piece.model, value, [each | redrawn for each in given])
            if kind:
                self._agreed[key] = kind
        return self._agreed.get(key)

    def _kind_for(
        self, model: onnx.ModelProto, value: Value, given: Sequence[Given]
    ) -> torch.dtype | None:
        results = [each for (each,) in self._theirs(model, given, plain_session) or ()]
        is_same = results and all(map(partial(self._agrees, value), results, given))
        return results[0].dtype if is_same else None

    def _redraw_norms(self, model: onnx.ModelProto) -> dict[str, Tensor]:
        """Give the piece's LayerNorms random scales and biases, and return ours to match.

        A tiny scale beside a bias would hide a wrong result at every size of operand. The optimiser
        shares equal tensors, so all that are equal get the same numbers, on both sides.
        """
        nodes = model.graph.node
        if any(node.domain == _BLOCKED_LAYOUT for node in nodes):
            return {}
        names = {name for n in nodes if _NORM in n.op_type for name in n.input}
        drawn: dict[str, Tensor] = {}
        vectors = [p for p in model.graph.initializer if p.data_type == onnx.TensorProto.FLOAT]
        vectors = [p for p in vectors if names and len(p.dims) == 1 and p.dims[0] > 1]
        old = {p.name: torch.tensor(numpy_helper.to_array(p)) for p in vectors}
        for name in sorted(names & old.keys()):
            new = torch.randn(old[name].shape, generator=self._generator)
            equal = [p for p in vectors if torch.equal(old[p.name], old[name])]
            for proto in equal:
                proto.CopyFrom(numpy_helper.from_array(new.numpy(), proto.name))
            named = (self._translation.operands.get(proto.name) for proto in equal)
            ours = [each.name for each in named if isinstance(each, Value)]
            ours += [n for n, t in self._stored.items() if _holds(t, old[name])]
            drawn |= {each: new.view(self._trace.values[each].shape) for each in ours}
        return drawn

    def _drawn(self, names: Iterable[str], size: float) -> dict[str, Tensor]:
        shapes = {name: self._trace.values[name].shape for name in sorted(names)}
        drawn = {n: size * torch.randn(s, generator=self._generator) for n, s in shapes.items()}
        return drawn | self._texts

    def _theirs(
        self, model: onnx.ModelProto, given: Sequence[Given], start: Callable[[bytes, int], Any]
    ) -> list[list[Tensor]] | None:
        """The runtime's outputs for each of `given`, or None if it fails."""
        stored, operands = {p.name for p in model.graph.initializer}, self._translation.operands
        inputs = [each for each in model.graph.input if each.name not in stored]
        fed = [
            {v.name: as_declared(v, self._ours(operands[v.name], each).numpy()) for v in inputs}
            for each in given
        ]

        def results() -> list[list[Tensor]]:
            session = start(model.SerializeToString(), torch.get_num_threads())
            return [list(map(torch.from_numpy, session.run(None, each))) for each in fed]

        return _result_of(results)

    def _ours(
        self,
        operand: Operand,
        given: Given,
        rules: Rules = RULES,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        if not isinstance(operand, Value):
            return operand
        numbers: dict[str, Tensor] = {}

        def number(name: str | None) -> Any:
            if name is None or name in numbers:
                return name and numbers[name]
            found = given[name] if name in given else self._stored[name]
            return found.to(dtype) if found.is_floating_point() else found

        for node in self._trace.needed_for(operand, given):
            numbers[node.name] = rules[node.op](*map(number, node.inputs), **node.attrs)
        result: Tensor = number(operand.name)
        return result

    def _agrees(self, value: Value, theirs: Tensor, given: Given) -> bool:
        ours, theirs = self._ours(value, given), theirs.float()
        if ours.shape != theirs.shape:
            return False
        sizes = ours.nan_to_num(0, 0, 0).abs_()
        near = _CLOSE * (sizes + _quietest_mean(sizes)) + _UNDERFLOW * sizes.max().clamp(max=1)
        # Our −∞ in a mask may be the runtime's least number, and random operands give some NaNs.
        is_far = ~((theirs - ours).abs_() <= near) & ours.isfinite()
        if not (count := int(is_far.sum())) or count > max(_FEW, ours.numel() // 2):
            return not count

        def reference(rules: Rules) -> list[Tensor]:
            return [self._ours(value, given, rules, torch.float64)[is_far][:, None]]

        return unexplained_gap([theirs[is_far][:, None].double()], reference) is None


def _holds(tensor: Tensor, vector: Tensor) -> bool:
    is_alike = tensor.dtype == vector.dtype and tensor.numel() == len(vector)
    return is_alike and torch.equal(tensor.flatten(), vector)


def _quietest_mean(sizes: Tensor) -> Tensor | int:
    """For each element, the least mean of the rows, columns and channels that hold it.

    So one channel of huge numbers does not widen the tolerance of the others.
    """
    axes = set(range(sizes.ndim))
    means = [sizes.mean(list(axes - {at}), keepdim=True) for at in axes if len(axes) > 1]
    return reduce(torch.minimum, means) if means else 0


def _disagreement(name: str) -> InputError:
    return InputError(
        "runtime_disagrees",
        f"On random operands, {NAME} computes the model's value {printable(name)} otherwise than "
        "certmark reads it.",
        "Export it with another exporter, such as PyTorch's default one, or as a `.pt2`, or write "
        "that step with other operators. Please report the file too.",
    )
