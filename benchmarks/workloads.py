"""The models that speed is measured on, each as a job's inputs and as a plain PyTorch module."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tests.support.local_jobs import LocalInputs, run_job
from torch import nn

from benchmarks.baseline import Baseline
from benchmarks.watermarking import SHARED, WATERMARKED
from certmark_core.data.layout import model_inputs
from certmark_core.graph.interpreter import logits
from certmark_core.jobs.certify_watermark import KIND
from certmark_core.models.catalogue import architecture_named
from certmark_core.models.networks import plain_network
from certmark_core.noise.families import family_of
from certmark_core.noise.law import Noise
from certmark_core.schemas.watermark import CertifyWatermark, WatermarkResult

TRIGGERS = 100
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

NOISES: dict[str, dict[str, Any]] = {
    "Gaussian": {"method": "randomized_smoothing", "norm": 2},
    **{f"l{norm}": {"method": "mollifier", "norm": norm} for norm in (2, 1, 3, "inf")},
}


@dataclass(frozen=True)
class Workload:
    inputs: LocalInputs
    baseline: Baseline
    noise_std: float

    def noise(self, name: str) -> Noise:
        dimension, fields = self.inputs.model("model").info.dimension, NOISES[name]
        return family_of(fields["method"]).with_std(
            self.noise_std, float(fields["norm"]), dimension
        )

    def job(self, **fields: Any) -> WatermarkResult:
        """Every round of the job, as a worker runs them."""
        spec = CertifyWatermark(model="m", triggers="t", **{"noise_std": self.noise_std} | fields)
        return run_job(KIND, spec, self.inputs).result


def plain_module(name: str) -> tuple[nn.Module, tuple[int, ...], float]:
    """With its input's shape, and a noise level that leaves its values in their usual range."""
    torch.manual_seed(0)
    if name == "mlp":
        return plain_network((), (784, 1024, 10), "relu"), (1, 28, 28), 0.01
    if name == "cnn":
        module = plain_network((1, 16, 32), (1568, 100, 10), "relu")
        module.load_state_dict(load_file(WATERMARKED / "robust.safetensors"))
        return module, (1, 28, 28), 0.3
    architecture = architecture_named(name)
    module = architecture.build(architecture.input_shape, 10 if name == "resnet20" else 1000)
    if name == "resnet20":
        saved = torch.load(SHARED / "models" / "cifar10-resnet20.th", "cpu", weights_only=True)
        nn.ModuleDict({"module": module}).load_state_dict(saved["state_dict"])
    return module, architecture.input_shape, 0.01


def workload(name: str, folder: Path, triggers: int | Path = TRIGGERS) -> Workload:
    """`triggers` is a file, or a number of random images with the labels that the model gives."""
    module, shape, noise_std = plain_module(name)
    save_file(module.state_dict(), folder / f"{name}.safetensors")
    inputs = LocalInputs(folder, device=DEVICE)
    inputs.add_model(folder / f"{name}.safetensors", architecture=name, input_shape=shape)
    graph = inputs.model("model").graph
    if isinstance(triggers, int):
        pixels = np.random.default_rng(0).integers(256, size=(triggers, *shape), dtype=np.uint8)
        with torch.inference_mode():
            batches = model_inputs(pixels, graph.input_shape).split(4)
            y = torch.cat([logits(graph, batch).argmax(1) for batch in batches])
        np.savez(triggers := folder / f"{name}-{triggers}.npz", x=pixels, y=y.numpy())
    data = inputs.add_dataset("triggers", triggers).dataset("triggers")
    x, y = model_inputs(data.x, graph.input_shape), torch.tensor(data.y)
    return Workload(inputs, Baseline(module.to(DEVICE), x.to(DEVICE), y.to(DEVICE)), noise_std)
