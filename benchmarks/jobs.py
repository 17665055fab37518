"""Whole jobs: a verdict, an estimate, what a warm server adds, two workers, a start, the demo."""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from tests.support import servers

import certmark
from benchmarks.figures import Figure, interleaved, ratio, seconds
from benchmarks.watermarking import CNN, WATERMARKED
from benchmarks.workloads import NOISES, workload
from certmark import Client

ROBUST, TRIGGERS = WATERMARKED / "robust.safetensors", WATERMARKED / "triggers.npz"
BASELINE_DRAWS = 10_000


def _robust(client: certmark.Client) -> Callable[..., Any]:
    """Submits a job on `robust` and waits for it. The server is warm by then."""
    ids = {
        "model": client.upload_model(ROBUST, CNN).id,
        "triggers": client.upload_dataset(TRIGGERS).id,
    }
    job = partial(client.certify_watermark, **ids, noise_std=0.3)
    job(samples=100)
    return job


def verdict(folder: Path) -> Iterator[Figure]:
    """From the request to the signed certificate. The baseline draws Gaussian noise."""
    work, drawn = workload("cnn", folder, TRIGGERS), {}
    with certmark.embedded(folder / "server") as client:
        job = _robust(client)

        def passed(noise: str) -> None:
            result = job(**NOISES[noise], require={"radius": 0.5, "accuracy": 0.9}).result
            assert result.verdict == "pass"
            drawn[noise] = result.samples

        baseline = partial(work.baseline.count, work.noise("Gaussian"), BASELINE_DRAWS)
        jobs = {noise: partial(passed, noise) for noise in ("Gaussian", "l2")}
        runs = interleaved({"baseline": baseline, **jobs}, runs=3)
    for noise in jobs:
        yield ratio(f"Verdict, {noise}: speed", runs, "baseline", noise, at_least=15)
    yield Figure("Verdict, l2: time", statistics.median(runs["l2"]), "s", runs={"draws": drawn})


def approximate(folder: Path) -> Iterator[Figure]:
    """On the real triggers, since only a trigger that hits costs `approximate` anything."""
    work = workload("cnn", folder, TRIGGERS)
    contenders = {"mollifier": work.job, "approximate": partial(work.job, method="approximate")}
    interleaved(contenders, runs=1)
    runs = interleaved(contenders, runs=7)
    yield ratio("approximate: speed", runs, "mollifier", "approximate", at_least=10)


def server(folder: Path) -> Iterator[Figure]:
    work = workload("cnn", folder, TRIGGERS)
    work.job(samples=100)
    with certmark.embedded(folder / "server") as client:
        baseline = partial(work.baseline.count, work.noise("l2"), 1000)
        runs = interleaved({"baseline": baseline, "served": _robust(client), "rounds": work.job}, 5)
    yield ratio("robust over HTTP: speed per draw", runs, "baseline", "served", at_least=1)
    added = statistics.median(a - b for a, b in zip(runs["served"], runs["rounds"], strict=True))
    yield Figure("A warm server adds", added, "s", at_most=1, runs=runs)


@contextmanager
def one_and_two_workers(folder: Path) -> Iterator[dict[str, Client]]:
    """Two clusters on Postgres and Redis, so that runs can take turns. A worker has one core."""
    cores, clients = psutil.Process().cpu_affinity(), {}
    with ExitStack() as stack:
        new_database = stack.enter_context(servers.postgres())
        for name, count in (("one", 1), ("two", 2)):
            settings = {
                "data": folder / f"keys-{name}",
                "blob_url": folder / f"blobs-{name}",
                "database_url": new_database(),
                "broker_url": stack.enter_context(servers.redis()),
                "log_level": "warning",
                "device": "cpu",
            }
            api = stack.enter_context(servers.serving(**settings))
            for core in cores[:count]:
                worker = stack.enter_context(servers.working(api, OMP_NUM_THREADS="1"))
                psutil.Process(worker.pid).cpu_affinity([core])
            clients[name] = api.client
        yield clients


def workers(folder: Path) -> Iterator[Figure]:
    with one_and_two_workers(folder) as clients:
        jobs = {name: _robust(client) for name, client in clients.items()}
        for job in jobs.values():
            job(samples=1000)
        runs = interleaved({name: partial(job, samples=20_000) for name, job in jobs.items()}, 3)
    yield ratio("Two one-core workers: speed over one", runs, "one", "two", at_least=1.8)


def start(folder: Path) -> Iterator[Figure]:
    """One command with no server running and an empty data folder, beside importing torch."""
    certify = ["certify", ROBUST, TRIGGERS, "--architecture", "cnn", "--noise-std", "0.3"]
    certify += ["--samples", "100"]

    def run(*arguments: Any) -> None:
        settings = servers.environment(data=tempfile.mkdtemp(dir=folder))
        subprocess.run([sys.executable, *arguments], env=settings, check=True, capture_output=True)

    contenders = {
        "certify": partial(run, "-m", "certmark", *certify),
        "torch": partial(run, "-c", "import torch"),
    }
    interleaved(contenders, runs=1)  # The first start after an install also compiles.
    runs = interleaved(contenders, runs=7)
    yield ratio("A cold certify: time over importing torch", runs, "certify", "torch", at_most=2)
    yield Figure("A cold certify: time", statistics.median(runs["certify"]), "s")


def demo(folder: Path) -> Iterator[Figure]:
    command = [sys.executable, "-m", "certmark", "demo"]
    took = seconds(lambda: subprocess.run(command, check=True, capture_output=True))
    yield Figure("certmark demo", took, "s", at_most=120)
