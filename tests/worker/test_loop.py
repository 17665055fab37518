import subprocess
import sys
import threading

import pytest

from certmark_core.schemas.reading import ReadUpload
from certmark_store import api_keys, jobs, queue
from certmark_store.database import Database
from certmark_store.heartbeat import Heartbeat
from certmark_store.settings import Settings
from certmark_store.store import Store
from certmark_store.tables import Job, Shard
from certmark_worker.loop import Worker
from support.servers import environment

A_COLD_CERTIFY = """
import sys
import certmark_worker.loop
from certmark_core.jobs.certify_watermark import _method
from certmark_core.jobs.protocol import load_job

_method(load_job({"kind": "certify_watermark", "model": "m", "triggers": "t"})[0])
print(*sys.modules)
"""


@pytest.mark.slow
def test_a_worker_that_draws_noise_imports_nothing_of_other_jobs_or_of_a_cluster():
    done = subprocess.run([sys.executable, "-c", A_COLD_CERTIFY], capture_output=True, text=True)
    loaded = set(done.stdout.split())
    core = ("training", "bounds", "robustness", "watermark.removal", "watermark.approximation")

    assert "certmark_core.jobs.certify_watermark.sampling" in loaded, done.stderr
    assert not loaded & {f"certmark_core.{name}" for name in core}
    assert not loaded & {"alembic", "celery", "obstore", "psycopg"}


ONE_TURN = """
import sys, torch
from unittest.mock import patch
from certmark_core.smoothing.sampler import UnknownSamplerError
from certmark_store.settings import Settings
from certmark_store.store import Store
from certmark_worker.loop import Worker

worker = Worker(Store.open(Settings()))
with patch("certmark_worker.loop.load_job", side_effect={errors}):
    while worker.work():
        pass
"""


class Waiting:
    """A store with some jobs, and real workers for it whose jobs raise the errors given."""

    def __init__(self, folder, count=1):
        self.folder, self.database = folder, Database(Settings(data=folder))
        self.database.migrate()
        with self.database.write() as session:
            for _ in range(count):
                jobs.enqueue(session, api_keys.ensure_project(session), ReadUpload())

    def work(self, *errors):
        """The worker's exit status, and then each job's error code or its status."""
        line = [sys.executable, "-c", ONE_TURN.format(errors=f"[{', '.join(errors)}]")]
        status = subprocess.run(line, env=environment(data=self.folder)).returncode
        with self.database.read() as session:
            rows = session.query(Job).order_by(Job.id)
            return status, *(job.error["code"] if job.error else job.status for job in rows)


@pytest.mark.slow
def test_a_broken_gpu_restarts_the_worker_and_fails_only_a_job_that_breaks_it_twice(tmp_path):
    waiting, broken = Waiting(tmp_path), "torch.AcceleratorError('illegal memory access')"
    assert waiting.work(broken) == (1, "running")
    assert waiting.work(broken) == (1, "gpu_failed")


@pytest.mark.slow
def test_only_a_worker_that_served_no_other_job_blames_this_one_for_its_memory(tmp_path):
    waiting = Waiting(tmp_path, 2)
    assert waiting.work("KeyError", "MemoryError") == (1, "internal_error", "running")
    assert waiting.work("MemoryError") == (0, "internal_error", "out_of_memory")


@pytest.mark.slow
def test_a_worker_fails_a_job_for_its_sampler_only_if_no_other_has_that(tmp_path):
    waiting = Waiting(tmp_path)
    (newer := Heartbeat(waiting.database, "cpu", 99, 600)).beat()
    assert waiting.work("UnknownSamplerError(99)") == (0, "running")
    newer.stop()
    assert waiting.work("UnknownSamplerError(99)") == (0, "unknown_sampler")


def test_a_worker_that_is_stopped_while_it_claims_harms_no_job(tmp_path, monkeypatch):
    waiting, claim = Waiting(tmp_path), queue.claim
    worker, has_stopped = Worker(Store.open(Settings(data=tmp_path))), threading.Event()

    def stop():
        worker.stop()
        has_stopped.set()

    def slow_claim(*arguments):
        threading.Thread(target=stop).start()
        has_stopped.wait(0.3)  # It would be done by now, if it did not wait for the claim.
        return claim(*arguments)

    monkeypatch.setattr(queue, "claim", slow_claim)
    monkeypatch.setattr(Worker, "_call", lambda *_: has_stopped.wait())
    worker.work()

    with waiting.database.read() as session:
        assert session.query(Job.error, Shard.strikes).join(Shard).one() == (None, 0)
