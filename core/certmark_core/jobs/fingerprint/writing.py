"""Write the copy, one shard for each file, and measure what was written by reading it back."""

import math
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from decimal import ROUND_CEILING

import torch
from torch import Tensor

from certmark_core.certificates.formatting import figure
from certmark_core.claims.fingerprint.commitment import values_sha256
from certmark_core.claims.fingerprint.figures import Figures
from certmark_core.claims.kinds import draft
from certmark_core.fingerprint.key import Key
from certmark_core.fingerprint.marking import (
    highest_score,
    is_masking,
    marked_blocks,
    not_finite,
    unmarked_tensors,
)
from certmark_core.fingerprint.scoring import digests_of, sums_of
from certmark_core.jobs.fingerprint.notes import Notes, accuracy_field, open_original
from certmark_core.jobs.fingerprint.trying import cost_of, schedule_of
from certmark_core.jobs.protocol import Inputs, JobKind, Outcome, Product
from certmark_core.jobs.stages import side_by_side
from certmark_core.models.stored.opening import open_tensors
from certmark_core.models.stored.rewriting import NewValues, parts_of, rewrite
from certmark_core.models.stored.tensors import StoredTensor, TensorFiles
from certmark_core.robustness.marking_cost import cost_warnings
from certmark_core.schemas.base import Schema
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.fingerprint import MAX_STRENGTH, Fingerprint, FingerprintResult, Sums
from certmark_core.schemas.issued import FingerprintClaims
from certmark_core.schemas.statement import FINGERPRINT_COMMITMENT
from certmark_core.schemas.watermark import DEFAULT_SIGNIFICANCE
from certmark_core.smoothing.lanes import one_thread
from certmark_core.training.loop import Checkpoint

# A copy's score has a standard deviation of about 1, so advice aims this far above the threshold.
_SPARE_SCORE = 4


class Written(Schema):
    """`kept` gives the new files' keys, by their position among the model's."""

    kept: dict[int, str]
    sums: Sums
    digests: dict[str, str]


def stage(spec: Fingerprint, notes: Notes, inputs: Inputs) -> JobKind[Fingerprint]:
    return side_by_side(
        "writing the copy",
        lambda: len(parts_of(open_original(inputs))),
        lambda number: _write(number, notes, inputs),
        Written,
        lambda answers: _conclude(spec, notes, answers, inputs),
    )


def _write(number: int, notes: Notes, inputs: Inputs) -> Written:
    opened, key = open_original(inputs), Key.of(inputs.fingerprints.own().opening)
    part = parts_of(opened)[number]
    files = rewrite(opened, part, _new_values(opened, notes, key, inputs), inputs.folder)
    del opened
    written = open_tensors(files, inputs.model_source("model")[1].checkpoint_key)
    ours = {files[at] for at in part}
    tensors = {name: each for name, each in written.tensors.items() if each.file in ours}
    shapes = {name: shape for name, shape in notes.marked.tensors.items() if name in tensors}
    # Hashing lets go of the interpreter, so other cores can do it meanwhile.
    with ThreadPoolExecutor(2) as pool, one_thread():
        kept = pool.map(lambda at: inputs.keep(files[at].path, is_final=True), part)
        digests = pool.submit(digests_of, tensors, shapes)
        _require_numbers({name: each for name, each in tensors.items() if name not in shapes})
        sums = sums_of(tensors, shapes, key)
    return Written(kept=dict(zip(part, kept, strict=True)), sums=sums, digests=digests.result())


def _require_numbers(tensors: Mapping[str, StoredTensor]) -> None:
    """Infinities are let through, since a mask may hold them."""
    for name, tensor in tensors.items():
        if tensor.is_real and any(block.isnan().any() for block in tensor.blocks()):
            raise not_finite(name)


def _new_values(opened: TensorFiles, notes: Notes, key: Key, inputs: Inputs) -> NewValues:
    tied, repaired = notes.marked.tied, {}
    if notes.repaired is not None:
        model, reached = inputs.model("model"), Checkpoint.load(inputs.fetch(notes.repaired))
        tied, before = model.info.tied | tied, model.graph.tensors
        after = reached.weights | reached.buffers
        repaired = {
            name: each for name, each in after.items() if not torch.equal(each, before[name])
        }

    def stored(blocks: Iterable[Tensor], name: str) -> Iterable[Tensor]:
        for block in blocks:
            narrowed = block.to(opened.tensors[name].dtype)
            if not all(end.isfinite() for end in narrowed.aminmax()):
                raise not_finite(name)
            yield narrowed

    def new_values(name: str) -> Iterable[Tensor] | None:
        first = tied.get(name, name)
        if first in repaired:
            return stored([repaired[first]], name)
        if first in notes.marked.tensors:
            return stored(marked_blocks(opened.tensors[name], first, key, notes.strength), name)
        return None

    return new_values


def _conclude(spec: Fingerprint, notes: Notes, parts: Sequence[Written], inputs: Inputs) -> Outcome:
    drawn, shapes = inputs.fingerprints.own(), notes.marked.tensors
    sums = Sums.total([part.sums for part in parts])
    figures = Figures.of(sums, drawn.serial, DEFAULT_SIGNIFICANCE, norm=2)
    if figures.radius == 0:
        raise _too_small(spec, notes, figures, inputs)
    result = FingerprintResult(
        fingerprint=drawn.id,
        serial=drawn.serial,
        strength=notes.strength,
        **vars(figures),
        accuracy_before=notes.on_data.share("right_before"),
        accuracy_after=notes.on_data.share("right_after"),
        agreement=notes.on_data.share("agreeing"),
        accuracy_on=accuracy_field(spec),
        trigger_accuracy_before=notes.on_triggers.share("right_before"),
        trigger_accuracy=notes.on_triggers.share("right_after"),
        training=schedule_of(spec, inputs).used if spec.dataset else None,
        input_cost=(cost := cost_of(spec, notes, inputs)),
        warnings=(*notes.warnings, *cost_warnings(cost)),
    )
    digests = {name: digest for part in parts for name, digest in part.digests.items()}
    files, options = inputs.model_source("model")
    kept = {at: key for part in parts for at, key in part.kept.items()}
    copy = [
        NamedFile(f.name, inputs.fetch(kept[at])) if at in kept else f for at, f in enumerate(files)
    ]
    written = open_tensors(copy, options.checkpoint_key)
    unmarked = unmarked_tensors(written, [written.tensors[name] for name in shapes])
    masks = sum(each.size for each in unmarked if is_masking(each))
    claims = FingerprintClaims(
        fingerprint=drawn.id,
        serial=drawn.serial,
        digest=drawn.opening.digest,
        recipient=spec.recipient,
        strength=notes.strength,
        parameters=spec.parameters,
        tensors=shapes,
        tied=notes.marked.tied,
        unmarked=written.unread + sum(each.size for each in unmarked) - masks,
        masks=masks,
        values_sha256=values_sha256(digests, shapes),
        landmark=digests[max(shapes, key=lambda name: math.prod(shapes[name]))],
    )
    signed = draft(FINGERPRINT_COMMITMENT, claims, None, format=2)
    return Outcome(result, signed, {"model": Product(copy, options)})


def _too_small(spec: Fingerprint, notes: Notes, figures: Figures, inputs: Inputs) -> InputError:
    cause = (
        f"At strength {notes.strength:g}, the {figures.dimension:,} marked weights are too few to "
        f"reach the score of {figures.threshold:.2f} that a detection needs."
    )
    if spec.strength == "auto" and notes.tries:
        cause += " Stronger ones cost more than `max_accuracy_loss`."
    highest = highest_score(open_original(inputs), notes.marked)
    share = (figures.threshold + _SPARE_SCORE) / max(highest, 1e-9)
    if share**2 > MAX_STRENGTH**2 / (1 + MAX_STRENGTH**2):
        remedy = (
            "No strength would be enough. Mark it with triggers: `make-triggers`, then `embed`."
        )
    else:
        needed = figure(share / math.sqrt(1 - share**2), ROUND_CEILING, digits=2)
        remedy = f"A `strength` of {needed} would do, at some cost in accuracy"
        remedy += "." if spec.dataset else ". Give `dataset` to repair that."
    return InputError(
        "too_small", cause, remedy + " Or mark more `parameters`." * bool(spec.parameters)
    )
