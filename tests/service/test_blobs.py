"""Blobs in a folder and on a real S3 server: streaming, damage and orphans."""

import hashlib
import io
import os

import psutil
import pytest

from certmark import JobFailedError, ServiceError
from certmark_core.schemas.models import ModelOptions
from certmark_store import api_keys, sweep, uploads
from certmark_store.api_keys import Caller
from certmark_store.blobs.files import DamagedBlobError, prefix
from certmark_store.settings import Settings
from certmark_store.store import Store
from support import servers
from support.requests import problem, upload_tiny


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with (
        servers.s3(tmp_path_factory.mktemp("s3")) as (process, variables),
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in variables.items():
            patch.setenv(name, value)
        yield psutil.Process(process.pid)


@pytest.fixture(params=["folder", "bucket"])
def store(request, tmp_path):
    in_bucket = request.param == "bucket" and request.getfixturevalue("s3")
    url = f"s3://blobs/{tmp_path.name}" if in_bucket else None
    store = Store.open(Settings(data=tmp_path, blob_url=url))
    store.database.migrate()
    return store


def keys_in(store):
    return {key for key, _ in store.blobs.backend.listing("")}


@pytest.mark.parametrize("size", [0, 5, 21 << 20])
def test_a_blob_comes_back_as_it_went_in(store, size):
    content = os.urandom(size)
    file = store.blobs.put("p/uploads/u", "name", io.BytesIO(content))
    assert (file.size, file.sha256) == (size, hashlib.sha256(content).hexdigest())
    assert b"".join(store.blobs.read(file)) == content


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b + b".", lambda b: b"." + b[1:]])
def test_a_damaged_blob_never_arrives_whole(store, damage):
    content, arrived = bytes(9 << 20), bytearray()
    file = store.blobs.put("p/uploads/u", "name", io.BytesIO(content))
    store.blobs.backend.remove([file.key])
    with pytest.raises(DamagedBlobError, match="is missing"):
        next(store.blobs.read(file))
    store.blobs.backend.write(file.key, iter([damage(content)]))
    with pytest.raises(DamagedBlobError, match="no longer matches"):
        any(map(arrived.extend, store.blobs.read(file)))
    assert len(arrived) < len(content)


def test_an_upload_that_breaks_off_leaves_nothing(store):
    def chunks():
        yield from [bytes(4 << 20)] * 5
        raise ConnectionResetError

    with pytest.raises(Exception, match=r"^$|ConnectionResetError"):
        store.blobs.backend.write("p/uploads/u/k", chunks())
    assert not keys_in(store)


def test_only_this_databases_old_orphans_are_collected(store):
    with store.database.write() as session:
        project = api_keys.ensure_project(session)
    streams = [("model", io.BytesIO(b"kept"))]
    upload = uploads.add(
        store, Caller(project, "owner", "k"), "model", None, streams, ModelOptions()
    )
    foreign = store.blobs.put(prefix("another", "uploads", "u"), "f", io.BytesIO(b"foreign"))
    for area, owner in (("uploads", upload.id), ("uploads", "lost"), ("jobs", "lost")):
        store.blobs.put(prefix(project, area, owner), "orphan", io.BytesIO(b"orphan"))
    assert sweep.collect_orphans(store) == 0
    assert sweep.collect_orphans(store, grace_seconds=-5) == 3
    assert keys_in(store) == {upload.files[0]["key"], foreign.key}


def test_a_worker_with_no_shared_disk_trains_and_certifies(s3, new_cluster, tiny, tmp_path):
    with (
        new_cluster(blob_url="s3://blobs/cluster") as server,
        servers.working(server, CERTMARK_DATA=str(tmp_path)),
    ):
        client, ids = server.client, upload_tiny(server.client, tiny)
        triggers = client.make_triggers(model=ids["model"], scheme="pattern").result.dataset
        marked = client.embed(
            model=ids["model"], dataset=ids["triggers"], triggers=triggers, recipe="plain", epochs=1
        ).result.model
        job = client.certify_watermark(model=marked, triggers=triggers, noise_std=0.1, samples=50)
        saved = client.download(client.model(marked), tmp_path / "marked")
        subject = client.certificate(job.certificate).subject[0]
        assert subject.digest["sha256"] == hashlib.sha256(saved.read_bytes()).hexdigest()
        assert job.result.labels == "committed"
        assert not list(server.settings["data"].glob("blobs"))

        s3.suspend()
        try:
            assert "keeps files" in problem(server.http.get("/readyz"), 503)
        finally:
            s3.resume()
        assert server.http.get("/readyz").is_success


def test_a_damaged_upload_is_neither_served_nor_certified(embedded, tiny, tmp_path):
    client = embedded.client
    model = client.upload_model(
        tiny / "model.safetensors", ModelOptions(architecture="mlp"), name="to be damaged"
    )
    triggers = client.upload_dataset(tiny / "data.npz", name="to be damaged")
    for path in (embedded.settings["data"] / "blobs").glob(f"*/uploads/{triggers.id}/*"):
        path.write_bytes(path.read_bytes()[:-1] + b"!")
    with pytest.raises(ServiceError, match="no longer matches its SHA-256"):
        client.download(triggers, tmp_path / "data.npz")
    with pytest.raises(JobFailedError, match="no longer matches its SHA-256"):
        client.certify_watermark(model=model.id, triggers=triggers.id, noise_std=0.1)
    client.delete(triggers)
