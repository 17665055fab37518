"""The three methods that count hits under noise: an optional pilot, then rounds of draws."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from certmark_core.claims.watermark.figures import control_counts, next_look, smoothed
from certmark_core.jobs.certify_watermark.shared_steps import begin, conclude, open_trial
from certmark_core.jobs.pacing import draws_per_shard, tapering_range
from certmark_core.jobs.protocol import Finished, Inputs, Outcome, Round, Span, typed_kind
from certmark_core.jobs.under_noise import require_runtime_agrees
from certmark_core.noise.families import family_of
from certmark_core.noise.law import Noise
from certmark_core.schemas.base import Schema
from certmark_core.schemas.statement import Basis
from certmark_core.schemas.watermark import CertifyWatermark, Subject
from certmark_core.smoothing import sampler
from certmark_core.smoothing.sampler import Draws
from certmark_core.statistics import Counts
from certmark_core.watermark import pilot

PRECISION = (
    "noise drawn in float64, added to weights or to a linear layer's outputs, and rounded once; "
    "network in float32 without TF32"
)

_PILOT_PROGRESS = 0.2
_MISS = -1e30


class SamplingState(Schema):
    """`sigma` is None until the pilot, now at `stage`, has chosen it. No draw counts before."""

    subject: Subject
    sampler: int
    shard_size: int
    sigma: float | None
    stage: int = 0
    counts: Counts


class PilotShard(Span):
    """These draws at each standard deviation in `pilot`."""

    sampler: int
    pilot: list[float]


class PilotMargins(Schema):
    """`margins` is indexed by level, draw and trigger."""

    levels: list[float]
    margins: list[list[list[float]]]


class DrawShard(Span):
    """`basis` names any runtime that some of the draws are also run in."""

    sampler: int
    sigma: float
    basis: Basis | None = None


def _seed(spec: CertifyWatermark, inputs: Inputs) -> int:
    return inputs.seed if spec.seed is None else spec.seed


def _at_std(spec: CertifyWatermark, std: float, dimension: int) -> Noise:
    return family_of(spec.method).with_std(std, spec.norm, dimension)


def _start(spec: CertifyWatermark, inputs: Inputs) -> SamplingState:
    version = spec.sampler or sampler.VERSION
    sampler.require_version(version)
    trial, subject = begin(spec, inputs)
    sigma = spec.sigma
    if isinstance(spec.noise_std, float):
        sigma = _at_std(spec, spec.noise_std, subject.dimension).sigma
    noise = _at_std(spec, subject.weight_rms or 1.0, subject.dimension)
    if sigma is None:
        size = draws_per_shard(trial, noise)
    else:
        size = draws_per_shard(trial, replace(noise, sigma=sigma), spec.most_samples)
    return SamplingState(
        subject=subject,
        sampler=version,
        shard_size=size,
        sigma=sigma,
        counts=Counts.perfect(len(trial.y), 0),
    )


def _pilot_round(state: SamplingState, best: float) -> Round[SamplingState, PilotShard]:
    draws, levels = pilot.STAGES[state.stage][0], pilot.levels(state.stage, best)
    together = max(1, state.shard_size // draws)
    shards = [
        PilotShard(sampler=state.sampler, pilot=levels[at : at + together], **dict(part))
        for at in range(0, len(levels), together)
        for part in Span.split(0, draws, state.shard_size)
    ]
    progress = _PILOT_PROGRESS * (state.stage + 1) / len(pilot.STAGES)
    return Round(shards, state, progress, "choosing the noise")


def _best_level(spec: CertifyWatermark, subject: Subject, answers: Sequence[PilotMargins]) -> float:
    rows: dict[float, list[list[float]]] = {}
    for answer in answers:
        for std, margins in zip(answer.levels, answer.margins, strict=True):
            rows.setdefault(std, []).extend(margins)
    return max(rows, key=lambda std: pilot.promise(spec, subject, std, np.array(rows[std])))


def advance(
    spec: CertifyWatermark,
    inputs: Inputs,
    finished: Finished[SamplingState, PilotMargins | Counts] | None,
) -> Round[SamplingState, PilotShard | DrawShard] | Outcome:
    state = _start(spec, inputs) if finished is None else finished.state
    subject, sigma, counts = state.subject, state.sigma, state.counts
    if sigma is None:
        if finished is None:
            return _pilot_round(state, subject.weight_rms)
        best = _best_level(spec, subject, finished.answers_of(PilotMargins))
        if state.stage + 1 < len(pilot.STAGES):
            return _pilot_round(state.model_copy(update={"stage": state.stage + 1}), best)
        sigma = _at_std(spec, best, subject.dimension).sigma
    elif finished is not None:
        counts = sum(finished.answers_of(Counts), counts)

    noise = family_of(spec.method)(sigma, spec.norm, subject.dimension)
    if (look := next_look(spec, subject, noise, counts)) is not None:
        parts = tapering_range(counts.draws, look, state.shard_size)
        piloted = _PILOT_PROGRESS if state.stage else 0.0
        shard = partial(DrawShard, sampler=state.sampler, sigma=sigma, basis=subject.basis)
        return Round(
            [shard(**dict(part)) for part in parts],
            state.model_copy(update={"sigma": sigma, "counts": counts}),
            piloted + (1 - piloted) * parts[-1].stop / spec.most_samples,
            "drawing noise",
        )
    return conclude(
        spec,
        inputs,
        subject,
        smoothed(spec, subject, noise, counts),
        "probabilistic",
        control_counts(counts.control_landed, counts.control_tried),
        noise,
        samples=counts.draws,
        histogram=counts.histogram,
        alpha=spec.alpha,
        seed=_seed(spec, inputs),
        sampler=state.sampler,
        precision=PRECISION,
    )


def run(
    spec: CertifyWatermark, shard: PilotShard | DrawShard, inputs: Inputs
) -> PilotMargins | Counts:
    sampler.require_version(shard.sampler)
    trial, seed = open_trial(spec, inputs), _seed(spec, inputs)
    dimension, indices = trial.selection.dimension, range(shard.start, shard.stop)
    if isinstance(shard, DrawShard):
        noise = family_of(spec.method)(shard.sigma, spec.norm, dimension)
        counts = trial.count(draws := Draws(noise, seed, "certify", indices))
        require_runtime_agrees(trial, draws, shard.basis, inputs)
        return counts
    margins = [
        trial.margins(Draws(_at_std(spec, std, dimension), seed, "pilot", indices))
        for std in shard.pilot
    ]
    return PilotMargins(levels=shard.pilot, margins=np.maximum(margins, _MISS).tolist())


SAMPLING = typed_kind(advance, run)
