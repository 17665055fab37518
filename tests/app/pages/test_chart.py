import re

import numpy as np
import pytest

from certmark_app.pages.chart import axis_for


def corners(path):
    """The outer corner of each stair, as shares of the plot's width and height."""
    return [
        (float(x) / 100, 1 - float(y) / 100) for y, x in re.findall(r"V([\d.]+)H([\d.]+)", path)
    ]


def test_a_staircase_steps_down_at_each_radius():
    levels = np.array([0.49, 0.25, 0.25, 0.0])
    axis = axis_for([levels])
    assert axis.ticks == pytest.approx((0, 0.1, 0.2, 0.3, 0.4, 0.5))
    assert axis.staircase(levels) == "M0 25V25H50V50H50V75H98V100"


@pytest.mark.parametrize("furthest", [1.0, 5000.0])
def test_a_thinned_staircase_stays_below_the_curve_and_close_to_it(furthest):
    levels = np.sort(np.random.default_rng(0).uniform(0, 1, 10_000))[::-1]
    axis = axis_for([levels], [furthest])
    assert axis.is_logarithmic == (furthest > 1)
    low, high = axis.ticks[0], axis.ticks[-1]
    stairs = corners(axis.staircase(levels))
    assert 100 < len(stairs) <= 400
    for x, share in stairs:
        # Positions are written to a ten-thousandth of the plot.
        near, far = (
            low * (high / low) ** at if axis.is_logarithmic else at * high
            for at in (x - 1e-4, x + 1e-4)
        )
        assert (levels > far).mean() - 1e-4 <= share <= (levels >= near).mean() + 1e-4


def test_nothing_proved_is_a_line_along_the_floor():
    levels = np.zeros(5)
    assert axis_for([levels]).staircase(levels) == "M0 100V100H100"


@pytest.mark.parametrize(("radius", "mark"), [(1e-12, 1e12), (3e-20, 0), (7e11, 1e-3), (0, 0.3)])
def test_the_axis_holds_everything_with_few_ticks(radius, mark):
    axis = axis_for([np.array([radius])], [mark])
    assert 2 <= len(axis.ticks) <= 7
    assert 0 <= axis.x(radius) < 100
    assert 0 <= axis.x(mark) < 100
