"""A job's time for each draw beside the baseline's, and its share of the machine's arithmetic."""

import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.figures import Figure, interleaved, ratio, seconds
from benchmarks.workloads import DEVICE, NOISES, TRIGGERS, Workload, workload
from certmark_core.graph import kernels
from certmark_core.graph.survey import Survey

# The job's draws, the baseline's, and the target on a CPU and on a GPU.
WORK = {
    "mlp": (1000, 40, {"cpu": 4}),
    "cnn": (1000, 150, {"cpu": 2, "cuda": 20}),
    "resnet20": (100, 10, {"cpu": 1.5, "cuda": 3}),
}
TARGETED = ("Gaussian", "l2")
_SIDE = 2048


def _multiplications_per_second() -> float:
    """The best rate of either library, for a large float32 product on every core."""
    matrix = torch.randn(_SIDE, _SIDE, device=DEVICE)
    products = [lambda: float((matrix @ matrix)[0, 0])]
    if DEVICE.type == "cpu" and kernels.HAS_ONEDNN:
        products.append(lambda: kernels.onednn_linear(matrix, matrix, None))
    return _SIDE**3 / min(seconds(product) for product in products for _ in range(5))


def _multiplications(work: Workload) -> int:
    """In one plain pass of all triggers through the convolutions and linear layers."""
    graph = work.inputs.model("model").graph
    survey = Survey.of(graph, torch.zeros(1, *graph.input_shape))
    return TRIGGERS * sum(
        survey.size(node.name) * survey.size(node.inputs[1]) // survey.shapes[node.inputs[1]][0]
        for node in graph.nodes
        if node.op in ("linear", "convolution")
    )


def _model(name: str, folder: Path, rate: float) -> Iterator[Figure]:
    work, (ours, theirs, targets) = workload(name, folder), WORK[name]
    for noise, fields in NOISES.items():
        baseline = partial(work.baseline.count, work.noise(noise))
        baseline(2)
        work.job(**fields, samples=2)
        runs = interleaved(
            {
                "baseline": partial(baseline, theirs),
                "job": partial(work.job, **fields, samples=ours),
            },
            runs=3,
        )
        each = {
            "baseline": [run / theirs for run in runs["baseline"]],
            "job": [run / ours for run in runs["job"]],
        }
        target = targets.get(DEVICE.type) if noise in TARGETED else None
        yield ratio(f"{name}, {noise}: speed per draw", each, "baseline", "job", at_least=target)
        if noise == "l2":
            per_draw = statistics.median(each["job"])
            yield Figure(f"{name}, l2: time per draw", 1e3 * per_draw, "ms")
            share = _multiplications(work) / per_draw / rate
            yield Figure(f"{name}, l2: share of the matrix rate", 100 * share, "%")


def measure(folder: Path) -> Iterator[Figure]:
    rate = _multiplications_per_second()
    yield Figure("Matrix multiplication", 2 * rate / 1e9, "GFLOP/s")
    for name in WORK:
        yield from _model(name, folder, rate)
