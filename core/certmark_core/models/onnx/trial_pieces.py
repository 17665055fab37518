"""Try each piece of an ONNX file alone on random numbers, in ONNX Runtime and as it was translated.

A comparison of whole models misses a fault wherever its operands are zero or its result is shut
out, and a file can arrange both for the inputs of a job.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from certmark_core.data.messages import printable
from certmark_core.data.tokens import PADDING, Tokens
from certmark_core.graph.agreement import unexplained_gap
from certmark_core.graph.graph import INPUT
from certmark_core.graph.interpreter import Rules
from certmark_core.graph.operators import RULES
from certmark_core.graph.trace import Operand, Value, varying
from certmark_core.graph.whole_numbers import is_whole
from certmark_core.models.onnx.labels import labels_of
from certmark_core.models.onnx.pieces import Cutter, Translation
from certmark_core.models.onnx.protobuf import parse_model
from certmark_core.models.onnx.runtime_process import NAME, plain_session, save_optimised
from certmark_core.models.onnx.session import as_declared, self_contained
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile

# Large operands open a ReLU that a piece's own bias shuts, and small ones show a wrong epsilon.
_SIZES = (1.0, 1e3, 1e-3)
# This looks for another function, not for other rounding.
_CLOSE = 1e-3
_BLOCKED_LAYOUT = "com.microsoft.nchwc"

# Numbers for some of the trace's values.
Given = Mapping[str, Tensor]


def require_same_pieces(
    main: NamedFile,
    others: Sequence[NamedFile],
    translations: Sequence[Translation],
    tokens: Tokens | None,
) -> None:
    """Refuse a file if the runtime runs a piece of it otherwise than it was translated."""
    for with_layouts in (True, False):
        if (model := _optimised(main, others, with_layouts=with_layouts)) is None:
            return
        with torch.no_grad():
            for translation, sizes in zip(translations, (_SIZES, _SIZES[:1]), strict=False):
                _Trial(translation, tokens).run(model, sizes)
        # Convolutions in the processor's own layout lose their names, and so make one large piece.
        if all(node.domain != _BLOCKED_LAYOUT for node in model.graph.node):
            return


def _optimised(
    main: NamedFile, others: Sequence[NamedFile], *, with_layouts: bool
) -> onnx.ModelProto | None:
    """None if the runtime does not take the file, as its second opinion will then say."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "optimised.onnx")
        try:
            model = self_contained(parse_model(main.path), others)
            model = labels.scored if (labels := labels_of(model)) else model
            save_optimised(model.SerializeToString(), path, with_layouts=with_layouts)
        except MemoryError:
            raise
        except Exception:  # The runtime has error types of its own.
            return None
        return onnx.load(path)


class _Trial:
    def __init__(self, translation: Translation, tokens: Tokens | None) -> None:
        self._translation, self._trace = translation, translation.trace
        self._generator = torch.Generator().manual_seed(0)
        self._stored = {**self._trace.weights, **self._trace.buffers, **self._trace.constants}
        # Ids and masks are never random numbers. Each piece works its own out from these texts.
        self._texts = {INPUT: self._random_texts(tokens)} if tokens else {}

    def _random_texts(self, tokens: Tokens) -> Tensor:
        ids = torch.randint(tokens.vocabulary, self._trace.input.shape, generator=self._generator)
        ids[:, max(1, ids.shape[1] * 2 // 3) :] = PADDING
        return ids.float()

    def run(self, model: onnx.ModelProto, sizes: Sequence[float]) -> None:
        cutter = Cutter(model, self._translation)
        for name in () if self._texts else cutter.inputs:
            cutter.cut_at(name, varying(self._translation.operands[name]))
        for name, value in cutter.ends().items():
            for piece in cutter.pieces(name, value):
                given = [self._drawn(piece.ours | piece.theirs, size) for size in sizes]
                results = self._theirs(piece.model, given)
                if results and all(map(partial(self._agrees, value), results, given)):
                    break
            else:
                if results or self._theirs(model, [self._drawn([INPUT], 1)]):
                    raise _disagreement(name)
                return  # Nor does the file run, as its second opinion will say.
            if results[0].dtype == torch.float32 and not is_whole(self._trace, value):
                cutter.cut_at(name, value)

    def _drawn(self, names: Iterable[str], size: float) -> dict[str, Tensor]:
        shapes = {name: self._trace.values[name].shape for name in sorted(names)}
        drawn = {n: size * torch.randn(s, generator=self._generator) for n, s in shapes.items()}
        return drawn | self._texts

    def _theirs(self, model: onnx.ModelProto, given: Sequence[Given]) -> list[Tensor] | None:
        """The runtime's result for each of `given`, or None if it fails."""
        stored, operands = {p.name for p in model.graph.initializer}, self._translation.operands
        inputs = [each for each in model.graph.input if each.name not in stored]
        fed = [
            {v.name: as_declared(v, self._ours(operands[v.name], each).numpy()) for v in inputs}
            for each in given
        ]
        try:
            session = plain_session(model.SerializeToString(), torch.get_num_threads())
            return [torch.from_numpy(np.asarray(session.run(None, each)[0])) for each in fed]
        except MemoryError:
            raise
        except Exception:
            return None

    def _ours(
        self,
        operand: Operand,
        given: Given,
        rules: Rules = RULES,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        if not isinstance(operand, Value):
            return operand
        numbers: dict[str | None, Any] = {None: None}

        def number(name: str | None) -> Any:
            if name in numbers:
                return numbers[name]
            found = given[name] if name in given else self._stored[str(name)]
            return found.to(dtype) if found.is_floating_point() else found

        for node in self._translation.nodes_for(operand, given):
            numbers[node.name] = rules[node.op](*map(number, node.inputs), **node.attrs)
        result: Tensor = number(operand.name)
        return result

    def _agrees(self, value: Value, theirs: Tensor, given: Given) -> bool:
        ours, theirs = self._ours(value, given), theirs.float()
        if ours.shape != theirs.shape:
            return False
        # Nothing is certified where our own value is not a number.
        is_far = ~((theirs - ours).abs() <= _CLOSE * _sizes_near(ours)) & ours.isfinite()
        if not is_far.any():
            return True

        def reference(rules: Rules) -> list[Tensor]:
            return [self._ours(value, given, rules, torch.float64)[is_far][:, None]]

        return unexplained_gap([theirs[is_far][:, None].double()], reference) is None


def _sizes_near(values: Tensor) -> Tensor:
    """Each one's size, plus the mean size of the quietest row, column or channel that holds it."""
    sizes = values.nan_to_num(0, 0, 0).abs()
    axes = set(range(sizes.ndim))
    means = [sizes.mean(list(axes - {at}), keepdim=True) for at in axes if len(axes) > 1]
    return sizes + (reduce(torch.minimum, means) if means else 0)


def _disagreement(name: str) -> InputError:
    return InputError(
        "runtime_disagrees",
        f"On random operands, {NAME} computes the model's value {printable(name)} otherwise than "
        "certmark reads it.",
        "Write that step with other operators, and export it again. Please report the file too.",
    )
