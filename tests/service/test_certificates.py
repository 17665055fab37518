"""What `certmark check` and cosign accept, and what they refuse."""

import copy
import subprocess

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from certmark import CheckError, ModelOptions, check_certificate
from certmark_core.certificates.envelope import public_pem, read_unverified, sign
from certmark_core.schemas.statement import WATERMARK_CERTIFICATE
from support import servers


@pytest.fixture(scope="module")
def signed(embedded, tiny, tmp_path_factory):
    """A folder with a passing, a failing and an input certificate, and the public key."""
    folder, client = tmp_path_factory.mktemp("signed"), embedded.client
    model = client.upload_model(tiny / "model.safetensors", ModelOptions(architecture="mlp")).id
    data = client.upload_dataset(tiny / "data.npz").id
    jobs = {
        name: client.certify_watermark(
            model=model, triggers=data, noise_std=0.15, require={"accuracy": 0.5, "radius": radius}
        )
        for name, radius in (("pass", 0.05), ("fail", 0.3))
    }
    jobs["inputs"] = client.certify_inputs(
        model=model, dataset=data, epsilon=0.4, exact=30, require={"accuracy": 0.9}
    )
    for name, job in jobs.items():
        (folder / name).write_bytes(client.envelope(job.certificate))
    (folder / "key.pem").write_bytes(client.public_keys())
    return folder


def test_the_command_passes_only_a_genuine_pass_for_this_model(embedded, signed, tiny):
    def check(name, model):
        done = embedded.command(
            "check", name, "--public-key", "key.pem", "--model", model, cwd=signed
        )
        return done.returncode, done.stdout

    status, output = check("pass", tiny / "model.safetensors")
    assert status == 0
    assert "recomputed from the counts" in output
    status, output = check("fail", tiny / "model.safetensors")
    assert status == 1
    assert "valid signature is not a pass" in output
    status, output = check("pass", tiny / "data.npz")
    assert status == 1
    assert "another model" in output
    assert "another model" in check("pass", f"{tiny}/model.safetensors,{tiny}/data.npz")[1]
    assert check("pass", tiny / "missing")[0] == 2


def test_cosign_accepts_it_for_this_model_alone(signed, tiny):
    command = [servers.program("cosign"), "verify-blob-attestation", "--insecure-ignore-tlog"]
    command += ["--key", "key.pem", "--signature", "pass", "--type", WATERMARK_CERTIFICATE]

    def status(file):
        return subprocess.run([*command, tiny / file], cwd=signed, capture_output=True).returncode

    assert (status("model.safetensors"), status("data.npz")) == (0, 1)


def test_any_changed_byte_is_refused(signed):
    envelope, keys = (signed / "pass").read_bytes(), (signed / "key.pem").read_bytes()
    # Every byte of the frame and the signature, and a spread of the payload.
    for at in [*range(80), *range(80, len(envelope) - 220, 37), *range(-220, 0)]:
        changed = bytearray(envelope)
        changed[at] ^= 1
        with pytest.raises(CheckError):
            check_certificate(bytes(changed), keys)


def test_another_key_is_refused(signed):
    other = public_pem(Ed25519PrivateKey.generate().public_key()).encode()
    with pytest.raises(CheckError, match="not signed by any"):
        check_certificate((signed / "pass").read_bytes(), other)


def scaled(factor):
    return lambda value: value * factor


@pytest.mark.parametrize(
    ("name", "path", "change"),
    [
        ("pass", ("triggers", -1, "radius"), scaled(1.00001)),
        ("pass", ("triggers", 0, "p_lower"), scaled(1.001)),
        ("pass", ("triggers", 0, "hits"), lambda hits: hits + 1),
        ("pass", ("median_radius",), scaled(1.001)),
        ("pass", ("ownership_radius",), scaled(1.001)),
        ("pass", ("relative_ownership_radius",), scaled(1.001)),
        ("pass", ("curve", -1, "accuracy"), lambda _: 0.025),
        ("pass", ("sigma",), scaled(2)),
        ("pass", ("threshold",), lambda t: t - 1),
        ("pass", ("settings", "alpha"), scaled(0.01)),
        ("pass", ("settings", "samples"), lambda _: 999),
        ("pass", ("settings", "seed"), lambda _: "5"),
        ("pass", ("settings", "require", "radius"), scaled(6)),
        ("pass", ("commonest_label_share",), lambda _: 1),
        ("fail", ("verdict",), lambda _: "pass"),
        ("inputs", ("verdict",), lambda _: "pass"),
        ("inputs", ("certified_accuracy",), scaled(1.1)),
        ("inputs", ("input_range",), lambda _: "none"),
        ("inputs", ("settings", "limit"), lambda _: 39),
        ("inputs", ("certified_by_solver",), lambda _: 21),
    ],
)
def test_a_correctly_signed_claim_beyond_its_counts_is_refused(
    embedded, signed, name, path, change
):
    key = load_pem_private_key((embedded.settings["data"] / "signing-key.pem").read_bytes(), None)
    statement, keys = read_unverified((signed / name).read_bytes()), embedded.client.public_keys()
    assert check_certificate(sign(statement, key), keys).statement == statement

    predicate = holder = copy.deepcopy(statement.predicate)
    for step in path[:-1]:
        holder = holder[step]
    holder[path[-1]] = change(holder[path[-1]])
    with pytest.raises(CheckError):
        check_certificate(sign(statement.model_copy(update={"predicate": predicate}), key), keys)


def test_the_input_certificate_has_the_closed_form(signed):
    """A feature of height h stays the brightest until it and another have each moved h/2."""
    checked = check_certificate((signed / "inputs").read_bytes(), (signed / "key.pem").read_bytes())
    assert checked.verdict == "fail"
    assert checked.statement.predicate["counts"] == {
        "certified": 20,
        "falsified": 20,
        "misclassified": 0,
        "unknown": 0,
    }
