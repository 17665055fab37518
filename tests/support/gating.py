"""Models whose verdicts are known without any training, and policies for them."""

import numpy as np
import onnx
from safetensors.numpy import load_file, save_file

FEATURES, CLASSES = 64, 10

WATERMARK_CHECK = """
[[check]]
name = "watermark"
kind = "certify_watermark"
triggers = "owner-triggers"
noise_std = 0.01
require = { ownership_radius = 0.005 }
"""


def recogniser(x, y):
    """An `mlp` that gives each row of zeros and ones in `x` its label in `y`.

    Unit i is 10 on row i, and falls by 1 for each feature that differs from it.
    """
    signs = 2 * x.reshape(len(x), -1).astype(np.float32) - 1
    return {
        "fc1.weight": signs,
        "fc1.bias": (10 - (signs > 0).sum(1)).astype(np.float32),
        "fc2.weight": np.ascontiguousarray(np.eye(CLASSES, dtype=np.float32)[y].T),
        "fc2.bias": np.zeros(CLASSES, np.float32),
    }


def onnx_model(weights):
    """The `mlp` in a safetensors file."""
    tensors = [onnx.numpy_helper.from_array(v, k) for k, v in load_file(weights).items()]
    nodes = [
        onnx.helper.make_node("Gemm", ["x", "fc1.weight", "fc1.bias"], ["h"], transB=1),
        onnx.helper.make_node("Relu", ["h"], ["a"]),
        onnx.helper.make_node("Gemm", ["a", "fc2.weight", "fc2.bias"], ["y"], transB=1),
    ]
    x, y = (
        onnx.helper.make_tensor_value_info(end, onnx.TensorProto.FLOAT, ["n", size])
        for end, size in (("x", FEATURES), ("y", CLASSES))
    )
    graph = onnx.helper.make_graph(nodes, "mlp", [x], [y], tensors)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 20)])


def save_untrained(path, hidden=128):
    """An ONNX `mlp` with random weights."""
    rng, weights = np.random.default_rng(0), path.with_suffix(".safetensors")
    shapes = {"fc1.weight": (hidden, FEATURES), "fc2.weight": (CLASSES, hidden)}
    shapes |= {"fc1.bias": (hidden,), "fc2.bias": (CLASSES,)}
    save_file({k: rng.normal(0, 0.05, size).astype("f") for k, size in shapes.items()}, weights)
    onnx.save(onnx_model(weights), path)


def write_ordinary_data(folder):
    x = np.random.default_rng(0).integers(0, 2, (60, FEATURES)).astype(np.float32)
    y = np.arange(60) % CLASSES
    np.savez(folder / "ordinary.npz", x=x, y=y)
    return folder / "ordinary.npz"


def write_models(folder, triggers):
    """`marked` knows ordinary.npz and the file `triggers`; `unmarked` only the first."""
    with np.load(folder / "ordinary.npz") as ordinary, np.load(triggers) as secret:
        x, y = ordinary["x"], ordinary["y"]
        both = np.concatenate([x, secret["x"]]), np.concatenate([y, secret["y"]])
    save_file(recogniser(*both), folder / "marked.safetensors")
    save_file(recogniser(x, y), folder / "unmarked.safetensors")


def write_owners_files(client, folder):
    """The data and the two models, for triggers that the service keeps as `owner-triggers`."""
    source = client.upload_dataset(write_ordinary_data(folder)).id
    made = client.make_triggers(source=source, name="owner-triggers").result.dataset
    write_models(folder, client.download(client.dataset(made), folder / "secret.npz"))
    return folder
