import numpy as np
import pytest
import torch
from scipy import stats

from certmark_core.claims.ownership import false_claims
from certmark_core.graph.graph import INPUT, Graph, Node
from certmark_core.graph.hits import scores
from certmark_core.noise.gaussian import Gaussian
from certmark_core.noise.mollifier import Mollifier
from certmark_core.smoothing.lanes import Lanes
from certmark_core.smoothing.sampler import Draws
from certmark_core.smoothing.selection import Selection
from certmark_core.watermark.schemes import default_count, draw_labels

TRIGGERS, CLASSES, LABEL_DRAWS = 64, 10, 4000


@pytest.fixture(scope="module")
def labels():
    return np.array([draw_labels(seed, TRIGGERS, CLASSES) for seed in range(LABEL_DRAWS)])


def test_labels_are_uniform_and_independent(labels):
    pairs = (labels[:, ::2] * CLASSES + labels[:, 1::2]).ravel()
    assert stats.chisquare(np.bincount(pairs)).pvalue > 1e-4


@pytest.mark.parametrize("classes", [2, 3, 10, 1000])
def test_by_default_ownership_survives_losing_half_the_lead_over_chance(classes):
    count = default_count(classes, 1e-6)
    half_way = int(count * (1 + 1 / classes) / 2)
    assert 10_801 * stats.binom.sf(half_way - 1, count, 1 / classes) <= 1e-6
    assert count <= 200


def innocent(favourite_bias):
    """A linear model behind BatchNorm, made with no sight of any label."""
    rng = torch.Generator().manual_seed(0)
    attrs = {"eps": 1e-5, "momentum": 0.1}
    nodes = (
        Node("%z", "batch_norm", (INPUT, None, None, "mean", "var"), attrs),
        Node("%out", "linear", ("%z", "w", "b")),
    )
    weights = {"w": torch.randn(CLASSES, 8, generator=rng), "b": favourite_bias * torch.eye(10)[4]}
    graph = Graph(nodes, (8,), CLASSES, weights, {"mean": torch.zeros(8), "var": torch.ones(8)})
    return graph, torch.randn(TRIGGERS, 8, generator=rng)


def best_counts(graph, x, labels):
    """For each label draw, the plain count and the smoothed count under many standard settings."""
    selection = Selection.of(graph)
    counts = [(labels == scores(graph, x).argmax(1).numpy()).sum(1)]
    for family, norm in ((Gaussian, 2), (Mollifier, 1), (Mollifier, 3), (Mollifier, np.inf)):
        for std in (0.1, 0.33, 1.0, 3.3, 33):
            draws = Draws(family.with_std(std, norm, selection.dimension), 7, f"{std}", range(256))
            answers = Lanes(selection).map(
                draws, lambda _, w: scores(graph, x, w).argmax(1).numpy()
            )
            matches = np.array([(labels == each).sum(1) for each in answers])
            counts.append(np.sort(matches, axis=0)[-64])
    return np.max(counts, axis=0)


@pytest.mark.parametrize("favourite_bias", [0.0, 1e4], ids=["ordinary", "always one class"])
def test_innocent_models_are_accused_no_more_often_than_the_significance(labels, favourite_bias):
    """The claimant knows the labels, and picks the best noise setting for each draw of them."""
    graph, x = innocent(favourite_bias)
    counts = best_counts(graph, x, labels)
    p = false_claims.p_value(counts, TRIGGERS, CLASSES)
    for significance in (0.05, 0.5, 0.99):
        assert (p <= significance).mean() <= significance
    # That bound is loose, so also hold the counts to the binomial law that it is built on.
    for matches in (8, 10, 12, 14):
        tail = stats.binom.sf(matches - 1, TRIGGERS, 1 / CLASSES)
        assert 0.7 * tail < (counts >= matches).mean() < 5 * tail
