"""The error that a user can put right."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from certmark_core.schemas.base import Schema

_MOST_FIELDS = 8
_UNION_MEMBER = re.compile(r"\[|^constrained-|^(int|float|str)$")
_REASONS = {
    "extra_forbidden": "there is no such field",
    "missing": "this is required",
    "union_tag_not_found": "give the job's `kind`",
    "json_invalid": "the body is not valid JSON",
}


class Problem(Schema):
    """Why an upload was rejected or a job failed. `detail` holds the cause, then the remedy."""

    code: str
    detail: str


class InputError(ValueError):
    """Input that we refuse. `cause` and `remedy` are whole sentences for the user."""

    def __init__(self, code: str, cause: str, remedy: str) -> None:
        super().__init__(f"{cause} {remedy}")
        self.code, self.cause = code, cause

    @property
    def problem(self) -> Problem:
        return Problem(code=self.code, detail=str(self))


def invalid_fields(errors: Sequence[Mapping[str, Any]]) -> InputError:
    """One error from pydantic's list. It names the fields, and never repeats their values."""
    reasons: dict[str, list[str]] = {}
    for error in errors:
        # Each member of a union fails by itself, under a name that no user typed.
        path = [str(part) for part in error["loc"] if not _UNION_MEMBER.search(str(part))]
        reason = _REASONS.get(error["type"], error["msg"].removeprefix("Value error, "))
        reasons.setdefault(".".join(path)[:80], []).append(reason[:300])
    found = [
        (f"`{field}`: " if field else "") + ", or ".join(dict.fromkeys(listed))
        for field, listed in list(reasons.items())[:_MOST_FIELDS]
    ]
    return InputError("invalid_request", "; ".join(found) + ".", "Correct this and try again.")
