"""The studies' data sets and settings: small ones for two cores, and the paper's for a GPU."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from certmark import Client, ModelOptions

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_OPTIONS = {
    "mnist": ModelOptions(architecture="cnn"),
    "cifar10": ModelOptions(architecture="resnet20", **_IMAGENET),
    "cifar100": ModelOptions(architecture="resnet18-cifar", **_IMAGENET),
}
_TRAINED = {"mnist": "watermarked/unmarked.safetensors", "cifar10": "cifar10-resnet20.th"}
_BRIEF_CIFAR = {"triggers": 24, "epochs": 2, "samples": 100, "noise_levels": (0.5, 1)}
_SMALL = {
    "mnist": {"attack_epochs": 0.5, "student_epochs": 2, "rival_steps": 600},
    "cifar10": _BRIEF_CIFAR | {"attack_epochs": 0.15, "student_epochs": 4, "rival_steps": 150},
    "cifar100": _BRIEF_CIFAR | {"attack_epochs": 0.02, "student_epochs": 0.2, "base_epochs": 1},
}
_FULL = {
    "base_epochs": 160,
    "epochs": 100,
    "samples": 10_000,
    "attack_epochs": 10,
    "student_epochs": 100,
    "rival_steps": 10_000,
    "swept_epochs": (10, 20, 40, 80, 160),
}

NAMES = tuple(_OPTIONS)


@dataclass(frozen=True)
class Study:
    """`noise_levels` are multiples of the noise that the watermark was embedded under.

    With no `model`, one is trained for `base_epochs`. `epochs` are those of embedding.
    """

    name: str
    train: Path
    test: Path
    options: ModelOptions
    model: Path | None = None
    triggers: int | None = None
    base_epochs: float | None = None
    epochs: float | None = None
    noise_std: float | None = None
    samples: int = 1000
    noise_levels: tuple[float, ...] = (0.5, 1, 1.5)
    attack_epochs: float = 1
    student_epochs: float | None = None
    rival_steps: int = 300
    swept_epochs: tuple[float, ...] = (0.125, 0.25, 0.5, 1, 2)


@dataclass(frozen=True)
class Uploaded:
    """A study's unmarked `model`, and its `data` as the fields `dataset` and `test_dataset`."""

    model: str
    data: dict[str, str]


def upload(client: Client, study: Study) -> Uploaded:
    data = {
        "dataset": client.upload_dataset(study.train).id,
        "test_dataset": client.upload_dataset(study.test).id,
    }
    if study.model is not None:
        return Uploaded(client.upload_model(study.model, study.options).id, data)
    return Uploaded(train(client, study, data, study.base_epochs), data)


def train(client: Client, study: Study, data: dict[str, str], epochs: float | None) -> str:
    """A new unmarked model of the study's architecture."""
    fields = study.options.model_dump(include={"architecture", "mean", "std", "input_shape"})
    return client.train_robust(**fields, **data, recipe="plain", epochs=epochs).result.model


def fetch(name: str, folder: Path) -> list[Path]:
    """The training and the test set, from torchvision. They are downloaded only once."""
    from torchvision import datasets

    paths = [folder / f"{name}-{part}.npz" for part in ("train", "test")]
    for path, is_train in zip(paths, (True, False), strict=True):
        if not path.exists():
            found = getattr(datasets, name.upper())(folder, train=is_train, download=True)
            np.savez(path, x=np.asarray(found.data), y=np.asarray(found.targets))
    return paths


def named(name: str, folder: Path | None, downloads: Path, *, is_full: bool) -> Study:
    """`folder` may hold `data/NAME-train.npz` with its test set, and trained `models`."""
    settings = _FULL if is_full else _SMALL[name]
    paths = [folder / "data" / f"{name}-{part}.npz" for part in ("train", "test") if folder]
    if not (paths and all(path.exists() for path in paths)):
        return Study(name, *fetch(name, downloads), _OPTIONS[name], **settings)
    model = folder / "models" / _TRAINED.get(name, "none")
    return Study(name, *paths, _OPTIONS[name], model if model.exists() else None, **settings)
