"""Whether two evaluations of one model differ by more than rounding explains.

No fixed tolerance suits every network, since some magnify rounding a great deal. So where two
results are not plainly close, the model is run in float64 with every value jittered by far more
than float32 rounds, and only a gap well beyond the jitter's effect counts.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from certmark_core.graph.interpreter import Rules
from certmark_core.graph.operators import OPERATORS, RULES

# From rules to float64 results. The first axis of each runs over cases.
Reference = Callable[[Rules], Sequence[Tensor]]

FLOAT32_JITTER = 2.0**-18
HALF_JITTER = 2.0**-9
# An output that is itself stored in 16 bits is rounded by up to this share.
HALF_CLOSE = 2.0**-8

_PLAINLY_CLOSE = 2e-5
_RUNS, _TIMES_THE_JITTER = 4, 8
# The square of a larger value overflows float32.
_HUGE = 1e18
# Token ids and masks go through these, and must stay whole.
_EXACT_ON_WHOLES = ("add", "sub", "mul", "abs", "clamp", "minimum", "maximum", "sum", "cumsum")


def _base_tolerance(ours: Tensor, share: float = _PLAINLY_CLOSE) -> Tensor:
    """By each value and its row's best, so that one hopeless class cannot widen it."""
    sizes = ours.nan_to_num(0, 0, 0)
    return share * (sizes.abs() + sizes.amax(1, keepdim=True).abs())


def plainly_close(theirs: Tensor, ours: Tensor) -> Tensor:
    """For each row of two tables of scores, as (N,)."""
    return ((theirs - ours).abs() <= _base_tolerance(ours)).all(1)


def unexplained_gap(
    theirs: Sequence[Tensor],
    reference: Reference,
    jitter: float = FLOAT32_JITTER,
    most: float = torch.inf,
    least: float = _PLAINLY_CLOSE,
) -> float | None:
    """The largest gap that rounding does not explain, if there is one.

    Nor does it explain a gap over the share `most` of a row's largest score, or of 1. It always
    explains the share `least`.
    """
    exact = reference(RULES)
    if all(plainly_close(a, b).all() for a, b in zip(theirs, exact, strict=True)):
        return None
    shaken = _Shaken(jitter)
    runs = [reference(shaken.rules) for _ in range(_RUNS)]
    gaps = []
    for got, wanted, *others in zip(theirs, exact, *runs, strict=True):
        moved = torch.stack(others)
        spread = (moved - wanted).abs().nan_to_num(torch.inf, torch.inf).amax(0)
        allowed = _TIMES_THE_JITTER * spread.maximum(spread.median(1, keepdim=True).values)
        if most < torch.inf:
            largest = wanted.abs().nan_to_num(0, torch.inf).amax(1, keepdim=True)
            allowed = allowed.minimum(most * largest.clamp(min=1))
        gap = (got - wanted).abs()
        agrees = gap <= allowed + _base_tolerance(wanted, least)
        # Whether a value is finite must agree with some run, unless float32 may overflow.
        finite = torch.cat([moved, wanted[None]]).isfinite()
        as_finite = (finite == got.isfinite()).any(0) | shaken.overflows
        agrees = torch.where(got.isfinite() & wanted.isfinite(), agrees, as_finite)
        gaps += gap[~agrees].nan_to_num(torch.inf, torch.inf).tolist()
    return max(gaps, default=None)


def _is_whole(x: Tensor | None) -> bool:
    return x is not None and bool(((x % 1 == 0) & (x.abs() <= 2**24)).all())


class _Shaken:
    """Rules that jitter every operand. `overflows` once any value was too large for float32."""

    def __init__(self, jitter: float) -> None:
        self._jitter, self._generator = jitter, torch.Generator().manual_seed(0)
        self.overflows = False
        self.rules = {op: RULES[op] if OPERATORS[op].moves else self._rule(op) for op in RULES}

    def _noise(self, like: Tensor) -> Tensor:
        return self._jitter * torch.randn(like.shape, generator=self._generator).to(like)

    def _rule(self, op: str) -> Callable[..., Tensor]:
        def apply(first: Tensor, *rest: Tensor | None, **attrs: object) -> Tensor:
            if op in _EXACT_ON_WHOLES and all(map(_is_whole, (first, *rest))):
                return RULES[op](first, *rest, **attrs)
            result = RULES[op](first * (1 + self._noise(first)), *rest, **attrs)
            self.overflows |= bool((result.abs() > _HUGE).any())
            size = result.abs().nan_to_num(0, 0) + OPERATORS[op].absolute_error
            return result + self._noise(result) * size

        return apply
