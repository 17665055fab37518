"""The warnings of a watermark result. They go into certificates, so none may name a label."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping

from certmark_core import statistics
from certmark_core.claims.ownership import false_claims
from certmark_core.claims.watermark.figures import event_alpha, required_radius, weight_scale
from certmark_core.noise.families import FAMILIES
from certmark_core.noise.law import Noise
from certmark_core.schemas.base import Notice, norm_name
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.watermark import MAX_SAMPLES, CertifyWatermark, Figures, Subject

UPLOADED_LABELS = Notice(
    code="uploaded_labels",
    message="These labels were not drawn by this service or one that it trusts. Labels chosen "
    "with a model in view can frame any model, so they give no p-value. Use `make_triggers` for "
    "triggers that can prove ownership.",
)


def reading_notice(prices: Mapping[str, float], threshold: int | None) -> Notice:
    """`prices` are those of `reading_price`, and `threshold` the matches needed with them."""
    needed = f"{threshold:,} matches are needed" if threshold else "no number of matches is enough"
    return Notice(
        code="reading_paid",
        message=f"The commitment did not fix this model's {', '.join(prices)}, so an ownership "
        f"test multiplies p by 10^{sum(prices.values()):.1f}, and {needed}. Options cost nothing "
        "if they are those of the `model` given to `make_triggers`. A `mean` or `std` costs less "
        "with fewer digits: two or three are enough for a real copy.",
    )


def warnings(
    spec: CertifyWatermark, subject: Subject, noise: Noise | None, figures: Figures
) -> Iterator[Notice]:
    yield from _about_result(spec, subject, noise, figures)
    if noise is not None:
        yield from _about_noise(spec, subject, noise, figures)
    yield from _about_scope(spec, subject, figures)


def required_threshold(count: int, classes: int, significance: float) -> int:
    """The matches that prove ownership. Refuses a trigger set too small to have such a number."""
    threshold = false_claims.threshold(count, classes, significance)
    if threshold is None:
        raise InputError("too_few_triggers", *_too_few_triggers(count, classes, significance))
    return threshold


def _too_few_triggers(count: int, classes: int, significance: float) -> tuple[str, str]:
    """The cause and the remedy."""
    return (
        f"With {classes} classes, even {count} matches of {count} triggers would not reach the "
        f"significance {significance:g}.",
        f"Use at least {false_claims.fewest_triggers(classes, significance)} triggers, and "
        "preferably a few times as many, or a larger `significance`.",
    )


def _about_result(
    spec: CertifyWatermark, subject: Subject, noise: Noise | None, figures: Figures
) -> Iterator[Notice]:
    if figures.collapsed and figures.control is not None:
        yield Notice(
            code="collapse",
            message="A quarter or more of the control inputs from other classes also "
            "land on the triggers' commonest label, so triggers survive by accident. This cannot "
            "pass. Use less noise, or triggers with mixed labels.",
        )
    elif figures.collapsed:
        yield Notice(
            code="collapse",
            message=f"{subject.commonest_label_share:.0%} of the triggers share one label, so a "
            "model that sends every input to that class would do as well. This cannot pass. "
            "Give a `control` data set of ordinary inputs, or use triggers with mixed labels.",
        )
    # A pass needs no remedy, and early stopping often ends one before most triggers have a radius.
    if figures.median_radius == 0 and figures.verdict != "pass":
        reason = f"With no noise the model gives {subject.trigger_accuracy:.0%} of the triggers "
        if subject.trigger_accuracy < 0.5:
            reason += "their label: it does not carry this watermark, or it is read wrongly."
        elif noise is not None:
            reason += "their label. Use less noise or more draws, or embed with more noise."
        else:
            reason += "their label, but by too little for this method."
        if noise is not None:
            reason += (
                f" Each weight gets noise of standard deviation {_figure(noise.std)}, and the "
                f"weights' root mean square is {_figure(subject.weight_rms)}."
            )
        nothing = not any(point.accuracy for point in figures.curve if point.radius == 0)
        nothing &= not any(trigger.radius for trigger in figures.triggers)
        if nothing and not figures.ownership_radius:
            yield Notice(code="nothing_certified", message=f"Nothing is certified. {reason}")
        else:
            yield Notice(code="little_certified", message=f"Most triggers have radius 0. {reason}")


def _about_noise(
    spec: CertifyWatermark, subject: Subject, noise: Noise, figures: Figures
) -> Iterator[Notice]:
    m = len(figures.triggers)
    if spec.require is not None:
        needed = max(
            required_radius(spec.require, weight_scale(subject, spec.norm)) or 0,
            spec.require.ownership_radius or 0,
        )
        if _ceiling(spec, noise, m, spec.most_samples) <= needed:
            yield Notice(code="unreachable_requirement", message=_remedies(spec, noise, m, needed))

    if better := _better_method(noise):
        yield Notice(code="better_method", message=better)
    standard = false_claims.is_standard(noise) and spec.parameters is None
    if figures.threshold is not None and not standard:
        yield Notice(
            code="nonstandard_noise",
            message="This is not a standard noise setting, so a suspect can be given only the "
            "plain ownership test, which the ownership radius does not cover. A standard setting "
            "perturbs all weights, with Gaussian noise or a mollifier in l1, l2, l3 or l∞, and a "
            "`noise_std` of two significant digits from 0.0001 to 99.",
        )


def _about_scope(spec: CertifyWatermark, subject: Subject, figures: Figures) -> Iterator[Notice]:
    if spec.method == "approximate":
        yield Notice(
            code="estimate",
            message="These radii are estimates, so there is no verdict and no certificate.",
        )
    elif figures.threshold is None and not subject.log10_reading_price:
        reason = _too_few_triggers(len(figures.triggers), subject.classes, spec.significance)
        yield Notice(
            code="too_few_triggers", message=" ".join(("There is no ownership radius.", *reason))
        )
    if spec.require and spec.require.relative_radius is not None and subject.weight_rms == 0:
        yield Notice(
            code="no_scale",
            message="The perturbed weights are all zero, so they have no relative radius, and "
            "this cannot pass. Require a `radius`, or choose other `parameters`.",
        )
    if spec.seed is not None:
        yield Notice(
            code="replay",
            message="Whoever knows a seed can fit a model to its draws, so a job with a `seed` "
            "has no verdict and no certificate.",
        )
    if spec.parameters is not None:
        yield Notice(
            code="chosen_parameters",
            message=f"The radii cover changes to the {len(subject.perturbed)} chosen tensors "
            "only. Any change to another tensor is outside them.",
        )
    if subject.labels == "uploaded":
        yield UPLOADED_LABELS


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= value < 1e15 else f"{value:.3g}"


def _ceiling(spec: CertifyWatermark, noise: Noise, triggers: int, samples: int) -> float:
    """The radius that `samples` draws would prove if every one hit."""
    alpha = event_alpha(spec, triggers, samples)
    return float(noise.radius(statistics.lower_bound(samples, samples, alpha)))


def _round_up(value: float) -> float:
    """The next number of two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return false_claims.two_digits((math.floor(value / unit) + 1) * unit)


def _remedies(spec: CertifyWatermark, noise: Noise, triggers: int, needed: float) -> str:
    ceiling = _ceiling(spec, noise, triggers, spec.most_samples)
    remedies = []
    if ceiling > 0:
        # Every radius is proportional to the noise.
        std = _round_up(noise.std * needed / ceiling)
        remedies.append(f"`noise_std` {std:g} or more, if the watermark survives that much noise")
    more = range(spec.most_samples, MAX_SAMPLES + 1)
    at = bisect_left(more, True, key=lambda n: _ceiling(spec, noise, triggers, n) > needed)
    if at < len(more):
        remedies.append(f"`samples` {more[at]} or more")
    return (
        f"Even if every draw hit, noise {_figure(noise.std)} and {spec.most_samples:,} draws would "
        f"prove a radius of only {ceiling:.3g}, and the requirement needs more than {needed:.3g}. "
        f"It could be proved with {', or with '.join(remedies) or 'more noise and more draws'}."
    )


def _better_method(noise: Noise) -> str | None:
    """Advice, when another family proves plainly more from the same noise level and hits."""
    rivals = (each.with_std(noise.std, noise.norm, noise.dimension) for each in FAMILIES.values())
    best = max(rivals, key=lambda rival: float(rival.radius(0.99)))
    method, gain = best.methods[0][0], float(best.radius(0.99) / noise.radius(0.99))
    advice = []
    if gain >= 1.15:
        advice.append(
            f"At the same noise per weight and hit rate, `{method}` proves about {gain:.3g} times "
            f"this radius in {norm_name(noise.norm)}."
        )
    if noise.norm > 3:
        advice.append(
            "Smoothing proves little in high norms: `interval` proves far more for a shallow "
            "model that was embedded with the `interval` recipe."
        )
    return " ".join(advice) or None
