"""What the service signs: an in-toto Statement, whose predicate says where it came from."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field

from certmark_core.schemas.base import Notice, Schema, is_unset
from certmark_core.schemas.files import FileRecord

WATERMARK_CERTIFICATE = "urn:certmark:watermark-certificate"
INPUTS_CERTIFICATE = "urn:certmark:inputs-certificate"
PROPERTY_CERTIFICATE = "urn:certmark:property-certificate"
TRIGGER_COMMITMENT = "urn:certmark:trigger-commitment"
OWNERSHIP_EVIDENCE = "urn:certmark:ownership-evidence"
FINGERPRINT_COMMITMENT = "urn:certmark:fingerprint-commitment"
FINGERPRINT_CERTIFICATE = "urn:certmark:fingerprint-certificate"
TRACE_EVIDENCE = "urn:certmark:trace-evidence"
SCORES_COMMITMENT = "urn:certmark:scores-commitment"
SCORES_EVIDENCE = "urn:certmark:scores-evidence"
REVOCATIONS = "urn:certmark:revocations"


class Draft(Schema):
    """A worker's unsigned statement. `claims` become the predicate, with `Provenance` added.

    `enclose_in` names a zip among the job's new files that is to carry the signed envelope.
    `read_as` joins the model's record, with what the worker found in this very job.
    """

    type: str
    claims: dict[str, Any]
    enclose_in: str | None = None
    read_as: dict[str, Any] = Field(default_factory=dict)


class UploadRecord(Schema):
    """An upload that a statement is about. `read_as` is the rest of its identity."""

    id: str
    name: str | None
    sha256: str
    files: tuple[FileRecord, ...]
    read_as: dict[str, Any]


class Provenance(Schema):
    """What only the service's database knows."""

    format: Literal[1, 2]
    job: str
    issued_at: datetime
    model: UploadRecord | None
    datasets: dict[str, UploadRecord]


class Artifact(Schema):
    name: str
    digest: dict[Literal["sha256"], str] = Field(min_length=1)


class Statement(Schema):
    type: Literal["https://in-toto.io/Statement/v1"] = Field(alias="_type")
    subject: tuple[Artifact, ...] = Field(min_length=1)
    predicate_type: str = Field(alias="predicateType")
    predicate: dict[str, Any]


# The departure of bare weights, which a policy accepts by naming their architecture.
ARCHITECTURE = "architecture"

# The other departures, by their codes. A policy accepts only those that it lists.
Repair = Literal[
    "evaluation_mode",
    "precision_changed",
    "weights_replaced",
    "output_stated",
    "no_runtime",
    "resized_first",
    "normalisation_replaced",
    "padded_triggers",
    "nearly_gelu",
    "unused_nodes",
    "odd_convolution",
    "repeated_weights",
]


class Basis(Schema):
    """How a claim stands to the file that ships. A statement has it in its model's `read_as`."""

    compared_with: tuple[str, ...] = Field(description="What gave the same outputs as our reading.")
    departures: tuple[Notice, ...] = Field(
        description="What was changed or assumed. With none, the claim is of the model as deployed."
    )


OptionalBasis = Annotated[Basis | None, Field(exclude_if=is_unset)]
