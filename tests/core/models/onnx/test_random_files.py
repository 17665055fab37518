"""Whatever odd thing a file does, it is refused or read as ONNX Runtime runs it."""

from collections import Counter

import numpy as np
import onnxruntime
import pytest
import torch

from certmark_core.graph.hits import margin_of
from certmark_core.graph.interpreter import logits
from certmark_core.schemas.errors import InputError
from support.model_files import codes, read
from support.onnx_writing import TYPES, RandomText

pytestmark = pytest.mark.slow

FILES, SIDE = 1000, 8


class Text(RandomText):
    """A classifier, one random part after another."""

    def batch(self, x="x"):
        return self.op("Shape", x, end=1)

    def window(self, x):
        pick = self.rng.choice
        kernel, strides = [pick([1, 2, 3]) for _ in "hw"], [pick([1, 2, 3, 4, 5]) for _ in "hw"]
        attrs = pick(
            [
                {"auto_pad": pick(["SAME_UPPER", "SAME_LOWER", "VALID"])},
                {"pads": [pick([0, 0, 1, 2]) for _ in range(4)]},
            ]
        )
        if self.rng.random() < 0.2:
            attrs["dilations"] = [pick([1, 2]), pick([1, 2])]
        op = pick(["Conv", "Conv", "MaxPool", "AveragePool", "Pad"])
        if op == "Conv":
            return self.op(op, x, self.weight(2, 2, *kernel), strides=strides, **attrs)
        if op == "Pad":
            widths = [pick([-1, 0, 1, 3]) * (at % 4 > 1) for at in range(8)]
            return self.op(op, x, self.stored(widths), mode=pick(["constant", "edge", "reflect"]))
        attrs |= {"count_include_pad": pick([0, 1])} if op == "AveragePool" else {}
        return self.op(op, x, kernel_shape=kernel, strides=strides, ceil_mode=pick([0, 1]), **attrs)

    def features(self, x):
        """Two rows of the map, however large it is, as (N, 4)."""
        pooled = self.op("Concat", *(self.op(op, x) for op in POOLS), axis=1)
        shape = self.op("Concat", self.batch(), self.stored([-1]), axis=0)
        match self.rng.randrange(5):
            case 0:
                return self.op("Reshape", pooled, shape)
            case 1:
                return self.op("Reshape", self.op("Squeeze", pooled), self.stored([-1, 4]))
            case 2:
                cut = [self.stored([end]) for end in (0, self.rng.choice([5, 2**63 - 1]), 0)]
                return self.op("Flatten", self.op("Slice", pooled, *cut))
        return self.op("Flatten", pooled)

    def number(self):
        """A float32 constant that takes some working out."""
        pick, big = self.rng.choice, 2 ** self.rng.choice([4, 24, 30])
        match self.rng.randrange(8):
            case 0:
                ends = [self.cast(self.stored(big + n), "double") for n in (pick([1, 3]), 2)]
                return self.cast(self.op("Sub", *ends), "float")
            case 1:
                ends = [self.stored(value, np.float64) for value in (1 + pick([1e-9, -1e-9]), 1)]
                gap = self.op("Mul", self.op("Sub", *ends), self.stored(1e9, np.float64))
                return self.op("CastLike", gap, "x")
            case 2:
                return self.cast(self.real(pick([-2.7, 1.5, 300.0])), pick([*TYPES]), "float")
            case 3:
                left, right = self.stored(pick([-7, 7])), self.stored(pick([-2, 2, 3]))
                return self.cast(self.op(pick(["Div", "Mod"]), left, right), "float")
            case 4:
                op = pick(["Greater", "Less", "Equal", "Div", "Sub", "Max"])
                found = self.cast(
                    self.op(op, self.batch(), self.stored([pick([1, 5, 7])])), "float"
                )
                return self.op("Sub", self.real(0.5), found)
            case 5:
                ones = self.op("Expand", self.real(1), self.batch())
                return self.op(pick(["ReduceSum", "ReduceMax"]), ones)
            case 6:
                rank = self.op("Shape", self.op("Shape", self.op("Squeeze", "x")))
                return self.op("Sub", self.cast(rank, "float"), self.real(3.5))
        return self.real(pick([-1.5, 2, 40]))

    def head(self, z):
        """The output, and for a single one the cut that its maker means, if there is one."""
        sigmoid, ends = self.op("Sigmoid", z), (self.real(1e-6), self.real(1 - 1e-6))
        return self.rng.choice(
            [
                (z, 0),
                (self.op("Tanh", z), 0),
                (sigmoid, 0.5),
                (self.op("Clip", sigmoid, *ends), 0.5),
                (self.op("HardSigmoid", z), 0.5),
                (self.op("Mul", sigmoid, self.real(0.999)), 0.5),
                (self.op("Sub", self.real(1), sigmoid), 0.5),
                (self.op("Log", sigmoid), None),
                (self.op("Relu", z), None),
                (self.op("Softmax", z, axis=self.rng.choice([1, 1, 0])), None),
                (self.op("LogSoftmax", z, axis=-1), None),
                (self.op("Log", self.op("Softmax", z)), None),
                (self.op("Transpose", z), 0),
            ]
        )

    def model(self):
        x = self.features(self.window("x"))
        if self.rng.random() < 0.15:
            x = self.cast(x, "double", "float")
        classes = self.rng.choice([1, 3])
        z = self.op("Gemm", x, self.weight(4, classes), self.weight(classes))
        y, cut = self.head(self.op("Mul", z, self.number()) if self.rng.random() < 0.6 else z)
        return "\n".join([*self.lines, f"y = Identity({y})"]), cut


POOLS = ("GlobalAveragePool", "GlobalMaxPool")
HEADS = {
    "none": lambda z: z,
    "sigmoid": torch.sigmoid,
    "softmax": lambda z: z.softmax(1),
    "log_softmax": lambda z: z.log_softmax(1),
}


def test_each_random_file_is_refused_or_agrees_at_batch_sizes_1_2_and_7(upload):
    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    seen = Counter()
    for seed in range(FILES):
        text = Text(seed)
        body, cut = text.model()
        main, _ = upload(body, f"float[N,2,{SIDE},{SIDE}]", opset=19, **text.tensors)
        x = torch.randn(7, 2, SIDE, SIDE, generator=torch.Generator().manual_seed(seed))
        try:
            model = read(main)
        except InputError as error:
            seen[error.code] += 1
            continue
        try:
            session = onnxruntime.InferenceSession(main.path, options)
            outputs = [session.run(None, {"x": x[:size].numpy()})[0] for size in (1, 2, 7)]
        except Exception:  # A job on such a file says `no_runtime`.
            seen["no runtime"] += 1
            continue
        ours = logits(model.graph, x)
        answers = ours.argmax(1).where(margin_of(ours, ours.argmax(1), model.graph.head) > 0, -1)
        for size, output in zip((1, 2, 7), outputs, strict=True):
            theirs = torch.from_numpy(output).reshape(size, -1)
            shipped = HEADS[model.graph.head](ours[:size])[:, -theirs.shape[1] :]
            close = torch.isclose(shipped, theirs, rtol=1e-3, atol=1e-4, equal_nan=True)
            # The logarithm of a probability that is all rounding says nothing.
            assert (close | (theirs < -8) & (shipped < -8)).all(), (seed, size, body)
            if theirs.shape[1] == 1:
                assert cut is not None, (seed, body)
                theirs = torch.nn.functional.pad(theirs, (1, 0), value=cut)
            clear = (answers[:size] >= 0) & (margin_of(ours, ours.argmax(1))[:size] > 1e-4)
            won = margin_of(theirs.clamp(min=-1e30), answers[:size].clamp(min=0)) > 0
            assert won[clear].all(), (seed, size, body)
        seen.update(["agreed", *codes(model.info.repairs)])

    assert seen["agreed"] > FILES / 4, seen
    kinds = "batch_dependent output_needed unsupported_operator single_probability doubles_folded"
    assert all(seen[kind] >= 5 for kind in kinds.split()), seen
