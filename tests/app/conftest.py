"""The API's parts on a real SQLite store, with jobs that a worker runs in this process."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from certmark import DatasetOptions, ModelOptions
from certmark_app.service import Service
from certmark_app.signing import sign_next
from certmark_core.schemas.jobs import parse_spec
from certmark_store import jobs, uploads
from certmark_store.settings import Settings
from certmark_store.store import Store
from certmark_store.tables import Job
from certmark_worker.loop import Worker


class Installation:
    """It holds a network that names the brightest of four features, and 40 inputs for it."""

    def __init__(self, folder):
        self.store = Store.open(Settings(data=folder / "data"))
        self.store.database.migrate()
        self.service, self.worker = Service(self.store, None, "key"), Worker(self.store)
        self.owner = self.service.caller("key")
        eye, y = np.eye(4, dtype=np.float32), np.arange(40) % 4
        save_file({"fc1.weight": eye, "fc1.bias": eye[0] * 0}, folder / "model.safetensors")
        np.savez(folder / "data.npz", x=eye[y] * np.linspace(0.6, 1, 40)[:, None], y=y)
        self.model = self.upload(folder / "model.safetensors", ModelOptions(architecture="mlp"))
        self.data = self.upload(folder / "data.npz", DatasetOptions())

    def upload(self, path, options):
        kind = "model" if isinstance(options, ModelOptions) else "dataset"
        with path.open("rb") as file:
            return uploads.add(self.store, self.owner, kind, None, [(path.name, file)], options).id

    def run(self, forge=lambda draft: draft, **fields):
        """The job's row once the signer has seen what `forge` makes of the worker's draft."""
        with self.store.database.write() as session:
            job_id = jobs.submit(session, self.owner, parse_spec(fields), None, 10).id
        while self.worker.work():
            pass
        with self.store.database.write() as session:
            job = session.get_one(Job, job_id)
            assert job.status == "signing", job.error
            job.ending = job.ending | {"draft": forge(job.ending["draft"])}
        assert sign_next(self.service)
        with self.store.database.read() as session:
            return session.get_one(Job, job_id)

    def certify(self, **fields):
        usual = {"model": self.model, "triggers": self.data, "noise_std": 0.05, "samples": 100}
        return self.run(kind="certify_watermark", **usual | fields)


@pytest.fixture(scope="session")
def installation(tmp_path_factory):
    made = Installation(tmp_path_factory.mktemp("installation"))
    yield made
    made.worker.stop()


@pytest.fixture(scope="session")
def triggers(installation):
    """The id of a set whose labels the service drew."""
    return installation.run(kind="make_triggers", model=installation.model).result["dataset"]
