"""A project whose lists are long, and what reading one costs its API."""

import re
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from sqlalchemy import insert, select

from certmark import ModelOptions
from certmark_store.tables import Certificate, Job, new_id

from .stored import transaction

INPUTS, ROWS = 10_000, 50


def fill(server, folder):
    """One real certification of `INPUTS` inputs, and copies of its rows up to a page."""
    client, eye, y = server.client, np.eye(4, dtype=np.float32), np.arange(INPUTS) % 4
    save_file({"fc1.weight": eye, "fc1.bias": 0 * eye[0]}, folder / "model.safetensors")
    np.savez(folder / "data.npz", x=eye[y], y=y)
    model = client.upload_model(folder / "model.safetensors", ModelOptions(architecture="mlp"))
    data = client.upload_dataset(folder / "data.npz")
    real = client.certify_inputs(model=model.id, dataset=data.id, epsilon=8 / 255)
    with transaction(server) as session:
        job, certificate = (
            dict(session.execute(select(table.__table__).filter_by(id=row)).mappings().one())
            for table, row in ((Job, real.id), (Certificate, real.certificate))
        )
        for _ in range(ROWS - 1):
            job |= {"id": new_id("job"), "certificate_id": new_id("certificate")}
            session.execute(insert(Job), job | {"idempotency_key": None})
            pair = {"id": job["certificate_id"], "job_id": job["id"]}
            session.execute(insert(Certificate), certificate | pair)


def read(server, path):
    """The answer, and the megabytes that the API's peak memory rose by. It needs Linux."""
    process = Path(f"/proc/{server.process.pid}")

    def megabytes(field):
        return int(re.search(rf"{field}:\s*(\d+)", (process / "status").read_text())[1]) * 1024e-6

    (process / "clear_refs").write_text("5")  # The peak starts again from the present size.
    before = megabytes("VmRSS")
    answer = server.http.get(path).raise_for_status()
    return answer, megabytes("VmHWM") - before
