"""What a kind of job is: two functions that workers call in turn.

`advance` plans a round of shards or ends the job, and `run` does one shard: some seconds of work.
Either may be run twice, on different machines, so each depends on its arguments alone.

Between calls, the job's state, its shards and their answers lie in the database as JSON. They
outlast an upgrade, so a new field in one of their schemas needs a default.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar, get_type_hints

import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from pydantic import TypeAdapter

from certmark_core.data.dataset import Dataset
from certmark_core.data.properties import Property
from certmark_core.models.model import Model
from certmark_core.schemas.base import Schema
from certmark_core.schemas.commitment import Commitment
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.issued import Drawn, Issued
from certmark_core.schemas.jobs import parse_spec
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.reading import ReadUpload
from certmark_core.schemas.spec import JobSpec
from certmark_core.schemas.statement import Draft, UploadRecord

Json = dict[str, Any]
Spec = TypeVar("Spec", bound=JobSpec)
State = TypeVar("State", bound=Schema | Json)
Shard = TypeVar("Shard", bound=Schema | Json, covariant=True)
Answer = TypeVar("Answer", bound=Schema | Json)
Sort = TypeVar("Sort", bound=Schema)

SHARD_SECONDS = 2.0
SHARDS_PER_ROUND = 64


class Fingerprints(Protocol):
    """The project's fingerprints. A list holds the ids of issued ones, oldest first."""

    @property
    def may_score(self) -> bool:
        """Whether the job's submitter may learn scores for any model. Enough of them give a key."""

    def own(self) -> Drawn:
        """The one that the service drew for this `fingerprint` job, after its inputs were fixed."""

    def issued(self, fingerprint_id: str) -> Issued:
        """Raises InputError if its copy was never made, or if its signer is no longer trusted."""

    def of_original(self, field: str | None) -> list[str]:
        """Those that were made from this model's weights, or with None from any."""

    def including_untrusted(self) -> "Fingerprints":
        """With the imported ones whose signer is no longer trusted. Nothing may rest on those."""

    def with_landmark(self, digests: Collection[str]) -> list[str]: ...

    def probes(self, record: UploadRecord) -> Dataset | None:
        """The project's data set with those files and options, if it still has one."""


class Inputs(Protocol):
    """What a worker lends to a job. A `field` is a name in the spec's `refers`."""

    @property
    def seed(self) -> int:
        """128 bits that the service drew after the job's uploads were fixed."""

    @property
    def device(self) -> torch.device: ...

    @property
    def folder(self) -> Path:
        """Empty, and removed when this call's answer has been stored."""

    @property
    def fingerprints(self) -> Fingerprints: ...

    def model(self, field: str) -> Model:
        """The model, on the CPU. Its tensors must not be changed in place."""

    def any_model(self, field: str) -> Model:
        """As `model`, but its outputs need not be classes."""

    def property_of(self, field: str) -> Property: ...

    def model_source(self, field: str) -> tuple[Sequence[NamedFile], ModelOptions]: ...

    def model_sha256(self, field: str) -> str: ...

    def dataset(self, field: str) -> Dataset: ...

    def dataset_files(self, field: str) -> Sequence[NamedFile]: ...

    def commitment(self, field: str) -> Commitment | None:
        """The data set's commitment, if it opens and a trusted key signed it."""

    def trusted_keys(self) -> Sequence[Ed25519PublicKey]:
        """The keys whose signature the service believes."""

    def request(self, url: str, body: bytes | None = None) -> bytes:
        """The reply to a POST of JSON, or with no `body` to a GET, if the operator allows the host.

        Raises InputError for anything but a 200. Its code is `endpoint_refused` if the server may
        have objected to the body.
        """

    def certificate(self, field: str) -> Json:
        """The predicate of one of the project's certificates."""

    def keep(self, path: Path, *, is_final: bool = False) -> str:
        """Store a file for later shards of this job, and return its key.

        One that `is_final` must not be written to again, and then need not be copied.
        """

    def fetch(self, key: str) -> Path:
        """A file that was kept. It is read-only."""


@dataclass(frozen=True)
class Round(Generic[State, Shard]):
    """Shards that may run side by side. The next `advance` gets `state` and their answers.

    `progress` is the share of the job done once they all have; `discard` lists kept files that
    nothing needs any more.
    """

    shards: Sequence[Shard]
    state: State
    progress: float
    stage: str
    discard: Sequence[str] = ()


@dataclass(frozen=True)
class Finished(Generic[State, Answer]):
    """The last round's `state`, and its shards' answers in their order."""

    state: State
    answers: Sequence[Answer]

    def answers_of(self, sort: type[Sort]) -> list[Sort]:
        return [answer for answer in self.answers if isinstance(answer, sort)]


@dataclass(frozen=True)
class Product:
    """A model or data set that a job made. The service reads it like any upload."""

    files: Sequence[NamedFile]
    options: ModelOptions | DatasetOptions
    name: str | None = None


@dataclass(frozen=True)
class Outcome:
    """A job's end. Each product's id is written into the result under the product's key."""

    result: Schema
    draft: Draft | None = None
    products: Mapping[str, Product] = field(default_factory=dict)
    outputs: Sequence[NamedFile] = ()


@dataclass(frozen=True)
class JobKind(Generic[Spec]):
    """The two functions as a worker calls them, with JSON. `typed_kind` makes one.

    After an answer that `ends_round`, the shards that no worker has begun are dropped, and the next
    `advance` gets no answer for them.
    """

    advance: Callable[[Spec, Inputs, Finished[Json, Json] | None], Round[Json, Json] | Outcome]
    run: Callable[[Spec, Json, Inputs], Json]
    ends_round: Callable[[Json], bool] | None = None


def load_job(fields: Json) -> tuple[JobSpec, JobKind[Any]]:
    """A stored request, and its kind. The request is validated before its `kind` is imported."""
    spec = ReadUpload(**fields) if fields["kind"] == "read_upload" else parse_spec(fields)
    return spec, import_module(f"certmark_core.jobs.{spec.kind}").KIND


def typed_kind(
    advance: Callable[
        [Spec, Inputs, Finished[State, Answer] | None], Round[State, Shard] | Outcome
    ],
    run: Callable[[Spec, Shard, Inputs], Answer],
    ends_round: Callable[[Json], bool] | None = None,
) -> JobKind[Spec]:
    """Validates what is stored against the annotations of `finished` and `shard`.

    No tag is stored, so the schemas in a union must differ in their fields.
    """
    read_finished = TypeAdapter(get_type_hints(advance)["finished"]).validate_python
    read_shard = TypeAdapter(get_type_hints(run)["shard"]).validate_python
    as_json = partial(TypeAdapter(object).dump_python, mode="json")

    def advance_stored(
        spec: Spec, inputs: Inputs, stored: Finished[Json, Json] | None
    ) -> Round[Json, Json] | Outcome:
        step = advance(spec, inputs, read_finished(stored and vars(stored)))
        return step if isinstance(step, Outcome) else Round(**as_json(step))

    return JobKind(
        advance_stored,
        lambda spec, shard, inputs: as_json(run(spec, read_shard(shard), inputs)),
        ends_round,
    )


def one_step_kind(work: Callable[[Spec, Inputs], Outcome]) -> JobKind[Spec]:
    """A kind whose whole work is short enough for its first `advance`."""
    return JobKind(lambda spec, inputs, _: work(spec, inputs), lambda *_: {})


def chosen_kind(choose: Callable[[Spec, Inputs], JobKind[Spec]]) -> JobKind[Spec]:
    """A kind that goes one of several ways. Every call of a job must choose the same."""
    return JobKind(
        lambda spec, inputs, finished: choose(spec, inputs).advance(spec, inputs, finished),
        lambda spec, shard, inputs: choose(spec, inputs).run(spec, shard, inputs),
    )


class Span(Schema):
    """A shard that takes the rows or draws from `start` up to, and not including, `stop`."""

    start: int
    stop: int

    @staticmethod
    def split(start: int, stop: int, size: int) -> list["Span"]:
        """One round of spans of `size`. It may end short of `stop`."""
        stop = min(stop, start + size * SHARDS_PER_ROUND)
        return [Span(start=at, stop=min(at + size, stop)) for at in range(start, stop, size)]
