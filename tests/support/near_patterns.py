"""Random ONNX graphs that nearly are what ONNX Runtime's optimiser fuses or folds."""

import numpy as np

from support.onnx_writing import RandomText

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
