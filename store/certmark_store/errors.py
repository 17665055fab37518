"""Refusals that depend on what the database holds."""

from certmark_core.schemas.errors import InputError


class NotFoundError(InputError):
    """Nothing that the caller may see has this id."""


class ConflictError(InputError):
    """A request that is sound, but clashes with what is already there."""
