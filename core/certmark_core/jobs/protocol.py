"""What a job kind is: a schema, and two functions that workers call in turn.

`advance` plans a round of shards or ends the job, and `run` does one shard: some seconds of work.
Either may be run twice, on different machines, so each depends on its arguments alone.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import torch

from certmark_core.data.dataset import Dataset
from certmark_core.models.model import Model
from certmark_core.schemas.base import Schema
from certmark_core.schemas.commitment import Commitment
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.spec import JobSpec
from certmark_core.schemas.statement import Draft

Json = dict[str, Any]
Spec = TypeVar("Spec", bound=JobSpec)

SHARD_SECONDS = 2.0
SHARDS_PER_ROUND = 64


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

    def model(self, field: str) -> Model:
        """The model, on the CPU. Its tensors must not be changed in place."""

    def model_source(self, field: str) -> tuple[Sequence[NamedFile], ModelOptions]: ...

    def model_sha256(self, field: str) -> str: ...

    def dataset(self, field: str) -> Dataset: ...

    def dataset_files(self, field: str) -> Sequence[NamedFile]: ...

    def commitment(self, field: str) -> Commitment | None:
        """The data set's commitment, if it opens and a trusted key signed it."""

    def certificate(self, field: str) -> Json:
        """The predicate of one of the project's certificates."""

    def keep(self, path: Path) -> str:
        """Store a file for later shards of this job, and return its key."""

    def fetch(self, key: str) -> Path:
        """A file that was kept. It is read-only."""


@dataclass(frozen=True)
class Round:
    """Shards that may run side by side. The next `advance` gets `state` and their answers.

    `progress` is the share of the job done once they all have; `discard` lists kept files that
    nothing needs any more.
    """

    shards: Sequence[Json]
    state: Json
    progress: float
    stage: str
    discard: Sequence[str] = ()


@dataclass(frozen=True)
class Finished:
    """The last round's `state`, and its shards' answers in their order."""

    state: Json
    answers: Sequence[Json]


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
    spec: type[Spec]
    advance: Callable[[Spec, Inputs, Finished | None], Round | Outcome]
    run: Callable[[Spec, Json, Inputs], Json]


def one_step_kind(spec: type[Spec], work: Callable[[Spec, Inputs], Outcome]) -> JobKind[Spec]:
    """A kind whose whole work is short enough for its first `advance`."""
    return JobKind(spec, lambda spec, inputs, _: work(spec, inputs), lambda *_: {})


def split_range(start: int, stop: int, size: int) -> list[Json]:
    """One round of shards `{"start", "stop"}`. It may end short of `stop`."""
    stop = min(stop, start + size * SHARDS_PER_ROUND)
    return [{"start": at, "stop": min(at + size, stop)} for at in range(start, stop, size)]
