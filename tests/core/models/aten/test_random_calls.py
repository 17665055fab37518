"""Each lowering against PyTorch, on random arguments of the types that its schema names.

A file can hide a misread call from the reader's own trial, so none may be known to need it.
"""

import random

import pytest
import torch

from certmark_core.graph.trace import Trace
from certmark_core.models.aten.lowering import LOWERINGS, Call, Lowered, in_training_mode
from certmark_core.models.aten.trial_calls import require_same_calls
from certmark_core.schemas.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PLAIN = {
    "int": range(-3, 4),
    "bool": (False, True),
    "float": (0.0, 1e-5, 0.5, 1.0, 1.5, 2.0, -1.0),
    "number": (0, 1, 2, 3, -1, 0.5, -0.5, True),
    "str": ("same", "valid", "constant", "reflect", "replicate", "circular", "tanh", "none"),
}
PLACEMENT = ("dtype", "layout", "device", "memory_format", "pin_memory")


def schema_of(target):
    name, overload = target.split(".")
    return getattr(getattr(torch.ops.aten, name), overload)._schema


class Arguments:
    """The first tensor depends on the input, and the shapes of the others are related to its."""

    def __init__(self, rng):
        self.rng, self.trace, self.count = rng, Trace((1,), 1), 0
        self.shape = rng.choices((1, 2, 2, 3, 4), k=rng.choice((0, 1, 2, 2, 3, 3, 4, 4, 5)))

    def tensor(self, name):
        rng, first = self.rng, self.shape
        ones = [rng.choice((1, size)) for size in first]
        related = first, first[::-1], first[1:], first[:1], first[1:2], first[-1:], [], ones
        shape, self.count = rng.choice(related) if self.count else first, self.count + 1
        if name in ("index", "indices"):
            return torch.randint(-1, 2, rng.choice(([], [1], [2], [2, 2], first)))
        if name in ("mask", "condition"):
            return torch.rand(shape) < 0.5
        if self.count > 1 and rng.random() < 0.15:
            return torch.randint(3, shape).to(rng.choice((torch.bool, torch.int64, torch.float32)))
        return self.trace.declare(f"value {self.count}", shape, varies=self.count == 1)

    def draw(self, kind, name):
        rng, (outer, _, inner) = self.rng, kind.removesuffix("]").partition("[")
        if outer == "Optional":
            return self.draw(inner, name) if rng.random() < 0.7 else None
        if name in ("train", "training"):
            return False
        if name == "normalized_shape":
            return self.shape[-rng.randint(1, 2) :]
        if kind == "List[int]":
            return rng.choices((-2, -1, 0, 1, 1, 1, 2, 2, 3), k=rng.choice((0, 1, 1, 2, 2, 3, 4)))
        if outer == "List":
            return [self.draw(inner, name) for _ in range(rng.randint(1, 3))]
        return self.tensor(name) if kind == "Tensor" else rng.choice(PLAIN[kind])


def outcome(target, rng):
    drawn = Arguments(rng)
    arguments = {
        each.name: drawn.draw(str(each.type), each.name)
        for each in schema_of(target).arguments
        if each.name not in PLACEMENT and (not each.has_default_value() or rng.random() < 0.6)
    }
    call = Call(target, arguments, ("result",))
    given = {"x" if name in ("self", "input") else name: each for name, each in arguments.items()}
    try:
        require_same_calls(drawn.trace, [Lowered(call, given)])
    except InputError as error:
        if "PyTorch and certmark differ" in str(error):
            pytest.fail(f"Only the trial refuses {call}")
        return False
    return not in_training_mode(call)


@pytest.mark.slow
def test_a_call_is_refused_by_rule_or_is_read_as_pytorch_runs_it():
    rng, _ = random.Random(0), torch.manual_seed(0)
    targets = [each for each in LOWERINGS if not each.startswith("operator.")]

    agreed = [outcome(each, rng) for each in targets for _ in range(300)]

    assert sum(agreed) > len(agreed) / 4
