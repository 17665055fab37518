"""Write an ONNX graph in its text form, one node after another."""

import random

import numpy as np

TYPES = {"float": 1, "uint8": 2, "int8": 3, "int32": 6, "int64": 7, "bool": 9, "double": 11}


class RandomText:
    """Each method returns the name of what it adds. The `upload` fixture takes the result."""

    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.lines, self.tensors = [], {}

    def op(self, op, *operands, **attrs):
        listed = ", ".join(f"{k} = {v!r}".replace("'", '"') for k, v in attrs.items())
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {op} {f'<{listed}>' * bool(attrs)} ({', '.join(operands)})")
        return name

    def stored(self, value, dtype=np.int64):
        self.tensors[name := f"t{len(self.tensors)}"] = np.asarray(value, dtype)
        return name

    def real(self, value):
        return self.stored(value, np.float32)

    def weight(self, *shape):
        return self.real(self.numbers.normal(size=shape))

    def cast(self, x, *types):
        for each in types:
            x = self.op("Cast", x, to=TYPES[each])
        return x
