"""A shard that runs for an hour holds up no other job, no cancellation and no stop."""

import os
import pty
import signal
import subprocess
from contextlib import ExitStack

import psutil
import pytest

from certmark_core.schemas.inputs import CertifyInputs
from certmark_store.database import Database
from certmark_store.settings import Settings
from certmark_store.tables import Job, Now, Shard
from support import servers
from support.hard_problems import endless_proof, write_endless_proof
from support.requests import finished, job_body, problem, upload_tiny

pytestmark = pytest.mark.slow


def solving(server, folder):
    job = server.client.submit(CertifyInputs(**endless_proof(server.client, folder), exact=3600)).id
    servers.until(lambda: server.client.job(job).stage == "solving")
    return job


def solvers(process):
    def is_solver(child):
        try:
            return "certmark_core.solver" in child.cmdline()
        except psutil.Error:
            return False

    return list(filter(is_solver, psutil.Process(process.pid).children(True)))


def has_ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def shard_of(server, job):
    with Database(Settings(**server.settings)).read() as session:
        row = session.query(Shard.attempt, Shard.strikes, Shard.leased_until > Now(), Job.seconds)
        return tuple(row.join(Job).filter(Job.id == job).one())


@pytest.mark.parametrize("is_cluster", [False, True])
def test_endless_solves_leave_room_for_others_and_end_when_told(
    is_cluster, new_cluster, tiny, tmp_path
):
    with ExitStack() as stack:
        start = new_cluster() if is_cluster else servers.serving(data=tmp_path / "data")
        server = stack.enter_context(start)
        worker = stack.enter_context(servers.working(server)) if is_cluster else server.process
        other = stack.enter_context(server.new_project())
        body = job_body(upload_tiny(other.client, tiny))
        first, second = solving(server, tmp_path), solving(server, tmp_path)
        servers.until(lambda: len(solvers(worker)) == 2)
        third = server.client.submit(CertifyInputs(**server.client.job(first).settings)).id

        assert finished(other, body)["certificate"]
        assert shard_of(server, first)[:3] == shard_of(server, second)[:3] == (1, 1, True)
        assert server.http.get("/readyz").json()["workers"] == 1
        # One project gets two processes, and its other jobs are told what they wait for.
        servers.until(lambda: first in (server.client.job(third).waiting or ""))
        assert server.client.job(third).status == "queued"

        server.client.cancel(third)
        server.client.cancel(first)
        servers.until(lambda: len(solvers(worker)) == 1)
        assert finished(other, body)["certificate"]
        assert shard_of(server, second)[:3] == (1, 1, True)

        spent, children = shard_of(server, second)[3], psutil.Process(worker.pid).children(True)
        worker.terminate()
        assert worker.wait(60) == 0
        servers.until(lambda: all(map(has_ended, children)))
        *_, strikes, is_held, charged = shard_of(server, second)
        assert (strikes, is_held) == (0, False)
        assert charged > spent + 3  # No further process starts sooner than that.


def test_a_small_limit_leaves_room_for_a_small_job_and_a_killed_solver_starts_again(tiny, tmp_path):
    with (
        servers.serving(data=tmp_path / "data", max_memory_bytes="800MiB") as server,
        server.new_project() as other,
    ):
        job = solving(server, tmp_path)
        servers.until(lambda: solvers(server.process))[0].kill()
        servers.until(lambda: shard_of(server, job)[1:3] == (2, True))
        assert finished(other, job_body(upload_tiny(other.client, tiny)))["certificate"]
        assert server.client.job(job).status == "running"


def test_a_worker_that_cannot_start_tries_again(new_cluster, tiny, tmp_path):
    (tmp_path / "work").write_text("A file, where its folder belongs.")
    with (
        new_cluster() as server,
        (tmp_path / "log").open("w") as log,
        servers.working(server, log, CERTMARK_DATA=str(tmp_path)),
    ):
        servers.until(lambda: "could not start" in (tmp_path / "log").read_text())
        (tmp_path / "work").unlink()
        assert server.client.upload_dataset(tiny / "data.npz").status == "ready"


def test_closing_the_terminal_cancels_a_commands_job(tmp_path):
    line = ["certify-inputs", *write_endless_proof(tmp_path), "--architecture", "mlp"]
    line = [*servers.CERTMARK, *line, "--epsilon", "0.4", "--exact", "3600"]
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [servers.program("setsid"), "--ctty", *line],
        env=servers.environment(data=tmp_path / "data"),
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as command:
        os.close(theirs)
        servers.until(lambda: os.read(ours, 1 << 16) and solvers(command))
        children = psutil.Process(command.pid).children(True)
        os.close(ours)
        command.wait(60)
    servers.until(lambda: all(map(has_ended, children)))
    with Database(Settings(data=tmp_path / "data")).read() as session:
        assert session.query(Job.status).filter_by(kind="certify_inputs").scalar() == "cancelled"


def test_a_job_may_name_its_device(server, tiny_ids):
    done = server.client.certify_watermark(**tiny_ids, noise_std=0.05, samples=10, device="cpu")
    assert (done.result.device, "device" in done.settings) == ("cpu", False)

    answer = server.http.post("/v1/jobs", json=job_body(tiny_ids, device="cuda"))
    if "broker_url" in server.settings:
        assert "asked for a GPU" in answer.json()["waiting"]
        server.client.cancel(answer.json()["id"])
    else:
        assert "has no GPU" in problem(answer, 422)
