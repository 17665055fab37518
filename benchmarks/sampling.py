"""The cost of a draw beside the published loop, and what a warm server adds to a job."""

import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

import certmark
from benchmarks.watermarking import WATERMARKED
from certmark_core.data.read import read_dataset
from certmark_core.models.read import read_model
from certmark_core.schemas.files import NamedFile
from certmark_core.smoothing.sampler import Draws
from certmark_core.statistics.noise import Mollifier
from certmark_core.watermark.trial import make_trial

NOISE_STD, DRAWS, RUNS = 0.3, 1000, 5


class _Cnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 16, 4, 2, 1), nn.Conv2d(16, 32, 4, 2, 1)
        self.fc1, self.fc2 = nn.Linear(1568, 100), nn.Linear(100, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.fc1(self.conv2(self.conv1(x).relu()).relu().flatten(1)).relu())


@torch.inference_mode()
def _plain_loop(model: nn.Module, noisy: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Float32 Gaussian noise on a copy of the weights, and all triggers as one batch."""
    hits = torch.zeros(len(y), dtype=torch.long)
    for _ in range(DRAWS):
        for target, clean in zip(noisy.parameters(), model.parameters(), strict=True):
            target.normal_(std=NOISE_STD).add_(clean)
        hits += noisy(x).argmax(1) == y
    return hits


def _interleaved(contenders: dict[str, Callable[[], object]]) -> dict[str, list[float]]:
    """Seconds for each run of each contender, after one run to warm it."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + RUNS):
        for name, work in contenders.items():
            start = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - start)
    return {name: runs[1:] for name, runs in seconds.items()}


def measure(client: certmark.Client) -> dict[str, Any]:
    weights, triggers = WATERMARKED / "robust.safetensors", WATERMARKED / "triggers.npz"
    options = certmark.ModelOptions(architecture="cnn")
    graph = read_model([NamedFile(weights.name, weights)], options).graph
    dataset = read_dataset([NamedFile(triggers.name, triggers)], certmark.DatasetOptions())
    trial = make_trial(graph, dataset, torch.device("cpu"))
    noise = Mollifier.with_std(NOISE_STD, 2, trial.selection.dimension)
    model = _Cnn().eval()
    model.load_state_dict(load_file(weights))
    noisy = copy.deepcopy(model)

    model_id, triggers_id = (
        client.upload_model(weights, options).id,
        client.upload_dataset(triggers).id,
    )

    def job(**fields: Any) -> Callable[[], object]:
        fields = {"noise_std": NOISE_STD, "samples": DRAWS} | fields
        return lambda: client.certify_watermark(model=model_id, triggers=triggers_id, **fields)

    seconds = _interleaved(
        {
            "plain loop": lambda: _plain_loop(model, noisy, trial.x, trial.y),
            "draws alone": lambda: trial.count(Draws(noise, 0, "benchmark", range(DRAWS))),
            "job": job(),
            "job, Gaussian": job(method="randomized_smoothing"),
            "job, one draw": job(samples=1),
        }
    )
    medians = {name: statistics.median(runs) for name, runs in seconds.items()}
    added = [a - b for a, b in zip(seconds["job"], seconds["draws alone"], strict=True)]
    return {
        "draws": DRAWS,
        "seconds": medians,
        "speed of draws over the plain loop": medians["plain loop"] / medians["draws alone"],
        "speed of the job over the plain loop": medians["plain loop"] / medians["job"],
        "seconds that the server adds": statistics.median(added),
    }
