"""scikit-learn's digits and a trained network, as an owner's uploads."""

from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import save_file
from sklearn.datasets import load_digits

from certmark import ModelOptions
from certmark_core.graph.graph import Graph
from certmark_core.models.model import without_normalisation
from certmark_core.models.onnx.exporting import export_onnx
from certmark_core.models.read_model import read_model
from certmark_core.schemas.files import NamedFile

SCALING = {"mean": (0.3,), "std": (0.2,)}


def owner_of_digits(client, folder):
    """`model` and `innocent` are trained apart, and both take inputs normalised by SCALING."""
    digits = load_digits()
    x, y = (digits.images * 15).astype(np.uint8), digits.target
    np.savez(folder / "train.npz", x=x[:1400], y=y[:1400])
    np.savez(folder / "test.npz", x=x[1400:], y=y[1400:])
    data = {
        field: client.upload_dataset(folder / f"{part}.npz").id
        for field, part in (("dataset", "train"), ("test_dataset", "test"))
    }
    model, innocent = (
        client.train_robust(
            architecture="mlp",
            input_shape=(1, 8, 8),
            recipe="plain",
            epochs=10,
            seed=seed,
            **SCALING,
            **data,
        ).result.model
        for seed in (1, 2)
    )
    return SimpleNamespace(client=client, folder=folder, data=data, model=model, innocent=innocent)


def graph_of(owner, model) -> Graph:
    view = owner.client.model(model)
    path = owner.client.download(view, owner.folder / view.id)
    return read_model([NamedFile(view.files[0].name, path)], view.options).graph


def as_onnx(owner, model, *, normalises_itself=False):
    graph, path = graph_of(owner, model), owner.folder / f"{model}-{normalises_itself}.onnx"
    export_onnx(graph if normalises_itself else without_normalisation(graph), path)
    return path


def with_classes_shuffled(owner, model, order):
    """Our class k is its class order[k]."""
    weights, path = dict(graph_of(owner, model).weights), owner.folder / "shuffled.safetensors"
    for name in ("fc2.weight", "fc2.bias"):
        weights[name] = weights[name][torch.tensor(order).argsort()]
    save_file(weights, path)
    return owner.client.upload_model(
        path, ModelOptions(architecture="mlp", input_shape=(1, 8, 8), **SCALING)
    ).id
