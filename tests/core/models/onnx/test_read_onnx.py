import random

import numpy as np
import onnx
import pytest
import torch

from certmark_core.graph.interpreter import logits
from certmark_core.models.onnx.onnx_model import read_onnx
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from support.model_files import codes

X = torch.rand(3, 4, generator=torch.Generator().manual_seed(0))
PRODUCT = "y = MatMul(x, w)"
CNN = """
    c = Conv <pads = [0, 1, 1, 1]> (x, w)
    n = BatchNormalization(c, scale, shift, mean, variance)
    r = Relu(n)
    p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r)
    s = Constant <value_ints = [1, -1]> ()
    f = Reshape(p, s)
    y = Gemm <transB = 1> (f, head)
"""
CNN_TENSORS = {"w": (2, 1, 3, 3), "head": (3, 4)} | dict.fromkeys(
    ("scale", "shift", "mean", "variance"), (2,)
)


@pytest.mark.parametrize(
    ("name", "data", "correct"),
    [
        ("mnist-net_256x2", "mnist", 978),
        ("Convnet_maxpool", "mnist", 976),
        ("cifar10_small", "cifar10", 619),
        ("resnet_2b", "cifar10", 690),
    ],
)
def test_published_networks_get_onnx_runtimes_counts(shared, name, data, correct):
    model = read_onnx(NamedFile(name, shared / f"models/onnx/{name}.onnx"), [], None)
    images = np.load(shared / f"data/{data}-test.npz")
    x = torch.from_numpy(images["x"][:1000]) / 255
    if name == "resnet_2b":
        x = (x - torch.tensor([0.4914, 0.4822, 0.4465])) / torch.tensor([0.2471, 0.2435, 0.2616])
        x = x.permute(0, 3, 1, 2)

    predicted = logits(model.graph, x.reshape(1000, *model.info.input_shape)).argmax(1)

    assert (predicted.numpy() == images["y"][:1000]).sum() == correct
    assert not model.info.warnings


def test_a_baked_batch_is_freed_and_statistics_are_buffers(upload, runtime):
    main, _ = upload(CNN, "float[1,1,4,4]", **CNN_TENSORS)
    x = torch.randn(5, 1, 4, 4, generator=torch.Generator().manual_seed(0))

    model = read_onnx(main, [], None)

    expected = np.concatenate([runtime(main.path, row[None]) for row in x])
    np.testing.assert_allclose(logits(model.graph, x), expected, rtol=1e-5)
    assert codes(model.info.repairs) == {"batch_freed"}
    assert list(model.info.weights) == ["w", "head", "scale", "shift"]
    assert list(model.info.buffers) == ["mean", "variance"]


def test_shape_arithmetic_is_folded_away(upload):
    body = """
        shape = Shape(x)
        n = Gather(shape, zero)
        wanted = Concat <axis = 0> (n, rest)
        flat = Reshape(x, wanted)
        product = MatMul(flat, w)
        y = Add(product, b)
    """
    files = upload(body, "float[N,2,2]", zero=[0], rest=[-1], w=(4, 3), b=(3,))

    graph = read_onnx(*files, None).graph

    assert sorted(node.op for node in graph.nodes) == ["linear", "permute", "reshape"]
    expected = X @ graph.weights["w"] + graph.weights["b"]
    torch.testing.assert_close(logits(graph, X.reshape(3, 2, 2)), expected)


def test_a_weight_used_twice_counts_once_and_moves_in_both_places(upload):
    model = read_onnx(*upload("h = MatMul(x, w) v = Identity(w) y = MatMul(h, v)", w=(4, 4)), None)

    assert model.info.dimension == 16
    torch.testing.assert_close(logits(model.graph, X, {"w": 3 * torch.eye(4)}), 9 * X)


def test_weights_are_told_from_constants(upload, runtime):
    body = """
        centred = Sub(x, mean)
        h = MatMul(centred, w)
        k = Constant <value = float[4] {1, 2, 3, 4}> ()
        g = Mul(h, k)
        half = Mul(g, factor)
        capped = Clip(half, , six)
        z = MatMul(capped, head)
        y = Add(z, bias)
    """
    tensors = {"mean": (4,), "w": (4, 4), "factor": (), "head": (4, 1), "bias": (1,)}
    main, _ = upload(body, six=np.float32(6), unused=(9,), **tensors)

    model = read_onnx(main, [], None)

    assert list(model.info.weights) == ["w", "head", "bias", "k"]
    assert list(model.info.buffers) == ["mean"]
    fixed = {each.code: each.message.split(": ")[-1] for each in model.info.warnings}
    assert fixed == {"fixed_preprocessing": "mean.", "fixed_scalar": "factor."}
    np.testing.assert_allclose(logits(model.graph, X), runtime(main.path, X), rtol=1e-5)


@pytest.mark.parametrize("op", ["Sub", "Div"])
@pytest.mark.parametrize(("x", "shape"), [("float[N,4]", None), ("float[N,D]", (4,))])
def test_prototypes_that_meet_the_raw_input_are_weights(upload, runtime, op, x, shape):
    body = f"""
        centred = Sub(x, mean)
        row = Unsqueeze(centred, one)
        apart = {op}(row, prototypes)
        y = ReduceL2 <keepdims = 0> (apart, two)
    """
    main, _ = upload(body, x, mean=(4,), prototypes=(3, 4), one=[1], two=[2])

    model = read_onnx(main, [], shape)

    assert (list(model.info.weights), list(model.info.buffers)) == (["prototypes"], ["mean"])
    np.testing.assert_allclose(logits(model.graph, X), runtime(main.path, X), rtol=1e-5)


def test_a_tensor_shared_by_a_scale_and_a_variance_is_a_trainable_weight(upload, runtime):
    main, _ = upload("y = BatchNormalization(x, ones, b, b, ones)", ones=(4,), b=(4,))
    graph = read_onnx(main, [], None).graph
    weights = {name: each.clone().requires_grad_() for name, each in graph.weights.items()}

    logits(graph, X, weights, training=True).sum().backward()

    assert weights["ones"].grad.abs().min() > 0
    np.testing.assert_allclose(logits(graph, X), runtime(main.path, X), rtol=1e-5)


@pytest.mark.parametrize(
    ("ending", "opset", "code"),
    [
        ("y = Softmax(z)", 9, "softmax_removed"),
        ("y = LogSoftmax <axis = -1> (z)", 18, "softmax_removed"),
        ("p = Softmax(z) q = Log(p) y = Flatten(q)", 18, "softmax_removed"),
        ("y = Sigmoid(z)", 18, "sigmoid_removed"),
    ],
)
def test_final_probabilities_become_logits(upload, ending, opset, code):
    model = read_onnx(*upload(f"z = MatMul(x, w) {ending}", opset=opset, w=(4, 3)), None)

    torch.testing.assert_close(logits(model.graph, X), X @ model.graph.weights["w"])
    assert codes(model.info.repairs) == {code}


def test_half_precision_and_training_mode_are_repaired(upload):
    w = np.full((4, 2), 0.1, np.float16)
    body = "d = Dropout(x, ratio, on) y = MatMul(d, w)"

    model = read_onnx(*upload(body, "float16[N,4]", w=w, ratio=np.float16(0.5), on=True), None)

    torch.testing.assert_close(logits(model.graph, X), X @ torch.from_numpy(w).float())
    assert codes(model.info.repairs) == {"precision_changed", "evaluation_mode"}


def test_open_sizes_need_an_input_shape_that_agrees_with_the_file(upload):
    files = upload("p = GlobalAveragePool(x) y = Conv(p, w)", "float[N,3,H,W]", w=(2, 3, 1, 1))

    assert read_onnx(*files, (3, 5, 7)).info.input_shape == (3, 5, 7)
    for shape in (None, (1, 5, 7), (3, 5)):
        with pytest.raises(InputError, match="input_shape"):
            read_onnx(*files, shape)


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        ("a = Sin(x) b = my.Thing(a) y = Tan(b)", {}, r"Sin, Tan, my\.Thing\."),
        ("z = MatMul(x, w) y = Softmax <axis = 0> (z)", {}, "rest of its batch"),
        (
            "z = MatMul(x, w) y = Softmax <axis = 0> (z)",
            {"x": "float[1,4]"},
            "not over the classes",
        ),
        ("y = MatMul(x, absent)", {}, "absent is missing"),
        ("y = MatMul <novel = 1> (x, w)", {}, "MatMul.*novel"),
        ("y = Relu(x)", {}, "no weights"),
        ("y = Relu(w)", {}, "does not depend on its input"),
        ("v = Cast <to = 1> (w) y = MatMul(x, v)", {"w": np.ones((4, 3), "i1")}, "quantised"),
        (PRODUCT, {"w": np.full((4, 3), np.nan, "f")}, "tensor w holds NaN"),
        (PRODUCT, {"opset": 6}, "opset"),
        (PRODUCT, {"opset": 99}, "opset"),
        (PRODUCT, {"x": "uint8[N,4]"}, "type uint8"),
        (PRODUCT, {"x": "float[N,4] mask, float[N,4]"}, "2 inputs: mask, x"),
        (PRODUCT, {"x": "float[1,100000,100000,4]"}, "elements in one value"),
        (PRODUCT, {"edit": lambda m: m.graph.initializer[0].dims.append(10**9)}, "stored elements"),
        (PRODUCT, {"edit": lambda m: [m.graph.node.add() for _ in range(20_000)]}, "operators;"),
        ("c = ConstantOfShape(s) y = Add(x, c)", {"s": [10**6, 10**6, 4]}, "constant elements"),
        ("c = Range(a, b, a) y = Gather(x, c)", {"a": 1, "b": 10**12}, "constant elements"),
    ],
)
def test_a_model_that_cannot_be_read_exactly_is_refused(upload, body, options, message):
    with pytest.raises(InputError, match=message):
        read_onnx(*upload(body, **{"w": (4, 3)} | options), None)


def test_a_file_of_countless_tiny_messages_is_refused_unparsed(tmp_path):
    model = onnx.ModelProto(ir_version=10).SerializeToString()
    (tmp_path / "m").write_bytes(model + b"\x72\x00" * 1_000_001)

    with pytest.raises(InputError, match="fields"):
        read_onnx(NamedFile("m.onnx", tmp_path / "m"), [], None)


def external(key, value):
    def edit(model):
        entries = model.graph.initializer[-1].external_data
        next(entry for entry in entries if entry.key == key).value = value

    return edit


def test_external_data_is_found_by_its_uploaded_name_alone(upload, runtime, tmp_path):
    main, (data,) = upload(PRODUCT, external="3f2a9c1e-77b0", w=(4, 3))
    expected = runtime(main.path, X)
    with pytest.raises(InputError, match="3f2a9c1e-77b0, and the upload has no files"):
        read_onnx(main, [], None)
    moved = NamedFile(f"artifacts/{data.name}", data.path.rename(tmp_path / "blob"))

    np.testing.assert_allclose(logits(read_onnx(main, [moved], None).graph, X), expected, 1e-5)
    with pytest.raises(InputError, match=r"does not use: notes\.txt"):
        read_onnx(main, [moved, NamedFile("notes.txt", main.path)], None)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (external("location", "../data"), "outside the upload"),
        (external("location", "/data"), "outside the upload"),
        (external("location", "..\\data"), "outside the upload"),
        (external("location", "other\0/data"), "outside the upload"),
        (external("offset", "49"), "too short"),
        (external("offset", "-1"), "too short"),
        (external("offset", "0"), "overlap"),
    ],
)
def test_bad_external_data_is_refused(upload, edit, message):
    files = upload("y = Gemm(x, w, b)", external="data", edit=edit, w=(4, 3), b=(3,))

    with pytest.raises(InputError, match=message):
        read_onnx(*files, None)


def test_damaged_bytes_give_a_refusal_or_onnx_runtimes_reading(upload, runtime, tmp_path):
    main, _ = upload(CNN, "float[1,1,4,4]", **CNN_TENSORS)
    sound, rng, compared, refused = main.path.read_bytes(), random.Random(0), 0, 0
    torch.manual_seed(0)
    for _ in range(1500):
        content = bytearray(sound)
        at = rng.randrange(len(content))
        content[at : at + rng.choice([1, 1, 1, 4, 999])] = [rng.choice([0, 1, 2, 3, 127, 255])]
        main.path.write_bytes(content)
        try:
            model = read_onnx(main, [], None)
        except InputError as error:
            assert str(error).isprintable()  # noqa: PT017
            refused += 1
            continue
        model.save(tmp_path)
        x = torch.rand(1, *model.info.input_shape)
        ours = logits(model.graph, x)
        try:
            expected = runtime(main.path, x)
        except Exception:  # The runtime also checks parts of the file that we have no use for.
            continue
        scale = np.abs(expected).max()
        np.testing.assert_allclose(ours, expected.reshape(ours.shape), atol=1e-4 * scale)
        compared += 1
    assert refused > 500
    assert compared > 100


def test_attention_in_half_precision_is_refused(upload):
    body = """q = Reshape(x, heads) h = Attention <softmax_precision = 10> (q, q, q)
        y = Flatten(h)"""

    with pytest.raises(InputError, match="in a narrower type"):
        read_onnx(*upload(body, heads=[-1, 1, 2, 2], opset=23), None)


def test_statistics_in_half_precision_are_refused(upload):
    body = "h = LayerNormalization <stash_type = 10> (x, s) y = MatMul(h, w)"

    with pytest.raises(InputError, match="statistics in a narrower type"):
        read_onnx(*upload(body, s=(4,), w=(4, 3)), None)
