"""Commands for what the service has signed, and what it signs with."""

from collections.abc import Iterator

import click

from certmark.cli import references
from certmark.cli.output import say
from certmark.client import Client
from certmark.connecting import connect
from certmark.errors import ServiceError
from certmark_core.claims.departures import basis_of
from certmark_core.claims.registry import certificate_kind
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.folders import is_folder
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.views import CertificateView


def _id_of(client: Client, text: str) -> str:
    return references.resolve(client, "certificate", text, ModelOptions(), DatasetOptions())


@click.command()
@click.argument("certificate")
@click.option("--reason", required=True, help="Shown to the project in place of the verdict.")
def revoke(certificate: str, reason: str) -> None:
    """Take a certificate back, for good. Give its id, or its envelope file."""
    with connect() as client:
        click.echo(f"Revoked {client.revoke(_id_of(client, certificate), reason).id}")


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


def _is_worth_rechecking(certificate: CertificateView) -> bool:
    """Whether it may date from before a rule that its verdict or its reading depends on."""
    model = certificate.predicate["model"]
    require = certificate.predicate["settings"].get("require") or {}
    read_as, names = model["read_as"], [file["name"] for file in model["files"]]
    return certificate_kind(certificate).runs_model and (
        not basis_of(read_as).compared_with
        or (certificate.verdict == "pass" and require.get("relative_radius") is not None)
        or (read_as["format"] == "onnx" and len(names) > 1 and "external_data" not in read_as)
        or is_folder(names)
        or any(repair["code"] == "label_read" for repair in read_as["repairs"])
    )


def _doubts(client: Client, certificate: CertificateView) -> Iterator[str]:
    settings = certificate.predicate["settings"]
    ids = {field: settings.get(field) for field in ("model", "dataset", "triggers")}
    try:
        job = client.recheck(certificate=certificate.id, **ids)
    except ServiceError as error:
        if error.code != "not_found":
            raise
        yield "Its model or its data was deleted, so it cannot be rechecked."
    else:
        yield from (doubt.message for doubt in job.result.doubts)


@click.command()
@click.argument("certificates", nargs=-1)
def recheck(certificates: tuple[str, ...]) -> int:
    """Read certificates' models again, and list those that would now be read differently.

    Give ids or envelope files. With none, it takes each of the project's certificates whose model
    was never compared with a second evaluation, that passed on a relative radius, that does not
    say where its ONNX weights lie, or that is about a folder or a label output. Nothing is revoked.
    The exit status is 1 if any is in doubt.
    """
    with connect() as client:
        chosen = [client.certificate(_id_of(client, each)) for each in certificates] or [
            each for each in client.certificates() if _is_worth_rechecking(each)
        ]
        standing, doubted = [each for each in chosen if each.revoked is None], 0
        for certificate in standing:
            # A claim about stored numbers rests on no reading of a graph.
            doubts = (
                list(_doubts(client, certificate))
                if certificate_kind(certificate).runs_model
                else []
            )
            doubted += bool(doubts)
            about = f"{certificate.subject[0].name}, verdict {certificate.verdict or 'none'}"
            say(f"{certificate.id} ({about}): {'IN DOUBT' if doubts else 'stands'}", "bold")
            for doubt in doubts:
                say(f"  {doubt}")
    say(f"Rechecked {len(standing):,} unrevoked certificate(s), and {doubted:,} are in doubt.")
    if doubted:
        say("Take one back with: certmark revoke CERTIFICATE --reason TEXT")
    return int(bool(doubted))


COMMANDS = (revoke, revocations, public_key, callback_secret, recheck)
