"""What the service keeps of each fingerprint: its secret, and its signed commitment to that."""

import hashlib
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from certmark_core.schemas.base import Name, Schema, is_unset
from certmark_core.schemas.fingerprint import Patterns, Strength
from certmark_core.schemas.folders import weights_sha256
from certmark_core.schemas.statement import Provenance, UploadRecord

Hex256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Serial = Annotated[int, Field(ge=1, lt=2**30)]
Shapes = dict[str, tuple[PositiveInt, ...]]


class Opening(Schema):
    """What opens a commitment."""

    secret: Hex256 = Field(repr=False)
    salt: Hex256 = Field(repr=False)

    @property
    def digest(self) -> str:
        return hashlib.sha256(bytes.fromhex(self.salt + self.secret)).hexdigest()


class FingerprintClaims(Schema):
    """`tensors` are the marked ones, and `unmarked` counts the copy's other numbers, less `masks`.

    Those are its matrices of two values, and are None in a commitment that did not count them.
    `tied` takes each further name of a marked tensor to the one in `tensors`. `values_sha256`
    covers the copy's marked values, and `landmark` the largest of its tensors.
    """

    fingerprint: str = Field(pattern="^fingerprint_[0-9a-f]{28}$")
    serial: Serial
    digest: Hex256
    recipient: Name
    strength: Strength
    parameters: Patterns | None
    tensors: Shapes
    tied: dict[str, str]
    unmarked: NonNegativeInt
    masks: NonNegativeInt | None = Field(None, exclude_if=is_unset)
    values_sha256: Hex256
    landmark: Hex256


class FingerprintCommitment(FingerprintClaims, Provenance):
    """The predicate of a signed commitment. Its `model` is the original."""

    model: UploadRecord

    @property
    def original_sha256(self) -> str:
        return weights_sha256(map(dict, self.model.files))


class Drawn(Schema):
    """A fingerprint's place in its project, and its secret."""

    id: str
    serial: Serial
    opening: Opening


class Issued(Drawn):
    """One whose copy was made. `imported_from` is the key that signed it, if it came in a file."""

    commitment: FingerprintCommitment
    imported_from: str | None = None


class FingerprintView(Schema):
    """An `unfinished` one has a job that is running, failed or was cancelled, and so no copy.

    An `untrusted` one was imported, and its signer has since been revoked or removed.
    """

    id: str
    serial: int
    recipient: str
    status: Literal["issued", "unfinished", "untrusted"]
    original_sha256: str = Field(description="Of its files, less a folder's that hold no weights.")
    job: str | None = Field(description="Null if it was imported.")
    created_at: datetime


class FingerprintFile(Opening):
    """All that another installation needs. Whoever holds it can remove the mark."""

    envelope: str = Field(max_length=1 << 24)
