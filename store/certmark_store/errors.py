"""Refusals that depend on what the store holds."""

import errno
import sqlite3

from certmark_core.schemas.errors import InputError


class NotFoundError(InputError):
    """Nothing that the caller may see has this id."""


class ForbiddenError(InputError):
    """The caller's key has a role that may not do this."""


class ConflictError(InputError):
    """A request that is sound, but clashes with what is already there."""


class QueueFullError(InputError):
    """The project has as many unfinished jobs as it may have."""


class OverQuotaError(InputError):
    """The project's files would take more space than it may use."""


def is_disk_full(error: BaseException | None) -> bool:
    """Whether a file, SQLite or Postgres ran out of space, here or among the error's causes."""
    return error is not None and (
        getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        or getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
        or getattr(error, "sqlstate", None) == "53100"
        or is_disk_full(error.__cause__)
    )
