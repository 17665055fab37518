"""The operator's commands. They use the CERTMARK_ settings directly, and not the API."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from certmark_core.certificates.envelope import key_id, public_pem, read_public_keys
from certmark_core.schemas.errors import InputError

if TYPE_CHECKING:
    from sqlalchemy.orm import Session


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", default=8000, show_default=True, type=click.IntRange(0, 65535))
def serve(host: str, port: int) -> None:
    """Run the service: embedded, or the API of a cluster if its two URLs are set."""
    from certmark import serving
    from certmark_store.settings import Settings

    logging.basicConfig(format="%(levelname)s %(name)s: %(message)s")
    settings = Settings()

    def announce(url: str, key_file: Path | None) -> None:
        mode = "a cluster's API" if settings.is_cluster else f"embedded, in {settings.data}"
        click.echo(f"certmark is at {url} ({mode}). Its reference is at /docs.")
        if key_file is not None:
            click.echo(f"The API key is in {key_file}")
        elif settings.api_key is None:
            click.echo("The API key is the one given earlier. Set CERTMARK_API_KEY to replace it.")

    serving.serve(settings, host, port, announce)


@click.command()
@click.option("--check", is_flag=True, help="Only test whether a worker on this host answers.")
def worker(check: bool) -> int:
    """Run one worker of a cluster, on every core or on one GPU."""
    from certmark_store.settings import Settings
    from certmark_worker.launch import answers_here, run_worker

    if check:
        return int(not answers_here(Settings()))
    run_worker(Settings())
    return 0


@contextmanager
def _transaction() -> Iterator["Session"]:
    from certmark_store.database import Database
    from certmark_store.settings import Settings

    database = Database(Settings())
    database.migrate()
    with database.write() as session:
        yield session


@click.group()
def trust() -> None:
    """Choose which other installations' trigger labels count as committed here."""


@trust.command()
@click.argument("pem", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def add(pem: Path) -> None:
    """Trust the public keys in a PEM file. Their holder could commit to labels that it chose."""
    from certmark_store import keys

    with _transaction() as session:
        for key in read_public_keys(pem.read_bytes()):
            keys.remember_public_key(session, key_id(key), public_pem(key), is_own=False)
            click.echo(f"Trusted {key_id(key)}")


@trust.command()
@click.argument("key")
def remove(key: str) -> None:
    """Stop trusting the key with this id."""
    from certmark_store import keys

    with _transaction() as session:
        if not keys.forget_peer_key(session, key):
            raise InputError(
                "not_found",
                "No other installation's key has this id.",
                "See `certmark trust list`.",
            )


@trust.command("list")
def list_() -> None:
    """Show the id of every trusted key."""
    from certmark_store import keys

    with _transaction() as session:
        for key in keys.public_keys(session):
            click.echo(f"{key.id}  {'own' if key.is_own else 'peer'}")


COMMANDS = (serve, worker, trust)
