"""The `trace` job: test one suspect against every fingerprint of an original.

Fingerprints that were made alike form a group, which shares each view's φ. For each group the job
aligns the suspect, fits its answers if there are probes, and only then takes up the keys.

All that shapes φ comes from the commitments, which were fixed before the keys were drawn. The
options and file names of the uploads are the claimant's choice, so they are not used.
"""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from certmark_core.claims.fingerprint.evidence import draft_evidence, match_of
from certmark_core.claims.fingerprint.figures import VIEWS
from certmark_core.claims.transcripts import queried, scores_in
from certmark_core.data.messages import listing
from certmark_core.fingerprint.key import Key
from certmark_core.fingerprint.scoring import scores
from certmark_core.fingerprint.views import answers
from certmark_core.fingerprint.views.alignment import Alignment
from certmark_core.fingerprint.views.vectors import Source, by_name, plain_views
from certmark_core.graph import hits
from certmark_core.graph.feeding import inputs_for
from certmark_core.graph.refusals import refusing
from certmark_core.jobs.drafting import versions
from certmark_core.jobs.protocol import SHARDS_PER_ROUND, Inputs, JobKind, Outcome, one_step_kind
from certmark_core.jobs.querying import (
    Sending,
    Server,
    asking,
    better_sending,
    joined,
    kept,
    score_rows,
)
from certmark_core.jobs.stages import Stage, as_course, side_by_side, staged_kind
from certmark_core.jobs.trace_group import Group
from certmark_core.jobs.training_rounds import Course, Trained
from certmark_core.models.model import normalisation_of
from certmark_core.models.stored.locating import in_safetensors
from certmark_core.schemas.base import Notice, Schema
from certmark_core.schemas.endpoints import Transcript
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.fingerprint import Match, Trace, TraceResult, View
from certmark_core.schemas.ownership import EVIDENCE_FILE
from certmark_core.statistics import Floats, log_probabilities

_PRODUCTS_PER_SHARD = 1 << 29

_NOTHING = Notice(
    code="nothing_compared",
    message="The suspect shares no tensor with the original, by name or by content, so no weights "
    "could be compared.",
)


class Notes(Schema):
    """`groups` are those still to do. The three keys are of files kept for the first of them.

    An endpoint gets that group's inputs as `sending` says. For each group so far, `sent` says how
    it got them, and `transcripts` has its answers.
    """

    groups: list[list[str]]
    done: int = 0
    stage: Literal["align", "query", "ask", "fit", "score"] = "align"
    alignment: str | None = None
    wanted: str | None = None
    fitted: str | None = None
    sending: Sending | None = None
    sent: tuple[Sending, ...] = ()
    transcripts: tuple[str, ...] = ()
    matches: tuple[Match, ...] = ()
    warnings: tuple[Notice, ...] = ()

    def then(self, stage: str, *warnings: Notice, **changes: object) -> Outcome:
        noted = tuple(dict.fromkeys((*self.warnings, *warnings)))
        return Outcome(self.model_copy(update={"stage": stage, "warnings": noted, **changes}))


class Kept(Schema):
    key: str


class Scored(Schema):
    matches: list[Match]


def _begin(spec: Trace, inputs: Inputs) -> Notes:
    groups: dict[str, list[str]] = {}
    for each in inputs.fingerprints.of_original("original"):
        commitment = inputs.fingerprints.issued(each).commitment
        uploads = filter(None, (commitment.model, commitment.datasets.get("probes")))
        made = [upload.model_dump(include={"files", "read_as"}) for upload in uploads]
        groups.setdefault(
            json.dumps([made, commitment.tensors, commitment.tied], sort_keys=True), []
        ).append(each)
    every = inputs.fingerprints.including_untrusted().of_original("original")
    distrusted = len(every) - len(inputs.fingerprints.of_original("original"))
    doubt = InputError(
        "untrusted_commitment",
        f"{distrusted:,} imported fingerprint(s) of this original cannot be tested, since their "
        "signer's key was revoked or is no longer trusted.",
        "Trust it with `certmark trust add`, or export and import them again.",
    )
    if distrusted and not groups:
        raise doubt
    if not groups:
        raise InputError(
            "no_fingerprints",
            "This project has no fingerprint that was made from the model given as `original`.",
            "Give the very files that `fingerprint` started from, and not a copy. "
            "`certmark list fingerprints` shows their digests.",
        )
    warnings = (Notice(code=doubt.code, message=str(doubt)),) if distrusted else ()
    notes = Notes(groups=list(groups.values()), warnings=warnings)
    return notes if spec.endpoint is None else _with_probes_only(notes, inputs)


def _with_probes_only(notes: Notes, inputs: Inputs) -> Notes:
    """An endpoint shows no weights, so only a copy that was made with probes can be found."""
    usable = [ids for ids in notes.groups if _group_of(ids, inputs).probes is not None]
    left_out = sum(map(len, notes.groups)) - sum(map(len, usable))
    doubt = InputError(
        "no_probes",
        f"{left_out:,} fingerprint(s) of this original cannot be traced through an endpoint: they "
        "were made without `probes`, or those are no longer uploaded.",
        "Trace the suspect's file, or upload the probes again. Give later copies `probes`.",
    )
    if not usable:
        raise doubt
    warnings = (*notes.warnings, *[Notice(code=doubt.code, message=str(doubt))] * bool(left_out))
    return Notes(groups=usable, warnings=warnings)


def _group_of(ids: Sequence[str], inputs: Inputs) -> Group:
    return Group(inputs, inputs.fingerprints.issued(ids[0]).commitment)


def _stage(spec: Trace, notes: Notes, inputs: Inputs) -> Stage[Trace]:
    first = _align if spec.endpoint is None else _greet
    stages = {
        "align": (first, 0, 0.05),
        "query": (_query, 0.05, 0.1),
        "ask": (_ask, 0.1, 0.2),
        "fit": (_fit, 0.2, 0.8),
        "score": (_score, 0.8, 0.99),
    }
    kind, *shares = stages[notes.stage]
    start, end = ((notes.done + at) / (notes.done + len(notes.groups)) for at in shares)
    return Stage(kind(spec, notes, _group_of(notes.groups[0], inputs)), (start, end))


def _greet(spec: Trace, notes: Notes, group: Group) -> JobKind[Trace]:
    """Find out how the endpoint takes this group's inputs.

    No other group's way will do: its `std` may have been chosen with these keys in view.
    """

    def work(_: Trace, inputs: Inputs) -> Outcome:
        assert group.probes is not None
        graph, x = group.original_graph, group.probes.x
        server = Server(str(spec.endpoint), inputs, graph.classes)
        mean, std = normalisation_of(graph)
        usual = Sending(input_shape=server.row_shape or graph.input_shape, mean=mean, std=std)

        def error(rows: np.ndarray, said: Floats) -> float:
            found = hits.scores(graph, inputs_for(graph, x[rows]).to(inputs.device))
            return float((said - log_probabilities(found.cpu().double().numpy())).var(1).mean())

        return notes.then("query", sending=better_sending(usual, x, server.scores, error))

    return one_step_kind(work)


def _query(spec: Trace, notes: Notes, group: Group) -> JobKind[Trace]:
    def conclude(transcript: Transcript) -> Outcome:
        score_rows(transcript.outputs, group.original_graph.classes)
        transcripts = (*notes.transcripts, kept(group.inputs, transcript))
        return notes.then("ask", transcripts=transcripts, sent=(*notes.sent, sending))

    assert group.probes is not None
    sending = notes.sending
    server = Server(str(spec.endpoint), group.inputs, group.original_graph.classes)
    assert sending is not None
    return asking(server, group.probes.x, lambda: sending, conclude)


def _align(spec: Trace, notes: Notes, group: Group) -> JobKind[Trace]:
    def work(_: int) -> Kept:
        path = group.inputs.folder / "alignment.json"
        path.write_text(group.alignment().model_dump_json(), encoding="utf-8")
        return Kept(key=group.inputs.keep(path))

    def conclude(files: Sequence[Kept]) -> Outcome:
        obstacles = list(_obstacles_to_answers(group))
        others = [name for name, each in group.suspect.beside.items() if len(each.shape) > 1]
        message = (
            f"The suspect also holds {listing(others, 3)}. Only the aligned views look at those: "
            f"the others read the weights under `{group.suspect.key}`."
        )
        asks = "probes" in group.made.datasets and not obstacles
        return notes.then(
            "ask" if asks else "score",
            *obstacles,
            *[Notice(code="other_weights", message=message)] * bool(others),
            alignment=files[0].key,
            fitted=None,
        )

    return side_by_side("aligning", lambda: 1, work, Kept, conclude)


def _obstacles_to_answers(group: Group) -> Iterator[Notice]:
    if (record := group.made.datasets.get("probes")) is None:
        return
    if group.probes is None:
        message = (
            f"The `answers` view needs the probes with the SHA-256 {record.sha256}. Upload them."
        )
        yield Notice(code="no_answers", message=message)
        return
    try:
        with refusing("The suspect"):
            answers.centred_scores(
                group.suspect_graph(), group.probes, slice(1), torch.device("cpu")
            )
    except InputError as error:
        message = f"The suspect could not be run, so the `answers` view was left out. {error}"
        yield Notice(code="no_answers", message=message.strip())


def _ask(spec: Trace, notes: Notes, group: Group) -> JobKind[Trace]:
    inputs = group.inputs

    def work(number: int) -> Kept:
        assert group.probes is not None
        asked = group.probes, group.probe_rows()[number], inputs.device
        graphs = {"ours": group.original_graph}
        if spec.endpoint is None:
            graphs["theirs"] = group.suspect_graph()
        found = {name: answers.centred_scores(graph, *asked) for name, graph in graphs.items()}
        save_file(found, path := inputs.folder / "scores.safetensors")
        return Kept(key=inputs.keep(path))

    def conclude(files: Sequence[Kept]) -> Outcome:
        parts = [load_file(inputs.fetch(each.key)) for each in files]
        ours = torch.cat([part["ours"] for part in parts])
        if spec.endpoint is None:
            theirs = torch.cat([part["theirs"] for part in parts])
        else:
            said = scores_in(joined(inputs, notes.transcripts[-1:]).outputs)
            theirs = answers.centred(torch.from_numpy(log_probabilities(said)))
        path = inputs.folder / "wanted.safetensors"
        save_file({"wanted": answers.scaled_like(theirs, ours)}, path)
        return notes.then("fit", wanted=inputs.keep(path))

    return side_by_side("asking the suspect", lambda: len(group.probe_rows()), work, Kept, conclude)


def _fit(spec: Trace, notes: Notes, group: Group) -> JobKind[Trace]:
    inputs = group.inputs

    def conclude(trained: Trained) -> Outcome:
        save_file(dict(trained.graph.weights), path := inputs.folder / "fitted.safetensors")
        return notes.then("score", fitted=inputs.keep(path))

    def plan() -> Course:
        assert group.probes is not None
        wanted = load_file(inputs.fetch(str(notes.wanted)))["wanted"].to(inputs.device)
        training = answers.fitting(group.original_graph, group.made.tensors, group.probes, wanted)
        return Course(training, [answers.STEPS], lambda _: {}, conclude, stage="fitting answers")

    return as_course(plan)


def _views(notes: Notes, group: Group) -> dict[View, Source]:
    inputs, shapes = group.inputs, group.made.tensors
    views: dict[View, Source] = {}
    if notes.alignment is not None:
        views |= plain_views(group.suspect, group.made.tied)
        alignment = Alignment.model_validate_json(inputs.fetch(notes.alignment).read_bytes())
        if alignment.moves_anything:
            aligned = alignment.source(group.candidates, shapes)
            views |= {"aligned_values": aligned, "aligned_signs": aligned}
    if notes.fitted is not None:
        views["answers"] = by_name(in_safetensors(NamedFile("fit", inputs.fetch(notes.fitted))))
    return views


def _score(spec: Trace, notes: Notes, group: Group) -> JobKind[Trace]:
    ids, shapes = notes.groups[0], group.made.tensors
    products = len(ids) * sum(map(math.prod, shapes.values()))
    count = min(len(ids), SHARDS_PER_ROUND, math.ceil(products / _PRODUCTS_PER_SHARD))

    def work(number: int) -> Scored:
        issued = [group.inputs.fingerprints.issued(each) for each in ids[number::count]]
        found = scores(_views(notes, group), shapes, [Key.of(each.opening) for each in issued])
        return Scored(
            matches=[
                match_of(one.id, one.commitment.recipient, one.serial, by_view, spec.significance)
                for one, by_view in zip(issued, found, strict=True)
            ]
        )

    def conclude(parts: Sequence[Scored]) -> Outcome:
        matches = (*notes.matches, *(match for part in parts for match in part.matches))
        if rest := notes.groups[1:]:
            return notes.then("align", groups=rest, done=notes.done + 1, matches=matches)
        return _outcome(spec, matches, notes, group.inputs)

    return side_by_side("scoring", lambda: count, work, Scored, conclude)


def _outcome(spec: Trace, matches: Sequence[Match], notes: Notes, inputs: Inputs) -> Outcome:
    warnings, transcript, asked = notes.warnings, None, None
    if spec.endpoint is not None and notes.sending is not None:
        transcript = joined(inputs, notes.transcripts)
        first, *later = (way.model_dump(mode="json") for way in notes.sent or [notes.sending])
        differing = {"then": later} if any(way != first for way in later) else {}
        asked = queried(spec.endpoint, transcript, first | differing)
    matches = sorted(matches, key=lambda match: (match.log10_p, -match.score))
    detected = [
        inputs.fingerprints.issued(m.fingerprint) for m in matches if m.decision == "detected"
    ]
    is_blank = not any(z for m in matches for view, z in m.scores.items() if view != "answers")
    untested = len(inputs.fingerprints.of_original(None))
    untested -= len(inputs.fingerprints.of_original("original"))
    if untested > 0 and not detected:
        message = f"Fingerprints of other originals were not tested: {untested:,} in all."
        warnings = (*warnings, Notice(code="other_originals", message=message))
    result = TraceResult(
        decision="detected" if detected else "not_detected",
        matches=tuple(matches),
        significance=spec.significance,
        views=VIEWS,
        queried=asked,
        warnings=(*warnings, *[_NOTHING] * (is_blank and asked is None)),
    )
    evidence = NamedFile(EVIDENCE_FILE, inputs.folder / EVIDENCE_FILE)
    drafted = draft_evidence(result, detected, versions(), evidence.path, transcript)
    return Outcome(result, drafted, outputs=[evidence])


KIND = staged_kind(Notes, _begin, _stage)
