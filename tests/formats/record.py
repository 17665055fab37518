"""Record what this version stores: `python tests/formats/record.py tests/formats/N`.

Run it once for each new format, and never change a recorded one.
"""

import base64
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from sqlalchemy import MetaData

import certmark
from certmark_store import api_keys
from certmark_store.database import Database
from certmark_store.settings import Settings


def fill(client, scratch, target):
    eye, zeros, y = np.eye(4, dtype=np.float32), np.zeros(4, np.float32), np.arange(12) % 4
    tensors = {"fc1.weight": eye, "fc1.bias": zeros, "fc2.weight": eye, "fc2.bias": zeros}
    save_file(tensors, scratch / "model.safetensors")
    np.savez(scratch / "data.npz", x=eye[y], y=y)
    options = certmark.ModelOptions(architecture="mlp")
    model = client.upload_model(scratch / "model.safetensors", options).id
    data = client.upload_dataset(scratch / "data.npz", name="data").id
    triggers = client.make_triggers(model=model, scheme="pattern", name="triggers").result.dataset

    marked = {"model": model, "triggers": data, "require": {"accuracy": 1, "radius": 0.01}}
    for method in ("mollifier", "randomized_smoothing", "certified_watermarks"):
        client.certify_watermark(**marked, method=method, noise_std=0.2, samples=300)
    client.certify_watermark(**marked, method="interval", norm="inf")
    client.certify_inputs(model=model, dataset=data, epsilon=0.1)
    client.certify_inputs(model=model, dataset=data, epsilon=0.1, sample=5)
    client.certify_inputs(model=model, dataset=data, epsilon=0.1, limit=1, require={"accuracy": 1})
    options = certmark.ModelOptions(architecture="mlp", mean=(0.25,))
    shifted = client.upload_model(scratch / "model.safetensors", options).id
    client.certify_watermark(model=shifted, triggers=triggers, method="interval")
    failed = client.certify_watermark(**marked | {"triggers": triggers}, noise_std=0.2, samples=300)
    test = client.verify_ownership(model=shifted, triggers=triggers, certificate=failed.certificate)
    client.revoke(failed.certificate, "a mistake")

    save_file({"w": np.random.default_rng(0).normal(size=(30, 30))}, scratch / "bare.safetensors")
    original = client.upload_tensors(scratch / "bare.safetensors").id
    copy = client.fingerprint(model=original, recipient="a recipient", strength=1).result.model
    client.certify_fingerprint(model=copy, require={"radius": 1})
    client.download_output(
        client.trace(model=copy, original=original).id, "evidence.zip", target / "trace.zip"
    )

    deleted = client.certify_inputs(model=model, dataset=data, epsilon=0.6, device="cpu")
    for job in (deleted, client.inspect(model=model)):
        client.delete_job(job.id)

    client.download_output(test.id, "evidence.zip", target / "evidence.zip")
    (target / "revocations.json").write_bytes(client.revocations())
    (target / "public-keys.pem").write_bytes(client.public_keys())


def rows(database):
    with database.write() as session:
        project = api_keys.ensure_project(session)
        api_keys.add(session, project, "recorded", "owner", "key-of-the-record")
    tables = MetaData()
    tables.reflect(database.engine)
    with database.engine.connect() as connection:
        return {
            table.name: [dict(row) for row in connection.execute(table.select()).mappings()]
            for table in tables.sorted_tables
        }


if __name__ == "__main__":
    (target := Path(sys.argv[1])).mkdir()
    with tempfile.TemporaryDirectory() as folder:
        with certmark.embedded(folder) as client:
            fill(client, Path(folder), target)
        found = rows(Database(Settings(data=Path(folder))))
        text = json.dumps(found, default=lambda raw: base64.b64encode(raw).decode())
        (target / "rows.json").write_text(text)
        shutil.make_archive(target / "blobs", "zip", Path(folder, "blobs"))
