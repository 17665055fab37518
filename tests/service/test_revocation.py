"""Signing keys rotate, and keys and certificates can be taken back."""

import base64
import json

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from certmark import CheckError, Requirement, check_certificate, check_claim
from certmark_core.certificates.envelope import public_pem
from certmark_core.certificates.revocations import sign_revocations
from support import manual, servers
from support.requests import job_body, upload_tiny

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def issuer(tmp_path_factory):
    with servers.serving(data=tmp_path_factory.mktemp("issuer")) as server:
        yield server


def certified(issuer, tiny):
    client, require = issuer.client, Requirement(accuracy=1, radius=0.02)
    ids = upload_tiny(client, tiny)
    job = client.certify_watermark(**ids, noise_std=0.05, samples=100, require=require)
    return job, client.envelope(job.certificate)


def verdict(issuer, envelope, keys=None):
    client = issuer.client
    keys = keys or client.public_keys()
    return check_certificate(envelope, keys, revocations=client.revocations()).verdict


def signer(envelope):
    return json.loads(envelope)["signatures"][0]["keyid"]


def test_after_a_rotation_old_and_new_certificates_both_verify(issuer, tiny):
    _, old = certified(issuer, tiny)
    old_keys = issuer.client.public_keys()
    issuer.operate("signing-keys", "rotate")
    _, new = certified(issuer, tiny)
    assert signer(old) != signer(new)
    assert verdict(issuer, old) == verdict(issuer, new) == "pass"
    with pytest.raises(CheckError, match="not signed by any"):
        check_certificate(new, old_keys)


def test_a_revoked_certificate_passes_nowhere_and_the_others_still_do(issuer, tiny, tmp_path):
    (job, mistaken), (_, sound) = certified(issuer, tiny), certified(issuer, tiny)
    (tmp_path / "mistaken.json").write_bytes(mistaken)
    (tmp_path / "sound.json").write_bytes(sound)
    assert not issuer.command("revoke", "mistaken.json", "--reason", "=1", cwd=tmp_path).returncode

    client = issuer.client
    seen = client.certificate(job.certificate)
    assert (seen.verdict, seen.revoked.reason) == (None, "=1")
    assert client.job(job.id).result["verdict"] is None
    assert job.certificate not in [each.id for each in client.certificates(verdict="pass")]

    (tmp_path / "key.pem").write_text(issuer.command("public-key").stdout)
    (tmp_path / "list.json").write_text(issuer.command("revocations").stdout)
    flags = "--public-key", "key.pem", "--revocations", "list.json"
    refused = servers.command("check", "mistaken.json", *flags, cwd=tmp_path)
    assert (refused.returncode, "It was revoked" in refused.stdout) == (1, True)
    assert servers.command("check", "sound.json", *flags, cwd=tmp_path).returncode == 0

    with pytest.raises(CheckError, match="It was revoked"):
        verdict(issuer, json.dumps(json.loads(mistaken), indent=3).encode())


def test_a_leaked_key_takes_all_that_it_signed_with_it(issuer, tiny, tmp_path):
    client = issuer.client
    job, old = certified(issuer, tiny)
    model = job.settings["model"]
    triggers = client.make_triggers(model=model, scheme="pattern").result.dataset
    test = client.verify_ownership(model=model, triggers=triggers)
    evidence = client.download_output(test.id, "evidence.zip", tmp_path / "evidence.zip")
    leaked = load_pem_private_key((issuer.settings["data"] / "signing-key.pem").read_bytes(), None)
    stale = client.public_keys()

    issuer.operate("signing-keys", "revoke", signer(old).upper())
    assert verdict(issuer, certified(issuer, tiny)[1]) == "pass"
    assert client.certificate(job.certificate).verdict is None
    assert client.dataset(triggers).labels == "uploaded"
    both = stale + client.public_keys()
    with pytest.raises(CheckError, match="not signed by any"):
        check_certificate(old, client.public_keys())
    with pytest.raises(CheckError, match="key that signed it was revoked"):
        verdict(issuer, old, both)
    with pytest.raises(CheckError, match="was revoked"):
        check_claim(evidence, both, revocations=client.revocations())
    with pytest.raises(CheckError, match="Fetch it and the public keys again"):
        verdict(issuer, old, stale)
    with pytest.raises(CheckError, match="cannot be used"):
        check_certificate(
            old, client.public_keys(), revocations=sign_revocations(leaked, 0, [], [])
        )


def test_a_list_that_was_changed_or_is_no_list_is_refused(issuer, tiny):
    job, envelope = certified(issuer, tiny)
    issuer.client.revoke(job.certificate, "a mistake")
    signed = json.loads(issuer.client.revocations())
    statement = json.loads(base64.b64decode(signed["payload"]))
    statement["predicate"]["jobs"] = []
    signed["payload"] = base64.b64encode(json.dumps(statement).encode()).decode()
    for wrong in (json.dumps(signed).encode(), envelope, b""):
        with pytest.raises(CheckError, match="list of revocations cannot be used"):
            check_certificate(envelope, issuer.client.public_keys(), revocations=wrong)


def test_a_key_that_is_revoked_after_a_rotation_takes_certificates_on_its_labels(issuer, tiny):
    client = issuer.client
    other, old = certified(issuer, tiny)
    model = other.settings["model"]
    triggers = client.make_triggers(model=model, scheme="pattern").result.dataset
    issuer.operate("signing-keys", "rotate")
    job = client.certify_watermark(model=model, triggers=triggers, noise_std=0.05, samples=20)
    _, unrelated = certified(issuer, tiny)
    assert job.result.labels == "committed"

    issuer.operate("signing-keys", "revoke", signer(old))
    assert "committed its labels" in client.certificate(job.certificate).revoked.reason
    with pytest.raises(CheckError, match="It was revoked"):
        verdict(issuer, client.envelope(job.certificate))
    assert verdict(issuer, unrelated) == "pass"


def test_another_services_list_clears_nothing(issuer, tiny, tmp_path):
    client, (job, envelope) = issuer.client, certified(issuer, tiny)
    model = job.settings["model"]
    triggers = client.make_triggers(model=model, scheme="pattern").result.dataset
    test = client.verify_ownership(model=model, triggers=triggers)
    evidence = client.download_output(test.id, "evidence.zip", tmp_path / "evidence.zip")
    assert check_claim(evidence, client.public_keys(), revocations=client.revocations())

    other = Ed25519PrivateKey.generate()
    keys = client.public_keys() + public_pem(other.public_key()).encode()
    for check, signed in ((check_certificate, envelope), (check_claim, evidence)):
        with pytest.raises(CheckError, match="another service's"):
            check(signed, keys, revocations=sign_revocations(other, 0, [], []))


def test_a_job_cannot_cite_a_certificate_that_was_revoked_while_it_waited(issuer, tiny):
    job, _ = certified(issuer, tiny)
    ids = {field: job.settings[field] for field in ("model", "triggers")}
    bodies = [{"kind": "verify_ownership"}, {"kind": "attack", "attack": "quantize"}]
    bodies = [body | ids | {"certificate": job.certificate} for body in bodies]
    # A worker that is killed holds no lock, and takes seconds to come back.
    issuer.embedded_worker().kill()
    waiting = [issuer.http.post("/v1/jobs", json=body).json()["id"] for body in bodies]
    issuer.client.revoke(job.certificate, "a mistake")
    assert [issuer.client.wait(each).error.code for each in waiting] == ["revoked"] * 2
    assert issuer.http.post("/v1/jobs", json=bodies[0]).json()["code"] == "revoked"


def test_a_job_that_cannot_be_signed_says_so_and_ends_later(issuer, tiny):
    body, path = job_body(upload_tiny(issuer.client, tiny)), issuer.settings["data"]
    good = (path := path / "signing-key.pem").read_bytes()
    path.write_text("something else")
    try:
        job = issuer.http.post("/v1/jobs", json=body).json()["id"]
        servers.until(lambda: "signing key" in (issuer.client.job(job).waiting or ""))
    finally:
        path.write_bytes(good)
    assert issuer.client.wait(job).certificate


def test_the_manuals_commands_for_keys(issuer, tiny, tmp_path):
    (tmp_path / "certificate.json").write_bytes(certified(issuer, tiny)[1])
    script = "".join(manual.blocks("reference/keys.md"))
    said = servers.shell(script, tmp_path, url=issuer.url, **issuer.settings)
    assert "checked: not listed" in said
    key = (tmp_path / "pipeline.key").read_text().strip()
    answer = issuer.http.get("/v1/jobs", headers={"Authorization": f"Bearer {key}"})
    assert "key is revoked" in answer.json()["detail"]
