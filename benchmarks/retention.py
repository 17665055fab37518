"""Whether an embedded service's disk and memory stay level under a retention rule.

There are two runs: of jobs that sign nothing, and of certifications, whose certificates are kept.
`python -m benchmarks.retention 300` makes each run that many jobs long.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from safetensors.numpy import save_file
from tests.support import servers

from certmark import Client, JobFailedError, ModelOptions

JOBS, SAMPLES, CLIENTS, KEEP_SECONDS = 5000, 10, 4, 10


def _model(client: Client, path: Path, number: int, name: str | None = None) -> str:
    """A network that names the brightest of four features. Each number gives another file."""
    tensors = {"fc1.weight": np.eye(4, dtype="f"), "fc1.bias": np.zeros(4, "f")}
    save_file(tensors, path, {"number": str(number)})
    try:
        return client.upload_model(path, ModelOptions(architecture="mlp"), name=name).id
    finally:
        path.unlink()


def _unsigned(client: Client, folder: Path, number: int, *, model: str, data: str) -> None:
    """In turn: a look at a new upload, a job that fails, and a training that makes a model."""
    if number % 3 == 0:
        client.inspect(model=_model(client, folder / f"{number}.safetensors", number), dataset=data)
    elif number % 3 == 1:
        with suppress(JobFailedError):
            client.certify_watermark(model=model, triggers=data, parameters=["nothing"])
    else:
        client.train_robust(model=model, dataset=data, recipe="plain", epochs=1)


def _certified(client: Client, folder: Path, number: int, *, model: str, data: str) -> None:
    """In turn: a watermark, and inputs at a radius that leaves a file of counterexamples."""
    if number % 2:
        client.certify_watermark(model=model, triggers=data, noise_std=0.1, samples=20)
    else:
        assert client.certify_inputs(model=model, dataset=data, epsilon=0.6).outputs


def _own_memory(process: psutil.Process) -> float:
    """Without mapped files, whose pages the system takes back when it likes."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6


def _sizes(server: servers.Server) -> dict[str, float]:
    """Megabytes, but for the count of folders."""
    data = server.settings["data"]

    def on_disk(name: str) -> float:
        # Unlike a glob, this walk passes over a folder that is removed meanwhile.
        inside = [Path(top, n) for top, dirs, files in os.walk(data / name) for n in dirs + files]
        total = 0
        for path in (data / name, *inside):
            with suppress(FileNotFoundError):
                total += path.stat().st_blocks * 512
        return total / 1e6

    return {
        "database": on_disk("certmark.db"),
        "WAL": on_disk("certmark.db-wal"),
        "blobs": on_disk("blobs"),
        "work": on_disk("work"),
        "folders": len([*os.walk(data)]),
        "API": _own_memory(psutil.Process(server.process.pid)),
        "worker": _own_memory(server.embedded_worker()),
    }


def _run(work: Callable[..., None], jobs: int, folder: Path) -> dict[str, object]:
    """Sizes are taken after each tenth of the jobs, and once all of them have expired."""
    settings = {"retention_days": KEEP_SECONDS / 86_400, "log_level": "warning"}
    with (
        servers.serving(data=folder / "data", **settings) as server,
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        client, y = server.client, np.arange(8) % 4
        np.savez(folder / "data.npz", x=np.eye(4, dtype="f")[y], y=y)
        model = _model(client, folder / "model.safetensors", -1, "kept")
        data = client.upload_dataset(folder / "data.npz", name="kept").id
        one = partial(work, client, folder, model=model, data=data)
        worker, began, sizes = server.embedded_worker(), time.perf_counter(), {}
        for part in np.array_split(np.arange(jobs), SAMPLES):
            list(clients.map(one, part.tolist()))
            sizes[f"{part[-1] + 1} jobs"] = _sizes(server)
        seconds = time.perf_counter() - began
        servers.until(lambda: len([*client.job_summaries(), *client.model_summaries()]) == 1)
        assert worker.is_running(), "the worker restarted, which hides its growth"
        # A straight line through the later half, when caches have filled.
        later = list(sizes.values())[SAMPLES // 2 - 1 :]
        done = np.linspace(jobs / 2, jobs, len(later)) / 1000
        slopes = {name: np.polyfit(done, [each[name] for each in later], 1)[0] for name in later[0]}
        rows = sizes | {"all expired": _sizes(server), "growth per 1,000 jobs": slopes}
    shown = {at: ", ".join(f"{n} {v:.2f}" for n, v in row.items()) for at, row in rows.items()}
    return {"seconds": round(seconds)} | shown


def measure(jobs: int = JOBS) -> dict[str, object]:
    figures: dict[str, object] = {}
    for name, work in (("unsigned", _unsigned), ("certified", _certified)):
        with tempfile.TemporaryDirectory() as folder:
            figures[name] = _run(work, jobs, Path(folder))
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(*map(int, sys.argv[1:])), indent=2))
