"""What the watcher of a real MLflow registry does after a revocation."""

import time

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from certmark import Policy
from certmark_core.certificates.envelope import key_id
from support import gating, servers
from support.versions import holder, register_onnx

pytestmark = pytest.mark.slow


def write_policy(path, name, take_back, check=gating.WATERMARK_CHECK):
    section = f'[mlflow]\nalias = "certified"\nmodels = "{name}"\ntake_back_revoked = {take_back}\n'
    path.write_text(section + check)
    return path


def write_key(path):
    key, pem = Ed25519PrivateKey.generate(), serialization.Encoding.PEM
    plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    path.write_bytes(key.private_bytes(pem, *plain))
    return key_id(key.public_key())


def test_a_revoked_version_loses_its_verdict_and_alias_until_it_is_gated_again(registry, tmp_path):
    def tags(name, number="1"):
        time.sleep(0.1)
        return registry.get_model_version(name, number).tags

    def gated(name, model):
        number = register_onnx(tmp_path / f"{model}.safetensors", name)
        servers.until(lambda: "certmark.gated" in tags(name, number))
        return tags(name, number)

    def taken_back(name, number="1"):
        servers.until(lambda: "certmark.certificate" not in tags(name, number))
        return tags(name, number)["certmark.verdict"], holder(registry, name)

    signing_key = write_key(tmp_path / "key.pem")
    settings = {"data": tmp_path / "data", "signing_key": tmp_path / "key.pem"}
    pipeline = servers.command("keys", "create", "watcher", "--role", "pipeline", **settings)
    asking = write_policy(tmp_path / "asking.toml", "asking", "true")
    silent = write_policy(tmp_path / "silent.toml", "silent", "false")
    watching = {"watch": f"{asking}:{silent}", "watch_api_key": pipeline.stdout.strip()}
    settings |= watching | {"poll_seconds": 0.3}

    with servers.serving(**settings) as server:
        gating.write_owners_files(server.client, tmp_path)
        passed, untouched = gated("asking", "marked"), gated("silent", "marked")
        assert (passed["certmark.verdict"], holder(registry, "asking")) == ("pass", "1")

        # Another version's revocation leaves the alias alone.
        server.client.revoke(gated("asking", "unmarked")["certmark.certificate"], "A mistake.")
        assert taken_back("asking", "2") == ("revoked", "1")

        # With the worker paused, the watcher is stuck on a new version, and still takes this back.
        (worker := server.embedded_worker()).suspend()
        register_onnx(tmp_path / "marked.safetensors", "silent")
        servers.until(lambda: next(server.client.models()).status == "pending")
        for each in (passed, untouched):
            server.client.revoke(each["certmark.certificate"], "Secret reasons.")
        assert taken_back("asking") == ("revoked", None)
        worker.resume()
        assert tags("asking")["certmark.error"].startswith(passed["certmark.certificate"])
        assert "Secret" not in str(tags("asking"))
        assert tags("silent") == untouched

        # Each of these takes a poll that has looked at version 1.
        gated("asking", "unmarked")
        last = gated("asking", "unmarked")
        assert (tags("asking")["certmark.verdict"], holder(registry, "asking")) == ("revoked", None)

    # A changed policy gates every version again, but for one revoked before, or in the meantime.
    servers.command("revoke", last["certmark.certificate"], "--reason", "Unwatched.", **settings)
    third = tags("asking", "3")
    write_policy(asking, "asking", "true", gating.WATERMARK_CHECK.replace("0.005", "0.004"))
    with servers.serving(**settings) as server:
        assert taken_back("asking", "4") == ("revoked", None)
        servers.until(lambda: tags("asking", "3")["certmark.gated"] != third["certmark.gated"])
        gated("asking", "unmarked")
        verdicts = [tags("asking", number)["certmark.verdict"] for number in "1234"]
        assert verdicts == ["revoked", "revoked", "fail", "revoked"]

        assert Policy.load(asking).gate("models:/asking/1", server.client)
        assert (tags("asking")["certmark.verdict"], holder(registry, "asking")) == ("pass", "1")
        assert "certmark.error" not in tags("asking")

        # The service has no other key, so from here on it cannot even sign its list.
        server.operate("signing-keys", "revoke", signing_key)
        assert server.http.get("/v1/revocations").status_code == 503
        assert taken_back("asking") == ("revoked", None)
