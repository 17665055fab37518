from fractions import Fraction

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from certmark_core.jobs import search_rounds
from certmark_core.jobs.certify_property.in_process import open_model, open_property, settle
from certmark_core.jobs.protocol import Finished, Round, load_job
from certmark_core.jobs.search_rounds import Pile, Search
from certmark_core.models.onnx.runtime_process import new_session
from certmark_core.models.runtime import Runtime
from certmark_core.schemas.errors import InputError
from support.fake_cuda import fake_cuda
from support.local_jobs import LocalInputs, run_request, stored
from support.model_files import Files
from support.onnx_text import save_onnx
from support.properties import box, save_distance, save_property, save_twins, vnnlib

REQUEST = {"kind": "certify_property", "model": "m", "property": "p"}
SQUARE = [("-0.1", "0.3")] * 2


def inputs_of(model, asked, **options):
    return LocalInputs(model.parent).add_any_model(model, **options).add_property(asked)


def certified(model, asked, timeout=20, **options):
    return run_request(REQUEST | {"timeout": timeout}, inputs_of(model, asked, **options))


def in_runtime(model, x):
    return new_session(model.read_bytes(), 1).run(None, {"x": x})[0].flatten()


def ending_in(path, last, classes):
    """Of z = (x₀, x₁), or of z = x₀ + x₁ for one output."""
    weight = np.eye(2) if classes == 2 else np.ones((2, 1))
    return save_onnx(path, f"z = MatMul(x, w)  y = {last}(z)", 2, classes, w=weight)


def with_matrix_output(path):
    """y = [[x₀, 3·x₀], [2·x₀, 4·x₀]], by a transposition."""
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 18]> g (float[N,2] x) => (float[N,2,2] y)
        <float[2,4] w = {1, 2, 3, 4, 0, 0, 0, 0}, int64[3] s = {-1, 2, 2}> {
        z = MatMul(x, w)  m = Reshape(z, s)  y = Transpose <perm = [0, 2, 1]> (m) }"""
    )
    onnx.save(model, path)
    return path


# A model, its number of outputs, one of them, and the most that this one reaches in SQUARE.
PEAKS = {
    "regression": (save_distance, 1, 0, 0.6),
    "sigmoid": (lambda path: ending_in(path, "Sigmoid", 1), 1, 0, 1 / (1 + np.exp(-0.6))),
    "softmax": (lambda path: ending_in(path, "Softmax", 2), 2, 1, 1 / (1 + np.exp(-0.4))),
    "log": (lambda path: ending_in(path, "LogSoftmax", 2), 2, 1, -np.log1p(np.exp(-0.4))),
    "matrix": (with_matrix_output, 4, 1, 0.9),
}


@pytest.mark.parametrize("name", PEAKS)
def test_a_property_is_about_the_files_own_outputs(tmp_path, name):
    save, outputs, at, peak = PEAKS[name]
    model = save(tmp_path / "m.onnx")
    above = save_property(tmp_path / "a", SQUARE, outputs, f"(>= Y_{at} {peak + 0.02})")
    below = save_property(tmp_path / "b", SQUARE, outputs, f"(>= Y_{at} {peak - 1e-4})")

    proof, refutation = certified(model, above).result, certified(model, below)

    assert (proof.status, proof.verdict) == ("holds", "pass")
    assert "ONNX Runtime" in proof.basis.compared_with[0]
    assert not proof.basis.departures
    assert (refutation.result.status, refutation.result.verdict) == ("violated", "fail")
    x = np.load(refutation.outputs[0].path)["x"]
    assert x.dtype == np.float32
    assert all(Fraction("-0.1") <= Fraction(each) <= Fraction("0.3") for each in x[0].tolist())
    assert in_runtime(model, x)[at] >= peak - 1e-4
    statuses = [settle(open_model(model), open_property(p), 20).status for p in (above, below)]
    assert statuses == ["holds", "violated"]


def test_a_pt2_with_a_matrix_of_outputs_is_run_in_pytorch(tmp_path):
    layer = nn.Linear(2, 4, bias=False)
    layer.weight.data = torch.tensor([[1.0, 0], [2, 0], [3, 0], [4, 0]])
    model = Files(tmp_path).pt2(nn.Sequential(layer, nn.Unflatten(1, (2, 2))), (2,)).path
    for least, status in ((0.61, "holds"), (0.59, "violated")):
        result = certified(
            model, save_property(tmp_path / "p", SQUARE, 4, f"(>= Y_1 {least})")
        ).result
        assert result.status == status
        assert "PyTorch" in result.basis.compared_with[0]


def test_a_point_that_only_rounding_puts_in_the_box_is_no_counterexample(tmp_path):
    """As float32, 0.1 is a little more than 0.1, and would meet the case."""
    asked = save_property(tmp_path / "p", [("0.1", "0.1"), (0, 0)], 1, "(>= Y_0 0.1)")
    result = certified(save_distance(tmp_path / "m.onnx"), asked, timeout=0.3).result
    assert (result.status, result.verdict) == ("unknown", "fail")
    assert [each.code for each in result.warnings] == ["no_float32_input"]


def test_a_sigmoid_that_float32_rounds_to_one_is_not_proved_below_one(tmp_path):
    model = ending_in(tmp_path / "m.onnx", "Sigmoid", 1)
    assert in_runtime(model, np.float32([[18.5, 0]])) == 1
    asked = save_property(tmp_path / "p", [(0, 18.5), (0, 0)], 1, "(>= Y_0 1)")
    assert certified(model, asked, timeout=1).result.status == "violated"


def test_inputs_are_raw_and_the_input_range_is_not_applied(tmp_path):
    model = save_distance(tmp_path / "m.onnx")
    asked = save_property(tmp_path / "p", [(4, 6), (5, 5)], 1, "(>= Y_0 0.6)")
    assert certified(model, asked).result.status == "violated"
    assert certified(model, asked, mean=[5], std=[2]).result.status == "holds"


@pytest.mark.parametrize(("last", "status"), [(0.5, "holds"), (1.5, "violated")])
def test_many_boxes_share_shards_and_each_one_counts(tmp_path, last, status):
    boxes = [box((0, n / 100), (0, 0)) for n in range(19)] + [box((0, last), (0, 0))]
    (asked := tmp_path / "p").write_text(vnnlib(2, 1, f"(or {' '.join(boxes)})", "(>= Y_0 1)"))
    inputs, (spec, kind) = inputs_of(save_distance(tmp_path / "m.onnx"), asked), load_job(REQUEST)
    assert len(kind.advance(spec, inputs, None).shards) == 4
    assert run_request(REQUEST, inputs).result.status == status


def test_sizes_that_do_not_fit_are_refused_before_any_shard(tmp_path):
    asked = save_property(tmp_path / "p", SQUARE, 2, "(>= Y_1 1)")
    spec, kind = load_job(REQUEST)
    with pytest.raises(InputError, match="2 outputs, but the model has 2 inputs and 1 outputs"):
        kind.advance(spec, inputs_of(save_distance(tmp_path / "m.onnx"), asked), None)


def test_nothing_holds_if_the_runtime_disagrees_inside_the_box(tmp_path, monkeypatch):
    real = Runtime.outputs
    monkeypatch.setattr(Runtime, "outputs", lambda self, x: real(self, x) + (x[:, :1] > 5))
    asked = save_property(tmp_path / "p", [(6, 7), (0, 1)], 1, "(>= Y_0 100)")
    with pytest.raises(InputError, match="does not run in ONNX Runtime"):
        certified(save_distance(tmp_path / "m.onnx"), asked)


@pytest.fixture
def searched(tmp_path, monkeypatch):
    """It holds, and every shard has time for just one step of its search."""
    monkeypatch.setattr(search_rounds, "SHARD_SECONDS", 1e-6)
    monkeypatch.setattr(search_rounds, "_SHARDS", 3)
    asked = save_property(tmp_path / "p", [(-1, 1)] * 3, 1, "(>= Y_0 1)")
    return inputs_of(save_twins(tmp_path / "m.onnx"), asked)


def test_a_search_is_dealt_among_shards_until_it_is_proved(searched):
    result = run_request(REQUEST, searched).result
    assert result.status == "holds"
    assert result.subproblems > 10


def test_a_lost_shard_is_not_proved(searched):
    spec, kind = load_job(REQUEST)
    step, lost = kind.advance(spec, searched.fresh(), None), 0
    while isinstance(step, Round):
        answers = [stored(kind.run(spec, stored(each), searched.fresh())) for each in step.shards]
        if len(answers) > 1 and not lost:
            lost = answers.pop()
        step = kind.advance(spec, searched.fresh(), Finished(stored(step.state), answers))
    assert lost
    assert (step.result.status, step.result.verdict) == ("unknown", "fail")


def test_running_out_of_time_or_room_is_unknown(searched, monkeypatch):
    result = run_request(REQUEST | {"timeout": 1e-3}, searched).result
    assert (result.status, result.verdict, result.obstacle) == ("unknown", "fail", "time")
    monkeypatch.setattr(search_rounds, "MAX_KEPT_BYTES", 100)
    result = run_request(REQUEST, searched).result
    assert (result.status, result.verdict, result.obstacle) == ("unknown", "fail", "room")


@pytest.mark.parametrize("seed", range(20))
def test_a_round_deals_each_subproblem_once_or_leaves_it_waiting(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, rng.choice([3, 100], size=rng.integers(1, 300)) + 1).tolist()
    piles = [
        Pile(problem=at % 3, file=str(at), count=n, size=40 * n, net=f"n{at % 3}", net_size=9)
        for at, n in enumerate(counts)
    ]
    timeout = rng.choice([0.5, 5, 500])

    search = search_rounds.plan(Search(fresh=[], piles=piles, begun=3), timeout)

    shares = [share for shard in search.out for share in shard.shares]
    dealt = [(s.pile.file, n) for s in shares for n in range(s.at, s.pile.count, s.step)]
    waiting = [(pile.file, n) for pile in search.piles for n in range(pile.count)]
    assert sorted(dealt + waiting) == sorted((p.file, n) for p in piles for n in range(p.count))
    assert 0 < sum(shard.seconds for shard in search.out) <= timeout + 1e-9


@pytest.mark.parametrize(("least", "status"), [(1, "holds"), (-1, "violated")])
def test_on_a_gpu(searched, tmp_path, least, status):
    searched.add_property(save_property(tmp_path / "q", [(-1, 1)] * 3, 1, f"(>= Y_0 {least})"))
    searched.device = torch.device("cuda")
    with fake_cuda():
        assert run_request(REQUEST, searched).result.status == status


@pytest.mark.parametrize("scale", [1, 1e20])
def test_a_scale_at_which_float32_tuning_overflows_proves_nothing_false(tmp_path, scale):
    """y = relu(−t), for t = 0.9 − Σ relu(xᵢ − 0.9). It is 0.3 at a corner that no attack finds."""
    body = """a = MatMul(x, w)  b = Add(a, c)  h = Relu(b)  g = MatMul(h, u)  k = Relu(g)
        z = MatMul(k, v)  t = Add(z, e)  r = Relu(t)  q = Sub(r, t)  y = MatMul(q, o)"""
    tensors = {"w": np.eye(12) / scale, "c": np.full(12, -0.9 / scale), "u": np.eye(12) * scale}
    tensors |= {"v": np.full((12, 1), -scale), "e": [0.9 * scale], "o": [[1 / scale]]}
    model = save_onnx(tmp_path / "m.onnx", body, 12, 1, **tensors)
    asked = save_property(tmp_path / "p.vnnlib", [(-1, 1)] * 12, 1, "(>= Y_0 0.1)")
    assert in_runtime(model, np.ones((1, 12), "f"))[0] > 0.1
    assert certified(model, asked, timeout=3).result.status != "holds"


def test_float32_is_not_claimed_for_a_logarithm_that_can_underflow(tmp_path):
    body = "z = MatMul(x, w)  p = Softmax(z)  y = Log(p)"
    model = save_onnx(tmp_path / "m.onnx", body, 2, 2, w=[[-55, 0], [-55, 0]])
    asked = save_property(tmp_path / "p.vnnlib", [(0, 1)] * 2, 2, "(<= Y_0 -150)")
    assert in_runtime(model, np.ones((1, 2), "f"))[0] == -np.inf
    with pytest.raises(InputError, match="logarithm of a softmax"):
        run_request(REQUEST | {"arithmetic": "float32"}, inputs_of(model, asked))


@pytest.mark.parametrize(("top", "status"), [("0.249", "holds"), ("0.251", "violated")])
def test_one_class_against_all_is_settled_through_a_softmax(tmp_path, top, status):
    """The logits are 3 + Σ x, twice Σ x, and Σ x, for 12 inputs."""
    body = "s = MatMul(x, w)  z = Add(s, b)  y = Softmax(z)"
    model = save_onnx(tmp_path / "m.onnx", body, 12, 3, w=[[1, 2, 1]] * 12, b=[3, 0, 0])
    cases = "(or (and (>= Y_1 Y_0)) (and (>= Y_2 Y_0)))"
    asked = save_property(tmp_path / "p.vnnlib", [(-1, top)] * 12, 3, cases)
    assert certified(model, asked).result.status == status


def test_two_classes_that_underflow_to_a_tie_are_not_told_apart(tmp_path):
    body = "s = MatMul(x, w)  z = Add(s, b)  y = Softmax(z)"
    model = save_onnx(tmp_path / "m.onnx", body, 2, 3, w=np.eye(2, 3), b=[2, 0, 200])
    asked = save_property(tmp_path / "p.vnnlib", [(0, 1)] * 2, 3, "(>= Y_1 Y_0)")
    assert certified(model, asked).result.status == "violated"


def test_inputs_that_are_fixed_at_a_decimal_are_not_split(tmp_path):
    model = save_twins(tmp_path / "m.onnx", features=20)
    ranges = [(-1, 1)] * 2 + [("0.1", "0.1")] * 18
    asked = save_property(tmp_path / "p.vnnlib", ranges, 1, "(>= Y_0 0.1)")
    assert certified(model, asked).result.status == "holds"


def test_nothing_is_asserted_after_the_question_is_asked(tmp_path):
    asked = save_property(tmp_path / "p.vnnlib", SQUARE, 1, "(>= Y_0 0)")
    asked.write_text(asked.read_text() + "(check-sat)\n(assert (>= Y_0 9))")
    with pytest.raises(InputError, match="after `check-sat`"):
        open_property(asked)
