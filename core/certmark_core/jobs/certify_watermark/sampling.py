"""The three methods that count hits under noise: an optional pilot, then rounds of draws."""

from dataclasses import replace

import numpy as np

from certmark_core.jobs.certify_watermark.ends import begin, conclude, open_trial
from certmark_core.jobs.pacing import draws_per_shard, tapering_range
from certmark_core.jobs.protocol import Finished, Inputs, JobKind, Json, Outcome, Round, split_range
from certmark_core.schemas.base import Schema
from certmark_core.schemas.watermark import CertifyWatermark, Subject
from certmark_core.smoothing import sampler
from certmark_core.smoothing.sampler import Draws
from certmark_core.statistics.counts import Counts
from certmark_core.statistics.figures import control_counts
from certmark_core.statistics.noise import Noise, family_of
from certmark_core.statistics.radii import smoothed
from certmark_core.statistics.stopping import next_look
from certmark_core.watermark import pilot

PRECISION = (
    "noise drawn in float64, added to weights or to a linear layer's outputs, and rounded once; "
    "network in float32 without TF32"
)

_PILOT_PROGRESS = 0.2
_MISS = -1e30


class State(Schema):
    """`sigma` is None while the pilot is at `stage`, and frozen before draw 0."""

    subject: Subject
    sampler: int
    shard_size: int
    sigma: float | None
    stage: int = 0
    counts: Counts


def _seed(spec: CertifyWatermark, inputs: Inputs) -> int:
    return inputs.seed if spec.seed is None else spec.seed


def _at_std(spec: CertifyWatermark, std: float, dimension: int) -> Noise:
    return family_of(spec.method).with_std(std, spec.norm, dimension)


def _start(spec: CertifyWatermark, inputs: Inputs) -> State:
    version = spec.sampler or sampler.VERSION
    sampler.require_version(version)
    trial, subject = begin(spec, inputs)
    sigma = spec.sigma
    if isinstance(spec.noise_std, float):
        sigma = _at_std(spec, spec.noise_std, subject.dimension).sigma
    noise = _at_std(spec, subject.weight_rms or 1.0, subject.dimension)
    return State(
        subject=subject,
        sampler=version,
        shard_size=draws_per_shard(trial, noise if sigma is None else replace(noise, sigma=sigma)),
        sigma=sigma,
        counts=Counts.perfect(len(trial.y), 0),
    )


def _pilot_round(state: State, best: float) -> Round:
    draws, levels = pilot.STAGES[state.stage][0], pilot.levels(state.stage, best)
    together = max(1, state.shard_size // draws)
    shards = [
        {"sampler": state.sampler, "pilot": levels[at : at + together], **part}
        for at in range(0, len(levels), together)
        for part in split_range(0, draws, state.shard_size)
    ]
    progress = _PILOT_PROGRESS * (state.stage + 1) / len(pilot.STAGES)
    return Round(shards, state.model_dump(mode="json"), progress, "choosing the noise")


def _best_level(spec: CertifyWatermark, state: State, finished: Finished) -> float:
    rows: dict[float, list[list[float]]] = {}
    for answer in finished.answers:
        for std, margins in zip(answer["levels"], answer["margins"], strict=True):
            rows.setdefault(std, []).extend(margins)
    return max(rows, key=lambda std: pilot.promise(spec, state.subject, std, np.array(rows[std])))


def advance(spec: CertifyWatermark, inputs: Inputs, finished: Finished | None) -> Round | Outcome:
    state = _start(spec, inputs) if finished is None else State.model_validate(finished.state)
    subject, sigma, counts = state.subject, state.sigma, state.counts
    if sigma is None:
        if finished is None:
            return _pilot_round(state, subject.weight_rms)
        best = _best_level(spec, state, finished)
        if state.stage + 1 < len(pilot.STAGES):
            return _pilot_round(state.model_copy(update={"stage": state.stage + 1}), best)
        sigma = _at_std(spec, best, subject.dimension).sigma
    elif finished is not None:
        counts = sum(map(Counts.model_validate, finished.answers), counts)

    noise = family_of(spec.method)(sigma, spec.norm, subject.dimension)
    if (look := next_look(spec, subject, noise, counts)) is not None:
        parts = tapering_range(counts.draws, look, state.shard_size)
        piloted = _PILOT_PROGRESS if state.stage else 0.0
        return Round(
            [{"sampler": state.sampler, "sigma": sigma, **part} for part in parts],
            state.model_copy(update={"sigma": sigma, "counts": counts}).model_dump(mode="json"),
            piloted + (1 - piloted) * parts[-1]["stop"] / spec.most_samples,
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


def run(spec: CertifyWatermark, shard: Json, inputs: Inputs) -> Json:
    sampler.require_version(shard["sampler"])
    trial, seed = open_trial(spec, inputs), _seed(spec, inputs)
    dimension, indices = trial.selection.dimension, range(shard["start"], shard["stop"])
    if "pilot" in shard:
        margins = [
            trial.margins(Draws(_at_std(spec, std, dimension), seed, "pilot", indices))
            for std in shard["pilot"]
        ]
        return {"levels": shard["pilot"], "margins": np.maximum(margins, _MISS).tolist()}
    noise = family_of(spec.method)(shard["sigma"], spec.norm, dimension)
    return trial.count(Draws(noise, seed, "certify", indices)).model_dump(mode="json")


KIND = JobKind(CertifyWatermark, advance, run)
