"""How long one worker's heaviest jobs hold up another project, a cancellation and a SIGTERM."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from tests.support import servers
from tests.support.hard_problems import endless_proof

from benchmarks.figures import seconds
from benchmarks.service import sized_jobs
from benchmarks.watermarking import RESNET, SHARED
from benchmarks.workloads import workload
from certmark import Client, ModelOptions
from certmark_core.jobs.make_triggers import MOST_VALUES
from certmark_core.schemas.jobs import parse_spec
from certmark_core.schemas.training import MAX_BATCH_SIZE, MAX_EPOCHS
from certmark_core.schemas.watermark import MAX_SAMPLES, MAX_TRIGGERS

_LEAD_SECONDS = 6


def _requests(client: Client, folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each setting that lengthens a shard is at its limit. The model is ResNet-20 or ResNet-18."""
    model = client.upload_model(SHARED / "models" / "cifar10-resnet20.th", RESNET).id
    with np.load(SHARED / "data" / "cifar10-train.npz") as file:
        rows = np.arange(MAX_TRIGGERS) % len(file["y"])
        np.savez(folder / "many.npz", x=file["x"][rows], y=file["y"][rows])
    data = client.upload_dataset(folder / "many.npz").id
    triggers = client.make_triggers(model=model, count=MAX_TRIGGERS).result.dataset
    workload("torchvision:resnet18", folder, 200)
    options = ModelOptions(architecture="torchvision:resnet18")
    large = client.upload_model(folder / "torchvision:resnet18.safetensors", options).id
    photos = client.upload_dataset(folder / "torchvision:resnet18-200.npz").id
    marked = client.fingerprint(model=model, recipient="a", probes=data).result
    mark = {"model": model, "triggers": triggers}
    training = {"model": model, "dataset": data, "batch_size": MAX_BATCH_SIZE, "epochs": MAX_EPOCHS}
    inputs = {"kind": "certify_inputs", "attack_steps": 1000, "restarts": 100}

    yield "exact", {"kind": "certify_inputs", "exact": 3600, **endless_proof(client, folder)}
    hard = {"model": model, "dataset": data, "epsilon": 1e-4}
    yield "input attack", inputs | hard | {"bounds": "ibp"}
    yield "input search", inputs | hard | {"search": True, "search_steps": 30}
    certify = mark | {"kind": "certify_watermark"}
    yield "mollifier", certify | {"samples": MAX_SAMPLES, "control": data}
    yield "approximate", certify | {"method": "approximate", "triggers": data}
    yield "interval", certify | {"method": "interval", "norm": "inf", "triggers": data}
    yield "embed", training | mark | {"kind": "embed", "trigger_batch_size": MAX_BATCH_SIZE}
    yield "train_robust", training | {"kind": "train_robust", "recipe": "at", "attack_steps": 100}
    yield "fine-tuning", training | mark | {"kind": "attack"}
    gradient = {"kind": "attack", "attack": "gradient", "radius": 1, "iterations": 100_000}
    yield "gradient attack", mark | gradient
    yield "verify_ownership", mark | {"kind": "verify_ownership"}
    most = MOST_VALUES // (3 * 224 * 224)
    yield "make_triggers", {"kind": "make_triggers", "model": large, "count": most}
    yield "inspect", {"kind": "inspect", "model": large, "dataset": photos}
    yield "fingerprint", training | {"kind": "fingerprint", "recipient": "b"}
    yield "certify_fingerprint", {"kind": "certify_fingerprint", "model": marked.model}
    yield "trace", {"kind": "trace", "model": marked.model, "original": model}
    proof = {"model": model, "dataset": data, "epsilon": 1e-9, "limit": 500}
    certificate = client.certify_inputs(**proof, bounds="ibp", attack="none").certificate
    yield (
        "recheck",
        {"kind": "recheck", "model": model, "dataset": data, "certificate": certificate},
    )


def _until_idle(worker: psutil.Process) -> None:
    """Until the worker and all that it started have left the cores alone for half a second."""

    def spent() -> dict[int, float]:
        found = {}
        for each in worker.children(True):
            with suppress(psutil.NoSuchProcess):
                found[each.pid] = sum(each.cpu_times()[:2])
        return found

    while True:
        before = spent()
        time.sleep(0.5)
        after = spent()
        is_same = len(after) > 1 and before.keys() == after.keys()
        if is_same and sum(after.values()) - sum(before.values()) < 0.1:
            return


def measure() -> dict[str, Any]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        log = stack.enter_context((folder / "log").open("w"))
        database = stack.enter_context(servers.postgres())()
        settings = {"database_url": database, "broker_url": stack.enter_context(servers.redis())}
        server = stack.enter_context(servers.serving(log=log, data=folder / "data", **settings))
        client, other = server.client, stack.enter_context(server.new_project()).client
        with servers.working(server, log):
            requests, submit = dict(_requests(client, folder)), sized_jobs(other)
            found: dict[str, Any] = {"alone": seconds(lambda: other.wait(submit(1)))}

        def start(request: dict[str, Any]) -> str:
            job = client.submit(parse_spec(request)).id
            servers.until(lambda: client.job(job).status != "queued")
            return job

        for name, request in requests.items():
            with servers.working(server, log) as worker:
                other.wait(submit(0.1))
                job = start(request)
                beside = [seconds(lambda: other.wait(submit(1)))]
                client.wait(job, timeout=_LEAD_SECONDS)
                beside.append(seconds(lambda: other.wait(submit(1))))
                was = client.job(job)
                client.cancel(job)
                freed = seconds(lambda: _until_idle(psutil.Process(worker.pid)))
                client.wait(job := start(request), timeout=_LEAD_SECONDS)
                worker.terminate()
                stopped = seconds(worker.wait)
                client.cancel(job)
            found[name] = {"beside": beside, "cancel": freed, "SIGTERM": stopped}
            found[name]["status"] = was.error.code if was.error else was.status
            print(name, found[name], flush=True)
        return found
