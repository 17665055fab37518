"""The operator's commands for keys. They use the CERTMARK_ settings directly, and not the API."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import click
from pydantic import TypeAdapter

from certmark.cli.output import say
from certmark_core.certificates.envelope import key_id, public_pem, read_public_keys
from certmark_core.schemas.base import Name
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.views import Role

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from certmark_store.settings import Settings

_NAME = TypeAdapter(Name)


@contextmanager
def transaction() -> Iterator[tuple["Settings", "Session"]]:
    """For an operator's command: the service's settings, and a transaction in its database."""
    from certmark_store.database import Database
    from certmark_store.settings import Settings

    settings = Settings()
    # Otherwise a key "revoked" in a laptop's own folder would go on working at the service.
    if os.environ.get("CERTMARK_URL") and not {"data", "database_url"} & settings.model_fields_set:
        raise InputError(
            "not_at_the_service",
            "This command changes the service's database directly, and ignores CERTMARK_URL.",
            "Run it where the API runs, with the API's CERTMARK_ settings. If the API has none, "
            "unset CERTMARK_URL there.",
        )
    database = Database(settings)
    database.migrate()
    with database.write() as session:
        yield settings, session


def _day(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d}"


@click.group()
def keys() -> None:
    """Make, list and revoke API keys."""


@keys.command("create")
@click.argument("name")
@click.option("--project", default="default", show_default=True, help="Made if it is new.")
@click.option(
    "--role",
    type=click.Choice(get_args(Role), case_sensitive=False),
    required=True,
    help="A pipeline can upload, certify and read verdicts, but cannot read data.",
)
def create_key(name: str, project: str, role: Role) -> None:
    """Print a new key. Only its hash is kept, so it cannot be shown again."""
    from certmark_store import api_keys

    name, project = (_NAME.validate_python(text.strip()) for text in (name, project))
    key = api_keys.new_key()
    with transaction() as (settings, session):
        names = api_keys.project_names(session)
        project = next((n for n in names if n.casefold() == project.casefold()), project)
        row = api_keys.add(session, api_keys.ensure_project(session, project), name, role, key)
    where = f"{'the' if project in names else 'the new'} project {project!r}"
    service = "the cluster" if settings.is_cluster else f"the service in {settings.data}"
    click.echo(f"Made {row.id}, with the role {role}, in {where} of {service}.", err=True)
    click.echo(key)


@keys.command("list")
def list_keys() -> None:
    """Show each key's id, day, role, project and name."""
    from certmark_store import api_keys

    with transaction() as (_, session):
        for project, key in api_keys.by_project(session):
            role = "revoked" if key.revoked_at else key.role
            say(f"{key.id}  {_day(key.created_at)}  {role:<8}  {project}  {key.name}")


@keys.command("revoke")
@click.argument("key")
def revoke_key(key: str) -> None:
    """Refuse a key from now on. Give its id, or the key itself."""
    from certmark_store import api_keys

    with transaction() as (_, session):
        row = api_keys.revoke(session, key.strip())
    click.echo(f"Revoked {row.id}")


@click.group("signing-keys")
def signing_keys() -> None:
    """Add, rotate and revoke the keys that sign certificates."""


@signing_keys.command("list")
def list_signing_keys() -> None:
    """Show every key that this service has signed with, oldest first."""
    from certmark_store import public_keys

    with transaction() as (_, session):
        for key in public_keys.own(session):
            say(f"{key.id}  {_day(key.created_at)}  {'revoked' if key.revoked_at else 'valid'}")


@signing_keys.command("add")
def add_signing_key() -> None:
    """Let commands sign with the key at CERTMARK_SIGNING_KEY. Earlier keys stay valid.

    Without that variable it adds the data folder's key, which is generated if there is none.
    """
    from certmark_app import signing_key

    with transaction() as (settings, session):
        added = key_id(signing_key.register(settings, session).public_key())
    click.echo(f"{added}, in {signing_key.path_of(settings)}, is a signing key of this service.")
    click.echo("Give verifiers the output of `certmark public-key` again.")


@signing_keys.command()
def rotate() -> None:
    """Sign with a new key from now on. Earlier certificates stay valid."""
    from certmark_app import signing_key

    with transaction() as (settings, session):
        new = signing_key.rotate(settings, session)
    click.echo(f"Signing with {new}. Give verifiers the output of `certmark public-key` again.")


@signing_keys.command("revoke")
@click.argument("key")
def revoke_signing_key(key: str) -> None:
    """Take back a leaked key, and every certificate that rests on it. This cannot be undone."""
    from certmark_app import live_servers, signing_key
    from certmark_store import public_keys

    with transaction() as (settings, session):
        public_keys.revoke_key(session, key := key.strip().lower())
        has_another = any(not each.revoked_at for each in public_keys.own(session))
    click.echo(f"Revoked {key}, all that it signed, and certificates on labels that it committed.")
    # A server that is stopped, or is a cluster's, may sign with a given key, and then wants no new
    # one beside it.
    is_served = live_servers.key_sources(settings.data)
    if signing_key.generated_id(settings) == key and (is_served or not has_another):
        click.get_current_context().invoke(rotate)
    else:
        click.echo(
            "An API that still holds this key signs nothing until it has a new one: from "
            "`certmark signing-keys rotate`, or at CERTMARK_SIGNING_KEY."
        )


@click.group()
def trust() -> None:
    """Choose which other installations' trigger labels count as committed here."""


@trust.command()
@click.argument("pem", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def add(pem: Path) -> None:
    """Trust the public keys in a PEM file. Their holder could commit to labels that it chose."""
    from certmark_store import public_keys

    with transaction() as (_, session):
        for key in read_public_keys(pem.read_bytes()):
            row = public_keys.remember(session, key_id(key), public_pem(key), own=False)
            click.echo(f"{'Still revoked:' if row.revoked_at else 'Trusted'} {row.id}")


@trust.command()
@click.argument("key")
def remove(key: str) -> None:
    """Stop trusting the key with this id."""
    from certmark_store import public_keys

    with transaction() as (_, session):
        if not public_keys.forget_peer(session, key):
            raise InputError(
                "not_found",
                "No other installation's key has this id.",
                "See `certmark trust list`.",
            )


@trust.command("list")
def list_trusted() -> None:
    """Show the id of every trusted key."""
    from certmark_store import public_keys

    with transaction() as (_, session):
        for key in public_keys.oldest_first(session):
            if key.revoked_at is None:
                click.echo(f"{key.id}  {'own' if key.is_own else 'peer'}")


COMMANDS = (keys, signing_keys, trust)
