"""The `verify_scores` job: get a suspect's scores for the probes, and rank the true key.

The p-value is exact only if a claimant who knows the key can choose nothing. So the job itself
decides how inputs are normalised, and refuses any other option that was not fixed before the key.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from certmark_core.certificates.envelope import CheckError
from certmark_core.claims.ownership.false_claims import decision
from certmark_core.claims.ownership.reading_price import natural_shape, network_price, prices
from certmark_core.claims.scores import ranking
from certmark_core.claims.scores.commitment import OpenMark, open_mark
from certmark_core.claims.scores.evidence import draft_evidence
from certmark_core.claims.transcripts import queried
from certmark_core.graph.feeding import require_numbers
from certmark_core.jobs.drafting import read_as, state_digest, unfixed_settings, versions
from certmark_core.jobs.protocol import SHARDS_PER_ROUND, Inputs, JobKind, Outcome
from certmark_core.jobs.querying import Sending, Server, asking, better_sending, score_rows
from certmark_core.jobs.second_opinion import SecondOpinion
from certmark_core.jobs.stages import Stage, side_by_side, staged_kind
from certmark_core.models.model import Model, without_normalisation
from certmark_core.models.read_model import read_model
from certmark_core.schemas.base import Notice, Schema
from certmark_core.schemas.endpoints import Transcript
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile, file_sha256
from certmark_core.schemas.folders import USUAL_WEIGHTS, is_folder, settings_files
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.ownership import EVIDENCE_FILE
from certmark_core.schemas.scores import RIVAL_KEYS, ScoresResult, VerifyScores
from certmark_core.schemas.statement import Basis
from certmark_core.statistics import Floats

_VALUES_PER_SHARD = 1 << 20
_DECIDED_HERE = {"mean and std", "image processor"}

_SPENDS_MARK = Notice(
    code="evidence_spends_mark",
    message="The evidence reveals the wave. Whoever sees it can teach it to any model or filter it "
    "out, so once it is shown, this mark can prove nothing new.",
)


class Notes(Schema):
    sending: Sending


class Said(Schema):
    """`scores` is a kept `.npy` file."""

    scores: str
    basis: Basis


@dataclass(frozen=True)
class _Case:
    spec: VerifyScores
    inputs: Inputs

    @property
    def probes(self) -> NDArray[Any]:
        return self.inputs.dataset("mark").x

    @cached_property
    def mark(self) -> OpenMark:
        data, files = self.inputs.dataset("mark"), self.inputs.dataset_files("mark")
        try:
            return open_mark(files[0].path, data.x, data.y, self.inputs.trusted_keys())
        except CheckError as error:
            raise InputError(
                "not_a_mark",
                f"`mark` is not a mark that this service trusts. {error}",
                "Give the `mark.npz` of `mark-scores`, unaltered and with no options. The operator "
                "can trust another installation's key with `certmark trust add`.",
            ) from error

    @cached_property
    def server(self) -> Server:
        return Server(str(self.spec.endpoint), self.inputs, self.mark.commitment.classes)

    def opinion_on(self, sent: NDArray[Any]) -> tuple[SecondOpinion, torch.Tensor]:
        """The suspect's own file, without the `mean` and `std` of its upload."""
        model, x = self.inputs.model("model"), torch.from_numpy(sent).to(self.inputs.device)
        bare = Model(without_normalisation(model.graph), model.info)
        return SecondOpinion(bare, self.inputs.model_source("model")[0], x, takes_raw=False), x

    def scores(self, sent: NDArray[Any]) -> Floats:
        if self.spec.endpoint is not None:
            return self.server.scores(sent)
        opinion, x = self.opinion_on(sent)
        return opinion.outputs(x).cpu().numpy()

    def error(self, rows: NDArray[np.intp], said: Floats) -> float:
        """A thief's own loss: the cross-entropy with what is served, averaged over all keys."""
        made = self.mark.commitment
        level = np.full(made.classes, made.amplitude / (made.classes - 1))
        level[made.target_class] = made.amplitude
        sure = self.inputs.dataset("mark").y[rows, None] == np.arange(made.classes)
        return -float(((sure + level) * said).sum())


def _reads_otherwise(inputs: Inputs, shape: tuple[int, ...]) -> bool:
    """Whether the suspect's network also takes `shape`."""
    files, options = inputs.model_source("model")
    kept = options.model_dump(include={"architecture", "activation", "checkpoint_key", "output"})
    try:
        # A typed scaling fits any shape, which a folder's own may not.
        read_model(files, ModelOptions(input_shape=shape, mean=(0.0,), std=(1.0,), **kept))
    except InputError:
        return False
    return True


def _advice_for_bare_weights(case: _Case) -> str:
    """How they can be read in the original's network, if that came as a file."""
    made = case.mark.commitment
    if case.inputs.model("model").info.architecture is None:
        return ""
    if is_folder(names := [file.name for file in made.model.files]):
        beside = f"{', '.join(settings_files(names))}, as {' or '.join(USUAL_WEIGHTS)}"
    elif made.state_sha256 and len(names) == 1:
        beside = ".pt2, which takes safetensors with its own names and its own tied weights"
    else:
        return ""
    return f"If these are weights of the same network, upload them beside the original's {beside}. "


def _require_comparable(case: _Case) -> None:
    inputs, made = case.inputs, case.mark.commitment
    require_numbers(graph := inputs.model("model").graph)
    if graph.classes != made.classes:
        cause = f"The suspect has {graph.classes:,} classes, and the marked model {made.classes:,}."
        raise InputError("other_classes", cause, "Check that this is the suspect of this mark.")
    reading, stored = read_as(inputs), case.probes.shape[1:]
    chosen = prices(reading, made.model.read_as, stored).keys() - _DECIDED_HERE
    # The probes' own shape was fixed too, and is for a suspect that cannot take the original's.
    is_natural = tuple(reading["input_shape"]) == natural_shape(stored)
    if "input_shape" in chosen and is_natural and not _reads_otherwise(inputs, made.input_shape):
        chosen.remove("input_shape")
    # Weights are read beside the original's `.pt2` if they fit it exactly, and otherwise bare.
    repaired = {repair["code"] for repair in reading["repairs"]}
    is_pair = "weights_replaced" in repaired
    may_fit = made.state_sha256 and (is_pair or "network" in chosen)
    if may_fit and made.state_sha256 != state_digest(inputs):
        chosen.discard("network")
        if is_pair:
            chosen.add(".pt2")
    digests = [file_sha256(file.path) for file in inputs.model_source("model")[0]]
    if network_price(reading, digests, made.model):
        chosen.add(".pt2")
    # Even the original's `output` would be a second reading, beside the one that the graph tells.
    if "output_stated" in repaired:
        chosen.add("output")
    if chosen:
        raise InputError(
            "reading_not_fixed",
            f"The suspect's {', '.join(sorted(chosen))} was not fixed as its one reading before "
            "the key was drawn, so it could have been chosen to fit the wave.",
            _advice_for_bare_weights(case)
            + "Test the suspect's own ONNX or .pt2 file with no options, or its `endpoint`.",
        )


def _begin(spec: VerifyScores, inputs: Inputs) -> Notes:
    case = _Case(spec, inputs)
    made = case.mark.commitment
    if spec.endpoint is None:
        _require_comparable(case)
        shape = inputs.model("model").graph.input_shape
    else:
        shape = case.server.row_shape or made.input_shape
    usual = Sending(input_shape=shape, mean=made.mean, std=made.std)
    return Notes(sending=better_sending(usual, case.probes, case.scores, case.error))


def _running(case: _Case, sending: Sending) -> JobKind[VerifyScores]:
    inputs, count = (
        case.inputs,
        min(SHARDS_PER_ROUND, math.ceil(case.probes.size / _VALUES_PER_SHARD)),
    )

    def work(number: int) -> Said:
        opinion, x = case.opinion_on(sending.prepared(np.array_split(case.probes, count)[number]))
        np.save(path := inputs.folder / "scores.npy", opinion.outputs(x).cpu().numpy())
        return Said(scores=inputs.keep(path), basis=opinion.basis)

    def conclude(parts: Sequence[Said]) -> Outcome:
        scores = np.concatenate([np.load(inputs.fetch(part.scores)) for part in parts])
        basis = max((part.basis for part in parts), key=lambda each: len(each.departures))
        return _conclude(case, sending, scores, basis=basis)

    return side_by_side("running the suspect", lambda: count, work, Said, conclude)


def _querying(case: _Case, sending: Sending) -> JobKind[VerifyScores]:
    def conclude(transcript: Transcript) -> Outcome:
        scores = score_rows(transcript.outputs, case.mark.commitment.classes)
        return _conclude(case, sending, scores, transcript=transcript)

    return asking(case.server, case.probes, lambda: sending, conclude)


def _conclude(
    case: _Case,
    sending: Sending,
    scores: Floats,
    basis: Basis | None = None,
    transcript: Transcript | None = None,
) -> Outcome:
    spec, inputs, mark = case.spec, case.inputs, case.mark
    found = ranking.rank(mark.secret, mark.commitment, mark.coordinates, scores)
    p, sent_as = (
        ranking.p_value(found.rivals_as_high(), RIVAL_KEYS),
        sending.model_dump(mode="json"),
    )
    warnings = [_SPENDS_MARK]
    if spec.model is not None:
        warnings += unfixed_settings(inputs.model_source("model")[0], mark.commitment.model)
        if p > spec.significance and (advice := _advice_for_bare_weights(case)):
            message = f"The suspect's layers and activation were assumed. {advice}".strip()
            warnings.append(Notice(code="network_assumed", message=message))
    if (agreement := np.mean(scores.argmax(1) == inputs.dataset("mark").y)) < 0.5:
        message = (
            f"The suspect gives only {agreement:.0%} of the probes the original's class. It may be "
            "unrelated, number its classes otherwise, or take its inputs in another form."
        )
        warnings.append(Notice(code="other_answers", message=message))
    result = ScoresResult(
        score=found.scores[0],
        best_rival=found.scores[1:].max(),
        rivals=RIVAL_KEYS,
        rivals_as_high=found.rivals_as_high(),
        p_value=p,
        significance=spec.significance,
        decision=decision(p, spec.significance),
        mark_number=mark.commitment.mark_number or 1,
        queried=transcript and queried(str(spec.endpoint), transcript, sent_as),
        basis=basis,
        warnings=warnings,
    )
    file = NamedFile(EVIDENCE_FILE, inputs.folder / EVIDENCE_FILE)
    held = inputs.dataset_files("mark")[0].path, mark.commitment
    draft = draft_evidence(result, held, (scores, transcript), versions(), file.path)
    if spec.model is not None:
        draft = draft.model_copy(update={"read_as": draft.read_as | sent_as})
    return Outcome(result, draft, outputs=[file])


def _stage(spec: VerifyScores, notes: Notes, inputs: Inputs) -> Stage[VerifyScores]:
    way = _running if spec.endpoint is None else _querying
    return Stage(way(_Case(spec, inputs), notes.sending), (0, 0.9))


KIND = staged_kind(Notes, _begin, _stage)
