"""One translation for each ONNX operator."""
