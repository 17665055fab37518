"""The known answers for real watermarked models, over HTTP, embedded and on the cluster."""

import json

import numpy as np
import pytest
from scipy import stats

from certmark import ModelOptions

pytestmark = pytest.mark.slow

REQUIRE = {"radius": 0.5, "accuracy": 0.9}


@pytest.fixture
def certify(server, watermarked):
    def certify(model, triggers="triggers", **fields):
        client, options = server.client, ModelOptions(architecture="cnn")
        return client.certify_watermark(
            model=client.upload_model(watermarked / f"{model}.safetensors", options).id,
            triggers=client.upload_dataset(watermarked / f"{triggers}.npz").id,
            samples=1000,
            **fields,
        ).result

    return certify


def near(found, figure):
    """The published figures have two digits, and assume that every draw hits."""
    return 0.93 * figure <= found and float(f"{found:.2g}") <= figure


@pytest.mark.parametrize(
    ("method", "norm", "radius", "published"),
    [
        ("mollifier", 1, 0.81, 0.10),
        ("mollifier", 2, 0.69, 0.00036),
        ("mollifier", 3, 0.052, 0.000055),
        ("mollifier", "inf", 0.000012, 0.0000015),
        ("randomized_smoothing", 1, 0.69, 0.69),
        ("randomized_smoothing", 3, 0.093, 0.093),
        ("randomized_smoothing", "inf", 0.0017, 0.0017),
        ("certified_watermarks", 2, 0.69, 0.69),
    ],
)
def test_robust_has_the_known_median_radii(certify, method, norm, radius, published):
    result = certify("robust", method=method, norm=norm, noise_std=0.3, require=REQUIRE)
    assert near(result.median_radius, radius), result.median_radius
    assert near(result.median_published_radius, published), result.median_published_radius
    assert result.verdict == ("pass" if radius > 0.5 else "fail")
    assert (result.dimension, result.threshold, result.samples) == (166_406, 27, 1000)


def test_hit_rates_agree_with_the_reference(certify, shared):
    reference = json.loads((shared / "reference" / "watermark.json").read_text())
    theirs = np.array(reference["gaussian_0.6_hit_rate_4000_draws"])
    result = certify("robust", method="randomized_smoothing", noise_std=0.6)
    ours = np.array([trigger.hits for trigger in result.triggers]) / 1000
    z = (ours - theirs) / np.sqrt(theirs * (1 - theirs) * (1 / 1000 + 1 / 4000))
    # The service draws the seed, so this fails by chance once in a million runs.
    assert np.abs(z).max() < stats.norm.isf(1e-6 / 128)
    assert result.ownership_radius > 0.95


def test_an_unmarked_model_fails(certify):
    result = certify("unmarked", noise_std=0.3, require=REQUIRE)
    assert (result.ownership_radius, result.verdict) == (0, "fail")


def test_one_label_is_called_a_collapse(certify):
    result = certify("single-label", "single-label-triggers", noise_std=0.3, require=REQUIRE)
    assert "collapse" in [warning.code for warning in result.warnings]
    assert result.verdict == "fail"


def test_the_papers_sigma_certifies_nothing_and_the_warning_gives_the_noise(certify):
    result = certify("robust", sigma=1, norm="inf")
    assert {trigger.radius for trigger in result.triggers} == {0} == {result.ownership_radius}
    assert "96,075" in {w.code: w.message for w in result.warnings}["nothing_certified"]
