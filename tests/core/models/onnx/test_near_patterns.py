"""Graphs that nearly are what ONNX Runtime's optimiser fuses, and whole numbers that wrap round.

Each is refused, or is read as the runtime runs it. A shut ReLU would hide either from a job.
"""

from collections import Counter

import numpy as np
import onnxruntime
import pytest
import torch

from certmark_core.graph.interpreter import logits
from certmark_core.schemas.errors import InputError
from support.model_files import read
from support.onnx_writing import RandomText

pytestmark = pytest.mark.slow

SIDE = 3


class Near(RandomText):
    """Every axis is as long as the others, so a value that lost one still broadcasts."""

    def now_and_then(self, chance=0.15):
        return self.rng.random() < chance

    def number(self, value):
        shape = self.rng.choice([(1,), (1, 1), (SIDE,)]) if self.now_and_then() else ()
        return self.real(np.full(shape, value))

    def idle(self, x):
        """Through a node that the optimiser may drop."""
        if not self.now_and_then(0.06):
            return x
        return self.rng.choice(
            [
                lambda: self.op("Identity", x),
                lambda: self.op("Dropout", x),
                lambda: self.cast(x, "float"),
                lambda: self.op(self.rng.choice(["Mul", "Div"]), x, self.number(1)),
                lambda: self.op(self.rng.choice(["Add", "Sub"]), x, self.number(0)),
                lambda: self.op("Expand", x, self.stored([1])),
                lambda: self.op("Reshape", x, self.op("Shape", x)),
                lambda: self.op("Transpose", self.op("Transpose", x)),
                lambda: self.op("Squeeze", self.op("Unsqueeze", x, at := self.stored([1])), at),
            ]
        )()

    def pair(self, op, *operands):
        a, b = operands[:: -1 if self.now_and_then(0.2) else 1]
        if op == "Div" and self.now_and_then(0.4):
            inverse = self.op("Reciprocal", b)
            inverse = inverse if self.now_and_then() else self.op("Div", self.number(1), b)
            return self.pair("Mul", a, self.idle(inverse))
        return self.idle(self.op(op, a, b))

    def mean(self, x):
        axes = self.rng.choice([[1], [2], [1, 2], [-2]]) if self.now_and_then() else [-1]
        keeps = int(not self.now_and_then())
        return self.idle(self.op("ReduceMean", x, self.stored(axes), keepdims=keeps))

    def scale(self):
        shape = self.rng.choice([(), (SIDE, 1), (SIDE, SIDE)]) if self.now_and_then() else (SIDE,)
        return self.weight(*shape)

    def norm(self, x):
        def centred():
            return self.pair("Sub", x, self.mean(x))

        top = centred() if (is_centred := self.now_and_then(0.6)) else x
        under = centred() if is_centred and self.now_and_then(0.25) else top
        square = self.idle(self.op("Pow", under, self.real(4 if self.now_and_then(0.05) else 2)))
        deviation = self.op("Sqrt", self.pair("Add", self.mean(square), self.number(0.5)))
        y = self.pair("Mul", self.pair("Div", top, self.idle(deviation)), self.scale())
        return self.pair("Add", y, self.scale()) if self.now_and_then(0.7) else y

    def gelu(self, x):
        erf = self.idle(self.op("Erf", self.pair("Div", x, self.number(2**0.5))))
        parts = [x, self.number(0.5), self.pair("Add", erf, self.number(1))]
        self.rng.shuffle(parts)
        return self.pair("Mul", self.pair("Mul", *parts[:2]), parts[2])

    def whole_numbers(self, x):
        dtype = self.rng.choice([np.int8, np.uint8, np.int32, np.int32, np.int64])
        ends = np.iinfo(dtype).min // 2, np.iinfo(dtype).max // 2

        def drawn():
            ends_now = ends if self.now_and_then(0.5) else (0, 5)
            shape = self.rng.choice([(), (SIDE,)])
            return self.stored(self.numbers.integers(*ends_now, shape), dtype)

        value = drawn()
        for op in self.rng.choices(["Add", "Sub", "Mul", "Max", "Neg", "Abs", "ReduceSum"], k=3):
            value = self.op(op, value, *[drawn()] * (op in ("Add", "Sub", "Mul", "Max")))
        return self.op("Mul", x, self.cast(value, "float"))

    def body(self, kind):
        x = self.op("MatMul", "x", self.weight(SIDE, SIDE))
        if self.now_and_then(0.3):
            x = self.pair("Add", x, self.rng.choice(["x", self.scale()]))
        y = getattr(self, kind)(x)
        return "\n".join([*self.lines, f"y = Flatten({y})"])


@pytest.mark.parametrize(("kind", "files"), [("norm", 1500), ("gelu", 200), ("whole_numbers", 600)])
def test_each_is_refused_or_agrees_with_the_optimised_runtime(upload, runtime, kind, files):
    onnxruntime.set_default_logger_severity(4)
    seen = Counter()
    for seed in range(files):
        text = Near(seed)
        body = text.body(kind)
        main, _ = upload(body, f"float[1,{SIDE},{SIDE}]", opset=19, **text.tensors)
        x = torch.randn(1, SIDE, SIDE, generator=torch.Generator().manual_seed(seed))
        try:
            ours = logits(read(main).graph, x).numpy()
        except InputError:
            seen["refused"] += 1
            continue
        try:
            theirs = runtime(main.path, x)
        except Exception:  # A job on such a file says `no_runtime`.
            continue
        seen["run"] += 1
        # A quotient by nearly nothing magnifies rounding.
        assert np.allclose(ours, theirs, rtol=1e-2, atol=1e-3 * np.abs(ours).max()), (seed, body)
    assert seen["run"] > files / 4, seen
