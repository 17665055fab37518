"""Branch and bound: beside α,β-CROWN on VNN-COMP's instances, on two workers, and for inputs."""

import csv
import gzip
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.jobs import one_and_two_workers
from benchmarks.watermarking import SHARED
from certmark import Client, ModelOptions
from certmark_core.jobs.certify_property.in_process import open_model, open_property, settle

PROPERTIES = SHARED / "properties"
SECONDS = 30

_HARD = "acasxu/ACASXU_run2a_3_3_batch_2000.onnx", "acasxu/prop_2.vnnlib.gz"
_PEERS_WORDS = {"unsat": "holds", "sat": "violated"}
# For its start, and for a step that runs past the timeout.
_PEERS_GRACE = 60


class Outcome(NamedTuple):
    status: str
    seconds: float


def _ours(model: Path, asked: Path) -> Outcome:
    verifier, start = open_model(model), time.perf_counter()
    status = settle(verifier, open_property(asked), SECONDS).status
    return Outcome(status, time.perf_counter() - start)


def _theirs(script: Path, model: Path, asked: Path) -> Outcome:
    """With its own settings for ACAS Xu, and its defaults otherwise. It reports its own time."""
    with tempfile.TemporaryDirectory() as name:
        plain, config, result = (Path(name, each) for each in ("p.vnnlib", "c.yaml", "r.txt"))
        plain.write_bytes(gzip.decompress(asked.read_bytes()))
        is_acas = model.parent.name == "acasxu"
        own = (script.parent / "exp_configs/vnncomp21/acasxu.yaml").read_text(encoding="utf-8")
        # Its first section names the competition's list of instances.
        text = own[own.index("solver:") :] if is_acas else "general: {}"
        config.write_text(text, encoding="utf-8")
        flags = {
            "config": config,
            "batch_size": 2048 if is_acas else 256,
            "device": "cpu",
            "onnx_path": model,
            "vnnlib_path": plain,
            "timeout": SECONDS,
            "results_file": result,
        }
        command = [sys.executable, str(script), *(f"--{k}={v}" for k, v in flags.items())]
        try:
            said = subprocess.run(
                command,
                cwd=name,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
                capture_output=True,
                text=True,
                timeout=SECONDS + _PEERS_GRACE,
                check=False,
            ).stdout
        except subprocess.TimeoutExpired:
            return Outcome("unknown", SECONDS)
        if not (result.exists() and (took := re.search(r"^Time: ([\d.]+)", said, re.MULTILINE))):
            return Outcome("error", 0)
        word = result.read_text(encoding="utf-8").split()[0]
        return Outcome(_PEERS_WORDS.get(word, "unknown"), float(took[1]))


def beside_the_peer() -> dict[str, Any]:
    """One thread each, in turn. The peer takes part if `abcrown` can be imported."""
    torch.set_num_threads(1)
    peer = importlib.util.find_spec("abcrown")
    with (PROPERTIES / "instances.csv").open(encoding="utf-8") as file:
        _, *instances = csv.reader(file)
    totals: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for model, asked, answer in instances:
        found = {"ours": _ours(PROPERTIES / model, PROPERTIES / asked)}
        if peer and peer.origin:
            found["theirs"] = _theirs(Path(peer.origin), PROPERTIES / model, PROPERTIES / asked)
        print(model, asked, answer, found, file=sys.stderr, flush=True)
        settled = [
            who for who, each in found.items() if each.status == answer and each.seconds <= SECONDS
        ]
        for total in (totals[Path(model).parent.name], totals["all"]):
            for who, each in found.items():
                total[f"{who} settled"] += who in settled
                total[f"{who} wrong"] += each.status in {*_PEERS_WORDS.values()} - {answer}
                total[f"{who} seconds, where all settled"] += each.seconds * (settled == [*found])
    return totals


def inputs(client: Client) -> dict[str, Any]:
    """What stays open of MNIST's first test images, with and without ten seconds for each."""
    data, found = client.upload_dataset(SHARED / "data" / "mnist-test.npz").id, {}
    for name, architecture, asked in (
        ("mnist-mlp-relu-per", "mlp", {"limit": 200, "epsilon": 0.1, "bounds": "fastlin"}),
        ("mnist-cnn-adversarial", "cnn", {"limit": 100, "epsilon": 0.05, "bounds": "crown"}),
    ):
        path = SHARED / "models" / "envelope" / f"{name}.ckpt"
        model = client.upload_model(path, ModelOptions(architecture=architecture)).id
        for way in (None, "branch", "exact")[: 3 if architecture == "mlp" else 2]:
            start, settings = time.perf_counter(), asked | ({way: 10} if way else {})
            counts = client.certify_inputs(model=model, dataset=data, **settings).result.counts
            found[f"{name}, {way}"] = counts | {"seconds": round(time.perf_counter() - start)}
    return found


def workers() -> dict[str, Any]:
    """From submission to certificate, for a property that takes one worker about a minute."""

    def job(client: Client) -> Callable[[float], str]:
        model = client.upload_model(PROPERTIES / _HARD[0]).id
        asked = {"model": model, "property": client.upload_property(PROPERTIES / _HARD[1]).id}
        return lambda timeout: client.certify_property(**asked, timeout=timeout).result.status

    found: dict[str, list[tuple[str, float]]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, one_and_two_workers(Path(folder)) as clients:
        jobs = {name: job(client) for name, client in clients.items()}
        for run in jobs.values():
            run(3)  # It warms the workers.
        for name, run in 3 * [*jobs.items()]:
            start = time.perf_counter()
            found[name].append((run(300), round(time.perf_counter() - start, 1)))
    return found
