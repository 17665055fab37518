"""The `certify_property` job: search each box of a property, in rounds, until it is settled."""

import time
from dataclasses import dataclass

import numpy as np
import torch

from certmark_core.claims.properties import draft_certificate, verdict_of
from certmark_core.data.properties import Property
from certmark_core.graph.open_batch import ONE_AT_A_TIME
from certmark_core.jobs import search_rounds
from certmark_core.jobs.certify_property.posing import Verifier
from certmark_core.jobs.drafting import versions
from certmark_core.jobs.protocol import Finished, Inputs, Outcome, Round, typed_kind
from certmark_core.jobs.search_rounds import Search, SearchAnswer, SearchShard
from certmark_core.models.own_outputs import with_own_outputs
from certmark_core.schemas.base import Notice, Schema
from certmark_core.schemas.files import NamedFile, file_sha256
from certmark_core.schemas.properties import (
    COUNTEREXAMPLE_FILE,
    CertifyProperty,
    PropertyResult,
    PropertyStatus,
)
from certmark_core.schemas.statement import Basis
from certmark_core.search.problem import Problem, Standing
from certmark_core.search.reduced import Reduced

_NO_FLOAT32 = Notice(
    code="no_float32_input",
    message="A box holds no float32 input, as where an input is fixed at a decimal such as 0.1. "
    "It can be proved, but it can have no counterexample.",
)
_NORMALISED = Notice(
    code="normalised_inputs",
    message="The property's inputs are raw ones, to which the model's `mean` and `std` are then "
    "applied. If its bounds are normalised already, upload it with `mean` 0 and `std` 1.",
)


class PropertyState(Schema):
    search: Search
    basis: Basis


class PropertyShard(Schema):
    search: SearchShard
    basis: Basis


@dataclass(frozen=True)
class _Boxes:
    """A property's boxes as numbered problems."""

    verifier: Verifier
    asked: Property
    basis: Basis
    seed: int

    def problem(self, number: int) -> Problem:
        return self.verifier.problem(self.asked.boxes[number])

    def begin(self, number: int, seconds: float) -> tuple[Standing, Reduced | None]:
        self.verifier.opinion.require_basis(self.basis)
        return self.verifier.begin(self.asked.boxes[number], seconds, (self.seed + number) % 2**63)


def _verifier(spec: CertifyProperty, inputs: Inputs) -> Verifier:
    files, _ = inputs.model_source("model")
    return Verifier(inputs.any_model("model"), files, inputs.device, spec.arithmetic)


def advance(
    spec: CertifyProperty, inputs: Inputs, finished: Finished[PropertyState, SearchAnswer] | None
) -> Round[PropertyState, PropertyShard] | Outcome:
    if finished is None:
        asked, verifier = inputs.property_of("property"), _verifier(spec, inputs)
        asked.require_fit(verifier.model.graph.input_shape, verifier.model.graph.classes)
        search, basis = Search(fresh=list(range(len(asked.boxes)))), verifier.opinion.basis
        spent: list[str] = []
    else:
        search, spent = search_rounds.absorb(finished.state.search, finished.answers)
        basis = finished.state.basis
    if search.violated or not (search := search_rounds.plan(search, spec.timeout)).out:
        return _outcome(spec, inputs, search, basis)
    shards = [PropertyShard(search=shard, basis=basis) for shard in search.out]
    progress = min(1, (search.seconds + sum(each.seconds for each in search.out)) / spec.timeout)
    return Round(shards, PropertyState(search=search, basis=basis), progress, "searching", spent)


def run(spec: CertifyProperty, shard: PropertyShard, inputs: Inputs) -> SearchAnswer:
    began = time.monotonic()
    boxes = _Boxes(
        _verifier(spec, inputs), inputs.property_of("property"), shard.basis, inputs.seed
    )
    answer = search_rounds.run(shard.search, boxes, inputs)
    return answer.model_copy(update={"seconds": time.monotonic() - began})


def _replayed(spec: CertifyProperty, inputs: Inputs, search: Search, basis: Basis) -> NamedFile:
    """The counterexample as a batch of one, run once more as it was stored, with its outputs."""
    number, key = min(search.violated.items())
    box, verifier = inputs.property_of("property").boxes[number], _verifier(spec, inputs)
    verifier.opinion.require_basis(basis)
    x = verifier.replay(box, torch.from_numpy(np.load(inputs.fetch(key))).to(inputs.device))
    if x is None:
        raise RuntimeError("a counterexample does not replay, so nothing is certified")
    path = inputs.folder / COUNTEREXAMPLE_FILE
    np.savez(path, x=x.cpu().numpy()[None], y=np.array([verifier.outputs(x)]))
    return NamedFile(path.name, path)


def _outcome(spec: CertifyProperty, inputs: Inputs, search: Search, basis: Basis) -> Outcome:
    asked, unproved = inputs.property_of("property"), search.unproved
    status: PropertyStatus = "violated" if search.violated else "unknown" if unproved else "holds"
    outputs = [_replayed(spec, inputs, search, basis)] if search.violated else []
    options, warnings = inputs.model_source("model")[1], []
    repaired = {repair.code for repair in inputs.any_model("model").info.repairs}
    if options.mean or options.std or "folder_normalisation" in repaired:
        warnings.append(_NORMALISED)
    if ONE_AT_A_TIME in inputs.any_model("model").info.warnings:
        warnings.append(ONE_AT_A_TIME)
    if status == "unknown" and any(np.greater(*asked.boxes[at].inner).any() for at in unproved):
        warnings.append(_NO_FLOAT32)
    result = PropertyResult(
        **asked.info.model_dump(exclude={"format"}),
        status=status,
        verdict=verdict_of(status),
        obstacle=search.obstacle if status == "unknown" else None,
        seconds=search.seconds,
        cases_refuted=sum(len(b.cases) for at, b in enumerate(asked.boxes) if at not in unproved),
        subproblems=search.searched,
        counterexample_sha256=file_sha256(outputs[0].path) if outputs else None,
        arithmetic=spec.arithmetic,
        device=inputs.device.type,
        basis=basis,
        warnings=warnings,
    )
    repairs = with_own_outputs(inputs.any_model("model")).info.repairs
    return Outcome(result, draft_certificate(spec, result, repairs, versions()), outputs=outputs)


KIND = typed_kind(advance, run, ends_round=lambda answer: SearchAnswer(**answer).has_violation)
