"""Registering the models of `support.gating` with MLflow, as a user would."""

from collections import OrderedDict

import mlflow
import numpy as np
import torch
from safetensors.numpy import load_file

from support import gating


def write_policy(folder, *names):
    section = f'[mlflow]\nalias = "certified"\nmodels = {list(names)}\n'
    (folder / "policy.toml").write_text(section + gating.WATERMARK_CHECK)
    return folder / "policy.toml"


def register_onnx(weights, name):
    """Each call makes a file of its own, with its weights in a second one."""
    model = gating.onnx_model(weights)
    logged = mlflow.onnx.log_model(model, registered_model_name=name, pip_requirements=[])
    return str(logged.registered_model_version)


def register_pytorch(weights, name, **options):
    state = {key: torch.from_numpy(value) for key, value in load_file(weights).items()}
    fc1, fc2 = (torch.nn.Linear(*state[f"fc{n}.weight"].shape[::-1]) for n in "12")
    network = torch.nn.Sequential(OrderedDict(fc1=fc1, relu=torch.nn.ReLU(), fc2=fc2))
    network.load_state_dict(state)
    logged = mlflow.pytorch.log_model(
        network.eval(),
        registered_model_name=name,
        input_example=np.zeros((2, gating.FEATURES), np.float32),
        pip_requirements=[],
        **options,
    )
    return str(logged.registered_model_version)


def holder(registry, name):
    return registry.get_registered_model(name).aliases.get("certified")
