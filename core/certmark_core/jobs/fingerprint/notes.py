"""What a `fingerprint` job checks at its start, and what it carries from stage to stage."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Literal

from certmark_core.claims.fingerprint.figures import decision
from certmark_core.fingerprint.key import Key
from certmark_core.fingerprint.marking import (
    Marked,
    choose_marked,
    mostly_unmarked,
    unmarked_weights,
)
from certmark_core.fingerprint.scoring import digests_of, scores
from certmark_core.fingerprint.views.vectors import plain_views, under_first_names
from certmark_core.jobs.protocol import Inputs
from certmark_core.jobs.training_start import fit_warnings
from certmark_core.models.model import Model
from certmark_core.models.overlap import shared_marks
from certmark_core.models.stored.opening import open_tensors, require_unambiguous
from certmark_core.models.stored.tensors import TensorFiles, views_of
from certmark_core.schemas.base import Notice, Schema
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.fingerprint import DEFAULT_STRENGTH, Fingerprint
from certmark_core.schemas.folders import is_bare
from certmark_core.schemas.issued import FingerprintCommitment, Issued, Shapes
from certmark_core.schemas.watermark import DEFAULT_SIGNIFICANCE

# What `auto` chooses among.
STRENGTHS = (0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.7, 1.0)

# A copy is looked for in as many weights as would give about this score.
_TELLING_SCORE = 50


class Tested(Schema):
    """Counts of rows: those that the original and the copy get right, and on which they agree."""

    rows: int = 0
    right_before: int = 0
    right_after: int = 0
    agreeing: int = 0

    def __add__(self, other: "Tested") -> "Tested":
        return Tested(**{name: count + getattr(other, name) for name, count in self})

    def share(self, name: str) -> float | None:
        return int(getattr(self, name)) / self.rows if self.rows else None

    def loses_more_than(self, share: float) -> bool:
        return self.right_before - self.right_after > share * self.rows + 1e-9


class Notes(Schema):
    """`harmless` and `harmful` are the places in STRENGTHS between which `auto` still searches.

    `repaired` is a kept file's key.
    """

    stage: Literal["repair", "test", "write"]
    marked: Marked
    strength: float
    is_rehearsal: bool = False
    harmless: int = -1
    harmful: int = len(STRENGTHS)
    tries: int = 0
    repaired: str | None = None
    on_data: Tested = Tested()
    on_triggers: Tested = Tested()
    warnings: tuple[Notice, ...]

    def trying(self, spec: Fingerprint, strength: float, **changes: object) -> "Notes":
        stage = "repair" if spec.dataset else "test"
        return self.model_copy(update={"stage": stage, "strength": strength, **changes})


def open_original(inputs: Inputs) -> TensorFiles:
    files, options = inputs.model_source("model")
    return open_tensors(files, options.checkpoint_key)


def accuracy_field(spec: Fingerprint) -> Literal["test_dataset", "dataset"] | None:
    return "test_dataset" if spec.test_dataset else "dataset" if spec.dataset else None


def begin(spec: Fingerprint, inputs: Inputs) -> Notes:
    has_graph = spec.needs_graph or not is_bare(*inputs.model_source("model"))
    model = inputs.model("model") if has_graph else None
    require_unambiguous(inputs.model_source("model")[0])
    opened = open_original(inputs)
    marked = choose_marked(opened, model, spec.parameters)
    _require_unmarked(opened, inputs)
    notes = Notes(
        stage="write",
        marked=marked,
        strength=DEFAULT_STRENGTH if spec.strength == "auto" else spec.strength,
        warnings=(
            *_warnings(spec, opened, model, inputs),
            *mostly_unmarked(opened, [opened.tensors[n] for n in marked.tensors], spec.parameters),
            *shared_marks(views_of({name: opened.tensors[name] for name in marked.tensors})),
        ),
    )
    if spec.strength == "auto" and accuracy_field(spec):
        return notes.trying(spec, STRENGTHS[len(STRENGTHS) // 2], is_rehearsal=True)
    return notes.trying(spec, notes.strength) if accuracy_field(spec) or spec.triggers else notes


def _require_unmarked(opened: TensorFiles, inputs: Inputs) -> None:
    """Refuse an issued copy, even one that was saved again: its leak would name two recipients."""
    known = inputs.fingerprints.including_untrusted()
    if known.of_original("model") or not (earlier := known.of_original(None)):
        return
    matrices = (name for name, each in opened.tensors.items() if len(each.shape) > 1)
    # The digests know a copy under any names, and the scores in any type.
    carried = known.with_landmark(set(digests_of(opened.tensors, matrices).values()))
    if found := next(
        chain(carried, (f for f in earlier if _scores(known.issued(f), opened))), None
    ):
        raise InputError(
            "issued_copy",
            f"This model already carries {found}, so a leak of its copy would name two recipients.",
            "Start from the original, whose SHA-256 is "
            f"{known.issued(found).commitment.original_sha256}.",
        )


def _scores(issued: Issued, opened: TensorFiles) -> bool:
    sample = _sample(issued.commitment, opened)
    [found] = scores(plain_views(opened, issued.commitment.tied), sample, [Key.of(issued.opening)])
    return decision(max(found.values()), issued.serial, DEFAULT_SIGNIFICANCE) == "detected"


def _sample(commitment: FingerprintCommitment, opened: TensorFiles) -> Shapes:
    """Enough of its tensors, the smallest first, among those that the model has too."""
    tensors = under_first_names(opened.tensors, commitment.tied)
    chosen, left = {}, (_TELLING_SCORE / commitment.strength) ** 2
    for name, shape in sorted(commitment.tensors.items(), key=lambda item: math.prod(item[1])):
        if left > 0 and name in tensors and tensors[name].shape == shape:
            chosen[name], left = shape, left - math.prod(shape)
    return chosen


def _warnings(
    spec: Fingerprint, opened: TensorFiles, model: Model | None, inputs: Inputs
) -> Iterator[Notice]:
    if model is not None:
        # Unlike training, marking changes a lone `.pt2` in place.
        found = fit_warnings(spec, model.graph, inputs)
        yield from (each for each in found if each.code != "old_weights" or opened.stale)
    yield from unmarked_weights(opened.others)
    if accuracy_field(spec) is None:
        yield Notice(
            code="accuracy_unknown",
            message="The copy's accuracy was not measured. Test it before you ship it"
            + (", or give `test_dataset`." if model else "."),
        )
    elif accuracy_field(spec) == "dataset":
        yield Notice(
            code="no_test_data",
            message="Accuracy was measured on the training data. Give `test_dataset` for a fair "
            "figure.",
        )
