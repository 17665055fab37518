"""A fault that no input of a job reaches is found when the file is read."""

from contextlib import nullcontext

import numpy as np
import onnxruntime
import pytest
import torch

from certmark_core.graph.interpreter import logits
from certmark_core.models.onnx import onnx_model
from certmark_core.models.onnx.translate import TRANSLATIONS
from certmark_core.schemas.errors import InputError
from support.model_files import assert_computes, read, refusal
from support.near_patterns import SIDE, Near
from support.onnx_writing import RandomText

FAR = np.float32(1e9)


def between_shut_gates(step):
    """`step` makes `q` from `h`. Below an input of 1e9, `h` is zero and `q` is shut out."""
    return f"""a = Sub(x, far) h = Relu(a) {step} b = Sub(q, far) c = Relu(b) d = Add(c, x)
        f = Flatten(d) y = MatMul(f, w)"""


@pytest.mark.parametrize("scale", [1, 1e9])
def test_a_misread_operator_is_refused(upload, runtime, monkeypatch, scale):
    huge = np.array([0, 0, 0, scale], "f")
    body = between_shut_gates("m = MatMul(h, k) q = Add(m, huge)")
    main, _ = upload(body, "float[N,3,4]", far=FAR, huge=huge, k=(4, 4), w=(12, 2))
    assert_computes(read(main).graph, lambda x: torch.from_numpy(runtime(main.path, x)))

    real = TRANSLATIONS["MatMul"]
    monkeypatch.setitem(
        TRANSLATIONS,
        "MatMul",
        lambda c, a, b: real(c, c.trace.add("abs", a) if a.ndim > 2 else a, b),
    )

    assert "value m otherwise" in refusal(main, "runtime_disagrees")


def test_a_channel_of_huge_numbers_hides_no_fault_in_the_others(upload, monkeypatch):
    floor, body = np.float32([-9, -9, -9, 1e12]), between_shut_gates("q = Max(h, floor)")
    main, _ = upload(body, "float[N,3,4]", far=FAR, floor=floor, w=(12, 2))
    read(main)

    real = TRANSLATIONS["Max"]
    monkeypatch.setitem(TRANSLATIONS, "Max", lambda c, a, b: real(c, c.trace.add("abs", a), b))

    assert "value q otherwise" in refusal(main, "runtime_disagrees")


@pytest.mark.parametrize(("number", "top"), [(1.0, 0.1), (2**40, 2**24 + 1), (3, 2**63 - 1)])
def test_a_wider_constant_is_clipped_in_its_own_type(upload, runtime, number, top):
    body = """c = Clip(number, "", top) d = Sub(c, near) k = Cast<to=1>(d)
        h = Add(x, k) y = MatMul(h, w)"""
    near = type(top)(np.float32(min(number, top)))
    main, _ = upload(body, number=np.array(number), top=np.array(top), near=near, w=(4, 2))

    assert_computes(read(main).graph, lambda x: torch.from_numpy(runtime(main.path, x)))


def test_a_convolution_is_tried_behind_the_relu_that_is_fused_into_it(upload, monkeypatch):
    body = between_shut_gates("v = Conv<pads=[1,1,1,1]>(h, k, shut) q = Relu(v)")
    tensors = {"k": (16, 16, 3, 3), "shut": np.full(16, -200, "f"), "w": (256, 2)}
    main, _ = upload(body, "float[N,16,4,4]", far=FAR, **tensors)
    read(main)

    real = TRANSLATIONS["Conv"]
    monkeypatch.setitem(TRANSLATIONS, "Conv", lambda c, *o, pads: real(c, *o, pads=[2, 0, 0, 2]))

    refusal(main, "runtime_disagrees")


def test_a_misread_constant_is_refused_where_no_random_operand_would_show_it(upload, monkeypatch):
    body = 'top = Abs(far) h = Clip(x, "", top) y = MatMul(h, w)'
    main, _ = upload(body, far=FAR, w=(4, 2))
    read(main)

    monkeypatch.setitem(TRANSLATIONS, "Abs", lambda c, x: x.nextafter(2 * x))

    assert "value top otherwise" in refusal(main, "runtime_disagrees")


@pytest.mark.parametrize(
    "infinite",
    [
        "z = Max(under, zero) i = Div(one, z)",
        "i = Log(zero)",
        "n = Neg(w) m = Add(w, n) z = ReduceSum<keepdims=0>(m) i = Div(one, z)",
    ],
)
def test_no_constant_is_worked_out_through_an_infinity(upload, infinite):
    numbers = {"under": np.float32(-0.0), "zero": np.float32(0), "one": np.float32(1)}
    body = f"{infinite} s = Tanh(i) h = Mul(x, s) y = MatMul(h, w)"
    main, _ = upload(body, w=(4, 2), **numbers)

    assert "infinite" in refusal(main, "unsupported_operator")


def test_a_pool_whose_window_can_hold_only_padding_is_refused(upload):
    pool = "h = MaxPool<kernel_shape=[1,2], dilations=[1,2], pads=[0,1,0,1]>(x)"
    main, _ = upload(f"{pool} f = Flatten(h) y = MatMul(f, w)", "float[N,1,3,1]", w=(3, 2))

    assert "dilation wider" in refusal(main, "unsupported_operator")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "files"), [("norm", 600), ("moved", 600)])
def test_the_optimisers_faults_are_found_without_the_list_of_them(
    upload, runtime, monkeypatch, kind, files
):
    """The file's own scores show each fault. The reader gets a file that shuts them out."""
    onnxruntime.set_default_logger_severity(4)
    monkeypatch.setattr(onnx_model, "require_no_wrong_fusion", lambda *_: None)
    monkeypatch.setattr(onnx_model, "require_believed_shapes", lambda *_: None)
    x = torch.randn(1, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
    faults = 0
    for seed in range(files):
        text = Near(seed)
        body, declared = text.body(kind), f"float[1,{SIDE},{SIDE}]"
        main, _ = upload(body, declared, opset=19, **text.tensors)
        try:
            with monkeypatch.context() as untried:
                untried.setattr(onnx_model, "require_same_pieces", lambda *_: [])
                ours = logits(read(main).graph, x).numpy()
            theirs = runtime(main.path, x)
        except Exception:  # The reader refuses it, or the runtime does.
            continue
        near = 1e-3 * np.abs(ours).max()
        is_misrun = ours.shape != theirs.shape or not np.allclose(ours, theirs, 1e-2, near)
        shut = body.replace("y = Flatten(", "open = Flatten(") + " y = Min(open, far)"
        main, _ = upload(shut, declared, opset=19, far=-FAR, **text.tensors)
        with pytest.raises(InputError, match="random operands") if is_misrun else nullcontext():
            read(main)
        faults += is_misrun
    assert faults > 0


class Branches(RandomText):
    """Layers that read any earlier value, which the optimiser fuses, shares and lays out anew."""

    def layer(self, values, width):
        pick = self.rng.choice
        x, other = pick(values[-3:]), pick(values)
        positive = self.real(self.numbers.uniform(0.5, 2, width))
        each = self.weight(width)
        return pick(
            [
                lambda: self.op("Conv", x, self.weight(width, width, 3, 3), pads=[1] * 4),
                lambda: self.op("Conv", x, self.weight(width, width, 1, 1), each),
                lambda: self.op("Conv", x, self.weight(width, 1, 3, 3), pads=[1] * 4, group=width),
                lambda: self.op("BatchNormalization", x, each, each, self.weight(width), positive),
                lambda: self.op(pick(["Relu", "Relu", "Sigmoid", "Tanh", "Identity"]), x),
                lambda: self.op(pick(["Add", "Add", "Mul", "Sub"]), x, other),
                lambda: self.op(pick(["Add", "Mul"]), x, self.weight(width, 1, 1)),
                lambda: self.op("Mul", x, self.op("Sigmoid", x)),
                lambda: self.op("Mul", x, self.op("GlobalAveragePool", other)),
                lambda: self.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4),
                lambda: self.op("Transpose", x, perm=[0, 1, 3, 2]),
                lambda: self.op("MatMul", x, self.weight(4, 4)),
                lambda: self.op("Reshape", x, self.op("Shape", other)),
                lambda: self.op(
                    "Conv", self.op("Concat", x, other, axis=1), self.weight(width, 2 * width, 1, 1)
                ),
            ]
        )()


@pytest.mark.slow
def test_no_honest_network_is_refused(upload):
    for seed in range(400):
        text, values = Branches(seed), ["x"]
        width = text.rng.choice([3, 4, 8, 16, 32])
        for _ in range(text.rng.randrange(2, 14)):
            values.append(text.layer(values, width))
        last = text.op("Flatten", text.op("Add", values[-1], text.rng.choice(values)))
        body = " ".join([*text.lines, f"y = MatMul({last}, {text.weight(16 * width, 2)})"])
        main, _ = upload(body, f"float[N,{width},4,4]", **text.tensors)

        assert read(main).graph.classes == 2


def test_no_constant_is_folded_that_the_runtime_rounds_otherwise(upload):
    """The optimiser turns (1 / 25) · 5 into 5 / 25, and square roots differ in the last digit."""
    numbers = {name: np.float32(n) for name, n in {"one": 1, "n": 25, "five": 5}.items()}
    assert numbers["one"] / numbers["n"] * numbers["five"] != numbers["five"] / numbers["n"]

    def clipped_at(top):
        return upload(f'{top} h = Clip(x, "", top) y = MatMul(h, w)', w=(4, 2), **numbers)[0]

    for top in ("a = Div(one, n) b = Identity(a) top = Mul(five, b)", "top = Sqrt(five)"):
        assert "rounding" in refusal(clipped_at(top), "unsupported_operator")
    assert read(clipped_at("a = Div(five, n) r = Sqrt(n) top = Div(a, r)")).graph.classes == 2


def test_a_default_setting_is_the_float32_number_that_the_file_could_store(upload):
    body = "a = LeakyRelu(x) b = Mul(x, slope) h = Sub(a, b) y = MatMul(h, w)"
    graph = read(upload(body, slope=np.float32(0.01), w=(4, 2))[0]).graph

    assert not logits(graph.to("cpu", torch.float64), -torch.ones(1, 4).double()).any()


def test_attention_may_be_masked_by_a_constant(upload, runtime):
    mask = np.triu(np.ones((3, 3), bool), 1)
    body = "s = Where(mask, least, x) p = Softmax(s) f = Flatten(p) y = MatMul(f, w)"
    main, _ = upload(body, "float[N,3,3]", mask=mask, least=np.float32(-np.inf), w=(9, 2))

    assert_computes(read(main).graph, lambda x: torch.from_numpy(runtime(main.path, x)))
