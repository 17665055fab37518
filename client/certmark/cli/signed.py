"""Commands for what the service has signed, and what it signs with."""

import click

from certmark.cli import references
from certmark.connecting import connect
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.models import ModelOptions


@click.command()
@click.argument("certificate")
@click.option("--reason", required=True, help="Shown to the project in place of the verdict.")
def revoke(certificate: str, reason: str) -> None:
    """Take a certificate back, for good. Give its id, or its envelope file."""
    with connect() as client:
        options = ModelOptions(), DatasetOptions()
        found = references.resolve(client, "certificate", certificate, *options)
        click.echo(f"Revoked {client.revoke(found, reason).id}")


@click.command()
def revocations() -> None:
    """Print the signed list of revoked keys and certificates, for `check --revocations`."""
    with connect() as client:
        click.echo(client.revocations())


@click.command("public-key")
def public_key() -> None:
    """Print the keys that the service signs with, as a PEM file for `check`."""
    with connect() as client:
        click.echo(client.public_keys(), nl=False)


@click.command("callback-secret")
def callback_secret() -> None:
    """Print the secret that this project's callbacks are signed with."""
    with connect() as client:
        click.echo(client.callback_secret())


COMMANDS = (revoke, revocations, public_key, callback_secret)
