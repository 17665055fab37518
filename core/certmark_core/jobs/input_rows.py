"""The rows of a `certify_inputs` job, whatever its method: which are taken, and what is refused."""

import math

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from certmark_core.bounds.regions import Ball
from certmark_core.data.dataset import Dataset, coverage, taken_rows
from certmark_core.data.layout import model_inputs, require_fit
from certmark_core.jobs.input_balls import range_error
from certmark_core.jobs.matched_data import for_model
from certmark_core.jobs.protocol import Inputs
from certmark_core.schemas.base import Notice
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.inputs import MAX_INPUTS, CertifyInputs, Coverage

_SHARD_ELEMENTS = 1 << 22


def matched(inputs: Inputs) -> Dataset:
    return for_model(inputs.dataset("dataset"), inputs)


def taken(spec: CertifyInputs, inputs: Inputs) -> NDArray[np.int64]:
    return taken_rows(spec, len(inputs.dataset("dataset")), inputs.seed)


def covered(spec: CertifyInputs, inputs: Inputs) -> Coverage | None:
    """None if the job takes every row."""
    labels, rows = matched(inputs).y, taken(spec, inputs)
    return coverage(spec, labels, rows) if len(rows) < len(labels) else None


def most_rows(shape: tuple[int, ...]) -> int:
    """How many inputs one shard may hold."""
    return max(1, _SHARD_ELEMENTS // math.prod(shape))


def require_fitting(spec: CertifyInputs, inputs: Inputs) -> list[Notice]:
    """Refuse data that the model cannot take, or too much of it. Returns the warnings."""
    model = inputs.model("model")
    doubts = require_fit(matched(inputs), model.graph.input_shape, model.graph.classes)
    if (count := len(taken(spec, inputs))) > MAX_INPUTS:
        cause = f"The data set has {count:,} inputs, and one job takes {MAX_INPUTS:,}."
        raise InputError("too_large", cause, "Set `sample` or `limit`, or split the data set.")
    return [*model.info.warnings, *doubts]


def first_outside_range(
    ball: Ball, data: Dataset, rows: NDArray[np.int64], shape: tuple[int, ...]
) -> tuple[int, Tensor] | None:
    """The first of `rows` that leaves the ball's input range, and its values as one flat row."""
    for start in range(0, len(rows), size := most_rows(shape)):
        x = model_inputs(data.x[rows[start : start + size]], shape).flatten(1)
        if len(outside := (~ball.in_range(x)).nonzero()):
            return int(rows[start + int(outside[0])]), x[outside[0]]
    return None


def require_in_range(spec: CertifyInputs, inputs: Inputs, ball: Ball) -> None:
    data, shape = matched(inputs), inputs.model("model").graph.input_shape
    if outside := first_outside_range(ball, data, taken(spec, inputs), shape):
        raise range_error(ball, data, *outside)
