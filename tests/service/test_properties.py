"""Properties through the service: uploads, the command, certificates and policies."""

import gzip
import json

import numpy as np
import pytest

from certmark import JobFailedError, ServiceError, UploadRejectedError
from certmark_core.certificates.envelope import CheckError, read_unverified
from certmark_core.claims.properties import PropertyClaim
from certmark_core.schemas.files import file_sha256
from support import servers
from support.onnx_text import save_onnx
from support.properties import save_distance, save_property

SQUARE = [(-1, 1)] * 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """|x₀| + |x₁| reaches 2, and no more. Rounding leaves a threshold just above that undecided."""
    folder = tmp_path_factory.mktemp("properties")
    save_distance(folder / "m.onnx")
    for name, least in (("holds", 2.1), ("violated", 1.9), ("unknown", "2.00000000000000000001")):
        save_property(folder / f"{name}.vnnlib", SQUARE, 1, f"(>= Y_0 {least})")
    return folder


def test_a_property_is_an_upload_like_any_other(server, folder, tmp_path):
    client, packed = server.client, tmp_path / "p.vnnlib.gz"
    packed.write_bytes(gzip.compress((folder / "holds.vnnlib").read_bytes()))
    asked = client.upload_property(packed, name="small")

    assert (asked.status, asked.inputs, asked.outputs, asked.cases) == ("ready", 2, 1, 1)
    assert client.upload_property(packed).id == asked.id
    assert asked.id in server.command("list", "properties").stdout
    assert client.download(asked, tmp_path / "back").read_bytes() == packed.read_bytes()
    assert client.usage().properties == packed.stat().st_size
    with pytest.raises(ServiceError, match="already has a property named"):
        client.upload_property(folder / "violated.vnnlib", name="small")
    assert server.command("certify-property", folder / "m.onnx", "small").returncode == 0
    assert "is used by certificate_" in server.command("delete", asked.id).stderr
    assert server.command("delete", asked.id, "--force").returncode == 0
    assert (list(client.properties()), client.usage().properties) == ([], None)


def test_a_syntax_error_rejects_the_upload(embedded, tmp_path):
    (path := tmp_path / "bad.vnnlib").write_text("(declare-const X_0 Real)\n\n(assert (<= X_0 1)")
    with pytest.raises(UploadRejectedError, match="line 3"):
        embedded.client.upload_property(path)


@pytest.mark.parametrize("status", ["holds", "violated", "unknown"])
def test_only_holds_passes_the_command_and_the_offline_check(embedded, folder, tmp_path, status):
    flags = "--timeout", "0.5", "--out", tmp_path, "--json"
    done = embedded.command("certify-property", "m.onnx", f"{status}.vnnlib", *flags, cwd=folder)
    assert done.returncode == int(status != "holds"), done.stderr
    result = json.loads(done.stdout)["result"]
    assert result["status"] == status
    assert f"{status}.vnnlib" in (tmp_path / "certificate.report.html").read_text()
    if status == "violated":
        found = tmp_path / "counterexample.npz"
        assert 1.9 <= np.abs(np.load(found)["x"]).sum() <= 2
        assert file_sha256(found) == result["counterexample_sha256"]

    (key := tmp_path / "key.pem").write_bytes(embedded.client.public_keys())
    signed = tmp_path / "certificate.json"
    checked = servers.command("check", signed, "--public-key", key, "--model", folder / "m.onnx")
    assert checked.returncode == done.returncode, checked.stderr
    assert file_sha256(folder / f"{status}.vnnlib") in checked.stdout
    predicate = read_unverified(signed.read_bytes()).predicate
    forgeries = {"verdict": "pass"}, {"status": "holds", "verdict": "pass"}
    for change in forgeries if status != "holds" else ({"cases": 2},):
        with pytest.raises(CheckError):
            PropertyClaim().recheck(predicate | change)


def test_a_certificate_does_not_say_that_a_softmax_was_removed(embedded, tmp_path):
    model = save_onnx(tmp_path / "m.onnx", "z = MatMul(x, w)  y = Softmax(z)", 2, 2, w=np.eye(2))
    asked = save_property(tmp_path / "p.vnnlib", SQUARE, 2, "(>= Y_0 1.5)")
    job = json.loads(embedded.command("certify-property", model, asked, "--json").stdout)
    assert job["result"]["status"] == "holds"
    assert (
        embedded.client.certificate(job["certificate"]).predicate["model"]["read_as"]["repairs"]
        == []
    )
    assert "stands" in embedded.command("recheck", job["certificate"]).stdout


def test_a_policy_asks_for_its_own_property(embedded, as_pipeline, folder, tmp_path):
    for name in ("holds", "violated"):
        check = f'[[check]]\nkind = "certify_property"\nproperty = "{name}.vnnlib"\ntimeout = 5'
        (folder / f"{name}.toml").write_text(check)
        line = "gate", f"{name}.toml", "m.onnx", "--out", tmp_path / name
        done = servers.command(*line, cwd=folder, **as_pipeline)
        assert done.returncode == int(name != "holds"), done.stderr

    (key := tmp_path / "key.pem").write_bytes(embedded.client.public_keys())
    passed = [p for p in (tmp_path / "holds").glob("*.json") if "revocations" not in p.name]
    line = "check", *passed, "--public-key", key, "--model", "m.onnx", "--policy"
    assert servers.command(*line, "holds.toml", cwd=folder).returncode == 0
    assert servers.command(*line, "violated.toml", cwd=folder).returncode == 1


def test_a_model_without_classes_is_refused_by_the_jobs_that_need_them(embedded, folder):
    client = embedded.client
    model = client.upload_model(folder / "m.onnx")
    assert [each.code for each in model.warnings] == ["output_needed"]
    with pytest.raises(JobFailedError, match="Set `output`") as refusal:
        client.make_triggers(model=model.id)
    assert refusal.value.code == "output_needed"


def test_a_model_without_classes_can_be_fingerprinted(embedded, tmp_path):
    rng, client = np.random.default_rng(0), embedded.client
    weights = {"w": rng.normal(size=(300, 300)), "v": rng.normal(size=(300, 1))}
    body = "a = MatMul(x, w)  b = MatMul(a, v)  y = Relu(b)"
    original = client.upload_tensors(save_onnx(tmp_path / "m.onnx", body, 300, 1, **weights)).id
    copy = client.fingerprint(model=original, recipient="first").result.model
    assert client.certify_fingerprint(model=copy).result.radius > 0
    assert client.trace(model=copy, original=original).result.decision == "detected"
