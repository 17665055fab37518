import pytest
import torch

from certmark_core.bounds.interval_rules import INTERVAL_RULES
from certmark_core.bounds.intervals import FLOAT32_RULES
from certmark_core.bounds.regions import Box
from certmark_core.graph.operators import RULES
from support.fake_cuda import fake_cuda

CURVES = [
    *[(op, {}) for op in ("relu", "sigmoid", "tanh", "erf", "exp", "abs", "silu", "hardswish")],
    ("gelu", {}),
    ("gelu", {"approximate": "tanh"}),
    ("leaky_relu", {"negative_slope": 0.1}),
    ("leaky_relu", {"negative_slope": -0.5}),
    ("elu", {"alpha": -2.0}),
    ("clamp", {"min": -1.0, "max": 0.3}),
    ("softplus", {}),
    ("softplus", {"beta": 2.0, "threshold": 1.0}),
]
GROUPED = {"stride": [2, 1], "padding": [1, 0], "dilation": [1, 2], "groups": 2}
IMAGE = (2, 4, 5, 5)
OPERATORS = [
    *[(op, [(3, 4), (4,)], {}) for op in ("add", "sub", "mul", "div", "maximum", "minimum")],
    *[(op, [(50,)], attrs) for op, attrs in CURVES],
    ("log", [(50,)], {}),
    ("sqrt", [(50,)], {}),
    ("linear", [(3, 4), (2, 4), (2,)], {}),
    ("matmul", [(3, 2, 4), (3, 4, 2)], {}),
    ("convolution", [IMAGE, (6, 2, 2, 2), (6,)], GROUPED),
    ("convolution", [IMAGE, (3, 4, 2, 2), (3,)], GROUPED | {"groups": 1}),
    ("max_pool2d", [IMAGE], {"kernel_size": [2, 2], "padding": [1, 1]}),
    ("avg_pool2d", [IMAGE], {"kernel_size": [2, 2], "divisor_override": -3}),
    ("adaptive_avg_pool2d", [IMAGE], {"output_size": [2, 2]}),
    *[(op, [IMAGE], {"dim": [1, 3], "keepdim": True}) for op in ("mean", "sum", "amax")],
    ("pad", [IMAGE], {"pad": [1, 2], "value": 0.1}),
    ("cat", [(3, 4), (3, 2)], {"dim": 1}),
    ("slice", [IMAGE], {"dim": 2, "start": 1, "end": None, "step": 2}),
    ("permute", [IMAGE], {"dims": [0, 3, 1, 2]}),
    ("expand", [(3, 1)], {"shape": [-1, 4]}),
    ("expand_batch", [(1, 3), (5, 2)], {}),
]


@pytest.mark.parametrize(("op", "attrs"), CURVES)
def test_a_curve_is_bounded_by_its_extremes_on_a_fine_grid(op, attrs):
    torch.manual_seed(0)
    box = Box(2 * torch.randn(200).double(), 2 * torch.rand(200).double())
    grid = box.centre + torch.linspace(-1, 1, 2001).double()[:, None] * box.half_width
    reached = RULES[op](grid, **attrs)

    out = INTERVAL_RULES[op](box, **attrs)

    assert (out.lower <= reached.amin(0) + 1e-12).all()
    assert (out.upper >= reached.amax(0) - 1e-12).all()
    if "threshold" not in attrs:
        # The grid's spacing is at most 0.002, and no slope at a turning point exceeds 2.
        torch.testing.assert_close(out.lower, reached.amin(0), atol=0.004, rtol=0)
        torch.testing.assert_close(out.upper, reached.amax(0), atol=0.004, rtol=0)


@pytest.mark.parametrize(("op", "shapes", "attrs"), OPERATORS)
@pytest.mark.parametrize("radius", [0.0, 0.25])
def test_float32_results_stay_inside_whichever_operands_move(op, shapes, attrs, radius):
    torch.manual_seed(0)
    # Multiples of 2⁻¹⁸, so that every corner is a float32 number.
    centres = [(torch.randn(shape) * 2**18).round() / 2**18 for shape in shapes]
    if op in ("log", "sqrt", "div"):
        centres[-1] = centres[-1].abs() + 1
    everything = set(range(len(shapes)))
    for moving in [everything, *({at} for at in everything)]:
        operands = [
            Box.around(each.double(), radius) if at in moving else each.double()
            for at, each in enumerate(centres)
        ]
        out = FLOAT32_RULES[op](*operands, **attrs)
        out = out if isinstance(out, Box) else Box.around(out, 0.0)
        for _ in range(30):
            corner = [
                each + radius * (at in moving) * torch.randn_like(each).sign()
                for at, each in enumerate(centres)
            ]
            value = RULES[op](*corner, **attrs).double()
            assert ((value - out.centre).abs() <= out.half_width).all()
        if radius == 0 and "threshold" not in attrs:
            assert (out.half_width <= 1e-4 * (1 + out.centre.abs())).all()


@pytest.mark.parametrize("size", [2.0**55, 2.0**70])
def test_a_later_factor_that_is_merged_into_the_weights_stays_inside(size):
    """As an optimiser merges them, the weight and the factor underflow to nothing."""
    x, weight, factor = (torch.tensor([[each]]) for each in (size, 2.0**-60, 2.0**-92))
    merged = x @ (weight * factor)

    layer = FLOAT32_RULES["linear"](Box.around(x.double(), 0.0), weight.double(), None)
    out = FLOAT32_RULES["mul"](layer, factor.double())

    assert merged == 0
    assert not out.lower > merged
    assert out.lower.isnan() == (size > 2**65)


def test_a_linear_layer_reaches_the_extremes_over_all_corners_of_its_input():
    weight = torch.tensor([[1.0, -2.0, 0.5], [-3.0, 1.0, 2.0]]).double()
    ends = torch.tensor([[-1.0, 0.0, 2.0], [0.5, 1.0, 4.0]]).double()
    reached = torch.cartesian_prod(*ends.T) @ weight.T

    out = INTERVAL_RULES["linear"](Box.between(*ends), weight, None)

    torch.testing.assert_close(out.lower, reached.amin(0))
    torch.testing.assert_close(out.upper, reached.amax(0))


def test_nothing_is_known_of_a_quotient_by_a_box_around_zero():
    divisor = Box.around(torch.tensor([0.5, 2.0]), 1.0)

    out = INTERVAL_RULES["div"](torch.ones(2), divisor)

    assert out.lower[0].isnan()
    assert (out.lower[1], out.upper[1]) == pytest.approx((1 / 3, 1))


@pytest.mark.parametrize(("op", "shapes", "attrs"), OPERATORS)
def test_a_rule_stays_on_its_operands_device(op, shapes, attrs):
    centres = [torch.rand(shape).double() + 1 for shape in shapes]

    def lower(device):
        boxes = [Box.around(each.to(device), 0.25) for each in centres]
        return FLOAT32_RULES[op](*boxes, **attrs).lower.cpu()

    with fake_cuda():
        found = lower("cuda")
    torch.testing.assert_close(found, lower("cpu"))
