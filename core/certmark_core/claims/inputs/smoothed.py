"""From votes under Gaussian input noise to radii of the smoothed model (Cohen et al. 2019).

The smoothed model answers with the class that the model gives most often to x + N(0, σ²I). If the
label gets a share p > ½ of those answers, it stays the answer within σ·Φ⁻¹(p) of x in l2.

Each of N inputs may be looked at after each of L numbers of draws, which are fixed in advance.
Every such look has a bound on p at α/(N·L), so all of them hold together with probability 1 − α,
and an input may stop at any look for any reason.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from certmark_core.certificates.envelope import expect
from certmark_core.certificates.formatting import figure
from certmark_core.noise.gaussian import Gaussian
from certmark_core.schemas.base import Notice, norm_name
from certmark_core.schemas.inputs import (
    CertifyInputs,
    InputFigures,
    InputFinding,
    InputsResult,
    Smoothing,
    Status,
    full_radius,
)
from certmark_core.statistics import Floats, looks, lower_bound

# An input is given up once its label is this unlikely to have a majority. That only saves work.
_HOPELESS = 1e-3
# Special functions differ by less between versions, and every radius is rounded down by more.
_TOLERANCE = 1e-10


@dataclass(frozen=True)
class Votes:
    """How a job of `count` inputs reads `hits` of the label among `draws` noisy copies of each."""

    noise: Gaussian
    epsilon: float
    alpha: float
    looks: tuple[int, ...]
    count: int

    @classmethod
    def of(cls, spec: CertifyInputs, dimension: int, count: int) -> Self:
        if spec.noise_std is None or spec.samples is None or spec.alpha is None:
            raise ValueError("these settings are not those of smoothing")
        noise = Gaussian(spec.noise_std, spec.norm, dimension)
        allowed = looks(spec.samples, stop_early=True)
        return cls(noise, full_radius(spec.epsilon), spec.alpha, allowed, count)

    def radii(self, hits: ArrayLike, draws: ArrayLike) -> Floats:
        """Not cut to epsilon. Each number of `draws` must be one of the `looks`."""
        hits, draws = np.asarray(hits), np.asarray(draws)
        if not np.isin(draws, self.looks).all() or (hits > draws).any():
            raise ValueError("these counts are not from the job's looks")
        p_lower, alpha = np.zeros(hits.shape), self.alpha / (self.count * len(self.looks))
        for look in self.looks:
            p_lower[draws == look] = lower_bound(hits[draws == look], look, alpha)
        return self.noise.radius(p_lower)

    @property
    def reach(self) -> float:
        """The radius of an input whose every draw hits."""
        return float(self.radii(self.looks[-1:], self.looks[-1:])[0])

    def findings(self, hits: Sequence[int], draws: Sequence[int]) -> tuple[InputFinding, ...]:
        def finding(radius: float, hits: int, draws: int) -> InputFinding:
            status: Status = "unknown" if 2 * hits > draws else "misclassified"
            if radius > self.epsilon:
                radius, status = self.epsilon, "certified"
            return InputFinding(radius=radius, status=status, hits=hits, draws=draws)

        return tuple(map(finding, self.radii(hits, draws).tolist(), hits, draws))

    def still_open(self, hits: Sequence[int], draws: Sequence[int], look: int) -> list[int]:
        """The inputs that have reached `look`, and whose radius more draws may yet raise."""
        if look == self.looks[-1]:
            return []
        rows = np.flatnonzero(np.equal(draws, look))
        found = np.take(hits, rows)
        is_certified = self.radii(found, np.full(len(rows), look)) > self.epsilon
        is_lost = lower_bound(look - found, look, _HOPELESS) > 0.5
        return list(map(int, rows[~is_certified & ~is_lost]))

    def is_decided(
        self,
        hits: Sequence[int],
        draws: Sequence[int],
        waiting: list[int],
        radius: float,
        accuracy: float,
    ) -> bool:
        """Whether `accuracy` at `radius` is proved, or out of reach of the `waiting` inputs."""
        best_hits, best_draws = np.array(hits), np.array(draws)
        best_hits[waiting] += self.looks[-1] - best_draws[waiting]
        best_draws[waiting] = self.looks[-1]
        now, at_best = (
            int((self.radii(*counts) > radius).sum()) / self.count
            for counts in ((hits, draws), (best_hits, best_draws))
        )
        return now >= accuracy or at_best < accuracy


def recheck_votes(spec: CertifyInputs, claimed: InputsResult, input_shape: Sequence[int]) -> None:
    """Raises CheckError unless every radius and status follows from its own counts."""
    smoothing, findings = claimed.smoothing, claimed.inputs
    counts = [(each.hits, each.draws) for each in findings if each.hits is not None and each.draws]
    if spec.method is None:
        has_votes = any((each.hits, each.draws) != (None, None) for each in findings)
        expect(smoothing is None and not has_votes, "It has votes, and its settings draw no noise.")
        return
    votes = Votes.of(spec, math.prod(input_shape), len(findings))
    expect(
        smoothing is not None
        and smoothing.dimension == votes.noise.dimension
        and smoothing == record_of(votes, smoothing.sampler),
        "Its noise, samples, alpha or input size differs from its own settings and model.",
    )
    expect(claimed.seed is not None, "It does not state the seed of its noise.")
    expect(
        len(counts) == len(findings) and all(k <= n and n in votes.looks for k, n in counts),
        "Its counts are not from the looks that its `samples` allow.",
    )
    slack = _TOLERANCE * votes.reach
    ours = votes.findings([k for k, _ in counts], [n for _, n in counts])
    expect(
        all(
            mine.status == theirs.status and abs(mine.radius - theirs.radius) <= slack
            for mine, theirs in zip(ours, findings, strict=True)
        ),
        "Its radii do not follow from its counts.",
    )


def record_of(votes: Votes, sampler: int) -> Smoothing:
    return Smoothing(
        noise_std=votes.noise.std,
        alpha=votes.alpha,
        looks=votes.looks,
        dimension=votes.noise.dimension,
        sampler=sampler,
    )


def shrinking(norm: float, dimension: int) -> str:
    """A sentence on what a norm above 2 costs, with its leading space, or nothing."""
    if norm <= 2:
        return ""
    power = "the square root" if norm == math.inf else f"the power {0.5 - 1 / norm:.3g}"
    return (
        f" Smoothing proves l2 radii, and in {norm_name(norm)} they shrink by {power} of the "
        f"input's size, here {dimension ** (0.5 - 1 / norm):.3g} times."
    )


def smoothing_limits(smoothing: Smoothing, norm: float) -> Iterator[str]:
    yield (
        "It is about the smoothed model, which answers with the class that the model gives most "
        f"often when Gaussian noise of standard deviation {smoothing.noise_std:g} is added to "
        "every input value, before normalisation and without clipping. It says nothing of the "
        f"model run once without noise.{shrinking(norm, smoothing.dimension)}"
    )
    yield (
        f"It is wrong with probability at most {smoothing.alpha:g}. Asking several questions and "
        "keeping the best answer multiplies that."
    )


def smoothing_warnings(votes: Votes, figures: InputFigures, left_open: int) -> Iterator[Notice]:
    """`left_open` inputs could have had more draws when the verdict was settled."""
    noise = votes.noise
    if votes.reach <= votes.epsilon:
        message = (
            f"With this `noise_std` and these `samples`, no radius can exceed "
            f"{figure(votes.reach)}, so no input is certified at `epsilon`."
            f"{shrinking(noise.norm, noise.dimension)}"
        )
        yield Notice(code="epsilon_out_of_reach", message=message)
    elif not figures.certified_accuracy and not left_open:
        message = (
            "No input is certified at `epsilon`. Smoothing proves little unless the model was "
            "trained under the same noise, as by `train_robust` with the recipe `gaussian`."
        )
        yield Notice(code="nothing_certified", message=message)
    if left_open:
        message = (
            f"Drawing stopped once the verdict was settled, with {left_open:,} of the inputs still "
            "open, so the curve is lower than it could be. Without `require`, it goes on."
        )
        yield Notice(code="stopped_early", message=message)
