"""A `.pt2` is read at exactly the shapes at which PyTorch runs it."""

import math

import pytest
import torch
from torch import nn

from certmark_core.models.pt2.guards import require_guards_hold
from certmark_core.schemas.errors import InputError
from support.model_files import Files, assert_computes, read, refusal

AUTO = torch.export.Dim.AUTO


class Branching(nn.Module):
    def __init__(self, test):
        super().__init__()
        self.test, self.scale = test, nn.Parameter(torch.tensor([1.0, -2.0]))

    def forward(self, x):
        return (x.tanh() if self.test(x.shape[-1]) else x).mean(-1, keepdim=True) * self.scale


@pytest.mark.parametrize(
    "test",
    [lambda n: n % 2, lambda n: n // 3 == 5, lambda n: n * n > 200, lambda n: n / 4 < 4.5],
)
@pytest.mark.parametrize("batch", [(3,), ()])
def test_a_shape_is_refused_where_pytorch_refuses_it(tmp_path, test, batch):
    shapes = (dict.fromkeys(range(len(batch) + 1), AUTO),)
    program = torch.export.export(Branching(test), (torch.rand(*batch, 16),), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "m.pt2")
    file = Files(tmp_path).raw((tmp_path / "m.pt2").read_bytes(), "m.pt2")
    module, refused = torch.export.load(tmp_path / "m.pt2").module(), 0
    for length in range(12, 21):
        try:
            module(torch.rand(*batch, length))
        except (AssertionError, RuntimeError):
            refusal(file, "wrong_input_shape", input_shape=(length,))
            refused += 1
        else:
            graph = read(file, input_shape=(length,)).graph
            assert_computes(graph, module if batch else lambda x: torch.stack([*map(module, x)]))
    assert 0 < refused < 9


@pytest.mark.parametrize(
    "text",
    [
        "2 <= N < 7",
        "not N % 3 and N != 6 or N == -(-8)",
        "max(1, (N - 1) // 2) ** 2 >= math.floor(N * 1.5)",
        "(1 if N / 2 > 3 else 0) + torch.sym_max(N, 5) == 5",
    ],
)
def test_a_guard_has_the_value_that_python_gives_it(text):
    def holds(n):
        try:
            require_guards_hold([text.replace("N", "L['x'].size()[1]")], (2, n))
        except InputError:
            return False
        return True

    names = {"math": math, "torch": torch}
    wanted = [bool(eval(text, names | {"N": n})) for n in range(1, 12)]
    assert [holds(n) for n in range(1, 12)] == wanted
