"""Draws are counted only for a file whose own runtime gives the same hits under noise."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from certmark_core.schemas.errors import InputError
from support.local_jobs import LocalInputs, run_request
from support.model_files import Files, codes
from support.onnx_text import save_onnx

X, Y = np.tile(np.eye(3, dtype="f") * 0.8 + 0.1, (2, 1)), np.arange(6) % 3
NUMBERS = {"zero": "0", "one": "1", "big": "1e30", "far": "-40", "offset": "1e5"}
# Without noise `top` is 0, and with it, more.
GATE = "h = MatMul(x, gates) r = Relu(h) top = ReduceMax(r, axis)"
GATES = np.random.default_rng(0).uniform(-0.002, -0.001, (3, 64))
# ONNX's Clip turns an infinity into the largest number, and we keep it.
CLIP = "huge = Exp(open) cut = Clip(huge, zero) a = Div(cut, big) c = Div(a, big) ours = Tanh(c)"
# ONNX Runtime's sigmoid is 0 long before PyTorch's.
SIGMOID = (
    "low = Mul(flag, far) tiny = Sigmoid(low) more = Mul(tiny, big) up = Min(more, one) "
    "ours = Mul(up, flag)"
)
NEGATED = "flip = Mul(loss, z) once = Sub(z, flip) y = Sub(once, flip)"


def gated_file(folder, step=SIGMOID, ending=NEGATED, gate=GATE, gates=GATES):
    """Once noise opens the gate, `loss` is 1 in ONNX Runtime, and still 0 for us."""
    constants = [f"{name} = Constant<value = float {{{n}}}>()" for name, n in NUMBERS.items()]
    body = (
        f"axis = Constant<value = int64[1] {{1}}>() {' '.join(constants)} z = MatMul(x, w) {gate} "
        f"open = Mul(top, big) flag = Min(open, one) {step} loss = Sub(flag, ours) {ending}"
    )
    return save_onnx(folder / "gated.onnx", body, 3, 3, w=np.eye(3), gates=gates)


def inputs_of(path, x=X):
    np.savez(data := path.parent / "data.npz", x=x, y=Y)
    return LocalInputs(path.parent).add_model(path).add_dataset("triggers", data)


def run(inputs, kind="certify_watermark", **fields):
    return run_request({"kind": kind, "model": "m", "triggers": "t", **fields}, inputs)


def assert_refused_only_under_noise(inputs):
    assert run(inputs, "verify_ownership").result.matches == len(Y)
    with pytest.raises(InputError, match="under noise"):
        run(inputs, noise_std=0.01, samples=60)


@pytest.mark.parametrize(
    ("step", "ending"),
    [
        (CLIP, NEGATED),
        (SIGMOID, NEGATED),
        # Scores of this size count as close, whichever of them is the best.
        (SIGMOID, NEGATED.replace("y =", "out =") + " y = Add(out, offset)"),
        (SIGMOID, "power = Mul(loss, big) infinite = Exp(power) y = Mul(z, infinite)"),
    ],
    ids=["clip", "sigmoid", "behind an offset", "infinite scores"],
)
def test_a_file_that_departs_from_our_reading_only_under_noise_is_found(tmp_path, step, ending):
    inputs = inputs_of(gated_file(tmp_path, step, ending))

    assert run(inputs, noise_std=1e-6, samples=60).draft is not None
    assert_refused_only_under_noise(inputs)


def test_equal_weights_that_are_no_copies_get_noise_of_their_own(tmp_path):
    gate = "h = MatMul(x, gates) p, q = Split<axis=1, num_outputs=2>(h) d = Sub(p, q) top = Abs(d)"
    model = onnx.load(path := gated_file(tmp_path, gate=gate, gates=np.full((3, 2), 0.5)))
    for each in (*model.graph.input, *model.graph.output):
        each.type.tensor_type.shape.dim[0].dim_value = 2
    onnx.save(model, path)

    assert_refused_only_under_noise(inputs_of(path))


def test_a_copy_of_a_weight_for_each_row_is_a_departure_under_noise(tmp_path):
    path = save_onnx(
        tmp_path / "m.onnx", "z = MatMul(x, w) y = Add(z, b)", 3, 3, w=np.eye(3), b=np.zeros((3, 3))
    )
    model = onnx.load(path)
    for each in (*model.graph.input, *model.graph.output):
        each.type.tensor_type.shape.dim[0].dim_value = 3
    onnx.save(model, path)

    def departures(**settings):
        return [each.code for each in run(inputs_of(path), **settings).result.basis.departures]

    assert departures(noise_std=0.01, samples=60) == ["repeated_weights"]
    assert departures(method="interval", norm="inf") == []


def test_hits_that_only_a_folded_batch_norm_gives_are_not_counted(tmp_path):
    """In float32, 2²⁶ swallows what is added to it, unless the two layers are merged first."""
    network = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.AvgPool2d(16), nn.Flatten())
    network[0].weight.data = torch.eye(3).view(3, 3, 1, 1)
    network[0].bias.data.fill_(2.0**26)
    network[1].running_mean.fill_(2.0**26)
    x = np.tile(X[:, :, None, None], (1, 1, 16, 16))
    assert not network.eval()(torch.from_numpy(x)).any()

    with pytest.raises(InputError, match="under noise"):
        run(
            inputs_of(Files(tmp_path).pt2(network, x.shape[1:]).path, x), noise_std=0.01, samples=60
        )


def test_hits_that_only_a_layer_in_float64_gives_are_not_counted(tmp_path):
    """A wide layer's noise is drawn on its outputs, in float64. Only there is f(3a) = 3f(a)."""
    numbers = {"zero": 0, "one": 1, "three": 3, "least": 1e-4, "big": 1e6}
    body = (
        " ".join(f"{name} = Constant<value = float {{{n}}}>()" for name, n in numbers.items())
        + " axis = Constant<value = int64[1] {1}>() last = Constant<value = int64[1] {2}>() "
        "times = Constant<value = int64[2] {1, 1024}>() z = MatMul(x, w) s = ReduceSum(x, axis) "
        "n = Mul(s, zero) o = Add(n, one) row = Tile(o, times) a = Unsqueeze(row, axis) "
        "b = Mul(a, three) both = Concat<axis=1>(a, b) f = MatMul(both, wide) "
        "p, q = Split<axis=1, num_outputs=2>(f) thrice = Mul(p, three) d = Sub(q, thrice) "
        "e = Abs(d) gap = ReduceMean<keepdims=0>(e, last) over = Sub(gap, least) r = Relu(over) "
        f"g = Mul(r, big) loss = Min(g, one) {NEGATED}"
    )
    # The second is so near the largest weight for which noise is moved that a draw passes it.
    for size in (32, 40.953125):
        wide = np.repeat([size, -size], 512)[:, None].repeat(128, 1)
        path = save_onnx(tmp_path / "m.onnx", body, 3, 3, w=np.eye(3), wide=wide)

        assert_refused_only_under_noise(inputs_of(path))


def plain_file(folder, body="y = MatMul(x, w)"):
    return save_onnx(folder / "plain.onnx", body, 3, 3, w=np.eye(3))


def test_the_smoothed_ownership_test_is_compared_too(tmp_path):
    certificate = run(inputs_of(plain_file(tmp_path)), noise_std=0.01, samples=60).draft.claims

    def tested(path):
        inputs = inputs_of(path)
        inputs.certificates["certificate"] = certificate
        return run(inputs, "verify_ownership", certificate="c").result

    assert tested(plain_file(tmp_path)).smoothed.matches == len(Y)
    with pytest.raises(InputError, match="under noise"):
        tested(gated_file(tmp_path))


def test_an_ownership_test_says_that_it_is_about_single_inputs(tmp_path):
    body = "row = Constant<value = int64[2] {1, 3}>() r = Reshape(x, row) y = MatMul(r, w)"

    result = run(inputs_of(plain_file(tmp_path, body)), "verify_ownership").result

    assert "one_input_at_a_time" in codes(result.warnings)
