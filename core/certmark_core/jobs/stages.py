"""Jobs that go through several stages, each of which is a small kind of job itself.

What a job has found so far are its notes. A stage ends with an `Outcome` whose result is the next
notes, or with the job's own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from certmark_core.jobs.protocol import Finished, Inputs, JobKind, Json, Outcome, Round, Spec
from certmark_core.jobs.training_rounds import Course, course_kind
from certmark_core.schemas.base import Schema

Notes = TypeVar("Notes", bound=Schema)
Answer = TypeVar("Answer", bound=Schema)


@dataclass(frozen=True)
class Stage(Generic[Spec]):
    """It takes the job's progress from the first share to the second."""

    kind: JobKind[Spec]
    progress: tuple[float, float]


def staged_kind(
    notes_type: type[Notes],
    begin: Callable[[Spec, Inputs], Notes],
    stage_of: Callable[[Spec, Notes, Inputs], Stage[Spec]],
) -> JobKind[Spec]:
    """`stage_of` is called for every shard, so it leaves all work to the stage's functions."""

    def advance(
        spec: Spec, inputs: Inputs, finished: Finished[Json, Json] | None
    ) -> Round[Json, Json] | Outcome:
        if finished is None:
            notes, inner = begin(spec, inputs), None
        else:
            notes = notes_type.model_validate(finished.state["notes"])
            inner = Finished(finished.state["stage"], finished.answers)
        while True:
            stage = stage_of(spec, notes, inputs)
            step = stage.kind.advance(spec, inputs, inner)
            if isinstance(step, Round):
                known, (start, end) = {"notes": notes.model_dump(mode="json")}, stage.progress
                return replace(
                    step,
                    shards=[known | {"shard": shard} for shard in step.shards],
                    state=known | {"stage": step.state},
                    progress=start + step.progress * (end - start),
                )
            if not isinstance(step.result, notes_type):
                return step
            notes, inner = step.result, None

    def run(spec: Spec, shard: Json, inputs: Inputs) -> Json:
        stage = stage_of(spec, notes_type.model_validate(shard["notes"]), inputs)
        return stage.kind.run(spec, shard["shard"], inputs)

    return JobKind(advance, run)


def side_by_side(
    name: str,
    count: Callable[[], int],
    work: Callable[[int], Answer],
    answer_type: type[Answer],
    conclude: Callable[[Sequence[Answer]], Outcome],
) -> JobKind[Any]:
    """A stage of one round, whose shards are numbered."""

    def advance(
        spec: object, inputs: Inputs, finished: Finished[Json, Json] | None
    ) -> Round[Json, Json] | Outcome:
        if finished is None and (shards := [{"number": at} for at in range(count())]):
            return Round(shards, {}, 1.0, name)
        return conclude(
            [answer_type.model_validate(a) for a in finished.answers] if finished else []
        )

    return JobKind(advance, lambda _, shard, __: work(shard["number"]).model_dump(mode="json"))


def as_course(plan: Callable[[], Course]) -> JobKind[Any]:
    """A stage that trains."""
    return course_kind(Schema, lambda *_: Schema(), lambda *_: plan())
