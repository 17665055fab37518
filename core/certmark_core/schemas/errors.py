"""The error that a user can put right."""

from certmark_core.schemas.base import Schema


class Problem(Schema):
    """Why an upload was rejected or a job failed. `detail` holds the cause, then the remedy."""

    code: str
    detail: str


class InputError(ValueError):
    """Input that we refuse. `cause` and `remedy` are whole sentences for the user."""

    def __init__(self, code: str, cause: str, remedy: str) -> None:
        super().__init__(f"{cause} {remedy}")
        self.code = code

    @property
    def problem(self) -> Problem:
        return Problem(code=self.code, detail=str(self))
