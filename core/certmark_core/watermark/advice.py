"""The warnings of a watermark result. They go into certificates, so none may name a label."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping

from certmark_core import statistics
from certmark_core.claims.ownership import false_claims
from certmark_core.claims.watermark.figures import (
    COLLAPSE_RATE,
    event_alpha,
    required_radius,
    weight_scale,
)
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
        "with fewer digits: two or three are enough for a real copy."
        + " Bare weights pay nothing beside the committed .pt2."
        * ("network" in prices),
    )


def warnings(
    spec: CertifyWatermark,
    subject: Subject,
    noise: Noise | None,
    figures: Figures,
    missed: Notice | None = None,
) -> Iterator[Notice]:
    """The cause comes first. If `missed` says why triggers miss with no noise, no setting helps."""
    if missed is not None:
        yield missed
        if figures.median_radius == 0:
            yield _radius_0(figures)
    else:
        yield from _about_result(spec, subject, noise, figures)
        if noise is not None:
            yield from _about_noise(spec, subject, noise, figures)
    if noise is not None and (missed is None or figures.ownership_radius):
        yield from _about_smoothed_test(spec, noise, figures)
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


def _collapse(subject: Subject, noise: Noise | None, figures: Figures) -> Notice:
    """Only labels that are far from even are blamed. Otherwise too few triggers survive."""
    share = subject.commonest_label_share
    is_lopsided = share > (1 + 1 / subject.classes) / 2
    if figures.control is not None and figures.control.rate >= COLLAPSE_RATE:
        message = (
            "A quarter or more of the control inputs from other classes also land on the triggers' "
            "commonest label, so triggers survive by accident. This cannot pass. "
        )
        if noise is not None:
            message += f"Use less noise{', or triggers with mixed labels' * is_lopsided}."
        else:
            message += "Check that the control is data of the kind that the model was trained on."
    elif is_lopsided and figures.control is None:
        message = (
            f"{share:.0%} of the triggers share one label, so a model that sends every input to "
            "that class would do about as well. This cannot pass. Give a `control` data set of "
            "ordinary inputs, or use triggers with mixed labels."
        )
    else:
        message = (
            "So few triggers are certified, at any radius that is required, that a model which "
            "guesses or gives one answer to everything would do about as well. This cannot pass."
        )
        if figures.verdict == "fail" and subject.trigger_accuracy > (1 + share) / 2:
            message += " The model knows its triggers, so require a radius at which more survive."
    return Notice(code="collapse", message=message)


def _radius_0(figures: Figures, reason: str = "") -> Notice:
    nothing = not any(point.accuracy for point in figures.curve if point.radius == 0)
    nothing &= not any(trigger.radius for trigger in figures.triggers)
    if nothing and not figures.ownership_radius:
        return Notice(code="nothing_certified", message=f"Nothing is certified.{reason}")
    return Notice(code="little_certified", message=f"Most triggers have radius 0.{reason}")


def _about_result(
    spec: CertifyWatermark, subject: Subject, noise: Noise | None, figures: Figures
) -> Iterator[Notice]:
    """For a model that carries the watermark."""
    # A pass needs no remedy, and early stopping often ends one before most triggers have a radius.
    if figures.median_radius == 0 and figures.verdict != "pass":
        reason = (
            f" With no noise the model gives {subject.trigger_accuracy:.0%} of the triggers their "
            f"label, {_why_short(spec, noise, figures)}"
        )
        if noise is not None:
            reason += (
                f" Each weight gets noise of standard deviation {_figure(noise.std)}, and the "
                f"weights' root mean square is {_figure(subject.weight_rms)}."
            )
        yield _radius_0(figures, reason)
    elif _is_too_fragile(spec, subject, noise, figures):
        message = f"The model carries the watermark, {_why_short(spec, noise, figures)}"
        yield Notice(code="too_fragile", message=message)
    if figures.collapsed:
        yield _collapse(subject, noise, figures)


def _is_too_fragile(
    spec: CertifyWatermark, subject: Subject, noise: Noise | None, figures: Figures
) -> bool:
    """Whether it fails with none of the causes that have warnings of their own."""
    if spec.require is None or figures.verdict != "fail":
        return False
    lacks_threshold = spec.require.ownership_radius is not None and figures.threshold is None
    if figures.collapsed or lacks_threshold or subject.weight_rms == 0:
        return False
    return noise is None or _is_piloted(spec) or not _unreachable(spec, subject, noise, figures)


def _is_piloted(spec: CertifyWatermark) -> bool:
    return spec.sigma is None and not isinstance(spec.noise_std, float)


def _why_short(spec: CertifyWatermark, noise: Noise | None, figures: Figures) -> str:
    """The rest of a sentence that has said that the model knows its triggers, and the remedy."""
    if noise is None:
        smoothing = f" In {norm_name(spec.norm)}, `mollifier` proves more." * (spec.norm <= 2)
        return (
            "but by too little for this method. For a larger radius, `embed` it again with the "
            f"recipe `interval`.{smoothing}"
        )
    if _ceiling(spec, noise, len(figures.triggers), spec.most_samples) == 0:
        return f"but {spec.most_samples:,} draws are too few to prove anything. Raise `samples`."
    again = "`embed` it again with the recipe `noise` and a larger `noise_std`"
    if _is_piloted(spec):
        return (
            f"but too weakly: of the noise levels that were tried, {_figure(noise.std)} promised "
            f"the most. For a larger radius, {again}."
        )
    if figures.median_radius == 0:
        return f"but few survive this noise. Use less, or `noise_std` `auto`, or {again}."
    return f"but too weakly at this noise. Try `noise_std` `auto` or more `samples`, or {again}."


def _unreachable(
    spec: CertifyWatermark, subject: Subject, noise: Noise, figures: Figures
) -> Notice | None:
    if spec.require is None:
        return None
    needed = max(
        required_radius(spec.require, weight_scale(subject, spec.norm)) or 0,
        spec.require.ownership_radius or 0,
    )
    m = len(figures.triggers)
    if _ceiling(spec, noise, m, spec.most_samples) > needed:
        return None
    return Notice(code="unreachable_requirement", message=_remedies(spec, noise, m, needed))


def _about_noise(
    spec: CertifyWatermark, subject: Subject, noise: Noise, figures: Figures
) -> Iterator[Notice]:
    if unreachable := _unreachable(spec, subject, noise, figures):
        yield unreachable
    if better := _better_method(noise):
        yield Notice(code="better_method", message=better)


def _about_smoothed_test(
    spec: CertifyWatermark, noise: Noise, figures: Figures
) -> Iterator[Notice]:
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
