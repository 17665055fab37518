import math

import pytest
import torch

from certmark_core.bounds.linear.forward import METHODS
from certmark_core.bounds.linear.network import Network
from certmark_core.bounds.regions import Ball
from certmark_core.robustness import certify
from certmark_core.robustness.certify import Prover
from certmark_core.robustness.counterexamples import refutes
from certmark_core.robustness.input_attacks import lost_margin, pgd
from support.small_networks import dense, examples

GRAPH = dense(3)
X, LABELS = examples(GRAPH, 40)


def prover(norm, epsilon):
    return Prover(Network(GRAPH.to("cpu", torch.float64)), X.double(), LABELS, Ball(norm, epsilon))


def test_best_is_the_largest_radius_and_stops_at_epsilon():
    each = [prover(math.inf, 0.1).at_epsilon([name]) for name in METHODS]
    best = prover(math.inf, 0.1).at_epsilon(list(METHODS))
    failures = torch.stack([~proofs.certified for proofs in each]).long().cumprod(0).sum(0)
    torch.testing.assert_close(best.radius, torch.stack([proofs.radius for proofs in each]).amax(0))
    assert best.calls.tolist() == (failures + 1).clamp_max(len(METHODS)).tolist()
    assert len(best.calls.unique()) > 1


@pytest.mark.parametrize("norm", [1, 2, math.inf])
def test_search_finds_what_plain_bisection_finds_in_fewer_calls(norm):
    low, high = torch.zeros(len(X)).double(), torch.full((len(X),), 0.8).double()
    for _ in range(12):
        middle = (low + high) / 2
        held = prover(norm, middle).at_epsilon(["fastlin"]).certified
        low, high = middle.where(held, low), high.where(held, middle)

    proofs = prover(norm, 0.8).search(["fastlin"], 12)

    torch.testing.assert_close(proofs.radius, low, atol=0.8 / 2**12 * 1.01, rtol=0)
    assert proofs.calls.double().mean() < 12


@pytest.mark.parametrize("norm", [1, 1.5, 2, math.inf])
def test_no_attack_succeeds_inside_a_searched_radius(norm):
    radius = prover(norm, 1.0).search(list(METHODS), 8).radius

    def broken(ball):
        points = pgd(GRAPH, X, LABELS, ball, steps=30, loss=lost_margin)
        return refutes(GRAPH, points, X, LABELS, ball).sum()

    assert broken(Ball(norm, radius)) == 0
    assert broken(Ball(norm, 1.5 * radius)) > 0


def test_search_certifies_at_epsilon_what_a_single_try_does():
    once, searched = prover(2, 0.2).at_epsilon(["fastlin"]), prover(2, 0.2).search(["fastlin"], 8)
    assert 0 < once.certified.sum() < len(X)
    assert searched.certified.tolist() == once.certified.tolist()


def test_the_batch_halves_when_memory_runs_out_and_every_proof_is_kept(monkeypatch):
    epsilon, methods = torch.linspace(0.02, 0.4, len(X)).double(), ["ibp", "crown"]
    wanted, room, refused = prover(2, epsilon).search(methods, 4), 12, []
    margin_planes = certify.margin_planes

    def short_of_memory(network, region, *rest):
        if len(region.x) > room:
            refused.append(len(region.x))
            raise torch.OutOfMemoryError
        return margin_planes(network, region, *rest)

    monkeypatch.setattr(certify, "margin_planes", short_of_memory)
    found = prover(2, epsilon).search(methods, 4)
    assert refused == [40, 20]
    torch.testing.assert_close(vars(found), vars(wanted))
    assert 0 < found.certified.sum() < len(X)
    room = 0
    with pytest.raises(torch.OutOfMemoryError):
        prover(2, epsilon).at_epsilon(methods)
