"""Nothing is drafted unless the runtime, the fast path and the plain interpreter agree."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from certmark_core.graph import kernels
from certmark_core.graph.operators import RULES
from certmark_core.jobs import second_opinion
from certmark_core.jobs.protocol import load_job
from certmark_core.models.aten.lowering import LOWERINGS
from certmark_core.models.onnx import onnx_model
from certmark_core.models.onnx.translate import TRANSLATIONS
from certmark_core.models.pt2 import pt2_model
from certmark_core.models.runtime import Runtime
from certmark_core.noise.gaussian import Gaussian
from certmark_core.schemas.errors import InputError
from certmark_core.smoothing import activations, batches, counting
from certmark_core.smoothing.sampler import Draws
from certmark_core.watermark.trial import make_trial
from support.local_jobs import LocalInputs, run_job, run_request
from support.model_files import Files, codes
from support.onnx_text import save_onnx

JOBS = {
    "inputs": {"kind": "certify_inputs", "dataset": "d", "epsilon": 1e-3},
    "float32": {"kind": "certify_inputs", "dataset": "d", "epsilon": 1e-3, "arithmetic": "float32"},
    "smoothing": {"kind": "certify_watermark", "triggers": "t", "noise_std": 0.01, "samples": 60},
    "interval": {"kind": "certify_watermark", "triggers": "t", "method": "interval", "norm": "inf"},
    "ownership": {"kind": "verify_ownership", "triggers": "t"},
}
X, Y = np.eye(3, dtype="f") * 0.8 + 0.1, np.arange(3)


@pytest.fixture(autouse=True)
def _without_the_readers_trials(monkeypatch):
    """As if a reader's own trial of each piece had missed the faults that these tests plant."""
    monkeypatch.setattr(onnx_model, "require_same_pieces", lambda *_: [])
    monkeypatch.setattr(pt2_model, "require_same_calls", lambda *_: None)


def inputs_of(path, x=X, y=Y, **options):
    np.savez(data := path.parent / "data.npz", x=x, y=y)
    inputs = LocalInputs(path.parent).add_model(path, **options)
    return inputs.add_dataset("dataset", data).add_dataset("triggers", data)


def outcome(job, inputs, **settings):
    fields = JOBS[job] | settings
    return run_request({"model": "m", **fields}, inputs)


def refusal(job, inputs, **settings):
    with pytest.raises(InputError) as caught:
        outcome(job, inputs, **settings)
    return caught.value.code


def onnx_file(folder, ending="y = Relu(z)", scale=1, shift=0, **tensors):
    tensors |= {"w": scale * np.eye(3), "b": np.full(3, shift)}
    return save_onnx(folder / "m.onnx", f"z = Gemm(x, w, b) {ending}", 3, 3, **tensors)


@pytest.mark.parametrize("job", JOBS)
def test_a_misread_onnx_operator_fails_every_kind_of_job(tmp_path, monkeypatch, job):
    file = onnx_file(tmp_path, "r = Relu(z) y = Softmax(r)", scale=40)
    basis = outcome(job, inputs_of(file)).result.basis
    assert basis.compared_with[0] == f"ONNX Runtime {onnxruntime.__version__}"
    assert basis.departures == ()

    # The softmax gives the same winner, with a probability of 1 either way.
    monkeypatch.setitem(TRANSLATIONS, "Relu", lambda c, x: c.trace.add("clamp", x, min=5, max=None))

    assert refusal(job, inputs_of(file)) == "runtime_disagrees"


def test_a_misreading_that_shows_only_away_from_the_data_is_found(tmp_path, monkeypatch):
    monkeypatch.setitem(TRANSLATIONS, "Relu", TRANSLATIONS["Identity"])
    inputs = inputs_of(onnx_file(tmp_path, shift=-0.09))

    assert outcome("inputs", inputs, epsilon=1e-9).result.counts["certified"] == 3
    assert refusal("inputs", inputs, epsilon=0.05) == "runtime_disagrees"


def misread_tanh(monkeypatch):
    monkeypatch.setitem(LOWERINGS, "tanh.default", LOWERINGS["sigmoid.default"])


def test_a_misread_pt2_operator_fails_too(tmp_path, monkeypatch):
    torch.manual_seed(0)
    file = Files(tmp_path).pt2(nn.Sequential(nn.Linear(3, 3), nn.Tanh()), (3,)).path
    assert "PyTorch" in outcome("inputs", inputs_of(file)).result.basis.compared_with[0]

    misread_tanh(monkeypatch)

    assert refusal("inputs", inputs_of(file)) == "runtime_disagrees"


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("calls", torch.ones(3, dtype=torch.int64))

    def forward(self, x):
        y = super().forward(x) * self.calls
        self.calls.add_(1)
        return y


def test_a_pt2_whose_state_the_reader_missed_fails_too(tmp_path, monkeypatch):
    monkeypatch.setattr(pt2_model, "require_matching_tensors", lambda *_: None)
    program = torch.export.export(Counting().eval(), (torch.zeros(3, 3),))
    torch.export.save(program, tmp_path / "m.pt2")

    assert refusal("inputs", inputs_of(tmp_path / "m.pt2")) == "runtime_disagrees"


def test_normalisation_and_magnified_rounding_are_no_disagreement(tmp_path):
    rng = np.random.default_rng(0)
    half = rng.normal(size=(500, 3))
    tensors = {"w": np.tile(rng.normal(size=(3, 500)), 2), "v": np.r_[half + 1e-2, -half]}
    file = save_onnx(tmp_path / "m.onnx", "h = MatMul(x, w) y = MatMul(h, v)", 3, 3, **tensors)
    x = rng.random((200, 3), "f")

    result = outcome("inputs", inputs_of(file, x, np.zeros(200, int), mean="0.3", std="0.2")).result

    assert len(result.inputs) == 200


def test_a_file_that_its_runtime_cannot_run_is_not_called_deployed(tmp_path):
    # ONNX Runtime checks the types of operands, and we have no use for that.
    file = onnx_file(tmp_path, "k = Constant <value_int = 2> () y = Mul(z, k)")
    with pytest.raises(Exception, match="Type Error"):
        onnxruntime.InferenceSession(file)

    draft = outcome("inputs", inputs_of(file)).draft

    assert [each["code"] for each in draft.read_as["departures"]] == ["no_runtime"]


@pytest.fixture
def large(tmp_path):
    """A `cnn` that is large enough for every quicker kernel, and for noise on a layer's outputs."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 16, 4, 2, 1), nn.Conv2d(16, 32, 4, 2, 1)]
    layers += [nn.Linear(32 * 49, 200), nn.Linear(200, 128), nn.Linear(128, 10)]
    save_file(nn.Sequential(*layers).state_dict(), tmp_path / "m.safetensors")
    x = np.random.default_rng(0).random((50, 1, 28, 28), "f")
    return inputs_of(tmp_path / "m.safetensors", x, np.arange(50) % 10, architecture="cnn")


FAULTS = {
    "a little too large": lambda right: right * 1.02,
    "zeros": torch.zeros_like,
    "rows out of order": lambda right: right.roll(1, 0),
}


def break_kernel(monkeypatch, table, name, fault):
    right = table[name]
    monkeypatch.setitem(table, name, lambda *a, **attrs: FAULTS[fault](right(*a, **attrs)))


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("table", "name"),
    [
        *((kernels.KERNELS, n) for n in ("onednn_convolution", "onednn_linear", "relu_")),
        *((kernels.KERNELS, n) for n in ("patches", "patch_convolution", "linear")),
        *((activations.RULES, n) for n in ("root", "with_noise", "double_linear")),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_wrong_kernel_in_the_fast_path_drafts_nothing(large, monkeypatch, table, name, fault):
    if table is activations.RULES:  # Noise moves to a layer's outputs only for few triggers.
        few = large.dataset("triggers")
        large = inputs_of(
            large.sources["model"][0][0].path, few.x[:9], few.y[:9], architecture="cnn"
        )
    assert outcome("smoothing", large).draft is not None

    break_kernel(monkeypatch, table, name, fault)

    assert refusal("smoothing", large) == "kernel_disagrees"


def test_wrong_batched_kernels_are_found_too(large, monkeypatch):
    trial = make_trial(large.model("model").graph, large.dataset("triggers"), large.device)
    draws = Draws(Gaussian(0.01, 2, trial.selection.dimension), 0, "certify", range(4))
    assert len(counting.in_batches(trial, 1 << 30, checked=True).run(draws)) == 4

    right = batches.interpret
    monkeypatch.setattr(batches, "interpret", lambda *arguments: right(*arguments) * 1.02)

    with pytest.raises(InputError, match="fast kernels"):
        counting.in_batches(trial, 1 << 30, checked=True).run(draws)


@pytest.mark.parametrize("job", ["inputs", "interval"])
def test_a_wrong_float32_convolution_fails_jobs_that_draw_no_noise(large, monkeypatch, job):
    right = RULES["convolution"]

    def wrong(x, *rest, **attrs):
        return right(x, *rest, **attrs) * (1.1 if x.dtype == torch.float32 else 1)

    monkeypatch.setitem(RULES, "convolution", wrong)

    assert refusal(job, large) == "kernel_disagrees"


@pytest.mark.parametrize("job", ["inputs", "smoothing", "interval"])
def test_sigmoids_that_all_saturate_are_refused(tmp_path, job):
    file = onnx_file(tmp_path, "y = Sigmoid(z)", shift=30)

    assert (onnxruntime.InferenceSession(file).run(None, {"x": X})[0] == 1).all()
    assert refusal(job, inputs_of(file)) == "saturated_outputs"


def test_an_input_whose_outputs_tie_is_not_certified(tmp_path):
    file = onnx_file(tmp_path, "y = Sigmoid(z)", scale=30)
    x = np.float32([[0.1, 0, 0], [0.8, 0.9, 0]])
    outputs = onnxruntime.InferenceSession(file).run(None, {"x": x})[0]
    assert outputs[1, 0] == outputs[1, 1]

    result = outcome("inputs", inputs_of(file, x, Y[:2])).result

    assert [each.status for each in result.inputs] == ["certified", "misclassified"]
    assert "tied_outputs" in codes(result.warnings)


def test_a_single_output_that_is_nan_for_both_is_one_miss(tmp_path):
    body = "l = Log(x) z = MatMul(l, w) y = Sigmoid(z)"
    file, x = save_onnx(tmp_path / "m.onnx", body, 1, 1, w=[[1]]), np.float32([[2], [-1]])

    result = outcome("inputs", inputs_of(file, x, [1, 1], input_range="none")).result

    assert [each.status for each in result.inputs] == ["certified", "misclassified"]


def vanishing(folder, gain):
    """Exactly, class 1 wins from x = 0.87 on. The runtime's sigmoid is 0 throughout."""
    body = "z = Gemm(x, w, b) s = Sigmoid(z) e = Add(s, tiny) l = Log(e) y = Gemm(l, v, c)"
    numbers = {"w": [[30]], "b": [-50], "tiny": 1e-12, "v": [[0, gain]], "c": [1, 1 + 24 * gain]}
    return save_onnx(folder / "m.onnx", body, 1, 2, **numbers)


def saturating(folder):
    """Class 1 has the larger logit from x = 2/3 on, where both outputs are 1."""
    return save_onnx(
        folder / "m.onnx", "z = Gemm(x, w, b) y = Sigmoid(z)", 1, 2, w=[[0, 30]], b=[20, 0]
    )


@pytest.mark.parametrize(
    "way", [{}, {"attack": "none", "branch": 10}, {"attack": "none", "exact": 10}]
)
def test_no_input_is_falsified_unless_another_class_wins_in_the_runtime(tmp_path, way):
    file, grid = saturating(tmp_path), np.linspace(0, 1, 1001, dtype="f")[:, None]
    outputs = onnxruntime.InferenceSession(file).run(None, {"x": grid})[0]
    assert (outputs[:, 0] >= outputs[:, 1]).all()

    found = outcome("inputs", inputs_of(file, grid[100:101], [0]), epsilon=0.9, **way)

    assert [each.status for each in found.result.inputs] == ["unknown"]
    assert not found.outputs


@pytest.mark.parametrize("way", ["branch", "exact"])
def test_a_later_step_may_not_lose_the_runtime(tmp_path, monkeypatch, way):
    def run(spec, shard, inputs):
        if "row" in shard:
            monkeypatch.setattr(second_opinion, "open_runtime", lambda *_: None)
        return kind.run(spec, shard, inputs)

    inputs = inputs_of(onnx_file(tmp_path))
    spec, kind = load_job(
        {"model": "m", **JOBS["inputs"], "epsilon": 0.5, "attack": "none", way: 10}
    )
    assert run_job(kind, spec, inputs).result.counts["falsified"] == 3

    with pytest.raises(InputError, match="same runtime"):
        run_job(replace(kind, run=run), spec, inputs)


def test_the_runtime_must_agree_at_a_counterexample_too(tmp_path):
    inputs = inputs_of(vanishing(tmp_path, 1), np.float32([[0.1]]), [0])

    assert outcome("inputs", inputs, epsilon=0.9, attack="none").result.counts["unknown"] == 1
    assert refusal("inputs", inputs, epsilon=0.9) == "runtime_disagrees"


def test_an_input_that_only_our_reading_gets_wrong_is_flagged(tmp_path):
    file, x = vanishing(tmp_path, 2e-7), np.float32([[0.1], [0.99]])
    assert not onnxruntime.InferenceSession(file).run(None, {"x": x})[0].argmax(1).any()

    result = outcome("inputs", inputs_of(file, x, [0, 0])).result

    assert [each.status == "misclassified" for each in result.inputs] == [False, True]
    assert "tied_outputs" in codes(result.warnings)


def test_float32_and_intervals_stop_before_the_outputs_can_tie(tmp_path):
    # The label's logit is 100·x₀ + 5, and the other's 100·x₀, so only saturation can tie them.
    tensors = {"w": [[100, 100]], "b": [5, 0]}
    file = save_onnx(tmp_path / "m.onnx", "z = Gemm(x, w, b) y = Sigmoid(z)", 1, 2, **tensors)
    inputs, session = inputs_of(file, np.float32([[0]]), [0]), onnxruntime.InferenceSession(file)
    first, second = session.run(None, {"x": np.float32([[0.2]])})[0][0]
    assert first == second

    real, rounded = (
        outcome(job, inputs, epsilon=0.2, search=True, attack="none").result.inputs[0]
        for job in ("inputs", "float32")
    )

    assert real.status == "certified"
    assert 0 < rounded.radius < 0.2
    first, second = session.run(None, {"x": np.float32([[rounded.radius]])})[0][0]
    assert first > second

    # These biases may each move by 3 before they cross, but their sigmoids come too close first.
    file = save_onnx(file, "z = Gemm(x, w, b) y = Sigmoid(z)", 1, 2, w=[[0, 0]], b=[16, 10])
    result = outcome("interval", inputs_of(file, np.float32([[0]]), [0])).result
    assert 0 < result.median_radius < 2


def test_only_a_proof_in_real_arithmetic_says_that_it_assumes_it(tmp_path):
    inputs = inputs_of(onnx_file(tmp_path))

    limits = {job: outcome(job, inputs).draft.claims["limits"] for job in [*JOBS][:4]}

    assuming = {job for job in limits if "real arithmetic" in " ".join(limits[job])}
    assert assuming == {"inputs", "smoothing"}


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("honest.onnx", "data", 30),
        ("clamped-probability.onnx", "all-positive", 10),
        ("folded-doubles.onnx", "data", 0),
        ("saturated-sigmoids.onnx", "data", "saturated_outputs"),
        ("batch-size.onnx", "data", "batch_dependent"),
        ("same-upper.onnx", "data", "unsupported_operator"),
        ("second-weights.pt2", "data", "unsupported_pt2"),
    ],
)
def test_files_that_are_easy_to_misread(shared, tmp_path, name, data, expected):
    folder = shared / "cases/misread"
    try:
        inputs = LocalInputs(tmp_path).add_model(folder / name)
        result = outcome("inputs", inputs.add_dataset("dataset", folder / f"{data}.npz")).result
        found = len(result.inputs) - result.counts["misclassified"]
    except InputError as error:
        found = error.code

    assert found == expected


@pytest.mark.parametrize("job", ["smoothing", "interval"])
def test_a_misreading_that_zero_weights_hide_is_found(tmp_path, monkeypatch, job):
    ending = "h = MatMul(x, idle) r = Relu(h) y = Add(z, r)"
    file = onnx_file(tmp_path, ending, idle=np.zeros((3, 3)))
    assert outcome(job, inputs_of(file)).draft is not None

    monkeypatch.setitem(TRANSLATIONS, "Relu", lambda c, x: c.trace.add("mul", x, torch.zeros(())))

    assert outcome("inputs", inputs_of(file)).result.counts["certified"] == 3
    assert refusal(job, inputs_of(file)) == "runtime_disagrees"


@pytest.mark.parametrize("job", ["inputs", "ownership"])
def test_an_input_must_win_when_it_is_sent_alone_too(tmp_path, monkeypatch, job):
    """The runtime is made to lose a narrow lead at size one, as another order of sums could."""
    outputs = Runtime.outputs
    monkeypatch.setattr(
        Runtime, "outputs", lambda self, x: outputs(self, x).roll(int(self.batch == 1), 1)
    )
    x, y = np.tile(X, (3, 1)), np.tile(Y, 3)

    result = outcome(job, inputs_of(onnx_file(tmp_path, shift=1e5), x, y)).result

    assert (result.matches if job == "ownership" else result.certified_accuracy) == 0


def test_a_pt2_is_compared_at_other_weights_too(tmp_path, monkeypatch):
    network = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    network[2].weight = network[0].weight
    nn.init.zeros_(network[0].weight)
    file = Files(tmp_path).pt2(network, (3,)).path
    assert outcome("smoothing", inputs_of(file)).draft is not None

    misread_tanh(monkeypatch)

    assert refusal("smoothing", inputs_of(file)) == "runtime_disagrees"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("head", [nn.Softmax(1), nn.Sigmoid()])
def test_outputs_in_16_bits_are_no_disagreement(tmp_path, dtype, head):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 3), head).to(dtype).eval()
    program = torch.export.export(network, (torch.ones(2, 3, dtype=dtype),))
    torch.export.save(program, tmp_path / "m.pt2")
    x = np.random.default_rng(0).random((300, 3), "f")
    inputs = inputs_of(tmp_path / "m.pt2", x, np.arange(300) % 3)

    for job in ("inputs", "smoothing"):
        departures = outcome(job, inputs).result.basis.departures
        assert codes(departures) == {"precision_changed"}


def test_float32_refuses_constants_that_depend_on_the_order_of_a_sum(tmp_path):
    # In float32 these sum to 0 or to 1, by the order, and the label needs the 1.
    terms = "".join(
        f"c{at} = Constant <value_floats = [{v}]> () " for at, v in enumerate((1e8, -1e8, 1.0))
    )
    ending = (
        "all = Concat <axis = 0> (c0, c1, c2) s = ReduceSum(all) t = Mul(s, first) y = Add(z, t)"
    )
    file = onnx_file(tmp_path, terms + ending, first=[1, 0, 0])
    inputs = inputs_of(file, np.float32([[0, 0.5, 0]]), [0])

    assert outcome("inputs", inputs).result.counts["certified"] == 1
    assert refusal("float32", inputs) == "unsupported_operator"


def test_a_radius_below_epsilon_is_compared_away_from_the_data_too(tmp_path, monkeypatch):
    monkeypatch.setitem(TRANSLATIONS, "Relu", TRANSLATIONS["Identity"])
    inputs = inputs_of(onnx_file(tmp_path, shift=-0.09))

    assert refusal("inputs", inputs, epsilon=0.9, search=True) == "runtime_disagrees"


def test_a_ball_that_the_solver_proves_is_compared_too(tmp_path, monkeypatch):
    # The twins cancel, which only the solver sees. At the data itself, no bound proves any radius.
    monkeypatch.setitem(TRANSLATIONS, "Abs", TRANSLATIONS["Identity"])
    ending = "a = Gemm(x, u, v) r = Relu(a) t = MatMul(r, d) c = Abs(z) y = Add(c, t)"
    twins = {"u": np.eye(3)[:, [0, 0]], "v": [-0.9, -0.9], "d": [[99, 0, 0], [-99, 0, 0]]}
    inputs = inputs_of(onnx_file(tmp_path, ending, shift=-0.09, **twins), X[:1], Y[:1])
    settings = {"epsilon": 0.05, "bounds": "ibp"}

    assert outcome("inputs", inputs, **settings).result.inputs[0].radius == 0
    assert refusal("inputs", inputs, **settings, exact=60) == "runtime_disagrees"


@pytest.mark.parametrize("unused", ["NoSuchOperator(x)", "Reshape(x, seven)"])
def test_an_unused_node_that_stops_the_runtime_is_a_departure(tmp_path, unused):
    ending = f"seven = Constant<value_ints=[7]>() j = {unused} y = Relu(z)"
    file = onnx_file(tmp_path, ending)
    with pytest.raises(Exception, match=r"NoSuchOperator|Reshape"):
        onnxruntime.InferenceSession(file).run(None, {"x": X})

    departures = outcome("inputs", inputs_of(file)).result.basis.departures
    assert codes(departures) == {"no_runtime", "unused_nodes"}


TURNED = (
    "s = Constant<value_ints=[-1, 3, 3]>() u = Reshape(x, s) t = Transpose<perm=[0, 2, 1]>(u) "
    "i = Identity(t) m = MatMul(i, k) y = Flatten(m)"
)
NORMED = (
    "a = Constant<value_ints=[-1]>() m = ReduceMean(x, a) d = Sub(x, m) p = Pow(d, k) "
    "v = ReduceMean(p, a) w = Add(v, one) s = Sqrt(w) n = Div(d, s) y = MatMul(n, last)"
)


@pytest.mark.parametrize(
    ("body", "refused", "taken"), [(TURNED, np.ones(3), np.ones((3, 1))), (NORMED, 4, 2)]
)
def test_what_the_runtime_fuses_wrongly_is_refused_and_its_twin_is_not(
    tmp_path, body, refused, taken
):
    def read(k):
        file = save_onnx(tmp_path / "m.onnx", body, 9, 3, k=k, one=1, last=np.eye(9, 3))
        return inputs_of(file, np.random.default_rng(0).random((3, 9), "f"))

    with pytest.raises(InputError, match="ONNX Runtime may compute otherwise"):
        read(refused)
    assert outcome("smoothing", read(taken)).result.basis.departures == ()


GELU = (
    "a = Div(x, root) e = Erf(a) g = Add(e, k) p = Mul(x, g) n = Mul(p, half) y = MatMul(n, last)"
)


@pytest.mark.parametrize(
    ("body", "k"),
    [
        (NORMED.replace("Sub(x, m)", "Sub(m, x)"), 2),
        (NORMED.replace("Div(d, s)", "Div(s, d)"), 2),
        (GELU, 1.000009),
    ],
)
def test_what_the_runtime_would_mistake_for_a_layer_norm_or_a_gelu_is_refused(tmp_path, body, k):
    numbers = {"k": k, "one": 1, "root": 2**0.5, "half": 0.5}
    file = save_onnx(tmp_path / "m.onnx", body, 9, 3, last=np.eye(9, 3), **numbers)
    with pytest.raises(InputError, match="ONNX Runtime may compute otherwise"):
        inputs_of(file, np.random.default_rng(0).random((3, 9), "f"))
