"""Graphs that nearly are what ONNX Runtime's optimiser fuses, and whole numbers that wrap round.

Each is refused, or is read as the runtime runs it. A shut ReLU would hide either from a job.
"""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from certmark_core.claims.departures import departures_of
from certmark_core.graph.interpreter import logits
from certmark_core.schemas.errors import InputError
from support.model_files import assert_computes, codes, read, refusal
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

    def size_of(self, x):
        """It is folded from the inferred shape, unless the optimiser is off."""
        return self.cast(self.op("ReduceSum", self.op("Shape", x), keepdims=0), "float")

    def moved(self, x):
        """One of the operators that take axes or windows, where the optimiser may move it."""
        pick, order = self.rng.choice, self.rng.choice([[0, 3, 1, 2], [0, 2, 3, 1], [0, 1, 3, 2]])
        x = self.op("Mul", self.op("Unsqueeze", x, self.stored([1])), self.weight(16, 1, 1))
        x = self.op("Conv", x, self.weight(16, 16, 1, 1)) if self.now_and_then(0.5) else x
        if is_turned := self.now_and_then(0.5):
            x = self.op("Transpose", x, perm=order)
        x = pick([self.padded, self.resized, self.pooled, self.sliced, self.gathered, self.odd])(x)
        x = self.op("Transpose", x, perm=np.argsort(order).tolist()) if is_turned else x
        if self.now_and_then(0.3):
            x = self.op(pick(["MaxPool", "AveragePool"]), x, kernel_shape=[2, 2])
        return self.op("Mul", x, self.size_of(x)) if self.now_and_then(0.6) else x

    def odd(self, x):
        """Operators whose inferred shape may not be the one that runs."""
        if self.now_and_then(0.5):
            narrow = self.op("ReduceMax", x, self.stored([3]))
            return self.op("PRelu", narrow, self.weight(self.rng.choice([1, 3])))
        axes = self.stored(self.rng.choice([[], [4]]))
        squeezed = self.op("Squeeze", self.op("Unsqueeze", x, self.stored([4])), axes)
        return self.op("Mul", x, self.size_of(squeezed))

    def some_axes(self):
        return self.rng.choice(
            [[2, 3], [3, 2], [-2, -1], [3], [1, 2, 3], [0, 1, 3, 2], [0, 1, 2, 3]]
        )

    def padded(self, x):
        axes = self.some_axes()
        widths = [self.rng.choice([0, 1, 2]) * (at % 4 > 1) for at in axes * 2]
        return self.op("Pad", x, self.stored(widths), self.real(0), self.stored(axes))

    def resized(self, x):
        axes = self.some_axes()
        scales = [
            self.rng.choice([1, 2, 3, 1.5, 0.7, 5 / 3, 7 / 3]) if at % 4 > 1 else 1 for at in axes
        ]
        plain = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        settings = self.rng.choice([plain, plain, {"mode": "linear"}])
        return self.op("Resize", x, '""', self.real(scales), axes=axes, **settings)

    def pooled(self, x):
        pick = self.rng.choice
        window = {"kernel_shape": [pick([1, 2, 3])] * 2, "strides": [pick([1, 2, 3])] * 2}
        window |= {"pads": [pick([0, 1])] * 4, "ceil_mode": pick([0, 1])}
        window["auto_pad"] = pick(["NOTSET", "NOTSET", "VALID", "SAME_UPPER"])
        return self.op(pick(["MaxPool", "AveragePool"]), x, **window)

    def sliced(self, x):
        ends = [-(2**63), -9, -3, -1, 0, 1, 2, 9, 2**31 - 1, 2**63 - 1]
        cut = [*self.rng.choices(ends, k=2), 0, self.rng.choice([1, -1, -1, 2, -2])]
        numbers = self.stored([1, 2, 3])
        part = self.op("Slice", numbers, *(self.stored([each]) for each in cut))
        first = self.op("Gather", self.op("Concat", part, numbers, axis=0), self.stored(0))
        return self.op("Mul", x, self.cast(first, "float"))

    def gathered(self, x):
        zero = self.op("Gather", self.op("Shape", "x"), self.stored(1))
        zero = self.op("Sub", zero, self.stored(SIDE))
        start, limit = (self.rng.randrange(-3, 4) for _ in "ab")
        ends = self.op("Add", zero, self.stored(start)), self.stored(limit)
        places = self.op("Range", *ends, self.stored(1 if limit > start else -1))
        return self.op("Gather", x, places, axis=2)

    def body(self, kind):
        x = self.op("MatMul", "x", self.weight(SIDE, SIDE))
        if self.now_and_then(0.3):
            x = self.pair("Add", x, self.rng.choice(["x", self.scale()]))
        y = getattr(self, kind)(x)
        return "\n".join([*self.lines, f"y = Flatten({y})"])


@pytest.mark.parametrize(
    ("kind", "files"), [("norm", 1500), ("gelu", 200), ("whole_numbers", 600), ("moved", 1000)]
)
def test_each_is_refused_or_agrees_with_the_optimised_runtime(upload, runtime, kind, files):
    onnxruntime.set_default_logger_severity(4)
    seen = Counter()
    for seed in range(files):
        text = Near(seed)
        body = text.body(kind)
        declared = f"float[{text.rng.choice(['1', 'N']) if kind == 'moved' else 1},{SIDE},{SIDE}]"
        main, _ = upload(body, declared, opset=19, **text.tensors)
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
        assert ours.shape == theirs.shape, (seed, body)
        # A quotient by nearly nothing magnifies rounding.
        assert np.allclose(ours, theirs, rtol=1e-2, atol=1e-3 * np.abs(ours).max()), (seed, body)
    assert seen["run"] > files / 4, seen


@pytest.mark.parametrize(
    ("noted", "is_asked_for", "is_read"),
    [
        (["N", 8], True, True),
        ([5, "L"], False, True),
        ([1, 8], True, False),
        (["N", 0], True, False),
        (["N", 4], False, False),
        (["N", 8, 1], False, False),
    ],
)
def test_a_shape_that_the_file_notes_is_true_or_harmless(
    upload, runtime, noted, is_asked_for, is_read
):
    def note(model):
        model.graph.value_info.append(onnx.helper.make_tensor_value_info("h", 1, noted))

    between = "s = Shape(h) q = Reshape(h, s)" if is_asked_for else "q = Relu(h)"
    main, _ = upload(f"h = Abs(x) {between} y = MatMul(q, w)", "float[N,L]", edit=note, w=(8, 2))

    if is_read:
        graph = read(main, input_shape=(8,)).graph
        assert_computes(graph, lambda x: torch.from_numpy(runtime(main.path, x)))
    else:
        assert "value_info" in refusal(main, "unsupported_operator", input_shape=(8,))


@pytest.mark.parametrize("power", [1, 3])
def test_a_layer_norm_may_follow_a_mean(upload, runtime, power):
    pooled = "q = Pow(x, p) a = ReduceMean<keepdims=0>(q, one) h = Pow(a, r)"
    pooled = pooled if power > 1 else "h = ReduceMean<keepdims=0>(x, one)"
    body = f"""{pooled} m = ReduceMean(h, one) c = Sub(h, m) s = Pow(c, two) v = ReduceMean(s, one)
        e = Add(v, two) d = Sqrt(e) n = Div(c, d) y = MatMul(n, w)"""
    numbers = {name: np.float32(n) for name, n in {"p": power, "r": 1 / power, "two": 2}.items()}
    main, _ = upload(body, "float[N,5,4]", one=np.array([1]), w=(4, 2), **numbers)

    assert_computes(read(main).graph, lambda x: torch.from_numpy(runtime(main.path, x)))


@pytest.mark.parametrize("root", [2**0.5, 1.41421])
def test_a_gelus_rounded_root_is_a_departure(upload, root):
    body = "a = Div(x, root) e = Erf(a) g = Add(e, one) p = Mul(x, g) h = Mul(p, half)"
    numbers = {"root": np.float32(root), "one": np.float32(1), "half": np.float32(0.5)}
    main, _ = upload(f"{body} y = MatMul(h, w)", w=(4, 2), **numbers)

    departures = departures_of(read(main).info.model_dump())

    assert codes(departures) == ({"nearly_gelu"} if root != 2**0.5 else set())


def test_a_scaler_is_not_broadcast(upload):
    def add_domain(model):
        model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))

    scaler = "h = ai.onnx.ml.Scaler<offset=[0.0,0.0,0.0], scale=[1.0,-1.0,0.0]>(x)"
    body = f"{scaler} s = ReduceSum<keepdims=0>(h, last) y = MatMul(s, w)"
    main, _ = upload(body, "float[N,3,1]", edit=add_domain, last=np.array([2]), w=(3, 2))

    assert "Scaler" in refusal(main, "unsupported_operator")
