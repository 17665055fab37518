import math

import pytest
import torch
import torch.nn.functional as F

from certmark_core.bounds.input_rules import INPUT_RULES
from certmark_core.bounds.regions import Box
from certmark_core.graph.operators import RULES


def boxes(width, size=4):
    """Fifty boxes, and points (many, 50, size) in each that include every corner."""
    generator = torch.Generator().manual_seed(0)
    centre, half = torch.randn(2, 50, size, generator=generator).double()
    box = Box(2 * centre, width * half.relu())
    shares = torch.cartesian_prod(*[torch.linspace(-1, 1, 5).double()] * size)
    return box, box.centre + shares[:, None] * box.half_width


@pytest.mark.parametrize("width", [0, 1e-6, 1, 300])
@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
def test_a_softmax_reaches_its_extremes_over_the_corners(op, width):
    box, points = boxes(width)
    reached = RULES[op](points, dim=-1)

    out = INPUT_RULES[op](box, dim=-1)

    torch.testing.assert_close(out.lower, reached.amin(0), atol=1e-11, rtol=0)
    torch.testing.assert_close(out.upper, reached.amax(0), atol=1e-11, rtol=0)


@pytest.mark.parametrize("width", [0, 1e-6, 0.1, 1, 1e9])
@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_layer_norm_holds_every_point_and_never_passes_the_root_of_its_size(size, width):
    box, points = boxes(width, 4)
    box, points = Box(box.centre[:, :size], box.half_width[:, :size]), points[..., :size]
    reached = F.layer_norm(points, [size], eps=1e-5)

    out = INPUT_RULES["layer_norm"](box, None, None, shape=[size], eps=1e-5)

    # The reference itself loses this much where the numbers are large.
    assert ((reached - out.centre).abs() <= out.half_width + 1e-9).all()
    assert (out.half_width <= min(math.sqrt(size), 1e3 * width) + 1e-9).all()


@pytest.mark.parametrize("exponent", [2, 3, -1, -2, 0.5, -0.5])
def test_a_power_is_exact_wherever_it_is_finite(exponent):
    box = Box(*(each.flatten() for each in vars(boxes(1)[0]).values()))
    grid = box.centre + torch.linspace(-1, 1, 5).double()[:, None] * box.half_width
    reached = torch.cat([grid, torch.zeros_like(grid[:1]).clamp(box.lower, box.upper)]) ** exponent
    finite = reached.isfinite().all(0)

    out = INPUT_RULES["pow"](box, exponent=exponent)

    assert out.centre[~finite].isnan().all()
    torch.testing.assert_close(out.lower[finite], reached.amin(0)[finite])
    torch.testing.assert_close(out.upper[finite], reached.amax(0)[finite])


def test_a_product_is_exact_unless_both_factors_can_be_zero():
    box, points = boxes(2, size=2)
    left, right = (Box(box.centre[:, at], box.half_width[:, at]) for at in (0, 1))
    reached, plain = points.prod(-1), (box.centre.abs() >= box.half_width).any(1)

    out = INPUT_RULES["mul"](left, right)

    assert not plain.all()
    assert ((reached - out.centre).abs() <= out.half_width + 1e-12).all()
    torch.testing.assert_close(out.lower[plain], reached.amin(0)[plain])
    torch.testing.assert_close(out.upper[plain], reached.amax(0)[plain])
