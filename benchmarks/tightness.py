"""How tight `crown` is for each curved operator, beside auto_LiRPA's CROWN if that is importable.

Both bound the margins of the same small random networks, in l∞. A bound's *gap* is how far it lies
under the least margin that an attack finds, so a smaller gap is tighter. Ours are the signed ones,
with the allowance for rounding. Where auto_LiRPA lacks an operator, it gets the same function spelt
in operators that it has.
"""

import importlib
import importlib.util
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from certmark_core.bounds.linear.forward import ROUNDING
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.linear.planes import bound, margin_columns
from certmark_core.bounds.regions import Region
from certmark_core.models.read_model import read_model
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions

FEATURES, WIDTH, CLASSES, TOKENS = 8, 24, 4, 3
NETWORKS, INPUTS = 3, 20
EPSILONS = (0.01, 0.03, 0.1)
_ATTACK_STEPS = 30
# Less than this apart, two bounds count as equal. auto_LiRPA's are in float32.
_EQUAL = 1e-4

Function = Callable[[Tensor], Tensor]


def _tokens(x: Tensor) -> Tensor:
    return x.reshape(-1, TOKENS, WIDTH // TOKENS)


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = _tokens(q) @ _tokens(k).transpose(1, 2) / math.sqrt(WIDTH // TOKENS)
    return (scores.softmax(-1) @ _tokens(v)).reshape(-1, WIDTH)


def _their_gelu(x: Tensor) -> Any:
    return importlib.import_module("auto_LiRPA.operators.gelu").GELU()(x)


# Each takes this many linear maps of the layer before, and then has auto_LiRPA's spelling if any.
OPERATORS: dict[str, tuple[int, Callable[..., Tensor], Function | None]] = {
    "gelu": (1, F.gelu, _their_gelu),
    "gelu by erf": (1, lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), _their_gelu),
    "gelu by tanh": (1, lambda x: F.gelu(x, approximate="tanh"), None),
    "silu": (1, F.silu, None),
    "hard swish": (1, F.hardswish, lambda x: x * ((x + 3).relu() - (x - 3).relu()) / 6),
    "elu": (1, F.elu, lambda x: x.relu() + (x - x.relu()).exp() - 1),
    "softplus": (1, F.softplus, lambda x: (1 + x.exp()).log()),
    "product": (2, torch.mul, None),
    "gate": (2, lambda a, b: a * b.sigmoid(), None),
    "quotient": (2, lambda a, b: a / (0.5 + b.sigmoid()), None),
    "layer norm": (1, lambda x: F.layer_norm(x, [WIDTH]), None),
    "softmax": (1, lambda x: _tokens(x).softmax(-1).reshape(-1, WIDTH), None),
    "attention": (3, _attention, None),
}


class _Layer(nn.Module):
    def __init__(self, features: int, operands: int, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.maps = nn.ModuleList(nn.Linear(features, WIDTH) for _ in range(operands))
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(*(each(x) for each in self.maps))


def _model(seed: int, operands: int, function: Callable[..., Tensor]) -> nn.Module:
    """Two layers of the operator, with weights that keep the values near 1."""
    torch.manual_seed(seed)
    layers = [_Layer(size, operands, function) for size in (FEATURES, WIDTH)]
    model = nn.Sequential(*layers, nn.Linear(WIDTH, CLASSES)).eval()
    for weight in model.parameters():
        if weight.ndim == 2:
            nn.init.kaiming_normal_(weight)
    return model


def _network(model: nn.Module) -> Network:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pt2")
        torch.export.save(torch.export.export(model, (torch.zeros(1, FEATURES),)), path)
        graph = read_model([NamedFile(path.name, path)], ModelOptions()).graph
    return Network(graph.to("cpu", torch.float64))


def _attacked(model: nn.Module, x: Tensor, C: Tensor, epsilon: float) -> Tensor:
    """The least of each margin that sign steps reach, as (inputs, margins)."""
    move = torch.zeros(*C.shape[:2], FEATURES, requires_grad=True)
    least = torch.full(C.shape[:2], math.inf)
    for step in range(_ATTACK_STEPS):
        margins = (model((x[:, None] + move).flatten(0, 1)).view_as(C) * C).sum(2)
        least = least.minimum(margins.detach())
        (gradient,) = torch.autograd.grad(margins.sum(), move)
        with torch.no_grad():
            move.sub_(gradient.sign() * epsilon * 0.85**step).clamp_(-epsilon, epsilon)
    return least


@torch.no_grad()
def _theirs(model: nn.Module, x: Tensor, C: Tensor) -> list[Tensor]:
    lirpa = importlib.import_module("auto_LiRPA")
    bounded, found = lirpa.BoundedModule(model, x), []
    for epsilon in EPSILONS:
        box = lirpa.BoundedTensor(x, lirpa.PerturbationLpNorm(norm=math.inf, eps=epsilon))
        try:
            found.append(bounded.compute_bounds((box,), C=C, method="CROWN", bound_upper=False)[0])
        except AssertionError:  # It gives up on the whole batch if one divisor may be 0.
            found.append(torch.full(C.shape[:2], math.nan))
    return found


def _figures(attacked: Tensor, ours: Tensor, theirs: Tensor | None = None) -> dict[str, float]:
    """A margin with no bound has an infinite gap."""
    gap = (attacked - ours).nan_to_num(math.inf)
    figures = {"median gap": float(gap.median()), "least gap": float(gap.min())}
    if theirs is not None:
        other = (attacked - theirs).nan_to_num(math.inf)
        figures["auto_LiRPA's median gap"] = float(other.median())
        figures["auto_LiRPA's least gap"] = float(other.min())
        figures["share looser"] = float((gap > other + _EQUAL).double().mean())
        figures["share tighter"] = float((gap < other - _EQUAL).double().mean())
    return figures


def compare(operator: str) -> dict[float, dict[str, float]]:
    operands, function, spelling = OPERATORS[operator]
    runs = []
    for seed in range(NETWORKS):
        model = _model(seed, operands, function)
        x, units, network = torch.rand(INPUTS, FEATURES), torch.eye(CLASSES), _network(model)
        label, rival = margin_columns(model(x).argmax(1), CLASSES).unbind(2)
        C = units[label] - units[rival]
        regions = [Region.box(x.double() - each, x.double() + each) for each in EPSILONS]
        found = [
            [_attacked(model, x, C, epsilon) for epsilon in EPSILONS],
            [bound(network, each, C, 0.0, "crown", ROUNDING["real"]).lowest() for each in regions],
        ]
        if importlib.util.find_spec("auto_LiRPA"):
            found.append(_theirs(_model(seed, operands, spelling or function), x, C))
        runs.append(torch.stack([torch.stack(each).double() for each in found], 1))
    return {eps: _figures(*each) for eps, each in zip(EPSILONS, torch.cat(runs, 2), strict=True)}


def measure() -> dict[str, Any]:
    return {operator: compare(operator) for operator in OPERATORS}
