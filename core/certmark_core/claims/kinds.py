"""What a kind of signed statement tells the signer, permissions, reports, gate and commands."""

import shutil
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from certmark_core.certificates.envelope import CheckError, expect, parse
from certmark_core.certificates.formatting import counted, exact
from certmark_core.claims.curves import Curve, Trail
from certmark_core.claims.departures import basis_of
from certmark_core.schemas.attack import AttackResult
from certmark_core.schemas.base import Schema
from certmark_core.schemas.files import FileRecord, file_sha256
from certmark_core.schemas.spec import JobSpec
from certmark_core.schemas.statement import ARCHITECTURE, Artifact, Basis, Draft

Json = Mapping[str, Any]
# A fingerprint's id, its serial number, and the digest of its secret.
Cited = tuple[str, int, str]
Spec = TypeVar("Spec", bound=JobSpec)
Result = TypeVar("Result", bound=Schema)
Signed = TypeVar("Signed", bound=Schema)

SIGNATURE_LIMIT = "The signature and its time are the word of whoever runs the service."
READING_LIMIT = (
    "The proof is about the file as certmark read it. A runtime is compared with that reading "
    "at some inputs only, so a fault in either could still make them differ at others."
)
ARITHMETIC_LIMIT = (
    "The proof assumes real arithmetic, and does not carry over to fp16, int8 or another runtime."
)
FLOAT32_LIMIT = (
    "The proof covers the rounding of ordinary float32, and does not carry over to fp16, TF32, "
    "int8 or kernels that rearrange a layer's arithmetic."
)


def draft(kind: str, claims: BaseModel, basis: Basis | None, format: int) -> Draft:
    """`format` is the earliest that has all the claims' fields, so older checkers read the most.

    A checker of format 1 calls every model "as deployed", so it must not read one with a repair.
    """
    if basis is not None and any(each.code != ARCHITECTURE for each in basis.departures):
        format = max(format, 2)
    return Draft(
        type=kind,
        claims=claims.model_dump(mode="json") | {"format": format},
        read_as={} if basis is None else basis.model_dump(mode="json"),
    )


def model_subject(predicate: Json) -> tuple[Artifact, ...]:
    files = predicate["model"]["files"] if predicate["model"] else ()
    return tuple(Artifact(name=f["name"], digest={"sha256": f["sha256"]}) for f in files)


def zip_holds(path: Path, member: str) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return member in archive.namelist()
    except zipfile.BadZipFile:
        return False


@contextmanager
def reading_zip(path: Path, what: str) -> Iterator[zipfile.ZipFile]:
    """Damage, or a missing member, raises a CheckError that says the file is not `what`."""
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    # zipfile raises RuntimeError for a password or an unknown compression.
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, RuntimeError, ValidationError):
        raise CheckError(f"The file is damaged, or is not {what}.") from None


def unpack_signed(archive: zipfile.ZipFile, signed: FileRecord, target: Path, fault: str) -> None:
    """Copy out the member of the target's name. Only the `signed` file may be parsed."""
    expect(archive.getinfo(target.name).file_size == signed.size, fault)
    with archive.open(target.name) as member, target.open("wb") as copy:
        shutil.copyfileobj(member, copy)
    expect(file_sha256(target) == signed.sha256, fault)


class Claim(ABC, Generic[Spec]):
    """A kind of statement. `uri` is its `predicateType`, and `spec` the job that drafts it."""

    uri: ClassVar[str]
    spec: type[Spec]
    # Whether it says how its model answers, which needs a second opinion on the model's reading.
    runs_model: ClassVar[bool] = True
    # Whether it is signed only when the service drew the labels of the job's `triggers`.
    needs_commitment: ClassVar[bool] = False
    # Fields in which the signer gives the project's number of successful jobs of some kind.
    job_counts: ClassVar[Mapping[str, str]] = {}

    @property
    def job(self) -> str:
        return str(self.spec.model_fields["kind"].default)

    @abstractmethod
    def recheck(self, predicate: Json) -> str:
        """Work the figures out again. Returns what that covered, or raises CheckError."""

    @abstractmethod
    def subject(self, predicate: Json) -> tuple[Artifact, ...]:
        """What the statement is about, by digest."""

    def is_signed(self, spec: Spec) -> bool:
        """Whether a job with these settings ends in a statement."""
        return True

    def seed(self, predicate: Json) -> object:
        """The seed behind its figures, or None. The signer accepts only the one that it drew."""
        return predicate.get("seed")

    def fingerprints(self, predicate: Json) -> list[Cited]:
        """Those that it rests on. The signer holds each against the database."""
        return []

    def enclose(self, archive: zipfile.ZipFile, envelope: bytes) -> None:
        """Add the signed envelope to the zip that the draft names, if the statement has one."""
        raise NotImplementedError(f"{self.uri} does not travel in a zip")

    def sealed(self, reading: Json, predicate: Json, envelope: bytes) -> Json:
        """The record of an upload that the job made, once the statement is signed."""
        return reading


@dataclass(frozen=True)
class Summary:
    """A result in a terminal: a table, and a line under it."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    line: str


@dataclass(frozen=True)
class Condition:
    """One part of a requirement, and what was proved of it. Both are whole sentences."""

    required: str
    proved: str
    status: Literal["met", "not met", "disproved"]


def short_of(required: str, reached: str | None) -> Condition:
    """For a radius that was required, beside the smaller one that was proved, if any was."""
    if reached is None:
        return Condition(required, "This was not proved, even for the smallest change.", "not met")
    return Condition(
        required, f"This was proved only for changes shorter than {reached}.", "not met"
    )


def share_condition(
    claim: str, noun: str, share: float, held: int, count: int, lost: int = 0
) -> Condition:
    """At least a `share` of `count` must meet the `claim`. `held` do, and `lost` surely do not."""
    needed = next(k for k in range(count + 1) if k / count >= share)
    among = f"{needed:,} of the {counted(count, noun)} ({exact(100 * share)}%)"
    required = f"{'At least ' * (needed < count)}{among} must {claim}."
    if count == 1:
        required = f"The one {noun} must {claim.replace('their', 'its')}."
    proved = f"This holds for {f'all {count:,}' if held == count > 1 else f'{held:,}'}."
    if held >= needed:
        return Condition(required, proved, "met")
    if not held:
        proved = "This was proved for none of them."
    if count - lost < needed:
        return Condition(required, f"{proved} It is false for {lost:,}.", "disproved")
    doubt = f"For {count - held - lost:,} it is neither proved nor disproved."
    return Condition(required, f"{proved} {doubt}" if held or lost else proved, "not met")


class Certificate(Claim[Spec], Generic[Spec, Result, Signed]):
    """A claim about a model's files, with a verdict. A policy can ask for it, and it has a report.

    Its job has a `model`, and a `require` unless it always has a verdict. Its predicate, `signed`,
    has the fields of `Provenance`, and `settings`, `verdict`, `guarantee`, `warnings`, `limits`,
    `versions`, `device`, `precision` and `basis`.
    Its pages are the templates in the folder called `name`.
    """

    name: ClassVar[str]
    command: ClassVar[str]
    result: type[Result]
    signed: type[Signed]
    # The inside of a policy's `require = { … }`, for error messages.
    example_requirement: ClassVar[str]
    # Settings of the job that no policy may have: (field, value) to the cause and the remedy.
    unprovable: ClassVar[Mapping[tuple[str, str], tuple[str, str]]] = {}
    # The report shows the `attack` jobs that share these settings with the certificate.
    attacked_by: ClassVar[tuple[str, ...]] = ()

    @property
    def takes_require(self) -> bool:
        return "require" in self.spec.model_fields

    def subject(self, predicate: Json) -> tuple[Artifact, ...]:
        return model_subject(predicate)

    def read(self, predicate: Json) -> Signed:
        """The predicate, with the fields of a result that follow from it and are not signed."""
        return parse(self.signed, {**predicate, "basis": basis_of(predicate["model"]["read_as"])})

    @abstractmethod
    def sentence(self, result: Result) -> str:
        """What was proved, for terminal and report alike. A `read` predicate is a result too."""

    def conditions(self, spec: Spec, result: Result) -> list[Condition]:
        """The requirement in parts, with which the terminal and the report open."""
        return []

    @abstractmethod
    def summary(self, result: Result) -> Summary: ...

    def is_table_apt(self, spec: Spec) -> bool:
        """False if the summary's table is about something other than what was required."""
        return True

    @abstractmethod
    def required(self, spec: Spec) -> str:
        """The job's requirement in a few words, for the gate's table."""

    @abstractmethod
    def proved(self, signed: Signed) -> str:
        """What was reached of that requirement, in a few words."""

    @abstractmethod
    def for_pipeline(self, result: Json) -> Json:
        """The job's result for a pipeline's key, which may learn no more than is signed."""

    def is_final(self, result: Json) -> bool:
        """Whether a gate keeps this result, and does not ask again."""
        return True

    def objections(self, signed: Signed) -> list[str]:
        """Sentences that say why no policy can accept it, whatever its verdict."""
        return []

    def curve(self, signed: Signed) -> Curve | None:
        """What the report draws, if anything. Only certificates with a curve can be compared."""
        return None

    def trails(self, signed: Signed, attacks: Iterable[AttackResult]) -> list[Trail]:
        """The attacks that can be drawn beside the curve."""
        return []


def without_order(rows: Iterable[Json]) -> list[Json]:
    """Sorted by their figures. Ties are broken by all the rest, so no trace of the order stays."""
    return sorted(
        rows, key=lambda row: (row.get("hits") or 0, row["radius"] or 0, repr(sorted(row.items())))
    )
