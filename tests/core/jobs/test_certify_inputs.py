import json
from functools import cache

import numpy as np
import pytest
import torch

from certmark_core.bounds.linear import ration
from certmark_core.data.layout import model_inputs
from certmark_core.graph.interpreter import logits
from certmark_core.jobs.certify_inputs import KIND
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.inputs import CertifyInputs
from support.local_jobs import LocalInputs, run_job

MLP = "mnist-mlp-relu-per"
CIFAR = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2471, 0.2435, 0.2616)}


@pytest.fixture(scope="module")
def uploads(shared, tmp_path_factory):
    @cache
    def read(name, data="mnist", **options):
        inputs = LocalInputs(tmp_path_factory.mktemp("job"))
        if "." not in name:
            _, architecture, activation, *_ = name.split("-")
            activation = activation if architecture == "mlp" else "relu"
            options |= {"architecture": architecture, "activation": activation}
            name = f"envelope/{name}.ckpt"
        inputs.add_model(shared / "models" / name, **options)
        return inputs.add_dataset("dataset", shared / "data" / f"{data}-test.npz")

    return read


def spec(epsilon=0.1, **settings):
    return CertifyInputs(model="m", dataset="d", epsilon=epsilon, **settings)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        (MLP, 500),
        ("mnist-cnn-per", 130),
        ("mnist-cnn-ibp", 50),
        ("mnist-cnn-adversarial", 25),
        ("mnist-mlp-sigmoid-per", 200),
        ("mnist-mlp-tanh-per", 200),
        ("mnist-cnn-per-l2", 25),
    ],
)
def test_radii_agree_with_the_reference(name, count, uploads, shared):
    known = json.loads((shared / "reference" / "envelope-radii.json").read_text())[name]
    job = spec(known["epsilon"], norm=known["norm"], bounds="fastlin", attack="none", limit=count)
    radii = [each.radius for each in run_job(KIND, job, uploads(name)).result.inputs]
    if known["compare"] == "equal":
        assert radii == pytest.approx(known["radii"][:count], abs=1e-4)
    else:
        assert np.mean(radii) >= np.mean(known["radii"][:count]) - 1e-6


def test_every_counterexample_replays(uploads):
    inputs = uploads(MLP)
    outcome = run_job(KIND, spec(bounds="fastlin", limit=200, require={"accuracy": 0.9}), inputs)
    result, graph = outcome.result, inputs.model("model").graph

    assert (result.counts["certified"], result.verdict) == (200 - 23, "fail")
    [output] = outcome.outputs
    with np.load(output.path) as found:
        index, points, labels = found["index"], torch.from_numpy(found["x"]), found["y"]
    falsified = [row for row, each in enumerate(result.inputs) if each.status == "falsified"]
    assert index.tolist() == falsified
    assert len(falsified) >= 10
    x = model_inputs(inputs.dataset("dataset").x[index], graph.input_shape)
    assert (points.double() - x.double()).abs().max() <= 0.1
    assert 0 <= points.min() <= points.max() <= 1
    assert (labels == inputs.dataset("dataset").y[index]).all()
    assert (logits(graph, points).argmax(1).numpy() != labels).all()


def test_the_solver_settles_what_the_bounds_leave_open(uploads):
    # Image 7 is robust although no plane shows it, and image 8 is not.
    outcome = run_job(KIND, spec(limit=9, attack="none", exact=600), uploads(MLP))
    assert [each.status for each in outcome.result.inputs] == ["certified"] * 8 + ["falsified"]
    assert outcome.result.certified_by_solver == 1
    assert any("solver" in limit for limit in outcome.draft.claims["limits"])
    with np.load(outcome.outputs[0].path) as found:
        assert found["index"].tolist() == [8]


@pytest.mark.parametrize("settings", [{}, {"arithmetic": "float32"}, {"exact": 600}])
def test_branching_settles_those_inputs_as_the_solver_does(uploads, settings):
    outcome = run_job(KIND, spec(limit=9, attack="none", branch=600, **settings), uploads(MLP))
    assert [each.status for each in outcome.result.inputs] == ["certified"] * 8 + ["falsified"]
    assert (outcome.result.certified_by_branching, outcome.result.certified_by_solver) == (1, 0)
    with np.load(outcome.outputs[0].path) as found:
        assert found["index"].tolist() == [8]


def test_an_input_that_branching_has_no_time_for_stays_unknown(uploads):
    job = spec(0.15, limit=3, branch=0.001, attack="none")
    result = run_job(KIND, job, uploads("mnist-cnn-adversarial")).result
    assert result.counts["unknown"]
    assert "branch_unfinished" in [warning.code for warning in result.warnings]
    assert all(each.radius < 0.15 for each in result.inputs if each.status == "unknown")


def test_search_needs_fewer_bounds_than_the_twelve_of_plain_bisection(uploads):
    job = spec(0.4, bounds="fastlin", search=True, attack="none", limit=40)
    result = run_job(KIND, job, uploads(MLP)).result
    assert result.bound_calls < 12 * 40
    assert 0.1 < result.mean_radius < 0.4


def test_float32_arithmetic_costs_a_little_radius(uploads):
    real, rounded = (
        run_job(KIND, spec(limit=9, attack="none", arithmetic=name), uploads(MLP)).result
        for name in ("real", "float32")
    )
    assert 1e-4 < real.inputs[8].radius - rounded.inputs[8].radius < 5e-3


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("mnist-net_256x2", "mnist", {}),
        ("Convnet_maxpool", "mnist", {}),
        ("cifar10_small", "cifar10", {}),
        ("resnet_2b", "cifar10", CIFAR),
    ],
)
def test_exported_networks_are_certified_at_a_small_radius(name, data, options, uploads):
    result = run_job(
        KIND, spec(1e-4, limit=4), uploads(f"onnx/{name}.onnx", data, **options)
    ).result
    assert result.certified_accuracy == result.clean_accuracy > 0


def test_a_model_that_certifies_nothing_succeeds_with_a_warning(uploads):
    inputs = uploads(MLP, mean=(-50.0,))
    result = run_job(KIND, spec(limit=1, search=True, exact=1), inputs).result
    assert [(each.radius, each.status) for each in result.inputs] == [(0, "misclassified")]
    assert [warning.code for warning in result.warnings] == ["nothing_certified", "missing_classes"]


def test_data_outside_the_range_is_refused_before_any_shard(uploads):
    with pytest.raises(InputError, match=r"Row 0 .* outside the model's input range, 0 to 0\.5"):
        KIND.advance(spec(), uploads(MLP, input_range=(0.0, 0.5)), None)


def test_the_solver_refuses_other_activations(uploads):
    with pytest.raises(InputError, match=r"has: tanh\. Leave `exact` out"):
        KIND.advance(spec(exact=5), uploads("mnist-mlp-tanh-per"), None)


def test_best_takes_one_rationed_method_for_a_deep_network(uploads):
    inputs = uploads("cifar10-resnet20.th", "cifar10", architecture="resnet20")
    # Tuning is ignored, since there is nothing to tune.
    state = KIND.advance(spec(tune_steps=25), inputs, None).state
    assert state["methods"] == ["ibp", "crown_ibp", "crown"]
    assert KIND.advance(spec(bounds="fastlin"), inputs, None).state["methods"] == ["fastlin"]


def test_a_large_network_is_refused_with_the_bounds_that_fit(uploads, monkeypatch):
    monkeypatch.setattr(ration, "RATION", 10**10)
    inputs = uploads("cifar10-resnet20.th", "cifar10", architecture="resnet20")
    with pytest.raises(InputError, match="one of: ibp, crown_ibp"):
        KIND.advance(spec(bounds="crown"), inputs, None)
    result = run_job(KIND, spec(limit=1, attack="none"), inputs).result
    assert result.bounds == ("ibp", "crown_ibp")
    assert result.warnings[0].code == "bounds_skipped"


@pytest.mark.parametrize(("name", "operator"), [("gelu", "gelu"), ("product", "mul, sigmoid")])
def test_gelu_and_products_are_certified_but_not_solved(name, operator, shared, tmp_path):
    case = shared / "cases" / "refused" / name
    inputs = LocalInputs(tmp_path).add_model(case.with_suffix(".onnx"), input_range="none")
    inputs.add_dataset("dataset", case.with_suffix(".npz"))

    for arithmetic in ("real", "float32"):
        outcome = run_job(KIND, spec(0.05, arithmetic=arithmetic), inputs)
        result = outcome.result
        assert outcome.draft is not None
        assert 0.5 < result.certified_accuracy >= result.attacked_accuracy - 0.05
    with pytest.raises(InputError, match=rf"has: {operator}\. Leave `exact` out"):
        KIND.advance(spec(exact=5), inputs, None)


def test_tuning_certifies_more_tanh_inputs(uploads):
    plain, tuned = (
        run_job(KIND, job, uploads("mnist-mlp-tanh-per")).result
        for job in (spec(bounds="crown", attack="none", limit=150, tune_steps=n) for n in (0, 25))
    )
    assert tuned.certified_accuracy > plain.certified_accuracy
    # Shards are sized by the clock, and the last bits of a sum depend on the batch.
    pairs = zip(tuned.inputs, plain.inputs, strict=True)
    assert all(one.radius >= other.radius - 1e-12 for one, other in pairs)


def test_the_models_own_warnings_reach_the_certificate(uploads):
    inputs = uploads("onnx/mnist-net_256x2.onnx", activation="tanh")
    claims = run_job(KIND, spec(1e-4, limit=1), inputs).draft.claims
    assert "option_unused" in [warning["code"] for warning in claims["warnings"]]


def test_the_first_shards_are_sized_for_the_attack_too(uploads):
    def first_rows(**settings):
        shard = KIND.advance(spec(bounds="ibp", **settings), uploads("mnist-cnn-ibp"), None).shards[
            0
        ]
        return shard["stop"] - shard["start"]

    # PGD takes 120 steps by default, each forward and back, where the bounds take four passes.
    assert 1 <= first_rows() <= first_rows(attack="none") / 60


@pytest.mark.slow
def test_a_curve_starts_near_the_accuracy_or_says_why_it_does_not(uploads):
    inputs = uploads("mnist-cnn-adversarial")

    def certify(epsilon=0.2, **more):
        return run_job(KIND, spec(epsilon, limit=8, attack="none", **more), inputs).result

    named, best = certify(bounds="crown"), certify()
    searched = certify(bounds="crown", search=True, search_steps=5)

    assert named.curve[0].accuracy < 0.2
    assert best.curve[0].accuracy == best.clean_accuracy == 1
    for few, many in zip(best.inputs, searched.inputs, strict=True):
        assert many.radius / 4 <= few.radius <= many.radius + 0.2 / 2**5
    assert "`search`" in named.warnings[0].message
    assert certify(0.1, bounds="fastlin").warnings[0].code == "loose_curve"
