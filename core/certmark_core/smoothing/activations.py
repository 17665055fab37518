"""Noise on a wide linear layer's outputs, with the joint law that noise on its weights gives.

Let X hold every row that the layer sees in one draw, and let Xᵀ = QR. Weight noise c·E, with E
standard normal, adds c·XEᵀ = c·Rᵀ(QᵀEᵀ) to the outputs. Q has orthonormal columns, so Z = QᵀEᵀ is
standard normal too, and has a row for each row of X in place of one for each input feature.

That needs E independent of X, so the weight must be used once, and every trigger in one batch.
The layer runs in float64 and is rounded once. Its output is then a function of the noisy weights
alone, as the radius assumes, which float32 rounding of the clean part would spoil.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from certmark_core.graph.graph import Graph, Node
from certmark_core.graph.survey import Survey, downstream, sole_weights
from certmark_core.noise.law import Noise
from certmark_core.smoothing.selection import Selection

# Noisy weights are rounded to float32, which this path skips. So it is taken only where that
# rounding is under 2⁻¹² of the noise.
_LARGEST_WEIGHT_OVER_NOISE = 2.0**12
_LEAST_SAVING_NANOSECONDS = 50_000


@dataclass(frozen=True)
class MovedNoise:
    """A graph that reads noise c·Z of the shapes `normals`, and the weights left to perturb."""

    graph: Graph
    selection: Selection
    normals: dict[str, tuple[int, int]]


def _root(x: Tensor) -> Tensor:
    """Rᵀ, whose product with its own transpose is XXᵀ.

    Its row i depends on rows 0 to i of X, so a row that is not finite can only add misses.
    """
    root: Tensor = torch.linalg.qr(x.reshape(-1, x.shape[-1]).double().T, mode="r").R.T
    return root


def _with_noise(clean: Tensor, root: Tensor, normals: Tensor, bias: Tensor | None) -> Tensor:
    total = torch.addmm(clean.reshape(normals.shape), root, normals).view(clean.shape)
    return (total if bias is None else total.add_(bias.double())).float()


RULES: dict[str, Callable[..., Tensor]] = {
    "double": Tensor.double,
    "double_linear": lambda x, weight: F.linear(x.double(), weight),
    "root": _root,
    "with_noise": _with_noise,
}


def noting(roots: dict[int, Tensor]) -> dict[str, Callable[..., Tensor]]:
    """RULES, which note in `roots` the latest root that each tensor of normals met, by its id."""

    def with_noise(clean: Tensor, root: Tensor, normals: Tensor, bias: Tensor | None) -> Tensor:
        roots[id(normals)] = root
        return RULES["with_noise"](clean, root, normals, bias)

    return RULES | {"with_noise": with_noise}


def _saving(rows: int, features: int, outputs: int, *, fixed_input: bool) -> float:
    """Nanoseconds saved per draw. The costs are fixed, so the choice never depends on a timing."""
    saved = 2 * (features - rows) * outputs - rows * rows * outputs / 25
    product = rows * features * outputs / 50
    # A fixed input is multiplied and factored once. Any other pays for float64 and for its QR.
    return saved + product if fixed_input else saved - product - rows * features * (2 + rows / 10)


def move_noise(
    graph: Graph, survey: Survey, selection: Selection, inputs: int, noise: Noise
) -> MovedNoise:
    """Move the noise of every layer for which that is exact and quicker, and extend `survey`."""
    if noise.power != 2 or noise.is_normalised:
        return MovedNoise(graph, selection, {})
    sole, changing = sole_weights(graph), downstream(graph.nodes, selection.tensors)
    left, normals, nodes = dict(selection.tensors), {}, []
    for node in graph.nodes:
        nodes.append(node)
        if node.name not in survey.varying or (stored := sole.get(node.name, "")) not in left:
            continue
        x, weight, bias = node.inputs
        outputs, features = survey.shapes[weight]
        rows = inputs * math.prod(survey.shapes[x][:-1])
        saving = _saving(rows, features, outputs, fixed_input=x not in changing)
        if rows >= features or saving < _LEAST_SAVING_NANOSECONDS:
            continue
        least, most = map(float, left[stored].aminmax())
        if max(-least, most) > _LARGEST_WEIGHT_OVER_NOISE * noise.std:
            continue
        wide, clean, root, z = (f"{node.name}.{part}" for part in ("wide", "clean", "root", "z"))
        nodes[-1:] = [
            Node(wide, "double", (weight,)),
            Node(clean, "double_linear", (x, wide)),
            Node(root, "root", (x,)),
            Node(node.name, "with_noise", (clean, root, z, bias)),
        ]
        survey.shapes.update({clean: survey.shapes[node.name], root: (rows * rows // inputs,)})
        normals[z] = rows, outputs
        del left[stored]
    return MovedNoise(replace(graph, nodes=tuple(nodes)), Selection(left), normals)
