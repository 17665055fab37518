"""Jobs that take only some rows of a data set."""

import numpy as np
import pytest

from certmark_core.jobs.certify_inputs import KIND
from certmark_core.schemas.inputs import CertifyInputs
from support.local_jobs import LocalInputs, run_job
from support.model_files import codes
from support.onnx_text import save_onnx

Y = np.repeat(np.arange(4), 25)
X = np.eye(4, dtype="f")[Y] * np.linspace(0.1, 1, 100, dtype="f")[:, None]


@pytest.fixture
def run(tmp_path):
    def run(weight, y=Y, seed=1, **settings):
        file = save_onnx(tmp_path / "m", "y = Gemm(x, w, b)", 4, 4, w=weight, b=[1e-3, 0, 0, 0])
        np.savez(tmp_path / "data.npz", x=X, y=y)
        inputs = LocalInputs(tmp_path, seed).add_model(file)
        spec = CertifyInputs(model="m", dataset="d", **{"epsilon": 1e-3} | settings)
        return run_job(KIND, spec, inputs.add_dataset("dataset", tmp_path / "data.npz"))

    return run


def test_a_constant_classifier_cannot_pass_on_the_first_class(run):
    outcome = run(np.zeros((4, 4)), limit=8, require={"accuracy": 1})

    result, claims = outcome.result, outcome.draft.claims
    assert (result.certified_accuracy, result.verdict) == (1, "fail")
    assert result.coverage.labels_taken == (0,)
    assert {"easy_subset", "missing_classes"} <= codes(result.warnings)
    assert "the first 8 of the named data set's 100 inputs" in claims["limits"][0]
    assert "1 of its 4 classes" in claims["limits"][0]
    assert claims["coverage"]["labels_taken"] is None


@pytest.mark.parametrize(
    ("y", "limit", "accuracy", "verdict"),
    [
        (Y, 50, 0.5, "fail"),
        (Y, 50, 0.51, "pass"),
        (Y, 8, 0.25, "pass"),  # One answer meets that on the whole set too.
        (Y, 100, 1, "pass"),
        (0 * Y, 8, 1, "pass"),
    ],
)
def test_rows_are_easy_only_if_they_flatter_one_answer(run, y, limit, accuracy, verdict):
    result = run(np.eye(4), y, limit=limit, require={"accuracy": accuracy}).result

    assert (result.certified_accuracy, result.verdict) == (1, verdict)


def test_a_sample_follows_the_services_seed_and_names_the_data_sets_rows(run):
    def falsified(seed):
        outcome = run(np.eye(4), seed=seed, sample=20, epsilon=0.6)
        assert (outcome.draft.claims["seed"], len(outcome.result.inputs)) == (str(seed), 20)
        with np.load(outcome.outputs[0].path) as found:
            assert np.abs(found["x"] - X[found["index"]]).max() <= 0.6 + 1e-6
            assert (found["y"] == Y[found["index"]]).all()
            return found["index"].tolist()

    rows = falsified(1)

    assert len(set(rows)) == 20
    assert len(set(Y[rows])) == 4
    assert falsified(1) == rows != falsified(2)


def test_only_a_sample_is_said_to_pass_by_luck(run):
    def says_so(**taken):
        return any("by luck" in each for each in run(np.eye(4), **taken).draft.claims["limits"])

    assert (says_so(sample=20), says_so(limit=20), says_so()) == (True, False, False)
