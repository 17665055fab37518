"""Small ONNX files, from ONNX's own text form."""

import numpy as np
import onnx
from onnx import numpy_helper


def save_onnx(path, body, features, classes=10, **tensors):
    """`body` takes the rows x to the logits y."""
    signature = f"g (float[N,{features}] x) => (float[N,{classes}] y)"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 18]> {signature} {{ {body} }}'
    )
    for name, array in tensors.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array, "f"), name))
    onnx.save(model, path)
    return path
