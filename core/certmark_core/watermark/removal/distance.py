"""How far an attack moved a model, and whether a certificate covers that move."""

import math
from typing import Any

import torch
from torch import Tensor

from certmark_core.graph.graph import Graph
from certmark_core.schemas.attack import CertifiedBall, is_within


def length(vector: Tensor, norm: float) -> float:
    """The norm of a float64 vector. Dividing by the largest element keeps high powers in range."""
    largest = float(vector.abs().max())
    if norm == math.inf or largest == 0:
        return largest
    return largest * float(torch.linalg.vector_norm(vector / largest, norm))


def movement(
    original: Graph, attacked: Graph, norm: float, ball: CertifiedBall | None
) -> dict[str, Any]:
    """The fields of an `AttackStep` that compare the two models."""
    change = torch.cat(
        [
            (attacked.weights[name].double() - weight.double()).reshape(-1)
            for name, weight in original.weights.items()
        ]
    )
    before, after = original.tensors, attacked.tensors
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    figures = {
        "distance": length(change, norm),
        "distance_l2": length(change, 2),
        "distance_linf": length(change, math.inf),
        "buffers_changed": not changed.isdisjoint(original.buffers),
    }
    if ball is None:
        return figures | dict.fromkeys(("fixed_changed", "certified_radius", "inside_certificate"))
    fixed_changed = not changed.issubset(ball.perturbed)
    near = is_within(length(change, ball.norm), ball.radius)
    return figures | {
        "fixed_changed": fixed_changed,
        "certified_radius": ball.radius,
        "inside_certificate": near and not fixed_changed,
    }
