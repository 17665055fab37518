"""How time and memory grow with draws, triggers and cores.

A job's memory is the peak resident size of a fresh process that reads the files and runs it.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from tests.support.local_jobs import LocalInputs, run_job

from benchmarks.figures import Figure, interleaved, ratio
from benchmarks.reading import peak_bytes
from benchmarks.workloads import DEVICE, TRIGGERS, workload
from certmark_core.jobs.certify_watermark import KIND
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.watermark import CertifyWatermark

MANY_CORES = 64


def time(folder: Path) -> Iterator[Figure]:
    usual, wide = workload("cnn", folder), workload("cnn", folder, 10 * TRIGGERS)
    usual.job(samples=2)
    contenders = {"usual": usual.job, "draws": partial(usual.job, samples=10_000)}
    runs = interleaved(contenders | {"triggers": wide.job}, runs=1)
    for what in ("draws", "triggers"):
        yield ratio(f"cnn, ten times the {what}: time", runs, what, "usual", at_most=11)


def _peaks(name: str, folder: Path, triggers: int, cores: int, *draws: int) -> list[float]:
    """In megabytes, after each of several jobs in one process."""
    sources = workload(name, folder, triggers).inputs.sources
    ((model,), options), ((data,), _) = sources["model"], sources["triggers"]
    arguments = [model.path, options.model_dump_json(), data.path, cores, *draws]
    command = [sys.executable, "-m", "benchmarks.growth", *map(str, arguments)]
    return json.loads(subprocess.check_output(command))


def memory(folder: Path) -> Iterator[Figure]:
    cores = torch.get_num_threads()
    usual, long = _peaks("cnn", folder, TRIGGERS, cores, 1000, 10_000)
    yield Figure("cnn: peak memory", usual, "MB")
    yield Figure("cnn, ten times the draws: peak memory", long / usual, "×", at_most=1.05)
    for name, draws in (("mlp", 1000), ("resnet20", 16)):
        yield Figure(f"{name}: peak memory", *_peaks(name, folder, TRIGGERS, cores, draws), "MB")
    (peak,) = _peaks("timm:resnet18", folder, 16, MANY_CORES, 16)
    yield Figure(f"timm:resnet18, {MANY_CORES} threads: peak memory", peak, "MB", at_most=2000)


def _child(model: str, options: str, triggers: str, cores: str, *draws: str) -> Iterator[float]:
    torch.set_num_threads(int(cores))
    inputs = LocalInputs(Path(model).parent, device=DEVICE)
    inputs.add_model(Path(model), **dict(ModelOptions.model_validate_json(options)))
    inputs.add_dataset("triggers", Path(triggers))
    for count in map(int, draws):
        run_job(
            KIND, CertifyWatermark(model="m", triggers="t", noise_std=0.01, samples=count), inputs
        )
        yield peak_bytes() / 1e6


if __name__ == "__main__":
    print(json.dumps(list(_child(*sys.argv[1:]))))
