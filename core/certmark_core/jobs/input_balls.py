"""The ball that a `certify_inputs` job certifies, and the refusal of data outside its range."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from certmark_core.bounds.regions import Ball
from certmark_core.data.dataset import Dataset
from certmark_core.data.layout import model_inputs
from certmark_core.data.messages import quoted
from certmark_core.data.moments import Moments, blocks
from certmark_core.jobs.protocol import Inputs
from certmark_core.models.model import shape_of_list
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.inputs import CertifyInputs, full_radius


def keep_deviations(inputs: Inputs, data: Dataset) -> str:
    """Measure all of `data` as the model takes it, whichever rows the job takes. Returns a key."""
    shape = inputs.model("model").graph.input_shape
    moments = Moments.of(model_inputs(part, shape).numpy() for part in blocks(data.x))
    if not (deviations := moments.normalisation()[1]).any():
        raise InputError(
            "no_deviation",
            "No feature varies in the data, so `epsilon` standard deviations are no change at all.",
            "Use data with more rows, or give `epsilon` in the input's own units.",
        )
    np.save(path := inputs.folder / "deviations.npy", deviations)
    return inputs.keep(path)


def kept_deviations(inputs: Inputs, key: str | None) -> tuple[float, ...] | None:
    return None if key is None else tuple(np.load(inputs.fetch(key)).tolist())


def ball_of(spec: CertifyInputs, inputs: Inputs, deviations: str | None) -> Ball:
    """`deviations` is the key that `keep_deviations` gave, if the job has a `unit`."""
    if (spec.unit is None) != (deviations is None):
        raise ValueError("a job has standard deviations if, and only if, it has a unit")
    input_range = inputs.model_source("model")[1].input_range
    ball = Ball.within(input_range, spec.norm, full_radius(spec.epsilon))
    scale = spec.epsilon if isinstance(spec.epsilon, tuple) else kept_deviations(inputs, deviations)
    if scale is None:
        return ball
    shape = inputs.model("model").graph.input_shape
    spread = np.broadcast_to(np.reshape(scale, shape_of_list("epsilon", len(scale), shape)), shape)
    return replace(ball, scale=tuple(spread.ravel().tolist()))


def range_error(ball: Ball, data: Dataset, row: int, x: Tensor) -> InputError:
    """`x` is the flat row of `data` that leaves the ball's range."""
    down, up = ball.room(x.double())
    feature = int((~((down >= 0) & (up >= 0))).nonzero()[0, 1])
    low, high = (end[feature % len(end)] for end in (ball.low, ball.high))
    names = data.info.feature_names or ()
    name = f" ({quoted(names[feature])})" if len(names) == x.shape[1] else ""
    return InputError(
        "outside_input_range",
        f"Row {row} of the data (counting from 0) holds {x[0, feature]:.9g} at feature {feature}"
        f"{name}, outside the model's input range, {low:g} to {high:g}.",
        "If the model takes such values, as most models of tables do, give it the `input_range` "
        "`none`, or one that holds them. Otherwise upload the data before normalisation.",
    )
