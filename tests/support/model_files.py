"""Model files as people save them, for the tests of the readers."""

from itertools import count

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from certmark_core.graph.interpreter import logits
from certmark_core.models.aten.capture import capture_with_notices
from certmark_core.models.read_model import read_model
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions

either_format = pytest.mark.parametrize("old", [False, True], ids=["zip", "pre-1.6"])


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


class Files:
    """Saves under paths that say nothing of the format, as the service does."""

    def __init__(self, folder):
        self._paths = (folder / str(number) for number in count())

    def new(self, name):
        return NamedFile(name, next(self._paths))

    def folder(self):
        path = next(self._paths)
        path.mkdir()
        return path

    def raw(self, content, name="model.bin"):
        file = self.new(name)
        file.path.write_bytes(content)
        return file

    def checkpoint(self, content, *, old=False, **settings):
        file = self.new("model.pt")
        with file.path.open("wb") as stream:
            torch.save(content, stream, _use_new_zipfile_serialization=not old, **settings)
        return file

    def safetensors(self, tensors):
        file = self.new("model.safetensors")
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, file.path)
        return file

    def pt2(self, module, shape):
        file = self.new("model.pt2")
        with file.path.open("wb") as stream:
            torch.export.save(torch.export.export(module.eval(), (inputs(shape),)), stream)
        return file


def capture(module, shape):
    return capture_with_notices(module, shape)[0]


def read(files, **options):
    return read_model(files if isinstance(files, list) else [files], ModelOptions(**options))


def refusal(files, code, **options):
    """The text of the refusal, which must have this code."""
    with pytest.raises(InputError) as caught:
        read(files, **options)
    assert caught.value.code == code, str(caught.value)
    return str(caught.value)


def codes(notices):
    return {notice.code for notice in notices}


def inputs(shape):
    return torch.rand(3, *shape, generator=torch.Generator().manual_seed(1))


def assert_computes(graph, function):
    """To PyTorch's default float32 tolerance, but relative to the largest logit."""
    x = inputs(graph.input_shape)
    with torch.no_grad():
        wanted = function(x)
        scale = wanted.abs().max().item()
        assert scale > 0
        torch.testing.assert_close(logits(graph, x), wanted, rtol=0, atol=1e-5 * scale)


def mlp(*widths, activation=nn.ReLU, seed=0):
    torch.manual_seed(seed)
    layers = []
    for at in range(1, len(widths)):
        layers += [nn.Linear(widths[at - 1], widths[at]), activation()]
    return nn.Sequential(*layers[:-1])


def unsettled(module):
    """Every BatchNorm made different, so that confusing two of them changes the logits."""
    torch.manual_seed(2)
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight, layer.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
            for tensor in (layer.bias, layer.running_mean):
                nn.init.normal_(tensor, std=0.1)
    return module.eval()


def correct(graph, path, limit=None):
    """How many images of an .npz the graph gets right."""
    with np.load(path) as data:
        x, y = torch.from_numpy(data["x"][:limit]) / 255, torch.from_numpy(data["y"][:limit])
    if x.dim() == 4 and graph.input_shape[0] == 3:
        x = x.permute(0, 3, 1, 2)
    x = x.reshape(-1, *graph.input_shape)
    with torch.no_grad():
        answers = torch.cat([logits(graph, part).argmax(1) for part in x.split(100)])
    return int((answers == y).sum())
