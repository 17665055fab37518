"""What each view sees through, and that none of them favours any key."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from certmark_core.data.dataset import Dataset
from certmark_core.fingerprint.disguise import disguised
from certmark_core.fingerprint.key import Key
from certmark_core.fingerprint.marking import Marked, marked_weights
from certmark_core.fingerprint.scoring import scores
from certmark_core.fingerprint.views import answers
from certmark_core.fingerprint.views.alignment import align
from certmark_core.graph.hits import scores as outputs
from certmark_core.models.networks import plain_network
from certmark_core.models.stored.tensors import StoredTensor
from certmark_core.training.loop import Checkpoint
from support.model_files import capture, mlp, unsettled
from support.small_networks import NETWORKS

KEYS = [Key(number.to_bytes(32)) for number in range(2001)]


def stored(weights):
    return {name: StoredTensor.of(each, None) for name, each in weights.items() if each.ndim > 1}


def shapes_of(graph):
    return {name: each.shape for name, each in stored(graph.weights).items()}


def copy_of(graph, key=KEYS[0], strength=0.3):
    marked = Marked(tensors=shapes_of(graph), tied={})
    return replace(graph, weights=marked_weights(graph.weights, marked, key, strength))


def views(original, suspect):
    found = stored(suspect)
    aligned = align(stored(original.weights), found).source(found, shapes_of(original))
    plain = {"values": found.get, "signs": found.get}
    return plain | {"aligned_values": aligned, "aligned_signs": aligned}


def scored(original, suspect):
    return scores(views(original, suspect), shapes_of(original), KEYS[:1])[0]


def normalised():
    def layer(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    layers = (*layer(3, 16), *layer(16, 16), *layer(16, 16), *layer(16, 24))
    return unsettled(
        nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 5))
    )


MODULES = {
    "flattened": (lambda: plain_network((3, 8, 16), (256, 40, 10), "relu"), (3, 16, 16)),
    "tanh": (lambda: mlp(50, 80, 80, 80, 4, activation=nn.Tanh), (50,)),
    "normalised": (normalised, (3, 16, 16)),
}


def graph_of(name):
    torch.manual_seed(0)
    build, shape = MODULES[name]
    return capture(build().eval(), shape)


@pytest.mark.parametrize("name", sorted(NETWORKS.keys() - {"exported", "convolutional"}))
def test_a_disguise_keeps_the_function_and_moves_the_weights(name):
    graph = NETWORKS[name](0)
    hidden, x = disguised(graph, seed=1), torch.rand(20, *graph.input_shape)
    torch.testing.assert_close(outputs(hidden, x), outputs(graph, x), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(hidden.weights["w0"], graph.weights["w0"], atol=0.1)


@pytest.mark.parametrize("name", MODULES)
def test_alignment_sees_through_a_disguise_new_names_and_transposes(name):
    original = graph_of(name)
    copy = copy_of(original)
    hidden = disguised(copy, seed=1).weights.values()
    renamed = {f"t{-at}": w.T if w.ndim == 2 else w for at, w in enumerate(hidden)}

    plain, found = scored(original, copy.weights), scored(original, renamed)

    assert abs(scored(original, disguised(copy, seed=1).weights)["signs"]) < 5
    assert found["aligned_signs"] == pytest.approx(plain["signs"], rel=0.02)
    assert plain["signs"] > 15


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_a_score_is_the_same_at_any_scale_and_skips_what_is_not_finite(scale):
    original = graph_of("tanh")
    weights = copy_of(original).weights
    wanted = scored(original, weights)["values"]
    odd = {name: each * scale for name, each in weights.items()}
    assert scored(original, odd)["values"] == pytest.approx(wanted)
    odd["0.weight"][0, :2] = torch.tensor([math.nan, math.inf])
    assert scored(original, odd)["values"] == pytest.approx(wanted, rel=0.01)


def test_weights_whose_squares_underflow_score_nothing():
    original = graph_of("tanh")
    tiny = {name: each.double() * 1e-170 for name, each in copy_of(original).weights.items()}
    found = scored(original, tiny)
    assert (found["values"], found["signs"]) == (0, 0)


def fitted(original, suspect):
    x = np.random.default_rng(0).random((200, *original.input_shape), np.float32)
    probes, cpu = Dataset(x, np.zeros(200, np.int64), None), torch.device("cpu")
    theirs, ours = (
        answers.centred_scores(g, probes, slice(None), cpu) for g in (suspect, original)
    )
    fit = answers.fitting(original, shapes_of(original), probes, answers.scaled_like(theirs, ours))
    return stored(fit.run(Checkpoint.start(fit.graph), answers.STEPS).weights).get


@pytest.mark.parametrize("suspect", ["the original", "another's copy", "a stranger"])
def test_two_thousand_keys_stay_within_the_tail_bound_in_every_view(suspect):
    original = capture(mlp(20, 40, 10), (20,))
    graph = {
        "the original": original,
        "another's copy": disguised(copy_of(original), seed=0),
        "a stranger": capture(mlp(20, 40, 10, seed=1), (20,)),
    }[suspect]
    sources = views(original, graph.weights) | {"answers": fitted(original, graph)}
    found = scores(sources, shapes_of(original), KEYS[1:])
    for view in sources:
        z = np.array([each[view] for each in found])
        for t in (1.5, 2, 2.5, 3, 4.5):
            assert (abs(z) >= t).mean() <= 2 * math.exp(-t * t / 2), (view, t)
        # The variance is exactly 1 unless φ is 0, and 2,000 draws estimate it to about 3%.
        assert z.var() == pytest.approx(1, abs=0.15) or not z.any()
        assert z.any() or (suspect, view[:7]) in [
            ("a stranger", "aligned"),
            ("the original", "answers"),
        ]
