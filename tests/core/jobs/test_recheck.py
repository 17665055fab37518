"""A certificate that was right for one reading, held against another reading of its file."""

import numpy as np
import onnx
import pytest

from certmark_core.claims.registry import CERTIFICATES
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions
from support.local_jobs import LocalInputs, run_request
from support.model_files import codes
from support.onnx_text import save_onnx

INPUTS = {"kind": "certify_inputs", "dataset": "d", "epsilon": 0.01}
MARK = {"kind": "certify_watermark", "triggers": "t", "method": "interval"}
HONEST = "y = MatMul(x, w)"
Y = np.array([0, 0, 1, 1])
RECORD = {"id": "m", "name": None, "sha256": "", "files": [], "read_as": {"repairs": []}}
KNOWN = {"job": "j", "issued_at": 0, "model": RECORD, "datasets": {}}


@pytest.fixture
def doubts(tmp_path):
    np.savez(data := tmp_path / "data.npz", x=np.eye(2, dtype="f")[Y], y=Y)

    def inputs_of(body):
        file = save_onnx(tmp_path / "m.onnx", body, 2, 2, w=np.eye(2), half=0.5)
        inputs = LocalInputs(tmp_path).add_model(file)
        return inputs.add_dataset("dataset", data).add_dataset("triggers", data)

    def doubts(settings, body, model="m", record=RECORD, **changes):
        """Of an honest file's certificate, once that file turns out to hold `body`."""
        claims = run_request({"model": "m", **settings}, inputs_of(HONEST)).draft.claims
        inputs = inputs_of(body)
        inputs.certificates["certificate"] = claims | KNOWN | {"model": record} | changes
        ids = {field: settings.get(field) for field in ("dataset", "triggers")}
        again = {"kind": "recheck", "certificate": "c", "model": model, **ids}
        return codes(run_request(again, inputs).result.doubts)

    return doubts


@pytest.mark.parametrize("settings", [INPUTS, MARK])
@pytest.mark.parametrize(
    ("body", "found"),
    [
        (HONEST, set()),
        ("z = Neg(x) y = MatMul(z, w)", {"less_accurate"}),
        (
            "on = Constant <value = bool {1}> () d = Dropout(x, half, on) y = MatMul(d, w)",
            {"read_differently", "not_as_deployed"},
        ),
    ],
)
def test_another_reading_puts_a_certificate_in_doubt(doubts, settings, body, found):
    assert doubts(settings, body) == found


def test_so_do_the_rules_that_an_earlier_job_did_not_keep(doubts):
    easy = INPUTS | {"limit": 2, "require": {"accuracy": 1}}
    whole = "k = Constant <value = int64[2,2] {1,0,0,1}> () v = Cast <to = 1> (k) "

    assert doubts(easy, HONEST, verdict="pass", coverage=None) == {"easy_subset"}
    assert doubts(INPUTS, HONEST, certified_by_solver=1) == {"solver_rounding"}
    swapped = {"columns": [1, 0], "labels": None}
    assert doubts(INPUTS, HONEST, matching=swapped) == {"matched_differently"}
    by_one_label = [{"radius": 0.0}, {"radius": 0.0}, {"radius": 0.1}, {"radius": 0.1}]
    assert doubts(MARK, HONEST, triggers=by_one_label) == {"collapse"}
    assert doubts(MARK, HONEST, dimension=5004) == {"idle_weights"}
    assert doubts(MARK, whole + "h = MatMul(x, v) y = MatMul(h, w)") == {"refused"}


@pytest.mark.parametrize(
    ("settings", "is_rounded"),
    [
        (MARK, True),
        (MARK | {"method": "mollifier", "noise_std": 0.1, "samples": 50}, False),
        (INPUTS | {"arithmetic": "float32"}, True),
        (INPUTS | {"arithmetic": "real"}, False),
    ],
)
def test_so_does_a_proof_that_left_out_merged_roundings(doubts, settings, is_rounded):
    """Only a certificate that was compared with nothing is old enough."""
    shifted = "z = MatMul(x, w) r = Relu(x) y = Add(z, r)"
    compared = RECORD | {"read_as": {"repairs": [], "compared_with": ["float64"]}}

    assert ("merged_rounding" in doubts(settings, shifted)) == is_rounded
    assert "merged_rounding" not in doubts(settings, shifted, record=compared)


@pytest.mark.parametrize(("radii", "objects"), [([0, 0, 1, 1], True), ([0, 1, 1, 1], False)])
def test_a_policy_objects_to_a_collapse_that_is_not_stated(tmp_path, radii, objects):
    """Two of the four triggers share a label."""
    np.savez(data := tmp_path / "data.npz", x=np.eye(2, dtype="f")[Y], y=Y)
    file = save_onnx(tmp_path / "m.onnx", HONEST, 2, 2, w=np.eye(2))
    inputs = LocalInputs(tmp_path).add_model(file).add_dataset("triggers", data)
    claims = run_request({"model": "m", **MARK}, inputs).draft.claims
    kind = CERTIFICATES["certify_watermark"]

    signed = kind.read(claims | KNOWN | {"triggers": [{"radius": each} for each in radii]})

    assert bool(kind.objections(signed)) == objects


def test_so_does_a_unit_of_relative_radii_below_the_weights_size(doubts):
    """The weights are the 2×2 identity, whose root mean square is √½."""
    assert doubts(MARK, HONEST, weight_rms=0.5**0.5) == set()
    assert doubts(MARK, HONEST, weight_rms=1e-6) == {"wrong_scale"}
    assert doubts(MARK, HONEST, weight_rms=0) == {"wrong_scale"}


@pytest.mark.parametrize(("location", "found"), [("w", set()), ("sub/w", {"unplaced_weights"})])
def test_so_do_weights_in_a_folder_that_it_does_not_name(tmp_path, location, found):
    (tmp_path / "sub").mkdir()
    np.savez(data := tmp_path / "data.npz", x=np.eye(2, dtype="f")[Y], y=Y)
    model = onnx.load(graph := save_onnx(tmp_path / "m.onnx", HONEST, 2, 2, w=np.eye(2)))
    onnx.save(model, graph, save_as_external_data=True, location=location, size_threshold=0)
    files = [NamedFile("m.onnx", graph), NamedFile("w", tmp_path / location)]
    inputs = LocalInputs(tmp_path).add("model", files, ModelOptions()).add_dataset("dataset", data)
    claims = run_request({"model": "m", **INPUTS}, inputs).draft.claims
    record = {"id": "m", "name": None, "sha256": "", "files": [], "read_as": {"repairs": []}}
    known = {"job": "j", "issued_at": 0, "model": record, "datasets": {}}
    inputs.certificates["certificate"] = claims | known

    again = {"kind": "recheck", "certificate": "c", "model": "m", "dataset": "d"}
    assert codes(run_request(again, inputs).result.doubts) == found


def test_it_takes_only_the_certificates_own_model(doubts):
    with pytest.raises(InputError, match="not the certificate's own"):
        doubts(INPUTS, HONEST, model="another")


@pytest.mark.parametrize("kind", ["recheck", "verify_ownership"])
@pytest.mark.parametrize(
    "stated", [{}, {"settings": {"kind": "new", "model": "m", "triggers": "t"}}]
)
def test_an_unknown_kind_of_certificate_is_taken_for_no_other(tmp_path, kind, stated):
    np.savez(data := tmp_path / "data.npz", x=np.eye(2, dtype="f")[Y], y=Y)
    inputs = LocalInputs(tmp_path).add_dataset("triggers", data)
    inputs.certificates["certificate"] = stated

    with pytest.raises(InputError, match="Give the certificate of a `certify_watermark`") as error:
        run_request({"kind": kind, "certificate": "c", "model": "m", "triggers": "t"}, inputs)
    assert error.value.code == "wrong_certificate"
