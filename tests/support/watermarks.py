"""Small pieces from which tests of the watermark statistics are put together."""

import numpy as np

from certmark_core.graph.graph import INPUT
from certmark_core.schemas.watermark import CertifyWatermark, Subject
from certmark_core.statistics import Counts
from support.small_networks import Builder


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


def cifar_like(seed):
    """Large enough that 70 inputs take several batches, and every quicker kernel."""
    b = Builder(seed, (1, 32, 32))
    x = b.op("relu", b.batch_norm(b.conv(INPUT, 16, 3, padding=1)))
    branch = b.op("relu", b.conv(x, 4, 1))
    x = b.op("relu", b.op("add", x, b.batch_norm(b.conv(branch, 16, 3, padding=1, groups=2))))
    x = b.op("add", x, b.tensor(16, 1, 1, scale=0.1))
    x = b.op("relu", b.conv(x, 8, 3, stride=2, dilation=2))
    return b.head(b.op("relu", b.linear(b.flat(x), 40)))
