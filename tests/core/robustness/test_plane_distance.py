import math

import numpy as np
import pytest
import torch
from scipy.optimize import linprog, minimize

from certmark_core.bounds.linear.planes import Planes
from certmark_core.bounds.regions import Ball, Region
from certmark_core.robustness import plane_distance
from certmark_core.robustness.plane_distance import envelope_radius, signed_distance

NORMS = [1, 1.2, 2, 4, math.inf]


def plane(x, slope, value, ball):
    x, slope, value = (torch.as_tensor(each, dtype=torch.float64) for each in (x, slope, value))
    return Planes(Region(x[None], ball), slope[None, None], value.view(1, 1))


def problem(seed, size=7):
    """A plane that can be reached, often only after several features have hit the range."""
    rng = np.random.default_rng(seed)
    x, slope = rng.uniform(-0.1, 1.1, size).clip(0, 1), rng.normal(size=size)
    slope[0] = 0
    side = 1 if seed % 2 else -1
    most = np.abs(slope) @ np.where(side * slope > 0, x, 1 - x)
    return x, slope, side * most * rng.uniform(0.05, 0.95)


def solved(x, slope, value, norm):
    """The distance by a general solver, over the rises and falls of each feature."""
    size, row = len(x), np.r_[slope, -slope]
    bounds = [(0, room) for room in np.r_[1 - x, x]]
    if norm == 1:
        return linprog(np.ones(2 * size), A_eq=[row], b_eq=[-value], bounds=bounds).fun
    if norm == math.inf:
        capped = np.c_[np.eye(2 * size), -np.ones(2 * size)]
        cost, bounds = np.eye(2 * size + 1)[-1], [*bounds, (0, None)]
        return linprog(cost, capped, np.zeros(2 * size), [np.r_[row, 0]], [-value], bounds).fun
    found = minimize(
        lambda move: (
            np.linalg.norm(move, norm),
            (move / np.linalg.norm(move, norm)) ** (norm - 1),
        ),
        np.r_[1 - x, x] / 2,
        jac=True,
        bounds=bounds,
        constraints={"type": "eq", "fun": lambda move: row @ move + value, "jac": lambda _: row},
        method="SLSQP",
        options={"ftol": 1e-13, "maxiter": 500},
    )
    return found.fun


@pytest.mark.parametrize("norm", NORMS)
def test_the_distance_equals_that_of_a_solver(norm):
    for seed in range(30):
        x, slope, value = problem(seed)
        distance = signed_distance(plane(x, slope, value, Ball(norm, 0.1))).item()
        ratio = distance / (np.sign(value) * solved(x, slope, value, norm))
        # Near l1 the objective is barely smooth, and SLSQP stops short of its minimum.
        assert 1 - (1e-3 if 1 < norm < 2 else 1e-6) < ratio < 1 + 1e-9


@pytest.mark.parametrize("norm", NORMS)
def test_the_gradient_equals_finite_differences(norm):
    for seed in range(6):
        x, slope, value = (torch.tensor(each) for each in problem(seed))
        arguments = slope[1:].requires_grad_(), value.requires_grad_()

        def distance(slope, value, x=x[1:]):
            return signed_distance(plane(x, slope, value, Ball(norm, 0.1)))

        assert torch.autograd.gradcheck(distance, arguments)


@pytest.mark.parametrize(("norm", "dual"), [(1, math.inf), (1.5, 3), (2, 2), (math.inf, 1)])
@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_without_a_range_it_is_the_height_over_the_dual_norm(norm, dual, scale):
    slope = np.array([3.0, -4.0, 0.0, 1.0])
    planes = plane([5, -7, 0, 2], slope * scale, 2 * scale, Ball.within("none", norm, 10))
    radius, certified = envelope_radius(planes)
    assert radius.item() == pytest.approx(2 / np.linalg.norm(slope, dual))
    assert radius.item() < 2 / np.linalg.norm(slope, dual)
    assert not certified.item()


@pytest.mark.parametrize("norm", [1 + 1e-12, 1.001, 1e6])
def test_norms_near_the_ends_agree_with_the_ends(norm):
    x, slope, value = problem(3)
    radius = envelope_radius(plane(x, slope, value, Ball(norm, 10)))[0].item()
    assert radius == pytest.approx(solved(x, slope, value, 1 if norm < 2 else math.inf), rel=3e-3)


@pytest.mark.parametrize("norm", NORMS)
def test_a_plane_at_exactly_epsilon_is_not_certified(norm):
    assert not envelope_radius(plane([0.5], [2.0], 0.5, Ball(norm, 0.25)))[1].item()
    radius, certified = envelope_radius(plane([0.5], [2.0], 0.5, Ball(norm, 0.2499)))
    assert (radius.item(), certified.item()) == (0.2499, True)


@pytest.mark.parametrize("norm", NORMS)
def test_a_plane_is_out_of_reach_only_if_positive_on_the_whole_range(norm):
    ball = Ball(norm, 5.0)
    touching, clear = (plane([0.5, 0.25], [1.0, -2.0], value, ball) for value in (2.0, 2.001))
    assert envelope_radius(touching)[0].item() == pytest.approx(np.linalg.norm([0.5, 0.75], norm))
    assert envelope_radius(clear)[1].item()
    assert signed_distance(clear).item() == math.inf


def test_a_plane_that_is_negative_everywhere_still_has_a_gradient():
    value = torch.tensor(-3.0, dtype=torch.float64, requires_grad=True)
    distance = signed_distance(plane([0.5], [2.0], value, Ball(2, 0.1)))
    assert distance.item() == pytest.approx(-1.5)
    assert torch.autograd.grad(distance, value)[0].item() == pytest.approx(0.5)


def test_distances_can_be_taken_from_other_points():
    distance = signed_distance(
        plane([0.5], [2.0], 0.5, Ball(2, 0.1)).seen_from(torch.tensor([[0.125]]).double())
    )
    assert distance.item() == pytest.approx(-0.125)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    ("x", "slope", "value"),
    [
        (0.5, math.nan, 1),
        (0.5, 1, math.nan),
        (0.5, math.inf, 1),
        (0.5, 1, math.inf),
        (0.5, 0, 0),
        (0.5, 1, -0.1),
        (-0.5, 1, 0.1),
    ],
)
def test_doubt_gives_radius_zero(x, slope, value, norm):
    radius, certified = envelope_radius(plane([x], [slope], value, Ball(norm, 0.1)))
    assert (radius.item(), certified.item()) == (0, False)


def test_stopping_early_under_estimates(monkeypatch):
    x, slope, value = [0.01, 0.2, 0.9], [1.0, 1.0, 1.0], 0.6
    monkeypatch.setattr(plane_distance, "_MOST_STEPS", 1)
    early = envelope_radius(plane(x, slope, value, Ball(2, 1.0)))[0].item()
    assert early == pytest.approx(0.6 / math.sqrt(3))
    assert early < solved(np.array(x), np.array(slope), value, 2)
