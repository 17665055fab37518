"""Settle a property in this process, with no service and no signature."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from certmark_core.data.properties import Box, Property
from certmark_core.data.vnnlib import read_property
from certmark_core.jobs.certify_property.posing import Verifier
from certmark_core.jobs.protocol import SHARD_SECONDS
from certmark_core.models.read_model import read_model
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.properties import PropertyStatus
from certmark_core.search import engine
from certmark_core.search.problem import Standing
from certmark_core.search.reduced import Reduced

log = logging.getLogger(__name__)

MAX_WAITING_BYTES = 2**30


@dataclass(frozen=True)
class Settled:
    """`x` is the counterexample. `searched` counts the subproblems that were bounded."""

    status: PropertyStatus
    x: Tensor | None = None
    searched: int = 0


def open_model(path: Path, device: str = "cpu") -> Verifier:
    """A model's file as it stands, with no options."""
    files = [NamedFile(path.name, path)]
    model = read_model(files, ModelOptions(input_range="none"), as_classifier=False)
    verifier = Verifier(model, files, torch.device(device))
    for departure in verifier.opinion.basis.departures:
        log.warning("What ships may differ: %s.", departure.message)
    return verifier


def open_property(path: Path) -> Property:
    return read_property([NamedFile(path.name, path)])


def settle(verifier: Verifier, asked: Property, seconds: float, seed: int = 0) -> Settled:
    """Begin every box, and then take the open ones in turn, for about `seconds` in all."""
    graph, deadline = verifier.model.graph, time.monotonic() + seconds
    asked.require_fit(graph.input_shape, graph.classes)
    fresh, searched, is_stuck = deque(asked.boxes), 0, False
    waiting: deque[tuple[Box, Reduced, Standing]] = deque()
    while (fresh or waiting) and (left := deadline - time.monotonic()) > 0:
        if fresh and _nbytes(waiting) < MAX_WAITING_BYTES:
            standing, net = verifier.begin(box := fresh.popleft(), left, seed)
        else:
            box, net, standing = waiting.popleft()
            assert standing.open is not None
            stretch = min(left, SHARD_SECONDS) if waiting else left
            standing = engine.resume(verifier.problem(box), net, standing.open, stretch)
        searched += standing.searched
        is_stuck |= standing.status == "stuck"
        if standing.status == "violated":
            return Settled("violated", standing.counterexample, searched)
        if standing.status == "open":
            assert net is not None
            waiting.append((box, net, standing))
            # Past the limit, one box is finished before another grows.
            waiting.rotate(_nbytes(waiting) >= MAX_WAITING_BYTES)
    return Settled("unknown" if fresh or waiting or is_stuck else "holds", None, searched)


def _nbytes(waiting: Sequence[tuple[Box, Reduced, Standing]]) -> int:
    return sum(
        net.inputs.nbytes + net.weights.nbytes + standing.open.nbytes
        for _, net, standing in waiting
        if standing.open is not None
    )
