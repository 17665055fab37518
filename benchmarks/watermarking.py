"""What default settings reach on the shared models, through a real server."""

import time
from pathlib import Path
from typing import Any

import psutil

from certmark import Client, ModelOptions

SHARED = Path(__file__).resolve().parents[2] / "shared"
WATERMARKED = SHARED / "models" / "watermarked"
CNN = ModelOptions(architecture="cnn")
RESNET = ModelOptions(
    architecture="resnet20", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
)

GRIDS = {"robust": (0.27, 0.3, 0.33, 0.36, 0.4, 0.45), "plain": (0.03, 0.035, 0.04, 0.045, 0.05)}


def processor_seconds() -> float:
    """Used so far by the embedded service and its worker."""
    return float(sum(sum(each.cpu_times()[:2]) for each in psutil.Process().children(True)))


def _embed(client: Client, model: str, data_name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The figures, and the ids of the marked model, its triggers and its data."""
    ids = {
        field: client.upload_dataset(SHARED / "data" / f"{data_name}-{part}.npz").id
        for field, part in (("dataset", "train"), ("test_dataset", "test"))
    }
    ids["triggers"] = str(client.make_triggers(model=model).result.dataset)
    start, used = time.perf_counter(), processor_seconds()
    result = client.embed(model=model, **ids).result
    shown = {"accuracy_before", "accuracy_after", "trigger_accuracy", "noise_std", "steps"}
    figures = result.model_dump(include=shown)
    times = {"seconds": time.perf_counter() - start, "processor": processor_seconds() - used}
    return figures | times, ids | {"model": result.model}


def mnist(client: Client) -> dict[str, Any]:
    unmarked = client.upload_model(WATERMARKED / "unmarked.safetensors", CNN).id
    figures, ids = _embed(client, unmarked, "mnist")
    pair = {"model": ids["model"], "triggers": ids["triggers"]}
    auto = client.certify_watermark(**pair).result
    interval = client.certify_watermark(**pair, method="interval").result
    owned = client.certify_watermark(**pair, require={"ownership_radius": 1.1}, samples=1000)
    tuned = client.attack(**ids, certificate=owned.certificate, epochs=1, learning_rate=1e-4).result
    claim = client.verify_ownership(
        model=tuned.model, triggers=ids["triggers"], certificate=owned.certificate
    ).result
    return figures | {
        "median radius, and its noise": (auto.median_radius, auto.noise_std),
        "ownership radius, and its noise": (owned.result.ownership_radius, owned.result.noise_std),
        "median interval radius": interval.median_radius,
        "fine-tuning moved, in l2": tuned.steps[-1].distance_l2,
        "then": (claim.decision, claim.plain_matches),
    }


def cifar10(client: Client) -> dict[str, Any]:
    pretrained = client.upload_model(SHARED / "models" / "cifar10-resnet20.th", RESNET).id
    figures, ids = _embed(client, pretrained, "cifar10")
    pair = {"model": ids["model"], "triggers": ids["triggers"]}
    owned = client.certify_watermark(**pair, require={"ownership_radius": 0.08}, samples=1000)
    shown = {"noise_std", "median_radius", "ownership_radius"}
    return figures | {"certified": owned.result.model_dump(include=shown)}


def auto_noise(client: Client) -> dict[str, Any]:
    """The median radius that `auto` reaches, beside each level of a grid."""
    triggers, found = client.upload_dataset(WATERMARKED / "triggers.npz").id, {}
    for name, grid in GRIDS.items():
        model = client.upload_model(WATERMARKED / f"{name}.safetensors", CNN).id
        for label, levels in (("grid", grid), ("auto", ("auto",) * 3)):
            jobs = [
                client.certify_watermark(model=model, triggers=triggers, noise_std=s)
                for s in levels
            ]
            found[f"{name}, {label}"] = [(j.result.noise_std, j.result.median_radius) for j in jobs]
    return found
