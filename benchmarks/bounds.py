"""Fast-Lin with the envelope, timed beside auto_LiRPA's CROWN if that is importable.

Both bound the margins of the same MNIST test images at l∞ ε = 0.1 inside [0, 1], in float32, each
at the best of several batch sizes. Every contender runs in a process of its own, one after the
other, so that its peak memory is its own.
"""

import argparse
import importlib.util
import json
import math
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from certmark_core.bounds.linear.forward import ROUNDING
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.linear.planes import margin_columns, margin_planes
from certmark_core.bounds.regions import Ball, Region
from certmark_core.data.layout import model_inputs
from certmark_core.graph.graph import Graph
from certmark_core.models.read_model import read_model
from certmark_core.robustness.plane_distance import envelope_radius
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions

SHARED = Path(__file__).resolve().parents[2] / "shared"
CHECKPOINTS = {"mlp": "mnist-mlp-relu-per.ckpt", "cnn": "mnist-cnn-per.ckpt"}
EPSILON = 0.1
IMAGES = {"mlp": 1000, "cnn": 100}
BATCH_SIZES = {"mlp": (25, 100, 250), "cnn": (2, 5, 25)}

# From inputs and labels to whether each is certified.
Certifier = Callable[[Tensor, Tensor], Tensor]


def _ours(graph: Graph, bounds: str, *, signed: bool) -> Certifier:
    dtype, rounding = (torch.float64, ROUNDING["real"]) if signed else (torch.float32, 0.0)
    network, ball = Network(graph.to("cpu", dtype)), Ball(math.inf, EPSILON)

    def certify(x: Tensor, labels: Tensor) -> Tensor:
        planes = margin_planes(network, Region(x.to(dtype), ball), labels, bounds, rounding)
        return envelope_radius(planes)[1]

    return certify


def _module(graph: Graph) -> nn.Module:
    """The chain of layers as an ordinary module."""
    layers: list[nn.Module] = []
    for node in graph.nodes:
        if node.op in ("relu", "reshape"):
            layers.append(nn.ReLU() if node.op == "relu" else nn.Flatten())
            continue
        weight, bias = (graph.weights[str(name)] for name in node.inputs[1:])
        outputs, inputs, *kernel = weight.shape
        layer = (
            nn.Conv2d(inputs, outputs, (kernel[0], kernel[1]), **node.attrs)
            if kernel
            else nn.Linear(inputs, outputs)
        )
        layer.load_state_dict({"weight": weight, "bias": bias})
        layers.append(layer)
    return nn.Sequential(*layers).eval()


def _theirs(graph: Graph) -> Certifier:
    """At its fastest: margins folded in, lower bounds only, and no gradients."""
    lirpa = importlib.import_module("auto_LiRPA")
    bounded = lirpa.BoundedModule(_module(graph), torch.zeros(1, *graph.input_shape))
    units = torch.eye(graph.classes)

    def certify(x: Tensor, labels: Tensor) -> Tensor:
        low, high = (x - EPSILON).clamp(0, 1), (x + EPSILON).clamp(0, 1)
        box = lirpa.BoundedTensor(x, lirpa.PerturbationLpNorm(norm=math.inf, x_L=low, x_U=high))
        margins = units[labels][:, None] - units[margin_columns(labels, graph.classes)[..., 1]]
        lower, _ = bounded.compute_bounds((box,), C=margins, method="CROWN", bound_upper=False)
        certified: Tensor = (lower > 0).all(1)
        return certified

    return certify


CONTENDERS: dict[str, Callable[[Graph], Certifier]] = {
    "fastlin": lambda graph: _ours(graph, "fastlin", signed=False),
    "fastlin_signed": lambda graph: _ours(graph, "fastlin", signed=True),
    "crown": lambda graph: _ours(graph, "crown", signed=False),
    "auto_lirpa_crown": _theirs,
}


@torch.no_grad()
def _time(contender: str, architecture: str, shared: Path, runs: int) -> dict[str, Any]:
    count = IMAGES[architecture]
    path = shared / "models" / "envelope" / CHECKPOINTS[architecture]
    graph = read_model([NamedFile(path.name, path)], ModelOptions(architecture=architecture)).graph
    with np.load(shared / "data" / "mnist-test.npz") as data:
        x = model_inputs(data["x"][:count], graph.input_shape)
        labels = torch.from_numpy(data["y"][:count]).long()
    certify = CONTENDERS[contender](graph)
    certify(x[:10], labels[:10])

    def timed(size: int) -> tuple[float, int, int]:
        began = time.perf_counter()
        parts = [certify(*batch) for batch in zip(x.split(size), labels.split(size), strict=True)]
        return time.perf_counter() - began, size, int(torch.cat(parts).sum())

    seconds, size, certified = min(
        timed(size) for size in BATCH_SIZES[architecture] for _ in range(runs)
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "ms_per_input": 1000 * seconds / len(x),
        "inputs": count,
        "batch_size": size,
        "certified": certified,
        "peak_megabytes": peak / (2**20 if sys.platform == "darwin" else 2**10),
    }


def measure(shared: Path = SHARED, runs: int = 3) -> dict[str, Any]:
    """Each contender's best run on each architecture, and its speed-up over auto_LiRPA."""
    compared = importlib.util.find_spec("auto_LiRPA") is not None
    names = [name for name in CONTENDERS if compared or name != "auto_lirpa_crown"]
    report: dict[str, Any] = {"threads": torch.get_num_threads()}
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for model in CHECKPOINTS:
            rows = {n: pool.submit(_time, n, model, shared, runs).result() for n in names}
            for row in rows.values() if compared else ():
                row["speedup"] = rows["auto_lirpa_crown"]["ms_per_input"] / row["ms_per_input"]
            report[model] = rows
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, default=SHARED)
    parser.add_argument("--runs", type=int, default=3)
    print(json.dumps(measure(**vars(parser.parse_args())), indent=2))
