"""The relaxations of smooth functions and products, each alone."""

import math
from itertools import pairwise

import mpmath as mp
import pytest
import torch

from certmark_core.bounds.linear import curves, lines
from certmark_core.bounds.linear.curves import OVER, UNDER
from certmark_core.bounds.linear.products import MULTIPLY, ProductPlanes, leaning
from certmark_core.bounds.linear.windowed_rows import Origin, Rows
from certmark_core.bounds.regions import Box
from certmark_core.graph.operators import RULES

STYLES = ["parallel", "adaptive"]


def tanh_gelu(z):
    return z / (1 + mp.exp(-mp.sqrt(8 / mp.pi) * (z + mp.mpf("0.044715") * z**3)))


# Each operator with its definition, and whether it takes negative numbers.
SMOOTH = [
    ("gelu", {}, lambda z: z * mp.ncdf(z), True),
    ("gelu", {"approximate": "tanh"}, tanh_gelu, True),
    ("silu", {}, lambda z: z / (1 + mp.exp(-z)), True),
    ("hardswish", {}, lambda z: z * min(max(z + 3, 0), 6) / 6, True),
    ("elu", {"alpha": 1.7}, lambda z: z if z > 0 else 1.7 * mp.expm1(z), True),
    ("elu", {"alpha": -0.5}, lambda z: z if z > 0 else -0.5 * mp.expm1(z), True),
    ("softplus", {}, lambda z: z if z > 20 else mp.log1p(mp.exp(z)), True),
    (
        "softplus",
        {"beta": 2.0, "threshold": -1.0},
        lambda z: z if z > -0.5 else mp.log1p(mp.exp(2 * z)) / 2,
        True,
    ),
    ("erf", {}, mp.erf, True),
    ("exp", {}, mp.exp, True),
    ("abs", {}, abs, True),
    ("log", {}, mp.log, False),
    ("sqrt", {}, mp.sqrt, False),
    *[("pow", {"exponent": p}, lambda z, p=p: z**p, True) for p in (0, 1, 2, 3, -1, -2)],
    *[("pow", {"exponent": p}, lambda z, p=p: z**p, False) for p in (-0.5, 0.3, 1.5)],
]
# Where one of them turns or bends, with neighbours, and the very small and large.
ENDS = [1e-30, 1e-9, 0.5, 0.75179, 1.27846, 2**0.5, 1.4185, 1.5, 2.39936, 3, 3 + 1e-12, 20, 50, 1e9]


def ranges(op, attrs, negative):
    ends = torch.tensor(sorted([0.0, *ENDS, *(-end for end in ENDS)]), dtype=torch.float64)
    lower, upper = torch.combinations(ends, with_replacement=True).T
    defined = (lower > 0) | negative
    if attrs.get("exponent", 0) < 0:
        defined &= lower * upper > 0
    if op == "exp":
        defined &= upper <= 50
    return lower[defined], upper[defined]


def grid(lower, upper):
    even = lower + torch.linspace(0, 1, 129).double()[:, None] * (upper - lower)
    return torch.cat([even, torch.arange(-256, 257)[:, None] / 32 + 0 * lower]).clamp(lower, upper)


def slack(line, lower, upper, values):
    """Sixty-four float64 roundings. The forward pass allows at least 512."""
    size = lower.abs().maximum(upper.abs())
    return 2.0**-47 * (1 + size * (1 + line.slope.abs()) + values.abs().amax(0))


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("op", "attrs", "definition", "negative"), SMOOTH)
def test_lines_enclose_the_function_on_a_grid_and_touch_it(op, attrs, definition, negative, style):
    lower, upper = ranges(op, attrs, negative)
    z = grid(lower, upper)
    values = RULES[op](z, **attrs)

    below, above = lines.RULES[op](style, lower, upper, **attrs)

    modest = (lower.abs() <= 3) & (upper.abs() <= 3) & (values.abs().amax(0) < 20)
    for line, gap in ((below, values - below.at(z)), (above, above.at(z) - values)):
        assert (gap >= -slack(line, lower, upper, values)).all()
        if op != "softplus" or not attrs:
            assert gap.amin(0)[modest].max() < 2e-3  # The grid's step is 1/32.


@pytest.mark.parametrize(("op", "attrs", "definition", "negative"), SMOOTH)
@mp.workdps(40)
def test_lines_hold_in_exact_arithmetic_where_they_come_closest(op, attrs, definition, negative):
    lower, upper = (end[::7] for end in ranges(op, attrs, negative))
    for sign, line in zip((1, -1), lines.RULES[op]("adaptive", lower, upper, **attrs), strict=True):
        z = grid(lower, upper)
        allowed = slack(line, lower, upper, RULES[op](z, **attrs))
        for zoom in range(1, 5):
            nearest = z.gather(0, (sign * (RULES[op](z, **attrs) - line.at(z))).argmin(0)[None])
            z = (nearest + torch.arange(-32, 33)[:, None] / 32 ** (zoom + 1)).clamp(lower, upper)
        rows = torch.stack([nearest[0], line.slope, line.offset, allowed], 1).tolist()
        for point, slope, offset, error in rows:
            assert sign * (definition(mp.mpf(point)) - mp.mpf(slope) * point - offset) >= -error


@pytest.mark.parametrize(("op", "attrs", "definition"), [each[:3] for each in SMOOTH[:3]])
@mp.workdps(40)
def test_a_gate_bends_where_it_is_said_to(op, attrs, definition):
    curve = getattr(curves, op)(**attrs)
    for shape, (start, stop) in zip(curve.shapes, pairwise([-7, *curve.bends, 7]), strict=True):
        for z in mp.linspace(start + 1e-15, stop - 1e-15, 12):
            assert shape * mp.diff(definition, z, 2) > 0
            found = curve.derivative(torch.tensor(float(z), dtype=torch.float64))
            assert float(found) == pytest.approx(float(mp.diff(definition, z)), abs=1e-15)


@pytest.mark.parametrize("make", [curves.gelu, curves.silu, curves.hardswish, curves.elu])
@pytest.mark.parametrize("side", [UNDER, OVER])
def test_every_slope_is_sound_and_none_is_much_closer_than_the_chosen_one(make, side):
    generator, curve = torch.Generator().manual_seed(0), make()
    lower, upper = (3 * torch.randn(2, 60, generator=generator)).double().sort(0).values
    slopes = torch.linspace(-0.6, 1.6, 221).double()[:, None]
    z, middle = grid(lower, upper), (lower + upper) / 2

    offsets = curve.offset(side, slopes, lower.expand(221, -1), upper.expand(221, -1))
    chosen = [curve.closest_slope(each, lower, upper) for each in (side, -side)]
    height, facing = (
        slope * middle + curve.offset(each, slope, lower, upper)
        for slope, each in zip(chosen, (side, -side), strict=True)
    )

    gaps = curve.function(z)[:, None] - slopes[::10] * z[:, None] - offsets[::10]
    assert (side * gaps).min() > -1e-13
    gain = (side * (slopes * middle + offsets - height)).amax(0)
    assert (gain <= 0.05 * (height - facing).abs() + 1e-9).all()


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("op", "attrs", "lower", "upper"),
    [
        *[("pow", {"exponent": -1}, *ends) for ends in ((-1, 2), (0, 1), (-1, 0), (0, 0))],
        ("pow", {"exponent": -2}, -1, 2),
        ("pow", {"exponent": 0.5}, -1e-9, 2),
        ("pow", {"exponent": 2**24 + 1}, -1, -1),
        ("log", {}, 0, 1),
        ("exp", {}, 0, 800),
        ("softplus", {"beta": -1.0}, 0, 1),
        ("gelu", {}, math.nan, 1),
    ],
)
def test_there_are_no_lines_where_a_function_may_not_be_finite(op, attrs, lower, upper, style):
    lower, upper = torch.tensor([[lower], [upper]], dtype=torch.float64)
    below, above = lines.RULES[op](style, lower, upper, **attrs)
    assert not (above.at(upper) - below.at(upper)).isfinite()


def corners_and_inside(box, generator, count=300):
    shares = torch.randn(count, *box.centre.shape, generator=generator).clamp(-1, 1).double()
    return box.centre + shares * box.half_width


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("width", [0, 1e-7, 0.1, 3, 1e4])
def test_planes_enclose_the_logarithm_of_a_sum_of_exponentials(width, style):
    generator = torch.Generator().manual_seed(0)
    centre, half = torch.randn(2, 40, 3, generator=generator).double()
    box = Box(4 * centre, width * half.relu())
    z = corners_and_inside(box, generator)

    below, above = lines.logsumexp(style, box.lower, box.upper, dim=-1)

    values, error = z.logsumexp(-1, keepdim=True), 1e-14 * (20 + width)
    assert (below.at(z) <= values + error).all()
    assert (values <= above.at(z) + error).all()
    assert (above.at(z) - below.at(z)).max() <= 2 * box.half_width.max() ** 2 + error


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("op", "left", "right"),
    [
        ("mul", (3, 4), (3, 4)),
        ("mul", (3, 1), (1, 4)),
        ("matmul", (2, 3), (3, 4)),
        ("matmul", (1, 2, 3), (2, 3, 1)),
    ],
)
def test_rows_carried_through_a_product_stay_under_it(op, left, right, style):
    generator = torch.Generator().manual_seed(0)
    one, two = (
        Box(centre, half.relu())
        for centre, half in (
            torch.randn(2, 20, *shape, generator=generator).double() for shape in (left, right)
        )
    )
    a, b = corners_and_inside(one, generator), corners_and_inside(two, generator)
    planes = ProductPlanes(op, one, two, leaning(op, one, two) if style == "adaptive" else None)

    mean, gap = planes.at(a, b)
    weights = torch.randn(mean.shape[1:], generator=generator).double()
    rows = planes.transposed(Rows(weights, weights.shape[1:], Origin(torch.arange(20))))

    assert ((MULTIPLY[op](a, b) - mean).abs() <= gap + 1e-13).all()
    least = (weights * mean - weights.abs() * gap).flatten(2).sum(2)
    moved = sum(
        (r.weights * (z - z[0])).flatten(2).sum(2) for r, z in zip(rows, (a, b), strict=True)
    )
    torch.testing.assert_close(least - least[0], moved)
    # No plane leaves a smaller gap at the middle than McCormick's, the product of the half-widths.
    middle = planes.at(one.centre, two.centre)[1]
    torch.testing.assert_close(middle, MULTIPLY[op](one.half_width, two.half_width))
