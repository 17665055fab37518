"""Small `.pt2` archives, ways to doctor them, and what PyTorch's own loader makes of them."""

import io
import json
import zipfile

import torch
from torch import nn

PROGRAM, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"
CONSTANTS, SAMPLES = "data/constants/model_constants_config.json", "data/sample_inputs/model.pt"
X = torch.rand(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self, end=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm, self.drop = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout()
        self.first, self.second, self.end = nn.Linear(4, 4), nn.Linear(4, 4), end
        self.second.weight = self.first.weight
        self.norm.running_var += torch.rand(4)
        self.scale = torch.rand(4)

    def forward(self, x):
        x = self.drop(self.norm(self.conv(x)).relu().mean((2, 3)))
        return self.end(self.second(self.first(x.view(x.shape[0], -1))) * self.scale)


def exported(module, example=X[:2], decompose=False, **options):
    program = torch.export.export(module, (example.clone(),), **options)
    content = io.BytesIO()
    torch.export.save(program.run_decompositions() if decompose else program, content)
    return content.getvalue()


def edited(content, member, edit):
    """The archive with one member changed: a JSON one in place, any other by its bytes."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(result, "w", 8) as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith(member) and isinstance(edit, bytes):
                data = edit
            elif name.endswith(member):
                edit(document := json.loads(data))
                data = json.dumps(document)
            new.writestr(name, data)
    return result.getvalue()


def added(content, members, root="archive/"):
    """The archive with further members at its end."""
    result = io.BytesIO(edited(content, "no member", b""))
    with zipfile.ZipFile(result, "a") as archive:
        for name, data in members.items():
            archive.writestr(root + name, data)
    return result.getvalue()


def member(content, name):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return archive.read(f"archive/{name}")


def saved(value, **options):
    content = io.BytesIO()
    torch.save(value, content, **options)
    return content.getvalue()


@torch.no_grad()
def in_pytorch(content, x=X[:2], *others):
    return torch.export.load(io.BytesIO(content)).module()(x.clone(), *others)


def differs_in_pytorch(content, original):
    """Whether PyTorch runs both archives, and gets other outputs from them."""
    one, other = in_pytorch(content), in_pytorch(original)
    return one.shape != other.shape or not torch.allclose(one, other)
