"""The `certify_fingerprint` job: find the fingerprint by its copy's digests, then take the sums."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from certmark_core.claims.fingerprint.certificate import Drafted, has_added_weights, verdict_of
from certmark_core.claims.fingerprint.commitment import values_sha256
from certmark_core.claims.fingerprint.figures import VIEWS, Figures
from certmark_core.claims.kinds import draft
from certmark_core.fingerprint.key import Key
from certmark_core.fingerprint.marking import (
    is_masking,
    mostly_unmarked,
    unmarked_tensors,
    unmarked_weights,
)
from certmark_core.fingerprint.scoring import digests_of, sums_of
from certmark_core.fingerprint.views.vectors import open_suspect, under_first_names
from certmark_core.jobs.drafting import versions
from certmark_core.jobs.idle_marks import graph_of, require_mark_in_use
from certmark_core.jobs.protocol import SHARDS_PER_ROUND, Inputs, Outcome
from certmark_core.jobs.stages import Stage, side_by_side, staged_kind
from certmark_core.models.overlap import require_own_numbers
from certmark_core.models.stored.opening import open_tensors, require_unambiguous
from certmark_core.models.stored.tensors import StoredTensor, TensorFiles, views_of
from certmark_core.schemas.base import Notice, Schema
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.fingerprint import CertifiedFingerprint, CertifyFingerprint, Sums
from certmark_core.schemas.issued import FingerprintCommitment, Issued, Shapes
from certmark_core.schemas.statement import FINGERPRINT_CERTIFICATE

_ELEMENTS_PER_SHARD = 1 << 28


class Notes(Schema):
    """`fingerprint` is the one to measure, once that is known."""

    fingerprint: str | None = None
    is_issued_copy: bool = False


class Digests(Schema):
    by_name: dict[str, str]


def _opened(inputs: Inputs) -> TensorFiles:
    files, options = inputs.model_source("model")
    return open_suspect(files, options.checkpoint_key)


def _begin(spec: CertifyFingerprint, inputs: Inputs) -> Notes:
    require_unambiguous(inputs.model_source("model")[0])
    return Notes()


def _groups(shapes: Shapes) -> list[Shapes]:
    count = math.ceil(sum(map(math.prod, shapes.values())) / _ELEMENTS_PER_SHARD)
    count, items = min(count, SHARDS_PER_ROUND, len(shapes)), list(shapes.items())
    return [dict(items[at::count]) for at in range(count)]


def _matrices(opened: TensorFiles) -> Shapes:
    return {n: t.shape for n, t in opened.tensors.items() if t.is_real and len(t.shape) > 1}


def _stage(spec: CertifyFingerprint, notes: Notes, inputs: Inputs) -> Stage[CertifyFingerprint]:
    def digests(number: int) -> Digests:
        opened = _opened(inputs)
        return Digests(by_name=digests_of(opened.tensors, _groups(_matrices(opened))[number]))

    if notes.fingerprint is None:
        identify = side_by_side(
            "finding the fingerprint",
            lambda: len(_groups(_matrices(_opened(inputs)))),
            digests,
            Digests,
            lambda answers: _identified(spec, answers, inputs),
        )
        return Stage(identify, (0, 0.4))
    issued = inputs.fingerprints.issued(notes.fingerprint)
    tied = issued.commitment.tied
    groups, key = _groups(issued.commitment.tensors), Key.of(issued.opening)
    measure = side_by_side(
        "measuring",
        lambda: len(groups),
        lambda number: sums_of(
            under_first_names(_opened(inputs).tensors, tied), groups[number], key
        ),
        Sums,
        lambda parts: _measured(spec, notes, issued, Sums.total(list(parts)), inputs),
    )
    return Stage(measure, (0.4, 0.99))


def _identified(spec: CertifyFingerprint, answers: Sequence[Digests], inputs: Inputs) -> Outcome:
    digests = {name: digest for answer in answers for name, digest in answer.by_name.items()}
    known = inputs.fingerprints
    for each in (
        [spec.fingerprint]
        if spec.fingerprint
        else known.including_untrusted().with_landmark(set(digests.values()))
    ):
        commitment = known.issued(each).commitment
        found = under_first_names(digests, commitment.tied)
        is_issued_copy = values_sha256(found, commitment.tensors) == commitment.values_sha256
        is_issued_copy &= all(
            found[name] == found[first] for name, first in commitment.tied.items() if name in found
        )
        if is_issued_copy or (spec.fingerprint and known.may_score):
            return Outcome(Notes(fingerprint=each, is_issued_copy=is_issued_copy))
    message = (
        "Its marked weights are not those of an issued copy. Only an owner's key can measure an "
        "altered copy, by naming its `fingerprint`."
    )
    unmeasured = ("serial", "parameters", "dimension", "marked_share", "added_weights", "sums")
    return _outcome(
        spec,
        None,
        dict.fromkeys((*unmeasured, "score", "threshold"))
        | {
            "fingerprint": spec.fingerprint,
            "is_issued_copy": False,
            "radius": 0,
            "relative_radius": 0,
        },
        Notice(code="not_issued", message=message),
    )


def _measured(
    spec: CertifyFingerprint, notes: Notes, issued: Issued, sums: Sums, inputs: Inputs
) -> Outcome:
    commitment, (files, options) = issued.commitment, inputs.model_source("model")
    if spec.parameters is not None and set(spec.parameters) != set(commitment.parameters or ("*",)):
        raise InputError(
            "wrong_parameters",
            f"The fingerprint was made with the `parameters` {list(commitment.parameters or '*')}.",
            "Name the same ones, or leave them out.",
        )
    opened = open_tensors(files, options.checkpoint_key)
    _require_as_traced(opened, issued, inputs)
    require_own_numbers(views_of(_marked(commitment, opened)))
    suspect = _opened(inputs)
    figures = Figures.of(sums, issued.serial, spec.significance, spec.norm)
    found = vars(figures) | {
        "fingerprint": issued.id,
        "serial": issued.serial,
        "is_issued_copy": notes.is_issued_copy,
        "parameters": commitment.parameters,
        **_coverage(commitment, suspect),
        "sums": sums,
    }
    model, unread = graph_of(inputs, opened)
    spare, idle = require_mark_in_use(spec, issued, figures, model, suspect.tensors)
    marked = list(_marked(commitment, suspect).values())
    few = mostly_unmarked(suspect, marked, commitment.parameters, spare)
    beside = unmarked_weights(opened.beside | _moved_in(commitment, opened))
    return _outcome(spec, issued, found, *beside, *few, *idle, *unread)


def _moved_in(commitment: FingerprintCommitment, opened: TensorFiles) -> dict[str, StoredTensor]:
    """Unmarked tensors among the marked, which may once have lain outside the original's key."""
    if commitment.model.read_as.get("checkpoint_key") in (None, opened.key):
        return {}
    marked = {*commitment.tensors, *commitment.tied}
    return {name: each for name, each in opened.tensors.items() if name not in marked}


def _require_as_traced(opened: TensorFiles, issued: Issued, inputs: Inputs) -> None:
    """The radius must be about the weights that `trace` would read."""
    files, options = inputs.model_source("model")
    key = issued.commitment.model.read_as.get("checkpoint_key")
    if key != options.checkpoint_key and (traced := open_suspect(files, key).key) != opened.key:
        raise InputError(
            "several_candidates",
            f"A trace would read the weights under `{traced}`, and not under `{opened.key}`.",
            "Save the weights that you ship by themselves.",
        )


def _marked(commitment: FingerprintCommitment, opened: TensorFiles) -> dict[str, StoredTensor]:
    tensors = under_first_names(opened.tensors, commitment.tied)
    return {name: t for name, t in tensors.items() if commitment.tensors.get(name) == t.shape}


def _coverage(commitment: FingerprintCommitment, opened: TensorFiles) -> dict[str, float]:
    """The marked share of all stored numbers, and how many numbers were added."""
    marked = list(_marked(commitment, opened).values())
    count, rest = sum(each.size for each in marked), unmarked_tensors(opened, marked)
    unmarked = opened.unread + sum(each.size for each in rest)
    if (masks := commitment.masks) is None:
        masks = sum(each.size for each in rest if is_masking(each))
    return {
        "marked_share": count / (count + unmarked) if count else 0.0,
        "added_weights": max(0, unmarked - commitment.unmarked - masks),
    }


def _outcome(
    spec: CertifyFingerprint, issued: Issued | None, found: Mapping[str, Any], *warnings: Notice
) -> Outcome:
    result = CertifiedFingerprint(
        **found,
        norm=spec.norm,
        significance=spec.significance,
        views=VIEWS,
        verdict=verdict_of(spec.require, found["radius"], found["relative_radius"]),
        warnings=warnings,
    )
    if has_added_weights(result):
        message = f"The model stores {result.added_weights:,} more unmarked numbers than its copy."
        warnings += (Notice(code="added_weights", message=message),)
        result = result.model_copy(update={"warnings": warnings})
    digest = issued and issued.opening.digest
    claims = Drafted(**dict(result), digest=digest, settings=spec, versions=versions())
    return Outcome(result, draft(FINGERPRINT_CERTIFICATE, claims, None, format=2))


KIND = staged_kind(Notes, _begin, _stage)
