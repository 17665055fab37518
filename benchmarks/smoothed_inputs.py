"""Train ResNet-20 under Gaussian noise with default settings, and certify it by smoothing."""

import time
from typing import Any

from benchmarks.watermarking import RESNET, SHARED
from certmark import Client

NOISE_STD = RADIUS = 0.25


def measure(
    client: Client,
    epochs: float | None = None,
    images: int = 100,
    samples: tuple[int, ...] = (1_000, 4_000),
) -> dict[str, Any]:
    """The aim is at least 45% certified, after at most 600 s of training on two cores."""
    pretrained = client.upload_model(SHARED / "models" / "cifar10-resnet20.th", RESNET).id
    train, test = (
        client.upload_dataset(SHARED / "data" / f"cifar10-{part}.npz").id
        for part in ("train", "test")
    )
    start = time.perf_counter()
    trained = client.train_robust(
        model=pretrained,
        dataset=train,
        test_dataset=test,
        recipe="gaussian",
        noise_std=NOISE_STD,
        epochs=epochs,
    ).result
    found: dict[str, Any] = {
        "training": {"seconds": round(time.perf_counter() - start), "steps": trained.steps}
        | trained.history[-1].model_dump(include={"accuracy", "noisy_accuracy"})
    }
    for most in samples:
        start = time.perf_counter()
        result = client.certify_inputs(
            model=str(trained.model),
            dataset=test,
            limit=images,
            method="smoothing",
            noise_std=NOISE_STD,
            samples=most,
            norm=2,
            epsilon=RADIUS,
        ).result
        found[f"up to {most} samples"] = {
            "seconds": round(time.perf_counter() - start),
            "draws": sum(each.draws or 0 for each in result.inputs),
            "certified at 0": result.curve[0].accuracy,
            f"certified at {RADIUS}": result.certified_accuracy,
            "warnings": [warning.code for warning in result.warnings],
        }
    return found
