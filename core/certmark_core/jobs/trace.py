"""The `trace` job: test one suspect against every fingerprint of an original.

Fingerprints that were made alike form a group, which shares each view's φ. For each group the job
aligns the suspect, fits its answers if there are probes, and only then takes up the keys.

All that shapes φ comes from the commitments, which were fixed before the keys were drawn. The
options and file names of the uploads are the claimant's choice, so they are not used.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from safetensors.torch import load_file, save_file

from certmark_core.claims.fingerprint.evidence import draft_evidence, match_of
from certmark_core.claims.fingerprint.figures import VIEWS
from certmark_core.data.dataset import Dataset
from certmark_core.data.messages import listing
from certmark_core.fingerprint.key import Key
from certmark_core.fingerprint.scoring import scores
from certmark_core.fingerprint.views import answers
from certmark_core.fingerprint.views.alignment import Alignment, align
from certmark_core.fingerprint.views.vectors import Source, by_name, open_suspect, plain_views
from certmark_core.graph.feeding import input_values
from certmark_core.graph.graph import Graph
from certmark_core.graph.refusals import refusing
from certmark_core.jobs.drafting import versions
from certmark_core.jobs.protocol import SHARDS_PER_ROUND, Inputs, JobKind, Outcome
from certmark_core.jobs.stages import Stage, as_course, side_by_side, staged_kind
from certmark_core.jobs.training_rounds import Course, Trained
from certmark_core.models.read_model import read_model
from certmark_core.models.stored.locating import in_safetensors
from certmark_core.models.stored.opening import open_tensors
from certmark_core.models.stored.tensors import StoredTensor, TensorFiles
from certmark_core.schemas.base import Notice, Schema
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile, file_sha256
from certmark_core.schemas.fingerprint import Match, Trace, TraceResult, View
from certmark_core.schemas.folders import INDEX_SUFFIX, SETTINGS, holds_weights, is_folder
from certmark_core.schemas.issued import FingerprintCommitment
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.ownership import EVIDENCE_FILE

_PRODUCTS_PER_SHARD = 1 << 29
_PROBE_VALUES_PER_SHARD = 1 << 20
# A suspect must not be able to stop its own trace by running out of time or memory.
_MOST_TIMES_THE_WORK = 20

_NOTHING = Notice(
    code="nothing_compared",
    message="The suspect shares no tensor with the original, by name or by content, so no weights "
    "could be compared.",
)


class Notes(Schema):
    """`groups` are those still to do. The three keys are of files kept for the first of them."""

    groups: list[list[str]]
    done: int = 0
    stage: Literal["align", "ask", "fit", "score"] = "align"
    alignment: str | None = None
    wanted: str | None = None
    fitted: str | None = None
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
    return Notes(groups=list(groups.values()), warnings=warnings)


@dataclass(frozen=True)
class _Group:
    """What one group's views are made from."""

    inputs: Inputs
    made: FingerprintCommitment

    @cached_property
    def _options(self) -> ModelOptions:
        """What the original's reading found stands in `read_as` too, and reads it the same way."""
        return ModelOptions.model_validate(self.made.model.read_as, extra="ignore")

    @cached_property
    def _files(self) -> list[NamedFile]:
        given, recorded = self.inputs.model_source("original")[0], self.made.model.files
        if is_folder(file.name for file in given):
            if any(file.name.endswith(INDEX_SUFFIX) for file in given):
                return list(given)  # Shards hold the same tensors under any names.
            given = [file for file in given if holds_weights(file.name)]
        if is_folder(file.name for file in recorded):
            recorded = tuple(file for file in recorded if holds_weights(file.name))
        if len(given) == 1:
            return [NamedFile("the original", given[0].path)]
        # Two files may have the same bytes, and each needs a path of its own.
        names = (file.name for file in sorted(recorded, key=lambda file: file.sha256))
        return list(map(NamedFile, names, sorted((f.path for f in given), key=file_sha256)))

    @cached_property
    def suspect(self) -> TensorFiles:
        return open_suspect(self.inputs.model_source("model")[0], self._options.checkpoint_key)

    @cached_property
    def candidates(self) -> dict[str, StoredTensor]:
        """All the suspect's tensors. Alignment picks by likeness, so no set of them can hide."""
        return {**self.suspect.beside, **self.suspect.tensors}

    def alignment(self) -> Alignment:
        original = open_tensors(self._files, self._options.checkpoint_key).tensors
        return align({name: original[name] for name in self.made.tensors}, self.candidates)

    @cached_property
    def probes(self) -> Dataset | None:
        record = self.made.datasets.get("probes")
        return None if record is None else self.inputs.fingerprints.probes(record)

    @cached_property
    def original_graph(self) -> Graph:
        return read_model(self._network_files(), self._options).graph.to(self.inputs.device)

    def _network_files(self) -> list[NamedFile]:
        """A folder is known by its weights alone, but its network also rests on the other files."""
        recorded = self.made.model.files
        if not is_folder(file.name for file in recorded):
            return self._files
        given = {file_sha256(f.path): f.path for f in self.inputs.model_source("original")[0]}
        needed = [
            file
            for file in recorded
            if holds_weights(file.name) or file.name.endswith((INDEX_SUFFIX, *SETTINGS))
        ]
        if changed := [file.name for file in needed if file.sha256 not in given]:
            cause = f"The original's folder has changed since, in: {listing(changed)}."
            raise InputError("other_files", cause, "Give it as it was.")
        return [NamedFile(file.name, given[file.sha256]) for file in needed]

    def suspect_graph(self) -> Graph:
        """Raises InputError unless it can answer as the original does."""
        key = None if self.suspect.key == "." else self.suspect.key
        options = self._options.model_copy(update={"checkpoint_key": key})
        graph = read_model(self.suspect.files, options).graph
        if graph.classes != self.original_graph.classes:
            raise InputError("other_classes", "It has another number of classes.", "")
        if answers.work_of(graph) > _MOST_TIMES_THE_WORK * answers.work_of(self.original_graph):
            raise InputError("too_large", "It takes far more work than the original.", "")
        return graph

    def probe_rows(self) -> list[slice]:
        assert self.probes is not None
        count = len(self.probes)
        parts = math.ceil(count * input_values(self.original_graph) / _PROBE_VALUES_PER_SHARD)
        size = math.ceil(count / min(parts, SHARDS_PER_ROUND))
        return [slice(start, start + size) for start in range(0, count, size)]


def _stage(spec: Trace, notes: Notes, inputs: Inputs) -> Stage[Trace]:
    group = _Group(inputs, inputs.fingerprints.issued(notes.groups[0][0]).commitment)
    stages = {"align": (0, 0.1), "ask": (0.1, 0.2), "fit": (0.2, 0.8), "score": (0.8, 0.99)}
    start, end = (
        (notes.done + at) / (notes.done + len(notes.groups)) for at in stages[notes.stage]
    )
    if notes.stage == "score":
        return Stage(_score(spec, notes, group), (start, end))
    return Stage(
        {"align": _align, "ask": _ask, "fit": _fit}[notes.stage](notes, group), (start, end)
    )


def _align(notes: Notes, group: _Group) -> JobKind[Trace]:
    def work(_: int) -> Kept:
        path = group.inputs.folder / "alignment.json"
        path.write_text(group.alignment().model_dump_json(), encoding="utf-8")
        return Kept(key=group.inputs.keep(path))

    def conclude(kept: Sequence[Kept]) -> Outcome:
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
            alignment=kept[0].key,
            fitted=None,
        )

    return side_by_side("aligning", lambda: 1, work, Kept, conclude)


def _obstacles_to_answers(group: _Group) -> Iterator[Notice]:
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


def _ask(notes: Notes, group: _Group) -> JobKind[Trace]:
    inputs = group.inputs

    def work(number: int) -> Kept:
        assert group.probes is not None
        asked = group.probes, group.probe_rows()[number], inputs.device
        graphs = {"theirs": group.suspect_graph(), "ours": group.original_graph}
        found = {name: answers.centred_scores(graph, *asked) for name, graph in graphs.items()}
        save_file(found, path := inputs.folder / "scores.safetensors")
        return Kept(key=inputs.keep(path))

    def conclude(kept: Sequence[Kept]) -> Outcome:
        parts = [load_file(inputs.fetch(each.key)) for each in kept]
        theirs, ours = (torch.cat([part[name] for part in parts]) for name in ("theirs", "ours"))
        path = inputs.folder / "wanted.safetensors"
        save_file({"wanted": answers.scaled_like(theirs, ours)}, path)
        return notes.then("fit", wanted=inputs.keep(path))

    return side_by_side("asking the suspect", lambda: len(group.probe_rows()), work, Kept, conclude)


def _fit(notes: Notes, group: _Group) -> JobKind[Trace]:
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


def _views(notes: Notes, group: _Group) -> dict[View, Source]:
    inputs, shapes = group.inputs, group.made.tensors
    views = plain_views(group.suspect, group.made.tied)
    alignment = Alignment.model_validate_json(inputs.fetch(str(notes.alignment)).read_bytes())
    if alignment.moves_anything:
        aligned = alignment.source(group.candidates, shapes)
        views |= {"aligned_values": aligned, "aligned_signs": aligned}
    if notes.fitted is not None:
        views["answers"] = by_name(in_safetensors(NamedFile("fit", inputs.fetch(notes.fitted))))
    return views


def _score(spec: Trace, notes: Notes, group: _Group) -> JobKind[Trace]:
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
        return _outcome(spec, matches, notes.warnings, group.inputs)

    return side_by_side("scoring", lambda: count, work, Scored, conclude)


def _outcome(
    spec: Trace, matches: Sequence[Match], warnings: Sequence[Notice], inputs: Inputs
) -> Outcome:
    matches = sorted(matches, key=lambda match: (match.log10_p, -match.score))
    detected = [
        inputs.fingerprints.issued(m.fingerprint) for m in matches if m.decision == "detected"
    ]
    is_blank = not any(z for m in matches for view, z in m.scores.items() if view != "answers")
    untested = len(inputs.fingerprints.of_original(None)) - len(matches)
    if untested > 0 and not detected:
        message = f"{untested:,} more fingerprint(s) have other originals, and were not tested."
        warnings = (*warnings, Notice(code="other_originals", message=message))
    result = TraceResult(
        decision="detected" if detected else "not_detected",
        matches=tuple(matches),
        significance=spec.significance,
        views=VIEWS,
        warnings=(*warnings, *[_NOTHING] * is_blank),
    )
    evidence = NamedFile(EVIDENCE_FILE, inputs.folder / EVIDENCE_FILE)
    drafted = draft_evidence(result, detected, versions(), evidence.path)
    return Outcome(result, drafted, outputs=[evidence])


KIND = staged_kind(Notes, _begin, _stage)
