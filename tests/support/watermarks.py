"""Small pieces from which tests of the watermark statistics are put together."""

import numpy as np

from certmark_core.schemas.watermark import CertifyWatermark, Subject
from certmark_core.statistics.counts import Counts


def spec(**fields):
    return CertifyWatermark(**{"model": "m", "triggers": "t"} | fields)


def subject(**fields):
    usual = {
        "dimension": 100,
        "weight_rms": 0.2,
        "classes": 10,
        "labels": "uploaded",
        "commonest_label_share": 0.15,
        "trigger_accuracy": 1.0,
        "perturbed": ("w",),
        "fixed": (),
    }
    return Subject(**usual | fields)


def counts_of(hit):
    """From a boolean array of draws by triggers."""
    histogram = np.bincount(hit.sum(1), minlength=hit.shape[1] + 1)
    return Counts(hits=hit.sum(0).tolist(), histogram=histogram.tolist())
