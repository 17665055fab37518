"""What every job's request has in common."""

from typing import Annotated, ClassVar, Literal, get_args

from pydantic import Field

from certmark_core.schemas.base import Name, Schema

UploadKind = Literal["model", "dataset", "property"]
Referent = Literal[UploadKind, "certificate", "fingerprint"]
Verdict = Literal["pass", "fail"]
Guarantee = Literal["probabilistic", "deterministic", "none"]

Id = Annotated[Name, Field(description="The id that the service gave it.")]


class JobSpec(Schema):
    """A job's request. `refers` says which fields hold ids, so that the service can load them."""

    refers: ClassVar[dict[str, Referent]] = {}

    kind: str
    # It says nothing about the work, and may hold a token, so no settings or certificate has it.
    callback_url: str | None = Field(
        None,
        max_length=2000,
        pattern=r"^https?://[!-~]+$",
        exclude=True,
        description="Gets a signed POST when the job ends. The operator must allow its host.",
    )
    # It says where the work is done. A result that depends on that states its own `device`.
    device: Literal["cpu", "cuda"] | None = Field(
        None, exclude=True, description="Where it must run. Heavy work goes to a GPU if one is up."
    )

    @property
    def needs_graph(self) -> bool:
        """False if its models may be tensors alone."""
        return True

    def references(self) -> dict[str, tuple[Referent, str]]:
        """For each such field that is filled in: what it refers to, and the id."""
        return {
            field: (referent, getattr(self, field))
            for field, referent in self.refers.items()
            if getattr(self, field) is not None
        }

    def uploads(self) -> dict[str, tuple[Referent, str]]:
        """Those of `references` that are models, data sets or properties."""
        return {
            f: found for f, found in self.references().items() if found[0] in get_args(UploadKind)
        }
