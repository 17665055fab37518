"""Gating the versions of a real MLflow registry: on command, and by watching it."""

import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import mlflow
import numpy as np
import pytest
from safetensors.numpy import save_file

from certmark import Client, InputError, JobFailedError, Policy, RegistryError, ServiceError
from certmark.registry.model_versions import open_registry
from certmark.registry.promotion import is_gated
from support import gating, servers
from support.versions import holder, register_onnx, register_pytorch, write_policy

pytestmark = pytest.mark.slow

SECRET = "shared with MLflow"


@pytest.mark.parametrize("register", [register_pytorch, register_onnx])
def test_only_a_watermarked_version_gets_the_alias(embedded, owner, registry, tmp_path, register):
    name, policy = register.__name__, write_policy(tmp_path)
    for number, model, status, alias in [
        ("1", "unmarked", 1, None),
        ("2", "marked", 0, "2"),
        ("3", "unmarked", 1, "2"),
    ]:
        assert register(owner / f"{model}.safetensors", name) == number
        done = embedded.command("gate", policy, f"models:/{name}/{number}", cwd=tmp_path)
        assert done.returncode == status, done.stderr
        assert holder(registry, name) == alias
        tags = registry.get_model_version(name, number).tags
        assert tags["certmark.verdict"] == ["pass", "fail"][status]
        saved = (tmp_path / "certificates" / "check-1.json").read_bytes()
        assert embedded.client.envelope(tags["certmark.certificate"]) == saved

        # At deploy time, the folder that MLflow hands out gives the same answer.
        uri, keys = f"models:/{name}/{number}", embedded.client.public_keys()
        folder = mlflow.artifacts.download_artifacts(uri, dst_path=tmp_path / number)
        assert Policy.load(policy).check([saved], keys, folder).passed == (status == 0)


def test_a_version_can_be_promoted_from_one_alias_to_another(embedded, owner, registry, tmp_path):
    number = register_onnx(owner / "marked.safetensors", "staged")
    registry.set_registered_model_alias("staged", "new", number)
    line = ["gate", write_policy(tmp_path), "models:/staged@new", "--alias", "live"]
    assert embedded.command(*line, cwd=tmp_path).returncode == 0
    assert registry.get_registered_model("staged").aliases == {"new": "1", "live": "1"}


def test_a_tag_never_quotes_the_data(embedded, owner, registry, tmp_path):
    register_onnx(owner / "marked.safetensors", "quoting")
    np.savez(tmp_path / "data.npz", x=np.full((2, gating.FEATURES), 777.0), y=[0, 1])
    check = 'kind = "certify_inputs"\ndataset = "data.npz"\nepsilon = 0.1\nrequire.accuracy = 1'
    (tmp_path / "policy.toml").write_text(f"[[check]]\n{check}")
    with pytest.raises(JobFailedError, match="777"):
        Policy.load(tmp_path / "policy.toml").gate("models:/quoting/1", embedded.client)
    reason = registry.get_model_version("quoting", "1").tags["certmark.error"]
    assert "outside_input_range" in reason
    assert "777" not in reason


def test_a_pickled_version_is_an_error_and_is_tagged_so(embedded, owner, registry, tmp_path):
    register_pytorch(owner / "marked.safetensors", "pickled", serialization_format="pickle")
    with pytest.raises(InputError, match="is a pickle"):
        Policy.load(write_policy(tmp_path)).gate("models:/pickled/1", embedded.client)
    assert registry.get_model_version("pickled", "1").tags["certmark.verdict"] == "error"
    assert holder(registry, "pickled") is None


def test_a_version_that_is_replaced_meanwhile_gets_nothing(embedded, owner, registry, tmp_path):
    register_onnx(owner / "marked.safetensors", "replaced")

    def replace_it(_):
        client.on_progress = None
        registry.delete_registered_model("replaced")
        assert register_onnx(owner / "unmarked.safetensors", "replaced") == "1"

    with Client(embedded.url, embedded.key) as client:
        client.on_progress = replace_it
        with pytest.raises(RegistryError, match="was replaced"):
            Policy.load(write_policy(tmp_path)).gate("models:/replaced/1", client)
    assert registry.get_model_version("replaced", "1").tags == {}
    assert holder(registry, "replaced") is None


def test_a_version_over_the_upload_limit_is_not_left_for_the_next_poll(owner, registry, tmp_path):
    # Far more than a socket holds, so the refusal comes while the client is still sending.
    rows = np.zeros((100_000, gating.FEATURES), np.float32)
    save_file(gating.recogniser(rows, np.zeros(len(rows), int)), tmp_path / "large.safetensors")
    register_onnx(tmp_path / "large.safetensors", "large")
    check = f"kind = 'certify_inputs'\ndataset = '{owner / 'ordinary.npz'}'\nepsilon = 0.1"
    (tmp_path / "policy.toml").write_text(f"[[check]]\n{check}\nrequire.accuracy = 1")
    policy = Policy.load(tmp_path / "policy.toml")
    with (
        servers.serving(data=tmp_path / "data", max_upload_bytes=100_000) as server,
        pytest.raises(ServiceError, match="over the limit"),
    ):
        policy.gate("models:/large/1", server.client)
    version = registry.get_model_version("large", "1")
    assert version.tags["certmark.verdict"] == "error"
    assert is_gated(policy, open_registry(), version)


@pytest.mark.parametrize("uri", ["models:/absent/1", "models:/absent@alias", "models:/absent"])
def test_a_version_that_is_not_there_is_an_error(embedded, registry, tmp_path, uri):
    with pytest.raises((RegistryError, InputError), match="absent"):
        Policy.load(write_policy(tmp_path)).gate(uri, embedded.client)


@pytest.mark.parametrize(("is_named", "said"), [(True, "could not find"), (False, "No registry")])
def test_an_unreachable_registry_is_no_verdict(embedded, tmp_path, monkeypatch, is_named, said):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    if is_named:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{servers.free_port()}")
    done = embedded.command("gate", write_policy(tmp_path), "models:/any/1", cwd=tmp_path)
    assert done.returncode == 2
    assert said in done.stderr


@contextmanager
def repeating_webhook(registry, target):
    """MLflow's webhooks reach `target` twice. Yields each one's headers, body and statuses."""
    deliveries = []

    class Relay(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            headers = {k: v for k, v in self.headers.items() if k.lower().startswith("x-mlflow")}
            statuses = [httpx.post(target, content=body, headers=headers).status_code for _ in "12"]
            deliveries.append((headers, body, statuses))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{relay.server_port}"
        hook = registry.create_webhook("certmark", url, ["model_version.created"], secret=SECRET)
        try:
            yield deliveries
        finally:
            registry.delete_webhook(hook.webhook_id)
            relay.shutdown()


def test_a_watcher_gates_each_version_once_whatever_becomes_of_the_webhooks(registry, tmp_path):
    name = "<script> a|b =1+1 it's"
    marked, unmarked = tmp_path / "marked.safetensors", tmp_path / "unmarked.safetensors"
    settings = {"data": tmp_path / "data", "watch": write_policy(tmp_path, name)}

    def verdict_of(number):
        def tags():
            time.sleep(0.3)
            return registry.get_model_version(name, number).tags

        servers.until(lambda: "certmark.gated" in tags())
        return tags()["certmark.verdict"]

    # With a day between polls, only a webhook can start the work.
    with servers.serving(**settings, poll_seconds=86_400, mlflow_webhook_secret=SECRET) as server:
        gating.write_owners_files(server.client, tmp_path)
        route = f"{server.url}/hooks/mlflow"
        with repeating_webhook(registry, route) as deliveries:
            assert verdict_of(register_onnx(marked, name)) == "pass"
            assert verdict_of(register_onnx(unmarked, name)) == "fail"
        assert holder(registry, name) == "1"
        assert [statuses for *_, statuses in deliveries] == [[204, 204]] * 2
        headers, body, _ = deliveries[0]
        assert httpx.post(route, content=body + b" ", headers=headers).status_code == 401
        assert httpx.post(route, content=body).status_code == 401

    # From here on every webhook is lost. Two versions come while the service is down.
    missed = [register_onnx(marked, name) for _ in "34"]
    with servers.serving(**settings, poll_seconds=1) as server:
        assert list(map(verdict_of, missed)) == ["pass", "pass"]
        assert holder(registry, name) == "4"
        assert verdict_of(register_onnx(marked, name)) == "pass"
        assert verdict_of(register_onnx(unmarked, name)) == "fail"
        assert holder(registry, name) == "5"
        assert len(list(server.client.jobs(kind="certify_watermark"))) == 6


def test_a_watched_policy_must_name_its_models(registry, tmp_path):
    done = servers.command_in_new_process(
        "serve", "--port", 0, "--watch", write_policy(tmp_path), data=tmp_path
    )
    assert done.returncode == 2
    assert 'models = ["NAME"]' in done.stderr
