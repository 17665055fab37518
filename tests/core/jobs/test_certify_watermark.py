import re

import numpy as np
import pytest

from certmark_core.claims.watermark.wording import sentence
from certmark_core.jobs.certify_watermark import KIND, sampling
from certmark_core.jobs.matched_data import for_model
from support.local_jobs import LocalInputs, run_job
from support.onnx_text import save_onnx
from support.watermarks import spec


@pytest.fixture
def certify(watermarked, shared, tmp_path):
    def certify(model, triggers="triggers", options=None, **fields):
        inputs = LocalInputs(tmp_path).add_dataset("triggers", watermarked / f"{triggers}.npz")
        inputs.add_model(watermarked / f"{model}.safetensors", architecture="cnn", **options or {})
        if "control" in fields:
            inputs.add_dataset("control", shared / "data" / "mnist-test.npz")
        return run_job(KIND, spec(**fields), inputs)

    return certify


def warned(outcome):
    return {warning.code: warning.message for warning in outcome.result.warnings}


# From plain autograd on the two networks. Trying only the runner-up class would give 0.97.
@pytest.mark.parametrize(("model", "median"), [("robust", 0.9598), ("plain", 0.116)])
def test_the_approximation_gives_the_known_medians_and_no_certificate(certify, model, median):
    outcome = certify(model, method="approximate", require={"ownership_radius": 0.01})
    result = outcome.result
    assert np.median([t.radius for t in result.triggers]) == pytest.approx(median, rel=0.01)
    assert max(trigger.published_radius for trigger in result.triggers) <= 0.5
    assert (result.guarantee, result.verdict, outcome.draft) == ("none", None, None)


def test_intervals_prove_the_known_radius_in_every_norm(certify):
    result = certify("robust", method="interval", norm=3).result
    assert result.guarantee == "deterministic"
    assert result.median_radius == pytest.approx(0.0318, rel=0.01)
    assert result.ownership_radius == sorted(t.radius for t in result.triggers)[-27]


def test_a_control_shows_where_ordinary_digits_land(certify):
    outcome = certify(
        "single-label", "single-label-triggers", noise_std=0.3, samples=200, control="c"
    )
    assert outcome.result.control.rate == pytest.approx(0.85, abs=0.06)
    assert "control inputs" in warned(outcome)["collapse"]
    assert (outcome.draft.claims["collapsed"], outcome.draft.claims["control"]) == (True, None)


def test_a_control_clears_one_label_under_light_noise(certify):
    fields = {"noise_std": 0.01, "samples": 100, "require": {"accuracy": 1, "radius": 0.01}}
    assert certify("single-label", "single-label-triggers", **fields).result.verdict == "fail"
    cleared = certify("single-label", "single-label-triggers", control="c", **fields)
    assert cleared.result.verdict == "pass"


def test_an_unreachable_requirement_is_told_what_would_reach_it(certify):
    fields = {"require": {"accuracy": 0.9, "radius": 0.15}, "noise_std": 0.1, "samples": 100}
    outcome = certify("robust", **fields)
    advice = warned(outcome)["unreachable_requirement"]
    std, samples = re.search(r"`noise_std` (\S+) .* `samples` (\d+)", advice).groups()
    assert outcome.result.verdict == "fail"
    assert certify("robust", **fields | {"noise_std": std}).result.verdict == "pass"
    assert certify("robust", **fields | {"samples": samples}).result.verdict == "pass"
    assert certify("robust", **fields | {"samples": int(samples) - 1}).result.verdict == "fail"


QUICK = {"noise_std": 0.05, "samples": 20, "require": {"accuracy": 0.9, "radius": 0.5}}


@pytest.mark.parametrize(
    ("model", "triggers"), [("unmarked", "triggers"), ("robust", "single-label-triggers")]
)
def test_a_model_without_these_triggers_hears_so_and_no_setting_is_blamed(certify, model, triggers):
    outcome = certify(model, triggers, **QUICK)

    first, *others = warned(outcome)
    assert (first, outcome.draft.claims["warnings"][0]["code"]) == ("no_watermark",) * 2
    assert set(others) <= {"nothing_certified", "little_certified", "uploaded_labels"}
    assert sentence(outcome.result).startswith("This model does not carry the watermark.")


@pytest.mark.parametrize("options", [{"std": (255,)}, {"mean": (0.5,), "std": (0.5,)}])
def test_a_wrong_normalisation_comes_first_with_the_one_that_mends_it(certify, options):
    outcome = certify("plain", options=options, **QUICK)

    assert "64 when uploaded with `mean` 0 and `std` 1" in outcome.result.warnings[0].message
    assert "does not carry" not in sentence(outcome.result)


def test_more_triggers_than_guessing_gives_are_not_called_no_watermark(certify):
    outcome = certify("plain", options={"activation": "sigmoid"}, **QUICK)

    assert 0.3 < outcome.result.trigger_accuracy < 0.9
    assert outcome.result.warnings[0].code == "partial_watermark"


def test_too_much_noise_is_not_blamed_on_well_mixed_labels(certify):
    outcome = certify("plain", noise_std=0.13, samples=300, seed=1)

    assert outcome.result.collapsed
    assert "few survive this noise" in outcome.result.warnings[0].message
    assert "mixed" not in warned(outcome)["collapse"]


def test_a_fail_of_a_marked_model_is_never_left_without_a_cause(certify):
    outcome = certify("plain", method="interval", norm="inf", require=QUICK["require"])
    assert (outcome.result.verdict, outcome.result.warnings[0].code) == ("fail", "too_fragile")


def test_a_pass_of_ownership_is_not_told_to_use_less_noise(certify):
    def outcome(radius):
        # Enough triggers hit in every draw, but few hit in all of the draws.
        return certify("robust", noise_std=0.6, samples=20, require={"ownership_radius": radius})

    passed, failed = outcome(1e-4), outcome(10)
    assert (passed.result.verdict, passed.result.median_radius) == ("pass", 0)
    assert "little_certified" not in warned(passed)
    assert "little_certified" in warned(failed)


def test_chosen_parameters_set_the_dimension_and_the_rest_are_named_as_fixed(certify):
    outcome = certify("robust", noise_std=0.3, samples=20, parameters=["fc2.*", "conv1.bias"])
    assert outcome.result.dimension == 1000 + 10 + 16
    assert len(outcome.result.fixed) == 5
    assert {"chosen_parameters", "nonstandard_noise"} <= warned(outcome).keys()


@pytest.mark.parametrize(
    ("method", "norm", "better"),
    [
        ("mollifier", 3, "randomized_smoothing"),
        ("randomized_smoothing", 1, "mollifier"),
        ("mollifier", "inf", "interval"),
    ],
)
def test_a_plainly_better_method_is_named(certify, method, norm, better):
    outcome = certify("robust", method=method, norm=norm, noise_std=0.3, samples=1)
    assert f"`{better}`" in warned(outcome)["better_method"]


# The best medians on a grid of noise levels, each from 1,000 draws: see docs/measurements/marks.md.
@pytest.mark.parametrize(("model", "best"), [("robust", 0.70), ("plain", 0.081)])
def test_auto_comes_near_the_best_noise_level(certify, model, best):
    result = certify(model).result
    assert result.median_radius >= 0.85 * best
    assert result.noise_std == float(f"{result.noise_std:.2g}")


def test_a_seed_gives_the_same_noise_level_and_counts_whatever_the_shards(certify, monkeypatch):
    results = []
    for size in (11, 5000):
        monkeypatch.setattr(sampling, "draws_per_shard", lambda *_, size=size: size)
        results.append(certify("plain", seed=5, samples=100).result)
    assert results[0] == results[1]
    assert results[0].histogram[-1] < 100


@pytest.mark.parametrize("names", [None, ("age", "income")])
def test_a_control_without_names_does_not_confirm_a_models_order_of_features(tmp_path, names):
    np.savez(data := tmp_path / "t.npz", x=np.eye(2, dtype="f"), y=np.arange(2))
    file = save_onnx(tmp_path / "m.onnx", "y = MatMul(x, w)", 2, 2, w=np.eye(2))
    inputs = LocalInputs(tmp_path).add_model(file, feature_names=names)
    inputs.add_dataset("triggers", data).add_dataset("control", data)
    inputs.read["control"] = for_model(inputs.dataset("control"), inputs)

    found = run_job(KIND, spec(method="interval", control="c"), inputs).result

    assert ("feature_order" in {each.code for each in found.warnings}) == bool(names)
