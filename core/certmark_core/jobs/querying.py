"""Put rows of a data set to a suspect's endpoint, and keep the transcript.

One shard asks at a time, so that a job never sends two requests at once. A query that fails, or
whose reply makes no sense, fails the job: counting it as a miss would let a server hide.
"""

import hashlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from certmark_core.claims.ownership.reading_price import natural_shape
from certmark_core.claims.transcripts import scores_in
from certmark_core.data import served
from certmark_core.data.layout import model_inputs
from certmark_core.data.served import ServedInput, nonsense
from certmark_core.data.tokens import is_text
from certmark_core.jobs.protocol import (
    SHARD_SECONDS,
    Finished,
    Inputs,
    JobKind,
    Json,
    Outcome,
    Round,
)
from certmark_core.models.model import shape_of_list
from certmark_core.schemas.base import Schema
from certmark_core.schemas.endpoints import Exchange, Output, Transcript, protocol_of
from certmark_core.schemas.errors import InputError
from certmark_core.statistics import Floats, log_probabilities

_BATCH_ROWS, _BATCH_VALUES = 32, 1 << 16
_TRIED_ROWS = 24


@dataclass(frozen=True)
class Server:
    """The endpoint of a job. `class_names` are those by which it may answer."""

    url: str
    inputs: Inputs
    classes: int
    class_names: Sequence[str] = ()

    @cached_property
    def described(self) -> ServedInput | None:
        """None for MLflow, which does not say what its model takes."""
        if protocol_of(self.url) == "mlflow":
            return None
        return served.served_input(self.inputs.request(self.url.removesuffix("/infer")))

    @property
    def row_shape(self) -> tuple[int, ...] | None:
        return self.described.row_shape if self.described else None

    def ask(self, x: NDArray[Any]) -> Exchange:
        body = served.request_body(x, self.described)
        reply = self.inputs.request(self.url, body)
        is_mlflow = self.described is None
        return Exchange(
            at=datetime.now(UTC),
            request_sha256=hashlib.sha256(body).hexdigest(),
            reply_sha256=hashlib.sha256(reply).hexdigest(),
            outputs=served.outputs_in(
                reply,
                len(x),
                self.class_names,
                is_mlflow=is_mlflow,
                has_many_classes=self.classes > 2,
            ),
        )

    def scores(self, x: NDArray[Any]) -> Floats:
        """Of a few inputs, sent one by one."""
        return score_rows(
            [self.ask(x[at : at + 1]).outputs[0] for at in range(len(x))], self.classes
        )


class Sending(Schema):
    """How stored inputs are prepared. Texts go as they are."""

    input_shape: tuple[int, ...]
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    def prepared(self, x: NDArray[Any]) -> NDArray[Any]:
        if is_text(x):
            return np.asarray(x)
        mean, std = (
            self._laid_out(name, values, natural_shape(x.shape[1:]))
            for name, values in (("mean", self.mean or (0,)), ("std", self.std or (1,)))
        )
        with np.errstate(all="ignore"):
            sent: NDArray[Any] = (model_inputs(x, self.input_shape).numpy() - mean) / std
        if not np.isfinite(sent).all():
            cause = "`mean` and `std` take the inputs beyond what float32 can hold."
            raise InputError("bad_normalisation", cause, "Give the model's own values.")
        return sent

    def _laid_out(self, name: str, values: Sequence[float], image: tuple[int, ...]) -> NDArray[Any]:
        """A flat input takes an image channel by channel, so each value serves many features."""
        numbers, shape = np.array(values, np.float32), self.input_shape
        if len(image) == 3 and len(numbers) == image[0] and shape == (math.prod(image),):
            numbers = numbers.repeat(image[1] * image[2])
        return numbers.reshape(shape_of_list(name, len(numbers), shape))


class Asked(Schema):
    """The rows before `done` are answered, in the kept transcripts `parts`."""

    done: int = 0
    batch: int = _BATCH_ROWS
    parts: tuple[str, ...] = ()


def asking(
    server: Server,
    x: NDArray[Any],
    sending: Callable[[], Sending],
    conclude: Callable[[Transcript], Outcome],
) -> JobKind[Any]:
    """A stage that asks for every row of `x` once, in order."""
    inputs = server.inputs

    def advance(
        spec: object, _: Inputs, finished: Finished[Json, Json] | None
    ) -> Round[Json, Json] | Outcome:
        asked = Asked.model_validate(finished.answers[0] if finished else {})
        if asked.done < len(x):
            stage = f"querying: {asked.done:,} of {len(x):,} inputs"
            return Round([asked.model_dump(mode="json")], {}, asked.done / len(x), stage)
        return conclude(joined(inputs, asked.parts))

    def run(spec: object, shard: Json, _: Inputs) -> Json:
        return _go_on(server, x, sending(), Asked.model_validate(shard)).model_dump(mode="json")

    return JobKind(advance, run)


def _go_on(server: Server, x: NDArray[Any], sending: Sending, asked: Asked) -> Asked:
    done, exchanges, end = asked.done, list[Exchange](), time.monotonic() + SHARD_SECONDS
    batch = max(1, min(asked.batch, _BATCH_VALUES // math.prod(x.shape[1:])))
    while done < len(x) and (not exchanges or time.monotonic() < end):
        rows = sending.prepared(x[done : done + batch])
        try:
            exchanges.append(server.ask(rows))
            done += len(rows)
        except InputError as error:
            # Many exported models take one input at a time.
            if len(rows) == 1 or error.code != "endpoint_refused":
                raise
            batch = 1
    part = kept(server.inputs, Transcript(exchanges=exchanges))
    return Asked(done=done, batch=batch, parts=(*asked.parts, part))


def kept(inputs: Inputs, transcript: Transcript) -> str:
    path = inputs.folder / "transcript.json"
    path.write_text(transcript.model_dump_json(), encoding="utf-8")
    return inputs.keep(path)


def joined(inputs: Inputs, keys: Sequence[str]) -> Transcript:
    parts = (Transcript.model_validate_json(inputs.fetch(key).read_bytes()) for key in keys)
    return Transcript(exchanges=[exchange for part in parts for exchange in part.exchanges])


def require_classes(outputs: Sequence[Output], classes: int) -> None:
    """Refuse answers that no classifier with at least so many classes would give."""
    if len({(type(each), np.size(each)) for each in outputs}) > 1:
        raise nonsense("its answers are not all of one form")
    if not isinstance(outputs[0], int) and (width := max(2, np.size(outputs[0]))) < classes:
        raise nonsense(f"its scores tell {width} classes apart, and there are {classes:,}")


def score_rows(outputs: Sequence[Output], classes: int) -> NDArray[np.float64]:
    """As (N, classes), for a test that needs more than labels."""
    require_classes(outputs, classes)
    if isinstance(outputs[0], int):
        raise InputError(
            "labels_only",
            "The endpoint answers with a class, and this test needs a score for each class.",
            "Only triggers can be tested on classes alone, with `verify-ownership`.",
        )
    if (rows := scores_in(outputs)).shape[1] != classes:
        raise nonsense(f"it scores {rows.shape[1]:,} classes, and the original has {classes:,}")
    return rows


def better_sending(
    usual: Sending,
    x: NDArray[Any],
    scores: Callable[[NDArray[Any]], Floats],
    error: Callable[[NDArray[np.intp], Floats], float],
) -> Sending:
    """A suspect may take normalised inputs, as `usual` says, or normalise them for itself.

    This takes the way in which its `scores` for a few rows, as log-probabilities, have the smaller
    `error`. No key and no claimant has a say in that, so it costs a p-value nothing. Classes would
    not tell: normalising twice mostly scales the input, and a ReLU network then keeps its classes.
    """
    if {*(usual.mean or ())} <= {0} and {*(usual.std or ())} <= {1}:
        return usual
    rows = np.unique(np.arange(_TRIED_ROWS) * len(x) // _TRIED_ROWS)
    return min(
        (usual, Sending(input_shape=usual.input_shape)),
        key=lambda way: error(rows, log_probabilities(scores(way.prepared(x[rows])))),
    )
