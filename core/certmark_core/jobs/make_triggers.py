"""The `make_triggers` job: fix the inputs, then draw the labels and commit to both."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark_core.claims.ownership.commitment import digest, write_triggers
from certmark_core.data.dataset import Dataset
from certmark_core.data.layout import model_inputs
from certmark_core.data.tokens import is_text
from certmark_core.graph.graph import INPUT
from certmark_core.jobs.drafting import read_as
from certmark_core.jobs.matched_data import for_model
from certmark_core.jobs.protocol import Inputs, Json, Outcome, Product, one_step_kind
from certmark_core.schemas.base import Notice
from certmark_core.schemas.commitment import CommitmentClaims
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.statement import TRIGGER_COMMITMENT, Draft
from certmark_core.schemas.triggers import INPUTS_FILE, TRIGGERS_FILE, MakeTriggers, TriggersResult
from certmark_core.statistics import Floats
from certmark_core.watermark import schemes
from certmark_core.watermark.advice import required_threshold
from certmark_core.watermark.schemes import Canvas, default_count, draw_labels, secret, write_inputs
from certmark_core.watermark.sentences import sentences, write_sentences

MOST_VALUES = 100_000_000

_KEEP_SECRET = Notice(
    code="keep_secret",
    message="The watermark is only as secret as this data set. Whoever sees its labels can teach "
    "them to any model, and whoever sees its inputs can train the mark away.",
)
_RANGE_ASSUMED = Notice(
    code="range_assumed",
    message="Nothing says how large the model's features are, so the triggers are zeros and ones. "
    "Unless its data is such, make them again with that data as the `source`.",
)


def _has_no_range(options: ModelOptions) -> bool:
    return options.input_range in ("none", ModelOptions().input_range)


def _knows_the_scale(spec: MakeTriggers, inputs: Inputs, source: Dataset) -> bool:
    """Whether the source says more than the model's range does of what its inputs look like."""
    own = Canvas.like(source)
    if own.is_table and spec.scheme == "pattern":
        return True
    is_beyond = not own.as_pixels and (own.low.min() < 0 or own.high.max() > 1)
    fits = source.x[0].size == math.prod(inputs.model("model").graph.input_shape)
    return bool(is_beyond and fits and _has_no_range(inputs.model_source("model")[1]))


def _scale_warnings(inputs: Inputs, canvas: Canvas) -> list[Notice]:
    """With no source, refuse to make zeros and ones for a model that plainly takes other values."""
    graph, options = inputs.model("model").graph, inputs.model_source("model")[1]
    if not _has_no_range(options):
        return []
    # A scaler's first step, whether the file holds it or `mean` gives it.
    means = [
        graph.tensors[node.inputs[1]]
        for node in graph.nodes
        if node.op == "sub" and node.inputs[0] == INPUT and node.inputs[1] in graph.tensors
    ]
    is_scaled = any(mean.min() < 0 or mean.max() > 1 for mean in means)
    is_flat = len(canvas.shape) == 1
    is_table = options.feature_names or (options.input_range == "none" and not canvas.picture)
    if is_table or (is_flat and is_scaled):
        raise InputError(
            "unknown_scale",
            "The model's features may not run from 0 to 1, and nothing says what they look like.",
            "Give its training data as the `source`, or give the model an `input_range` other "
            "than the default of 0 to 1.",
        )
    return [] if canvas.picture else [_RANGE_ASSUMED]


def _canvas(spec: MakeTriggers, inputs: Inputs, source: Dataset | None) -> Canvas:
    if source is None or (
        spec.model is not None
        and spec.scheme in ("unrelated", "pattern")
        and not _knows_the_scale(spec, inputs, source)
    ):
        shape = inputs.model("model").graph.input_shape
        return Canvas.for_model(shape, inputs.model_source("model")[1])
    if spec.model is not None:
        model_inputs(source.x[:1], inputs.model("model").graph.input_shape)
    return Canvas.like(source)


def _base(source: Dataset | None, canvas: Canvas, count: int, rng: np.random.Generator) -> Floats:
    """`count` different inputs to start from."""
    if source is None:
        return schemes.photographs(count, canvas.size, rng)
    if len(source) < count:
        raise InputError(
            "source_too_small",
            f"The source has {len(source)} inputs, and {count} triggers need one each.",
            "Use a larger source, a smaller `count`, or the `pattern` scheme.",
        )
    own = Canvas.like(source)
    base = own.unit(source.x[rng.choice(len(source), count, replace=False)])
    if own.size == canvas.size:
        return base
    if not (own.picture and canvas.picture):
        raise InputError(
            "shape_mismatch",
            f"The source's inputs have shape {own.shape}, and the model takes {canvas.shape}.",
            "Only pictures can be resized: use a source of the model's shape.",
        )
    return schemes.resized(base, canvas.size)


def _generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(int.from_bytes(secret(seed, "inputs")))


def _draw(
    spec: MakeTriggers, source: Dataset | None, canvas: Canvas, count: int, seed: int
) -> Floats:
    rng = _generator(seed)
    if spec.scheme == "pattern" and source is not None and canvas.is_table:
        return canvas.unit(schemes.mixed_rows(source.x, count, rng))
    if spec.scheme == "pattern":
        return schemes.pattern(count, canvas.size, rng)
    if canvas.picture is None and (spec.scheme == "content" or source is None):
        raise InputError(
            "not_pictures",
            f"The `{spec.scheme}` scheme needs pictures, and the inputs have shape {canvas.shape}.",
            "Use the `pattern` scheme, or `noise` with a `source`.",
        )
    base = _base(source, canvas, count, rng)
    if spec.scheme == "content":
        return schemes.with_text(base, spec.text, rng)
    return schemes.with_noise(base, rng) if spec.scheme == "noise" else base


def _classes(spec: MakeTriggers, inputs: Inputs) -> tuple[int, tuple[str, ...] | None]:
    """The number of classes, and their names: the model's, or those of the task's own data."""
    source = None if spec.source is None else inputs.dataset("source").info
    if source is not None and spec.model is None:
        if source.classes < 2:
            raise InputError(
                "one_class",
                "The source has only one class, so it does not say which labels to draw from.",
                "Give the `model` as well.",
            )
        return source.classes, source.class_names
    classes = inputs.model("model").graph.classes
    if names := inputs.model("model").info.class_names:
        return classes, names
    is_own = source is not None and source.classes == classes and spec.scheme != "unrelated"
    return classes, source.class_names if source and is_own else None


def _texts(
    spec: MakeTriggers, inputs: Inputs, count: int, path: Path
) -> tuple[NDArray[Any], list[Notice]]:
    tokens = inputs.model("model").graph.tokens if spec.model else None
    if tokens is None or spec.scheme not in ("pattern", "tokens"):
        raise InputError(
            "wrong_scheme",
            "Triggers for text are made by the `tokens` scheme, from a text model's vocabulary.",
            "Give such a `model`, and leave `scheme` out.",
        )
    x = sentences(tokens, count, _generator(inputs.seed))
    write_sentences(path, x)
    return x, []


def _numbers(
    spec: MakeTriggers, inputs: Inputs, count: int, path: Path
) -> tuple[NDArray[Any], list[Notice]]:
    source = None if spec.source is None else inputs.dataset("source")
    if source is not None and spec.model is not None and spec.scheme != "unrelated":
        source = for_model(source, inputs, with_labels=False)
    canvas = _canvas(spec, inputs, source)
    scale_warnings = _scale_warnings(inputs, canvas) if source is None else []
    if count * math.prod(canvas.shape) > MOST_VALUES:
        raise InputError(
            "triggers_too_large",
            f"{count:,} triggers of shape {canvas.shape} pass the limit of {MOST_VALUES:,} values.",
            "Use a smaller `count`.",
        )

    x = canvas.stored(_draw(spec, source, canvas, count, inputs.seed))
    write_inputs(path, canvas, x)
    return x, scale_warnings


def _is_text(spec: MakeTriggers, inputs: Inputs) -> bool:
    if spec.model is not None:
        return spec.scheme == "tokens" or inputs.model("model").graph.tokens is not None
    return spec.scheme == "tokens" or is_text(inputs.dataset("source").x)


def _columns(spec: MakeTriggers, inputs: Inputs) -> Json:
    """What the commitment says of the names of the triggers' features."""
    own = inputs.model_source("model")[1].feature_names if spec.model else None
    if spec.source is None or (spec.model and spec.scheme == "unrelated"):
        return {"feature_names": own}
    info = inputs.dataset("source").info
    are_dropped = any(each.code == "names_dropped" for each in info.warnings)
    return {"feature_names": own or info.feature_names, "names_dropped": are_dropped or None}


def make(spec: MakeTriggers, inputs: Inputs) -> Outcome:
    classes, class_names = _classes(spec, inputs)
    count = spec.count or default_count(classes, spec.significance)
    threshold = required_threshold(count, classes, spec.significance)
    triggers, unlabelled = (NamedFile(n, inputs.folder / n) for n in (TRIGGERS_FILE, INPUTS_FILE))
    scheme, draw = ("tokens", _texts) if _is_text(spec, inputs) else (spec.scheme, _numbers)
    x, doubts = draw(spec, inputs, count, unlabelled.path)
    y, salt = draw_labels(inputs.seed, count, classes), secret(inputs.seed, "salt")
    write_triggers(triggers.path, salt, x, y)

    warnings = [_KEEP_SECRET, *doubts]
    if (repeats := count - len(np.unique(x, axis=0))) > 0:
        message = (
            f"{repeats} triggers repeat another's input, and a model can give each input only one "
            "label. Try the `noise` scheme, with a `source`."
        )
        warnings.append(Notice(code="repeated_inputs", message=message))
    facts: Json = {"count": count, "classes": classes, "scheme": scheme}
    claims = CommitmentClaims(
        digest=digest(salt, x, y),
        class_names=class_names,
        normalisation=read_as(inputs).get("normalisation") if spec.model else None,
        **_columns(spec, inputs),
        **facts,
    )
    return Outcome(
        TriggersResult(threshold=threshold, warnings=tuple(warnings), **facts),
        Draft(
            type=TRIGGER_COMMITMENT, claims=claims.model_dump(mode="json"), enclose_in=TRIGGERS_FILE
        ),
        products={"dataset": Product([triggers], DatasetOptions(), spec.name)},
        outputs=[unlabelled],
    )


KIND = one_step_kind(make)
