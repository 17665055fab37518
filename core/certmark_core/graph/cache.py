"""Keep a graph on disk, as JSON and safetensors."""

import json
from dataclasses import asdict
from pathlib import Path

from safetensors.torch import load_file, save_file

from certmark_core.graph.graph import Graph, Node

_GROUPS = ("weights", "buffers", "constants")


def save_graph(graph: Graph, folder: Path) -> None:
    layout = {
        "nodes": [asdict(node) for node in graph.nodes],
        "input_shape": graph.input_shape,
        "classes": graph.classes,
        "head": graph.head,
        **{group: list(getattr(graph, group)) for group in _GROUPS},
    }
    (folder / "graph.json").write_text(json.dumps(layout), encoding="utf-8")
    tensors = {name: tensor.contiguous() for name, tensor in graph.tensors.items()}
    save_file(tensors, folder / "tensors.safetensors")


def load_graph(folder: Path) -> Graph:
    layout = json.loads((folder / "graph.json").read_bytes())
    tensors = load_file(folder / "tensors.safetensors")
    return Graph(
        nodes=tuple(Node(**node | {"inputs": tuple(node["inputs"])}) for node in layout["nodes"]),
        input_shape=tuple(layout["input_shape"]),
        classes=layout["classes"],
        head=layout.get("head", "none"),
        **{group: {name: tensors[name] for name in layout[group]} for group in _GROUPS},
    )
