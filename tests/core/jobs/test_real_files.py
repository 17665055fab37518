"""Files as exporters write them, from reading to a certificate's draft."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.stats import binom
from torch import nn

from certmark.local_files import model_files
from certmark_core.jobs.certify_watermark import KIND
from certmark_core.schemas.models import ModelOptions
from support.local_jobs import LocalInputs, run_job
from support.watermarks import spec

CIFAR = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2471, 0.2435, 0.2616)}
DRAWS = 300


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("mnist-net_256x2", "mnist", {}),
        ("Convnet_maxpool", "mnist", {}),
        ("cifar10_small", "cifar10", {}),
        ("resnet_2b", "cifar10", CIFAR),
    ],
)
def test_published_onnx_networks_are_certified(shared, tmp_path, name, data, options):
    with np.load(shared / "data" / f"{data}-test.npz") as whole:
        rows = np.random.default_rng(0).choice(1000, 32, replace=False)
        np.savez(tmp_path / "triggers.npz", x=whole["x"][rows], y=whole["y"][rows])
    inputs = LocalInputs(tmp_path).add_dataset("triggers", tmp_path / "triggers.npz")
    inputs.add_model(shared / "models" / "onnx" / f"{name}.onnx", **options)

    outcome = run_job(KIND, spec(noise_std=0.001, samples=100), inputs)

    result = outcome.result
    assert outcome.draft is not None
    assert (result.guarantee, result.samples) == ("probabilistic", 100)
    assert result.dimension == inputs.model("model").info.dimension
    certified = np.mean([trigger.radius > 0 for trigger in result.triggers])
    assert certified >= (0.9 if data == "mnist" else 0.45)


def save_robust(watermarked, path):
    module = nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, 10)),
    ).eval()
    by_shape = {each.shape: each for each in load_file(watermarked / "robust.safetensors").values()}
    module.load_state_dict({name: by_shape[p.shape] for name, p in module.named_parameters()})
    example = (torch.zeros(2, 1, 28, 28),)
    if path.suffix == ".onnx":
        torch.onnx.export(module, example, path, verbose=False)
    elif path.suffix == ".pt2":
        torch.export.save(torch.export.export(module, example), path)
    else:
        torch.save({"state_dict": nn.DataParallel(module).cpu().state_dict(), "epoch": 3}, path)


@pytest.mark.parametrize(("seed", "suffix"), list(enumerate(["safetensors", "pt", "onnx", "pt2"])))
def test_every_format_gives_the_known_dimension_and_hit_rates(
    shared, watermarked, tmp_path, seed, suffix
):
    known = json.loads((shared / "reference" / "watermark.json").read_text())
    path = (watermarked if suffix == "safetensors" else tmp_path) / f"robust.{suffix}"
    if suffix != "safetensors":
        save_robust(watermarked, path)
    options = ModelOptions(architecture=None if suffix in ("onnx", "pt2") else "cnn")
    inputs = LocalInputs(tmp_path, seed).add("model", model_files(path), options)
    inputs.add_dataset("triggers", watermarked / "triggers.npz")

    result = run_job(KIND, spec(noise_std=0.6, samples=DRAWS), inputs).result

    assert result.dimension == known["dimension"]
    hits = np.array([trigger.hits for trigger in result.triggers])
    rates = np.array(known["gaussian_0.6_hit_rate_4000_draws"])
    low, high = binom.interval(1 - 1e-5, DRAWS, rates)
    assert np.all((low <= hits) & (hits <= high))
    # Triggers share their draws, so their mean may vary as much as one of them does.
    spread = np.sqrt(rates * (1 - rates) / DRAWS).mean()
    assert hits.mean() / DRAWS == pytest.approx(rates.mean(), abs=3 * spread)
