import pytest
import torch

from certmark_core.bounds.linear import lines
from certmark_core.graph.operators import RULES

ACTIVATIONS = [
    ("relu", {}),
    ("sigmoid", {}),
    ("tanh", {}),
    ("leaky_relu", {"negative_slope": 0.1}),
    ("leaky_relu", {"negative_slope": -2.0}),
    ("clamp", {"min": 0.0, "max": 6.0}),
    ("clamp", {"min": None, "max": 0.0}),
]


@pytest.mark.parametrize("style", ["parallel", "adaptive"])
@pytest.mark.parametrize(("op", "attrs"), ACTIVATIONS)
def test_lines_enclose_the_function_and_touch_it(op, attrs, style):
    ends = torch.tensor([-900, -30, -4, -1, -1e-9, 0, 1e-9, 0.3, 2, 2 + 1e-13, 7, 50], dtype=float)
    lower, upper = torch.combinations(ends, with_replacement=True).T
    grid = lower + torch.linspace(0, 1, 2001).double()[:, None] * (upper - lower)
    z = torch.cat([grid, torch.linspace(-12, 12, 2401).double()[:, None].clamp(lower, upper)])

    below, above = lines.RULES[op](style, lower, upper, **attrs)

    for gap in (RULES[op](z, **attrs) - below.at(z), above.at(z) - RULES[op](z, **attrs)):
        assert gap.min() > -1e-11
        assert gap.amin(0).max() < 1e-4  # The grid's step is 0.01.


@pytest.mark.parametrize("style", ["parallel", "adaptive"])
def test_lines_enclose_a_pooling_at_every_corner(style):
    generator = torch.Generator().manual_seed(0)
    lower, upper = torch.randn(2, 1, 200, 2, 2, generator=generator).double().sort(0).values
    corners = torch.cartesian_prod(*[torch.tensor([False, True])] * 4).view(16, 1, 1, 2, 2)

    below, above = lines.max_pool2d(style, lower, upper, kernel_size=[2, 2])

    for corner in corners:
        z = upper.where(corner, lower)
        largest = z.amax((2, 3), keepdim=True)
        assert (below.at(z) <= largest + 1e-12).all()
        assert (largest <= above.at(z) + 1e-12).all()
    torch.testing.assert_close(above.at(upper), upper.amax((2, 3), keepdim=True))
