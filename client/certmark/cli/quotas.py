"""Commands for storage: a project's usage, and the operator's quotas."""

import re
from contextlib import suppress

import click
from pydantic import ByteSize, TypeAdapter, ValidationError

from certmark.cli.keys import transaction
from certmark.cli.output import say
from certmark.connecting import connect

_SIZE = TypeAdapter(ByteSize)
_TOO_LARGE = 2**63


def _shown(size: int | None) -> str:
    return "none" if size is None else ByteSize(size).human_readable(decimal=True, separator=" ")


def _parsed(size: str) -> int:
    # Pydantic stops at what it does not know, and would take `1,500GB` for one byte.
    with suppress(ValidationError, OverflowError):
        if re.fullmatch(r"\d+(\.\d+)? ?[a-z]*", size) and _SIZE.validate_python(size) < _TOO_LARGE:
            return int(_SIZE.validate_python(size))
    raise click.UsageError(f"{size!r} is no size. Give one such as 50GB, `none` or `default`.")


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print it as JSON, in bytes.")
def usage(as_json: bool) -> None:
    """Show what the project stores, beside its quota."""
    with connect() as client:
        used = client.usage()
    rows = (f"{name:<10}  {_shown(size):>9}" for name, size in used.model_dump().items())
    click.echo(used.model_dump_json() if as_json else "\n".join(rows))


@click.group()
def quota() -> None:
    """Limit what each project may store."""


@quota.command("set")
@click.argument("project")
@click.argument("size")
def set_quota(project: str, size: str) -> None:
    """Give a project its own quota, such as 50GB. Nothing is deleted if it is over that.

    A SIZE of `none` is no limit, and `default` goes back to CERTMARK_MAX_PROJECT_BYTES.
    """
    from certmark_store import api_keys, quotas

    size = size.strip().lower()
    with transaction() as (settings, session):
        found = api_keys.find_project(session, project)
        if size == "default":
            quotas.use_default(session, found)
        else:
            quotas.set_own(session, found, None if size == "none" else _parsed(size))
        used = quotas.usage(session, settings, found)
    say(f"{project!r} uses {_shown(used.total)}, and its quota is {_shown(used.quota)}.")


@quota.command("list")
def list_quotas() -> None:
    """Show each project's usage, its quota, where that comes from, and its name."""
    from certmark_store import api_keys, quotas

    with transaction() as (settings, session):
        for project in api_keys.projects(session):
            used = quotas.usage(session, settings, project.id)
            source = "own" if quotas.has_own(session, project.id) else "default"
            say(f"{_shown(used.total):>9}  {_shown(used.quota):>9}  {source:<7}  {project.name}")


COMMANDS = (usage, quota)
