"""The polyhedral envelope (Liu et al.): how far an input is from the planes under its margins."""

import math

import torch
from torch import Tensor

from certmark_core.bounds.linear.backward import rows_budget
from certmark_core.bounds.linear.planes import Planes
from certmark_core.bounds.regions import dual_exponent, length

# Stopping early under-estimates a distance. Only norms just above 1 need more than a dozen steps.
_MOST_STEPS = 500
# Far more than float64 can lose in the sums and powers of one distance.
_SHRINK = 1 - 2.0**-30


def _greedy_fill(gain: Tensor, room: Tensor, need: Tensor) -> tuple[Tensor, Tensor]:
    """The shortest move in l1 that gains `need`, and how fast its length grows with `need`.

    Feature k gives gain[k] per unit, for up to room[k] units. The most effective are used first.
    """
    ranked, order = gain.sort(dim=1, descending=True)
    capacity = ranked * room.gather(1, order)
    before = torch.cat([torch.zeros_like(need[:, None]), capacity.cumsum(1)[:, :-1]], 1)
    wanted = (need[:, None] - before).clamp_min(0) / ranked.where(ranked > 0, 1)
    move = torch.zeros_like(gain).scatter(1, order, wanted).minimum(room)
    last = ((before < need[:, None]) & (capacity > 0)).int().cumsum(1).argmax(1, keepdim=True)
    return move, 1 / ranked.gather(1, last)[:, 0]


def _freeze_and_repeat(
    gain: Tensor, room: Tensor, need: Tensor, norm: float
) -> tuple[Tensor, Tensor]:
    """`_greedy_fill` for other norms: ignore the room, freeze what overran it, and solve again.

    Each step solves a problem with fewer constraints than the true one, so it is never longer.
    """
    power = 0.0 if norm == math.inf else 1 / (norm - 1)
    move, free = torch.zeros_like(gain), room > 0
    top = torch.ones_like(need)
    stride = torch.zeros_like(need)
    active = torch.arange(len(gain), device=gain.device)
    for _ in range(_MOST_STEPS):
        loose, limit = free[active], room[active]
        frozen = limit.masked_fill(loose, 0)
        left = (need[active] - (gain[active] * frozen).sum(1)).clamp_min(0)
        weight = gain[active] * loose
        largest = weight.amax(1)
        largest = largest.where(largest > 0, 1)
        ratio = weight / largest[:, None]
        direction = ratio**power if power else loose.to(ratio.dtype)
        # The largest free feature adds 1 to this sum, so the clamp acts only if none is free.
        effect = (ratio * direction).sum(1).clamp_min(1)
        top[active], stride[active] = largest, left / largest / effect
        move[active] = step = frozen + stride[active, None] * direction
        over = step > limit
        free[active] = loose & ~over
        active = active[over.any(1)]
        if not len(active):
            break
    if norm == math.inf:
        return move, 1 / (gain * free).sum(1)
    # By Lagrange, the norm grows with `need` as it does with any free feature, per unit of gain.
    return move, (stride / length(move, norm)) ** (norm - 1) / top


def signed_distance(planes: Planes) -> Tensor:
    """The distance inside the range from each input to where each plane is 0, as (N, R).

    It is negative where the plane is, is not cut to epsilon, and is differentiable in the planes.
    A plane that is positive on the whole range is at +∞. One that is negative on all of it is at a
    finite distance, so that training can mend it: the way to its best corner, and from there on as
    if there were no range.
    """
    x, ball, norm = planes.region.x, planes.region.ball, planes.region.ball.norm
    slope, value = planes.slope.flatten(0, 1), planes.value.flatten()
    down, up = (room[:, None].expand_as(planes.slope).flatten(0, 1) for room in ball.room(x))
    if ball.scale is not None:
        # In the ball's own units. A fixed feature gains nothing, so its room is set to 0 below.
        unit = ball.units(x)
        slope, down, up = slope * unit, down / unit, up / unit
    side = torch.where(value < 0, -1, 1)
    gain, need = slope.abs(), value * side
    with torch.no_grad():
        room = torch.where((slope > 0) == (value >= 0)[:, None], down, up).where(gain > 0, 0)
        if norm == 1:
            move, rate = _greedy_fill(gain, room, need)
        else:
            move, rate = _freeze_and_repeat(gain, room, need, norm)
        excess = need - (gain * room).sum(1)
        beyond = excess > 0
        move = room.where(beyond[:, None], move)
        steepest = 1 / length(gain, dual_exponent(norm))
        rate = steepest.where(beyond | (need == 0), rate).nan_to_num(0, posinf=0)
        distance = length(move, norm) + (excess * rate).where(beyond, 0)
        distance = distance.masked_fill(beyond & (value > 0), math.inf)
    # Zero, with the optimum's gradient by the envelope theorem. It also passes NaN on.
    shortfall = need - (gain * move).sum(1)
    return (side * (distance + rate * (shortfall - shortfall.detach()))).view_as(planes.value)


def envelope_radius(planes: Planes) -> tuple[Tensor, Tensor]:
    """Each input's radius, min(epsilon, nearest plane), and whether the whole ball is certified.

    The planes must hold throughout their region. Every margin is then positive at each point of
    the range that is strictly nearer than the radius. NaN, or an input outside the range, gives 0.
    """
    x, ball, floor = planes.region.x, planes.region.ball, planes.lowest()
    alive = ((planes.value > 0) & floor.isfinite()).all(1) & ball.in_range(x)
    # A plane that is positive throughout the ball is farther than epsilon, and needs no distance.
    owner, plane = ((floor <= 0) & alive[:, None]).nonzero(as_tuple=True)
    distance = torch.full_like(floor, math.inf)
    size = max(1, rows_budget(floor) // planes.slope.shape[2])
    for start in range(0, len(owner), size):
        part = owner[start : start + size], plane[start : start + size]
        found = signed_distance(planes.picked(*part))[:, 0]
        distance[part] = found.nan_to_num(0, posinf=math.inf) * _SHRINK
    nearest, epsilon = distance.amin(1).where(alive, 0), ball.radii(x)
    return nearest.minimum(epsilon), nearest > epsilon
