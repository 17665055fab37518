import pytest
from pydantic import ValidationError

from certmark_core.claims.inputs.figures import input_figures
from certmark_core.schemas.inputs import CertifyInputs, InputFinding

FOUND = [(1, "certified"), (1, "unknown"), (0.5, "falsified"), (0, "misclassified")]


def figures(found=FOUND, **settings):
    spec = CertifyInputs(model="m", dataset="d", epsilon=1, **settings)
    return input_figures(spec, [InputFinding(radius=r, status=status) for r, status in found])


def test_accuracies_are_shares_of_all_inputs():
    got = figures()
    assert (got.clean_accuracy, got.attacked_accuracy, got.certified_accuracy) == (0.75, 0.5, 0.25)
    assert (got.mean_radius, got.verdict) == (0.625, None)
    assert [point.accuracy for point in got.curve] == [0.75] * 5 + [0.5] * 5 + [0.25]
    assert figures(attack=False).attacked_accuracy is None


@pytest.mark.parametrize(
    ("require", "verdict"),
    [
        ({"accuracy": 0.25}, "pass"),
        ({"accuracy": 0.5}, "fail"),
        ({"accuracy": 0.75, "radius": 0.49}, "pass"),
        ({"accuracy": 0.75, "radius": 0.5}, "fail"),
        ({"accuracy": 0.75, "radius": 0}, "pass"),
    ],
)
def test_a_radius_counts_only_if_strictly_larger_than_required(require, verdict):
    assert figures(require=require).verdict == verdict


@pytest.mark.parametrize("found", [(0.9, "certified"), (1.1, "unknown"), (0.1, "misclassified")])
def test_a_radius_that_contradicts_its_status_is_refused(found):
    with pytest.raises(ValueError, match="do not fit"):
        figures([found])


@pytest.mark.parametrize(
    "settings",
    [
        {"require": {"accuracy": 0.5, "radius": 2}},
        {"exact": 5, "norm": 2},
        {"exact": 5, "arithmetic": "float32"},
    ],
)
def test_settings_that_cannot_be_met_are_refused(settings):
    with pytest.raises(ValidationError):
        figures(**settings)


def test_a_radius_may_be_typed_as_a_fraction():
    job = {"model": "m", "dataset": "d", "require": {"accuracy": 1, "radius": " 2 / 255"}}
    spec = CertifyInputs(**job, epsilon="8/255")
    assert (spec.epsilon, spec.require.radius) == (8 / 255, 2 / 255)
    for typed in ("8/0", "8/255/2", "/"):
        with pytest.raises(ValidationError, match="such as 8/255"):
            CertifyInputs(**job, epsilon=typed)
