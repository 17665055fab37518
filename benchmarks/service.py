"""The service under load, through real servers on loopback."""

import multiprocessing
import random
import re
import ssl
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import httpx
import numpy as np
from sqlalchemy import insert, text
from tests.support import servers

from benchmarks.watermarking import CNN, WATERMARKED
from certmark import Client
from certmark_core.schemas.reading import ReadUpload
from certmark_core.schemas.watermark import CertifyWatermark
from certmark_store import api_keys, jobs, lookup, queue
from certmark_store.database import Database
from certmark_store.settings import Settings
from certmark_store.tables import Job, new_id

POLLERS, POLLED_JOBS, WAIT_SECONDS = 200, 20, 5


@contextmanager
def _installation(is_cluster: bool, **settings: object) -> Iterator[servers.Server]:
    with ExitStack() as stack:
        settings |= {"data": stack.enter_context(tempfile.TemporaryDirectory())}
        if is_cluster:
            settings["database_url"] = stack.enter_context(servers.postgres())()
            settings["broker_url"] = stack.enter_context(servers.redis())
        log = stack.enter_context(tempfile.TemporaryFile("w"))
        server = stack.enter_context(servers.serving(log=log, **settings))
        if is_cluster:
            stack.enter_context(servers.working(server, log))
        yield server


def sized_jobs(client: Client) -> Callable[[float], str]:
    """A function that submits a certification of about so many seconds."""
    model = client.upload_model(WATERMARKED / "robust.safetensors", CNN)
    fields = {"model": model.id, "triggers": client.upload_dataset(WATERMARKED / "triggers.npz").id}
    for samples in (100, 4000):
        start = time.perf_counter()
        client.certify_watermark(**fields, noise_std=0.3, samples=samples)
    rate = samples / (time.perf_counter() - start)
    return lambda seconds: (
        client.submit(CertifyWatermark(**fields, noise_std=0.3, samples=int(rate * seconds))).id
    )


def _poll_all(url: str, headers: dict[str, str], unfinished: list[str]) -> int:
    """Each client polls one job until it ends. Returns the number of answers."""
    context = ssl.create_default_context()  # Slow to make, so they share one.

    def poll(number: int) -> int:
        time.sleep(random.uniform(0, WAIT_SECONDS))
        path = f"/v1/jobs/{unfinished[number % len(unfinished)]}?wait={WAIT_SECONDS}"
        with httpx.Client(base_url=url, headers=headers, timeout=60, verify=context) as http:
            answers = 1
            while not (view := http.get(path).raise_for_status().json())["finished_at"]:
                answers += 1
        assert view["status"] == "succeeded"
        return answers

    with ThreadPoolExecutor(POLLERS) as clients:
        return sum(clients.map(poll, range(POLLERS)))


def _long_polls(server: servers.Server, submit: Callable[[float], str]) -> dict[str, float]:
    """Any failed request raises. The pollers' own process keeps their work out of the timing."""
    unfinished, seconds = [submit(1) for _ in range(POLLED_JOBS)], []
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as elsewhere:
        polls = elsewhere.submit(_poll_all, server.url, dict(server.http.headers), unfinished)
        while not polls.done():
            start = time.perf_counter()
            server.http.get(f"/v1/jobs/{random.choice(unfinished)}").raise_for_status()
            seconds.append(time.perf_counter() - start)
            time.sleep(0.02)
    median, p99 = 1000 * np.percentile(seconds, [50, 99])
    return {"polls": polls.result(), "statuses": len(seconds), "median ms": median, "p99 ms": p99}


def _short_behind_long(client: Client, submit: Callable[[float], str]) -> dict[str, float]:
    def timed() -> float:
        start = time.perf_counter()
        assert client.wait(submit(10)).status == "succeeded"
        return time.perf_counter() - start

    alone, long = timed(), submit(3600)
    servers.until(lambda: client.job(long).progress)
    behind = timed()
    client.cancel(long)
    return {"seconds alone": alone, "seconds behind an hour's job": behind}


def _peak_megabytes(server: servers.Server) -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6


def _gigabyte(server: servers.Server) -> dict[str, float]:
    server.http.get("/readyz").raise_for_status()
    before = _peak_megabytes(server)
    with tempfile.TemporaryFile() as file:
        file.truncate(10**9)
        model = server.http.post("/v1/models", files={"file": file}).raise_for_status().json()
    with server.http.stream("GET", f"/v1/models/{model['id']}/content") as answer:
        assert sum(map(len, answer.iter_bytes())) == 10**9
    return {"MB more at the peak": _peak_megabytes(server) - before}


def _median_ms(action: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        assert action()
        return time.perf_counter() - start

    return 1000 * statistics.median(once() for _ in range(100))


def _with_stored_jobs(database: Database) -> dict[int, dict[str, float]]:
    database.migrate()
    with database.write() as session:
        project = api_keys.ensure_project(session)
        for _ in range(20):
            jobs.enqueue(session, project, ReadUpload())

    def listed(*where: object) -> object:
        with database.read() as session:
            return lookup.page(session, Job, project, None, 50, Job.reads.is_(None), *where)

    def claimed() -> object:
        queue.release(database, claim := queue.claim(database, queue.Claimant(["cpu"]), 60))
        return claim

    ended = {"project_id": project, "kind": "certify_watermark", "spec": {}, "seed": "0"}
    figures, stored = {}, 0
    for count in (10_000, 100_000):
        new = [ended | {"id": new_id("job"), "status": "succeeded"} for _ in range(count - stored)]
        with database.write() as session:
            session.execute(insert(Job), new)
            if database.engine.dialect.name == "postgresql":
                session.execute(text("ANALYZE"))  # As autovacuum would, within a minute.
        stored = count
        figures[count] = {
            "list ms": _median_ms(listed),
            "list of queued ms": _median_ms(lambda: listed(Job.status == "queued")),
            "claim and release ms": _median_ms(claimed),
        }
    return figures


def measure() -> dict[str, object]:
    figures: dict[str, object] = {}
    for name in ("embedded", "cluster"):
        with _installation(name == "cluster") as server:
            submit = sized_jobs(server.client)
            figures[name] = _long_polls(server, submit) | _short_behind_long(server.client, submit)
    return figures


def storage() -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder, servers.postgres() as new_database:
        url = new_database()
        figures: dict[str, object] = {
            "SQLite": _with_stored_jobs(Database(Settings(data=Path(folder)))),
            "Postgres": _with_stored_jobs(Database(Settings(database_url=url, broker_url=url))),
        }
        with _installation(False) as server:
            figures["1 GB to a folder and back"] = _gigabyte(server)
        with (
            servers.s3(folder) as (_, variables),
            patch.dict("os.environ", variables),
            _installation(False, blob_url="s3://blobs") as server,
        ):
            figures["1 GB to S3 and back"] = _gigabyte(server)
    return figures
