"""Write any graph as ONNX, for a model that has no file of its own."""

import io
import warnings
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from certmark_core.graph.graph import Graph
from certmark_core.graph.hits import with_head
from certmark_core.graph.interpreter import logits

_OPSET = 20


class _AsModule(nn.Module):
    """PyTorch takes only some names, so each tensor has a number until it is in the file."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph, self.names = graph, {f"t{at}": name for at, name in enumerate(graph.tensors)}
        for ours, name in self.names.items():
            self.register_buffer(ours, graph.tensors[name].detach().clone())

    def forward(self, x: Tensor) -> Tensor:
        tensors = {name: getattr(self, ours) for ours, name in self.names.items()}
        return with_head(self.graph.head, logits(self.graph, x, tensors))


def export_onnx(graph: Graph, path: Path) -> None:
    """With its `head`, for a batch of any size. The graph's operators are traced as they run."""
    module, held = _AsModule(graph.to("cpu")), io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            module,
            (torch.zeros(2, *graph.input_shape),),
            held,  # type: ignore[arg-type]
            input_names=["%inputs"],
            output_names=["%scores"],
            dynamic_axes={"%inputs": {0: "batch"}, "%scores": {0: "batch"}},
            opset_version=_OPSET,
            do_constant_folding=False,
            dynamo=False,
        )
    model = onnx.load_from_string(held.getvalue())
    names = {ours: name.lstrip("%") for ours, name in module.names.items()}
    names |= {"%inputs": "input", "%scores": "scores"}
    for each in (*model.graph.initializer, *model.graph.input, *model.graph.output):
        each.name = names.get(each.name, each.name)
    for node in model.graph.node:
        for listed in (node.input, node.output):
            listed[:] = [names.get(name, name) for name in listed]
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = graph.classes
    path.write_bytes(model.SerializeToString())
