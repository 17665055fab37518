"""A subproblem with no neuron left to split is a linear program, which tuning may fail to solve.

A solver only suggests multipliers and a point here. `Reduced.proved` and a replay decide.
"""

import torch
from torch import Tensor

from certmark_core.search.reduced import Reduced

_MAX_ELEMENTS, _SECONDS = 2**21, 2.0


def solved(
    net: Reduced, lower: Tensor, upper: Tensor, rows: Tensor
) -> tuple[Tensor, Tensor] | None:
    """Multipliers for `proved`, and the ξ that comes nearest to meeting the case and the splits.

    `rows` marks the case's rows among the last ones. None if the program is too large or fails.
    """
    from scipy.optimize import linprog  # It is slow to import, and few searches get here.

    size, features = net.inputs.shape
    if size * (size + features) > _MAX_ELEMENTS:
        return None
    slopes, offsets = torch.zeros_like(lower), torch.zeros_like(lower)
    for layer in net.layers:
        at = layer.span
        slopes[at] = layer.bend.usual_slopes(lower[at], upper[at])[0]
        offsets[at] = layer.bend.function(lower[at]) - slopes[at] * lower[at]
    # With straight neurons, system·z = inputs·ξ + shift.
    system, shift = torch.eye(size).to(lower), net.bias + net.weights @ offsets
    system[:, : net.neurons] -= net.weights * slopes
    z = torch.linalg.solve(system, torch.cat([net.inputs, shift[:, None]], 1))
    own = torch.eye(size).to(lower)
    picked = torch.cat([own[: net.neurons], -own[: net.neurons], own[net.neurons :][rows]])
    limits = torch.cat([upper, -lower, lower.new_zeros(int(rows.sum()))]) - picked @ z[:, -1]
    # The last variable is by how much the worst constraint is missed.
    matrix = torch.cat([picked @ z[:, :-1], -torch.ones_like(limits[:, None])], 1)
    if not (matrix.isfinite().all() and limits.isfinite().all()):
        return None
    found = linprog(
        [0] * features + [1],
        matrix.cpu().numpy(),
        limits.cpu().numpy(),
        bounds=[(-1, 1)] * features + [(None, None)],
        options={"time_limit": _SECONDS},
    )
    if not found.success:
        return None
    pressing = -lower.new_tensor(found.ineqlin.marginals) @ picked
    return torch.linalg.solve(system.T, pressing), lower.new_tensor(found.x[:-1])
