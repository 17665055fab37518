"""When a sampling job may stop."""

from certmark_core.schemas.watermark import CertifyWatermark, Subject
from certmark_core.statistics import confidence
from certmark_core.statistics.counts import Counts
from certmark_core.statistics.figures import control_counts, is_collapsed, meets, weight_scale
from certmark_core.statistics.noise import Noise
from certmark_core.statistics.radii import smoothed


def next_look(spec: CertifyWatermark, subject: Subject, noise: Noise, counts: Counts) -> int | None:
    """The number of draws to reach next, or None to stop. `counts` are of draws 0, 1, 2, …

    A job stops only at one of its looks, each of which has paid for its share of alpha.
    """
    looks = confidence.looks(spec.most_samples, stop_early=spec.stops_early)
    later = [look for look in looks if look > counts.draws]
    if not later:
        return None
    if counts.draws not in looks or spec.require is None:
        return later[0]

    scale = weight_scale(subject, spec.norm)
    radii = smoothed(spec, subject, noise, counts)
    control = control_counts(counts.control_landed, counts.control_tried)
    if meets(spec.require, radii, scale) and not is_collapsed(subject, radii, control):
        return None
    # If every further draw hit, the last look would give the best bounds.
    at_best = counts + Counts.perfect(len(counts.hits), later[-1] - counts.draws)
    return later[0] if meets(spec.require, smoothed(spec, subject, noise, at_best), scale) else None
