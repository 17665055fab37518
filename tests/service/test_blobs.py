"""Blobs in a folder and on a real S3 server: streaming, damage and orphans."""

import hashlib
import io
import os

import psutil
import pytest

from certmark import JobFailedError, ServiceError
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.models import ModelOptions
from certmark_store import api_keys, cleanup, uploads
from certmark_store.api_keys import Caller
from certmark_store.blobs import DamagedBlobError, prefix
from certmark_store.settings import Settings
from certmark_store.store import Store, probing_blobs, set_marker
from certmark_store.tables import Upload
from support import servers
from support.requests import job_body, problem, upload, upload_tiny

pytestmark = pytest.mark.slow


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
    kept = uploads.add(store, Caller(project, "owner", "k"), "model", None, streams, ModelOptions())
    foreign = store.blobs.put(prefix("another", "uploads", "u"), "f", io.BytesIO(b"foreign"))
    for area, owner in (("uploads", kept.id), ("uploads", "lost"), ("jobs", "lost")):
        store.blobs.put(prefix(project, area, owner), "orphan", io.BytesIO(b"orphan"))
    assert cleanup.collect_orphans(store) == 0
    assert cleanup.collect_orphans(store, grace_seconds=-5) == 3
    assert keys_in(store) == {kept.files[0]["key"], foreign.key}


def start(store):
    with probing_blobs(store), store.database.write() as session:
        project = api_keys.ensure_project(session)
        set_marker(store, session)
    return project


def test_a_place_without_the_databases_uploads_is_refused_unless_it_is_marked(store):
    project, streams = start(store), [("model", io.BytesIO(b"kept"))]
    uploads.add(store, Caller(project, "owner", "k"), "model", None, streams, ModelOptions())
    mistyped = {"blob_url": f"{store.settings.blob_place}-mistyped"}
    elsewhere = Store.open(store.settings.model_copy(update=mistyped))
    with pytest.raises(InputError, match=f"uploads are not there.*make {project}/mark"):
        start(elsewhere)
    assert not keys_in(elsewhere)
    elsewhere.blobs.backend.write(f"{project}/mark", iter([]))
    assert start(elsewhere) == start(store) == project


def test_a_bucket_that_does_not_exist_is_named(s3, tmp_path):
    done = servers.command_in_new_process(
        "serve", "--port", 0, data=tmp_path, blob_url="s3://blbos/certmark"
    )
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert "s3://blbos/certmark cannot be used" in done.stderr


def test_while_the_blobs_volume_is_empty_nothing_is_stored_or_called_damaged(tiny, tmp_path):
    with (
        (tmp_path / "log").open("w") as log,
        servers.serving(data=tmp_path, log=log) as server,
    ):
        ids = upload_tiny(server.client, tiny)
        away = (tmp_path / "blobs").rename(tmp_path / "away")
        (tmp_path / "blobs").mkdir()
        problem(server.http.get("/readyz"), 503)
        problem(server.http.get(f"/v1/models/{ids['model']}/content"), 503)
        problem(upload(server, "datasets", tiny / "data.npz"), 503)
        job = server.http.post("/v1/jobs", json=job_body(ids)).json()["id"]
        servers.until(lambda: "out of reach" in (tmp_path / "log").read_text())
        away.replace(tmp_path / "blobs")
        assert server.client.wait(job).certificate


def test_a_worker_with_other_blobs_than_the_apis_does_not_start(cluster, tmp_path):
    done = servers.command_in_new_process("worker", **cluster.settings | {"blob_url": tmp_path})
    assert (done.returncode, "the same CERTMARK_BLOB_URL" in done.stderr) == (2, True)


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


def original_of(server, upload):
    store = Store.open(
        Settings(**{name: value for name, value in server.settings.items() if value})
    )
    with store.database.read() as session:
        return store.blobs.backend, session.get_one(Upload, upload.id).files[0]["key"]


@pytest.mark.parametrize("place", ["folder", "bucket"])
def test_a_cached_reading_does_not_hide_a_lost_original_and_sending_it_again_mends_it(
    place, request, tiny, tmp_path
):
    in_bucket = place == "bucket" and request.getfixturevalue("s3")
    with servers.serving(data=tmp_path, blob_url="s3://blobs/mend" if in_bucket else "") as server:
        client, options = server.client, ModelOptions(architecture="mlp")
        sending = {
            "model": lambda: client.upload_model(tiny / "model.safetensors", options),
            "triggers": lambda: client.upload_dataset(tiny / "data.npz", name="mine"),
        }
        fields = {field: send().id for field, send in sending.items()}
        fields |= {"noise_std": 0.1, "samples": 10}
        client.certify_watermark(**fields)
        for (field, send), altered in zip(sending.items(), (False, True), strict=True):
            backend, key = original_of(server, upload := send())
            backend.remove([key])
            if altered:
                backend.write(key, iter([bytes(upload.files[0].size)]))
            with pytest.raises(JobFailedError, match="Send the same files again"):
                client.certify_watermark(**fields)
            assert (send().id, send().damaged) == (fields[field], False)
            assert client.certify_watermark(**fields).certificate
