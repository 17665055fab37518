"""Translate ONNX files into our graph, and write trained weights back into them."""
