import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from certmark_core.schemas.files import NamedFile


@pytest.fixture
def upload(tmp_path):
    """A model's files, from ONNX text. A tensor is an array, or a shape to fill at random."""

    def files(body, x="float[N,4]", *, opset=18, external=None, edit=None, **tensors):
        header = f'<ir_version: 10, opset_import: ["": {opset}]>'
        model = onnx.parser.parse_model(f"{header} g ({x} x) => (y) {{ {body} }}")
        rng = np.random.default_rng(0)
        for name, given in tensors.items():
            array = rng.uniform(0.1, 1, given).astype("f") if isinstance(given, tuple) else given
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        path = folder / "model.onnx"
        onnx.save(
            model, path, save_as_external_data=bool(external), location=external, size_threshold=0
        )
        if edit:
            edit(model)
            path.write_bytes(model.SerializeToString())
        others = [NamedFile(external, folder / external)] if external else []
        return NamedFile("model.onnx", path), others

    return files


@pytest.fixture
def runtime():
    """ONNX Runtime's output for a file."""

    def run(path, x):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]

    return run
