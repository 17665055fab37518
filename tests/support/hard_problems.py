"""A claim that no bound, attack or solver settles."""

import numpy as np
from safetensors.numpy import save_file

from certmark import ModelOptions


def write_endless_proof(folder):
    """Class 0 leads by more than attacks take away, and by less than 300 relaxed neurons do."""
    first = np.random.default_rng(0).normal(size=(300, 40)).astype(np.float32)
    last = np.float32([np.repeat([1, -1], 150), np.zeros(300)])
    tensors = {"fc1.weight": first, "fc1.bias": -first.sum(1) / 2}
    tensors |= {"fc2.weight": last, "fc2.bias": np.float32([350, 0])}
    save_file(tensors, folder / "wide.safetensors")
    np.savez(folder / "centre.npz", x=np.full((1, 40), 0.5, np.float32), y=[0])
    return folder / "wide.safetensors", folder / "centre.npz"


def endless_proof(client, folder):
    """The fields of a `certify_inputs` job that asks for it."""
    model, data = write_endless_proof(folder)
    return {
        "model": client.upload_model(model, ModelOptions(architecture="mlp")).id,
        "dataset": client.upload_dataset(data).id,
        "epsilon": 0.4,
    }
