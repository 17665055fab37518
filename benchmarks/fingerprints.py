"""What fingerprints reach and outlast on real models, through a real server."""

import csv
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from torch import nn

from benchmarks.watermarking import CNN, RESNET, SHARED, WATERMARKED
from certmark import Client
from certmark_core.models.catalogue import architecture_named

RECIPIENTS = 100
HUB_MODELS = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "SequenceClassification",
    "google/vit-base-patch16-224": "ImageClassification",
    "openai-community/gpt2": "CausalLM",
}


def _cifar10(client: Client) -> dict[str, str]:
    ids = {"model": client.upload_model(SHARED / "models" / "cifar10-resnet20.th", RESNET).id}
    for field, part in (("dataset", "train"), ("test_dataset", "test")):
        ids[field] = client.upload_dataset(SHARED / "data" / f"cifar10-{part}.npz").id
    return ids


def _made(client: Client, **fields: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """A copy's figures, and the ids of it and its fingerprint."""
    start = time.perf_counter()
    made = client.fingerprint(**{"recipient": "a recipient"} | fields).result
    figures = made.model_dump(
        include={"strength", "score", "radius", "accuracy_before", "accuracy_after"}
    )
    figures["seconds"] = time.perf_counter() - start
    ids = {"model": made.model, "fingerprint": made.fingerprint}
    figures["l∞ radius"] = client.certify_fingerprint(**ids, norm="inf").result.radius
    return figures, ids


def _steps(client: Client, **fields: Any) -> tuple[list[dict[str, Any]], str]:
    result = client.attack(**fields).result
    shown = {"amount", "distance", "inside_certificate", "test_accuracy", "score"}
    return [step.model_dump(include=shown) for step in result.steps], result.model


def radii(client: Client) -> dict[str, Any]:
    """ResNet-20 with and without data, and how far thieves move the repaired copy."""
    ids = _cifar10(client)
    tested = {field: ids[field] for field in ("model", "test_dataset")}
    # The data only measures here: 0.05 is the strength that is used without any.
    found: dict[str, Any] = {
        "no data": [_made(client, **tested, strength=0.05)[0] for _ in range(6)]
    }
    found["repaired"], copy = _made(client, **ids, strength=0.3)
    found["auto"] = _made(client, **ids)[0]
    for name, fields in {
        "an epoch at 1e-3": {"epochs": 1, "learning_rate": 1e-3},
        "half pruned": {"attack": "prune", "sparsity": 0.5},
        "an epoch at 1e-2": {"epochs": 1, "learning_rate": 1e-2},
        "subtract": {"attack": "subtract"},
        "subtract, with the key": {"attack": "subtract", "with_key": True},
    }.items():
        found[name] = _steps(client, **ids | copy, **fields)[0]
    return found


def _state(client: Client, model: str, folder: Path) -> dict[str, torch.Tensor]:
    path = client.download(client.model(model), folder / model)
    return torch.load(path, "cpu", weights_only=True)["state_dict"]


def _exports(state: dict[str, torch.Tensor], folder: Path) -> Iterator[tuple[str, Path]]:
    """As a thief would convert a ResNet-20, with other people's tools."""
    from onnxruntime import quantization

    module = architecture_named("resnet20").build((3, 32, 32), 10).eval()
    nn.ModuleDict({"module": module}).load_state_dict(state)
    head = {
        "module.linear.weight": torch.randn(100, 64) / 8,
        "module.linear.bias": torch.zeros(100),
    }
    for name, tensors in (
        ("a new head", state | head),
        ("fp16", {n: t.half() for n, t in state.items()}),
    ):
        save_file(tensors, path := folder / f"{name}.safetensors")
        yield name, path

    graph = torch.onnx.export(module, (torch.zeros(1, 3, 32, 32),), verbose=False).model_proto
    assert "BatchNormalization" not in {node.op_type for node in graph.graph.node}
    names = {each.name: f"t{at}" for at, each in enumerate(reversed(graph.graph.initializer))}
    for tensor in graph.graph.initializer:
        tensor.name = names[tensor.name]
    for node in graph.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    del graph.graph.value_info[:]
    onnx.save(graph, exported := folder / "exported.onnx")
    yield "ONNX, folded and renamed", exported

    quantization.quantize_dynamic(exported, path := folder / "dynamic.onnx")
    yield "that, in int8 by quantize_dynamic", path

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([{graph.graph.input[0].name: torch.randn(1, 3, 32, 32).numpy()}] * 4)

        def get_next(self) -> Any:
            return next(self.batches, None)

    quantization.quantize_static(
        exported, path := folder / "qdq.onnx", Calibration(), per_channel=True
    )
    yield "that, in int8 by quantize_static", path


def _traced(client: Client, suspect: str, original: str) -> dict[str, Any]:
    start = time.perf_counter()
    matches = client.trace(model=suspect, original=original).result.matches
    named = [match for match in matches if match.decision == "detected"]
    return {
        "named": {match.recipient: match.scores for match in named},
        "best of the rest": max((match.score for match in matches[len(named) :]), default=None),
        "seconds": time.perf_counter() - start,
    }


def tracing(client: Client) -> dict[str, Any]:
    """One leak among many recipients of ResNet-20, and the mean of five copies."""
    ids, copies = _cifar10(client), {}
    for number in range(1, RECIPIENTS + 1):
        fields = ids if number == RECIPIENTS - 3 else {"model": ids["model"]}
        made = client.fingerprint(**fields, recipient=f"recipient {number}", strength=0.3).result
        copies[number] = {"model": made.model, "fingerprint": made.fingerprint}
    leaked = ids | copies[RECIPIENTS - 3]
    hidden = leaked | {"model": _steps(client, **leaked, attack="disguise")[1]}
    suspects = {
        "an epoch at 1e-2": _steps(client, **leaked, epochs=1, learning_rate=1e-2)[1],
        "disguised": hidden["model"],
        "disguised, then an epoch at 1e-3": _steps(client, **hidden, epochs=1, learning_rate=1e-3)[
            1
        ],
        "disguised, then an epoch at 1e-2": _steps(client, **hidden, epochs=1, learning_rate=1e-2)[
            1
        ],
        "the original": ids["model"],
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, path in _exports(_state(client, leaked["model"], folder), folder):
            suspects[name] = client.upload_tensors(path).id
        five = [_state(client, copies[number]["model"], folder) for number in (1, 25, 50, 75, 100)]
        mean = {name: torch.stack([each[name] for each in five]).mean(0) for name in five[0]}
        save_file(mean, folder / "mean.safetensors")
        suspects["the mean of five"] = client.upload_tensors(folder / "mean.safetensors").id
    return {name: _traced(client, suspect, ids["model"]) for name, suspect in suspects.items()}


def _probes(client: Client, name: str, count: int) -> str:
    with (
        np.load(SHARED / "data" / f"{name}-test.npz") as data,
        tempfile.TemporaryDirectory() as folder,
    ):
        np.savez(path := Path(folder, "probes.npz"), x=data["x"][:count], y=data["y"][:count])
        return client.upload_dataset(path).id


def answers(client: Client) -> dict[str, Any]:
    """The `answers` score of the right recipient, and the largest of five others'."""
    cnn = {"model": client.upload_model(WATERMARKED / "unmarked.safetensors", CNN).id}
    resnet, found = _cifar10(client), {}
    for name, ids, strength, probes in (
        ("cnn", cnn, 0.1, _probes(client, "mnist", 2000)),
        ("ResNet-20", resnet, 0.3, _probes(client, "cifar10", 1000)),
    ):
        alike = {"strength": strength, "probes": probes}
        copy = _made(client, **ids, **alike, recipient="the leak")[1]
        for _ in range(5):
            _made(client, model=ids["model"], **alike)
        suspects = {name: copy["model"]}
        if ids is resnet:
            tuned = _steps(client, **ids | copy, epochs=1, learning_rate=1e-3)[1]
            suspects[f"{name}, after an epoch at 1e-3"] = tuned
        for label, suspect in suspects.items():
            start = time.perf_counter()
            leak, *others = client.trace(model=suspect, original=ids["model"]).result.matches
            found[label] = {
                leak.recipient: leak.scores["answers"],
                "others": max(abs(match.scores["answers"]) for match in others),
                "seconds": time.perf_counter() - start,
            }
    return found


def _sst2_accuracy(folder: Path) -> float:
    from transformers import pipeline

    with (SHARED / "data" / "sst2-test.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    found = pipeline("text-classification", str(folder))([row["text"] for row in rows])
    is_right = (
        (f["label"] == "POSITIVE") == (r["label"] in ("1", "positive"))
        for f, r in zip(found, rows, strict=True)
    )
    return sum(is_right) / len(rows)


def hub(client: Client) -> dict[str, Any]:
    """Published Hugging Face folders, whose copies their own library must load."""
    import transformers

    found = {}
    for name, task in HUB_MODELS.items():
        published = Path(
            snapshot_download(
                name,
                allow_patterns=["*.json", "*.txt", "model.safetensors"],
                ignore_patterns=["*/*"],
            )
        )
        original = client.upload_tensors(published).id
        figures, ids = _made(client, model=original)
        figures["trace"] = _traced(client, ids["model"], original)
        with tempfile.TemporaryDirectory() as scratch:
            for file in (copy := client.model(ids["model"])).files:
                client.download(copy, Path(scratch, file.name), file=file.name)
            loader = getattr(transformers, f"AutoModelFor{task}")
            model, notes = loader.from_pretrained(scratch, output_loading_info=True)
            assert not notes["missing_keys"], notes
            if task == "SequenceClassification":
                figures["accuracy_before"] = _sst2_accuracy(published)
                figures["accuracy_after"] = _sst2_accuracy(Path(scratch))
            model.save_pretrained(again := Path(scratch, "again"), max_shard_size="100MB")
            resaved = client.upload_tensors(again).id
        figures["trace, saved again in shards"] = _traced(client, resaved, original)
        found[name] = figures
    return found
