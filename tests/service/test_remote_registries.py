"""Registries that keep their files in S3, named by MLFLOW_REGISTRY_URI alone."""

import os

import mlflow
import onnx
import pytest

from certmark import InputError, Policy, RegistryError
from support import gating, registries, servers
from support.unity_catalog import unity_catalog
from support.versions import holder, register_onnx, write_policy

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with servers.s3(tmp_path_factory.mktemp("s3")) as (_, variables):
        yield variables


@pytest.fixture
def only(monkeypatch, tmp_path):
    """Sets these variables in place of a tracking URI. MLflow must then make no database."""

    def set_only(**variables):
        monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
        monkeypatch.chdir(tmp_path)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    yield set_only
    assert not [*tmp_path.glob("mlflow.db"), *tmp_path.glob("mlruns")]
    assert "MLFLOW_TRACKING_URI" not in os.environ


@pytest.fixture
def catalog(s3, only):
    with unity_catalog(s3) as (running, variables):
        only(**variables)
        yield running


def saved(weights):
    """An MLflow model's folder, beside the weights."""
    (folder := weights.with_suffix("")).mkdir(exist_ok=True)
    onnx.save(gating.onnx_model(weights), folder / "model.onnx")
    (folder / "MLmodel").write_text("flavors: {onnx: {data: model.onnx}}")
    return folder


@pytest.mark.parametrize("place", ["server", "s3"])
def test_the_registrys_uri_is_enough(
    embedded, owner, registry, mlflow_url, s3, only, tmp_path, place
):
    name, weights = f"files in {place}", owner / "marked.safetensors"
    if place == "server":
        register_onnx(weights, name)
    else:
        registry.create_registered_model(name)
        registry.create_model_version(name, registries.copy_to_s3(saved(weights), "plain", s3))
    only(MLFLOW_REGISTRY_URI=mlflow_url, **registries.boto3_variables(s3))

    assert Policy.load(write_policy(tmp_path)).gate(f"models:/{name}/1", embedded.client)
    assert holder(registry, name) == "1"
    assert not mlflow.is_tracking_uri_set()


def test_a_watcher_gates_and_takes_back_on_unity_catalog(catalog, tmp_path):
    name, policy = "main.vision.watched", tmp_path / "policy.toml"
    section = '[mlflow]\nalias = "Certified"\nmodels = "Main.Vision.Watched"\n'
    policy.write_text(section + "take_back_revoked = true\n" + gating.WATERMARK_CHECK)
    with servers.serving(data=tmp_path / "data", watch=policy, poll_seconds=0.5) as server:
        gating.write_owners_files(server.client, tmp_path)
        marked, unmarked = (saved(tmp_path / f"{m}.safetensors") for m in ("marked", "unmarked"))
        pending = catalog.register(name, marked, "PENDING_REGISTRATION")
        tags = [catalog.register(name, folder) for folder in (marked, marked, unmarked)]
        servers.until(lambda: all("certmark_gated" in each for each in tags))
        assert [each["certmark_verdict"] for each in tags] == ["pass", "pass", "fail"]
        assert (catalog.aliases[name], pending) == ({"certified": "3"}, {})

        tags[2]["certmark_sha256"] = "overwritten if it is gated again"
        server.client.revoke(tags[1]["certmark_certificate"], "A mistake.")
        servers.until(lambda: not any("certmark_certificate" in each for each in tags[:2]))
        assert [each["certmark_verdict"] for each in tags] == ["revoked", "revoked", "fail"]
        assert catalog.aliases[name] == {}
        assert tags[2]["certmark_sha256"].startswith("overwritten")


def test_long_values_fit_unity_catalogs_tags(embedded, owner, catalog, tmp_path):
    folder = saved(owner / "marked.safetensors")
    tags, uri = catalog.register("main.vision.long", folder), "models:/main.vision.long/1"
    (tmp_path / "seven.toml").write_text(gating.WATERMARK_CHECK * 7)

    decision = Policy.load(tmp_path / "seven.toml").gate(uri, embedded.client)
    listed = f"{tags['certmark_certificate']} {tags['certmark_certificate_2']}"
    assert listed.split() == [outcome.certificate for outcome in decision.outcomes]

    assert Policy.load(write_policy(tmp_path)).gate(uri, embedded.client)
    assert "certmark_certificate_2" not in tags

    (tmp_path / "MLmodel").write_text("flavors: {sklearn: {}}")
    tags = catalog.register("main.vision.long", tmp_path)
    with pytest.raises(InputError) as refused:
        Policy.load(tmp_path / "policy.toml").gate("models:/main.vision.long/2", embedded.client)
    assert f"{tags['certmark_error']} {tags['certmark_error_2']}" == str(refused.value)


def test_the_open_source_unity_catalog_is_refused_before_any_job(embedded, only, tmp_path):
    only(MLFLOW_REGISTRY_URI=f"uc:http://127.0.0.1:{servers.free_port()}")
    with pytest.raises(RegistryError, match="sets no tags or aliases"):
        Policy.load(write_policy(tmp_path)).gate("models:/a.b.c/1", embedded.client)
