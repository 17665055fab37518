"""`certify_inputs` with a width for each feature: a list as `epsilon`, or standard deviations."""

import itertools

import numpy as np
import onnxruntime
import pytest
from pydantic import ValidationError

from certmark_core.jobs.certify_inputs import KIND
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.inputs import CertifyInputs
from certmark_core.schemas.train_robust import TrainRobust
from support.local_jobs import LocalInputs, run_job
from support.onnx_text import save_onnx

SIZES = np.array([1024, 1 / 64, 1, 16], np.float32)  # Powers of 2, so rescaling is exact.
LINEAR = "y = Gemm(x, w, b)"
MLP = "h = Gemm(x, w, b) r = {}(h) y = Gemm(r, v)"


def answers(path, x):
    return onnxruntime.InferenceSession(path).run(None, {"x": x.astype("f")})[0].argmax(1)


def certify(model, x, input_range="none", **settings):
    np.savez(data := model.with_suffix(".npz"), x=x, y=answers(model, x))
    inputs = LocalInputs(model.parent).add_model(model, input_range=input_range)
    spec = CertifyInputs(model="m", dataset="d", **settings)
    return run_job(KIND, spec, inputs.add_dataset("dataset", data))


def radii(outcome):
    return np.array([each.radius for each in outcome.result.inputs])


def statuses(outcome):
    return np.array([each.status for each in outcome.result.inputs])


@pytest.fixture
def linear(tmp_path):
    """Inputs of very different sizes, one of them constant, and a model of two classes."""
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(40, 4)) * SIZES).astype("f")
    x[:, 2] = 0.1
    w = (rng.normal(size=(4, 2)) / SIZES[:, None]).astype("f")
    return save_onnx(tmp_path / "m.onnx", LINEAR, 4, 2, w=w, b=[0, 0]), x, w.astype(float) @ [1, -1]


@pytest.mark.parametrize("arithmetic", ["real", "float32"])
def test_a_linear_models_radius_in_deviations_is_its_closed_form(linear, arithmetic):
    model, x, normal = linear
    outcome = certify(model, x, epsilon=0.5, unit="std", limit=30, arithmetic=arithmetic)

    deviations = x.astype(float).std(0) * [1, 1, 0, 1]
    true = abs(x[:30].astype(float) @ normal) / (abs(normal) @ deviations)
    assert outcome.result.widths == pytest.approx(0.5 * deviations, rel=1e-12, abs=0)
    assert radii(outcome) == pytest.approx(np.minimum(true, 0.5), abs=1e-4)
    assert (radii(outcome) <= true).all()
    assert (statuses(outcome) == np.where(true > 0.5, "certified", "falsified")).all()
    with np.load(outcome.outputs[0].path) as found:
        assert (abs(found["x"].astype(float) - x[found["index"]]) <= outcome.result.widths).all()
        assert (answers(model, found["x"]) != found["y"]).all()
    assert "as 1 of the widths" in " ".join(outcome.draft.claims["limits"])


def test_a_list_inside_a_range_certifies_just_the_boxes_whose_corners_hold(linear):
    model, x, _ = linear
    widths, low, high = np.array([900, 0, 0.3, 9]), x.min(0), x.max(0)
    ends = np.stack([low, high], 1).ravel().tolist()
    outcome = certify(model, x, ends, epsilon=widths.tolist(), search=True)

    def holds(shares):
        signs = np.array(list(itertools.product((-1, 1), repeat=4)))
        corners = (x[:, None] + shares[:, None, None] * signs * widths).clip(low, high)
        return (answers(model, x) == answers(model, corners.reshape(-1, 4)).reshape(40, 16).T).all(
            0
        )

    is_certified = statuses(outcome) == "certified"
    assert 5 < is_certified.sum() < 35
    assert (is_certified == holds(np.ones(40))).all()
    assert holds(radii(outcome) - 1e-5).all()
    assert not holds(radii(outcome) + 1e-3)[~is_certified].any()


@pytest.mark.parametrize(
    ("activation", "settings"),
    [
        *(("Relu", {"bounds": name}) for name in ("ibp", "fastlin", "ibp_linear")),
        ("Relu", {"search": True}),
        ("Tanh", {"tune_steps": 3}),
        pytest.param("Relu", {"exact": 20, "attack": "none"}, marks=pytest.mark.slow),
    ],
)
def test_widths_prove_what_one_epsilon_does_for_rescaled_features(tmp_path, activation, settings):
    rng = np.random.default_rng(1)
    x, w = rng.normal(size=(16, 4)).astype("f"), rng.normal(size=(4, 12)).astype("f")
    rest = {"b": rng.normal(size=12), "v": rng.normal(size=(12, 3))}
    plain, scaled = (
        save_onnx(tmp_path / name, MLP.format(activation), 4, 3, w=first, **rest)
        for name, first in (("plain.onnx", w), ("scaled.onnx", w / SIZES[:, None]))
    )
    expected = certify(plain, x, epsilon=0.25, **settings)
    found = certify(scaled, x * SIZES, epsilon=(SIZES / 4).tolist(), **settings)

    assert {"certified", "falsified"} <= set(statuses(expected))
    assert (statuses(found) == statuses(expected)).all()
    assert radii(found) / 4 == pytest.approx(radii(expected), abs=1e-4)
    assert found.result.certified_by_solver == expected.result.certified_by_solver


@pytest.mark.parametrize(("shape", "axis"), [((3, 4, 5), 0), ((4, 5, 3), 2)])
def test_a_channel_has_one_width_and_one_deviation(tmp_path, shape, axis):
    rng, along = np.random.default_rng(2), [3 if at == axis else 1 for at in range(3)]
    w, sizes = rng.normal(size=(60, 2)).astype("f"), np.reshape([1, 10, 100], along)
    body, features = "f = Flatten(x) y = Gemm(f, w)", ",".join(map(str, shape))
    model = save_onnx(tmp_path / "m.onnx", body, features, 2, w=w)
    x = (rng.normal(size=(9, *shape)) * sizes).astype("f")
    normal, deviations = w[:, 0] - w[:, 1], np.moveaxis(x, axis + 1, 0).reshape(3, -1).std(1)

    for scale, settings in (
        (deviations, {"epsilon": 1, "unit": "std"}),
        ([2, 0, 50], {"epsilon": "2, 0, 100/2"}),
    ):
        spread = np.broadcast_to(np.reshape(scale, along), shape).ravel()
        true = abs(x.reshape(9, -1) @ normal) / (abs(normal) @ spread)
        outcome = certify(model, x, attack="none", **settings)
        assert outcome.result.widths == pytest.approx(scale, rel=1e-5)
        assert radii(outcome) == pytest.approx(np.minimum(true, 1), abs=1e-4)


def test_widths_that_do_not_fit_or_allow_nothing_are_refused(linear):
    model, x, _ = linear
    with pytest.raises(InputError, match="has 3 values, but the input is 4"):
        certify(model, x, epsilon=[1, 2, 3])
    with pytest.raises(InputError, match="No feature varies"):
        certify(model, x[[0, 0, 0]], epsilon=1, unit="std")


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"epsilon": [0, 0]}, "some may be 0"),
        ({"epsilon": []}, "some may be 0"),
        ({"epsilon": [1, -1]}, "some may be 0"),
        ({"epsilon": [1, "nan"]}, "finite"),
        ({"epsilon": "0,05"}, "with a point"),
        ({"epsilon": [1, 2], "norm": 2}, "need the norm"),
        ({"epsilon": 1, "unit": "std", "norm": 2}, "need the norm"),
        ({"epsilon": [1, 2], "unit": "std"}, "one number"),
        ({"epsilon": [1, 2], "require": {"accuracy": 1, "radius": 0.1}}, "leave `radius` out"),
    ],
)
def test_an_epsilon_that_could_be_misread_is_refused(settings, said):
    with pytest.raises(ValidationError, match=said):
        CertifyInputs(model="m", dataset="d", **settings)


def test_training_says_that_it_takes_one_number():
    with pytest.raises(ValidationError, match="training takes one number"):
        TrainRobust(model="m", dataset="d", epsilon=[0.1, 0.2])
