"""Commands for what the service keeps."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import click
from pydantic import ValidationError

from certmark.cli import references, saving
from certmark.cli.flags import flags, given
from certmark.cli.output import say
from certmark.client import Client
from certmark.connecting import connect
from certmark_core.certificates.envelope import read_unverified
from certmark_core.certificates.formatting import visible
from certmark_core.schemas.base import Schema
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.issued import FingerprintFile
from certmark_core.schemas.models import FeatureSource, ModelOptions
from certmark_core.schemas.summaries import About, CertificateSummary, UploadSummary
from certmark_core.schemas.views import UNSETTLED, UploadView

# Where no server runs, a job that waits for its signature gets it from a command that waits too.
_SIGNING_SECONDS = 5


def _upload_command(
    name: str, noun: str, schema: type[Schema], send: Callable[..., UploadView]
) -> click.Command:
    params: list[click.Parameter] = [*flags(schema)]
    if schema is ModelOptions:
        params += flags(FeatureSource)

    @click.command(name, params=params, help=f"Upload a {noun}, and print its id.")
    @click.argument("files", nargs=-1, required=True, type=click.Path(exists=True))
    @click.option("--name", help="Other commands take it in place of a file.")
    def command(files: tuple[str, ...], name: str | None, **values: Any) -> None:
        options = schema(**given(schema, values))
        features = FeatureSource(**given(FeatureSource, values))
        with connect() as client:
            if isinstance(options, ModelOptions):
                options = references.with_features(client, options, features, DatasetOptions())
            upload = send(client, files, options, name=name)
            for notice in (*upload.repairs, *upload.warnings):
                click.echo(visible(f"{notice.code}: {notice.message}"), err=True)
            click.echo(upload.id)

    return command


upload_model = _upload_command("upload-model", "model", ModelOptions, Client.upload_model)
upload_data = _upload_command("upload-data", "data set", DatasetOptions, Client.upload_dataset)


@click.command("upload-property")
@click.argument("file", type=click.Path(exists=True, dir_okay=False))
@click.option("--name", help="Other commands take it in place of a file.")
def upload_property(file: str, name: str | None) -> None:
    """Upload a VNN-LIB file, and print its id."""
    with connect() as client:
        click.echo(client.upload_property(file, name=name).id)


def _joined(*parts: str | None) -> str:
    return "  ".join(filter(None, parts))


def _about(row: About) -> str:
    known = row.names | row.chosen | ({"copy for": row.recipient} if row.recipient else {})
    return f"({', '.join(f'{field}: {value}' for field, value in known.items())})"


def _of(certificate: CertificateSummary) -> str:
    return _joined(certificate.file, certificate.kind, _about(certificate))


def _rows(client: Client, what: str) -> Iterator[tuple[Any, ...]]:
    if what == "jobs":
        return (
            (job.id, job.created_at, job.status, _joined(job.kind, job.finding, _about(job)))
            for job in client.job_summaries()
        )
    if what == "certificates":
        return (
            (c.id, c.created_at, "revoked" if c.revoked else c.verdict or "-", _of(c))
            for c in client.certificate_summaries()
        )
    if what == "fingerprints":
        return (
            (f.id, f.created_at, f.status, f"{f.recipient}  (original: {f.original_sha256})")
            for f in client.fingerprints()
        )
    lists: dict[str, Callable[[], Iterator[UploadSummary]]] = {
        "models": client.model_summaries,
        "datasets": client.dataset_summaries,
        "properties": client.property_summaries,
    }
    return ((u.id, u.created_at, u.status, u.name or u.file) for u in lists[what]())


@click.command("list")
@click.argument(
    "what",
    type=click.Choice(["models", "datasets", "properties", "jobs", "certificates", "fingerprints"]),
)
@click.option("--limit", default=50, show_default=True, type=click.IntRange(1))
def list_(what: str, limit: int) -> None:
    """Show the newest models, data sets, properties, jobs, certificates or fingerprints."""
    with connect() as client:
        for row_id, created, status, name in islice(_rows(client, what), limit):
            say(f"{row_id}  {created:%Y-%m-%d %H:%M}  {status:<9}  {name}")


def _upload(client: Client, row_id: str) -> UploadView:
    if references.kind_of_id(row_id) is None and any(client.model_summaries(name=row_id)):
        row_id = references.resolve(client, "model", row_id, ModelOptions(), DatasetOptions())
    if references.kind_of_id(row_id) == "property":
        return client.property(row_id)
    is_model = references.kind_of_id(row_id) == "model"
    return client.model(row_id) if is_model else client.dataset(row_id)


@click.command()
@click.argument("row_id", metavar="ID")
@click.option("--out", default=".", type=click.Path(), help=saving.OUT_HELP)
def download(row_id: str, out: str) -> None:
    """Save an upload, a certificate and its report, or all that a job made."""
    with connect() as client:
        match references.kind_of_id(row_id):
            case "job":
                if (job := client.job(row_id)).stage == "signing":
                    job = client.wait(row_id, timeout=_SIGNING_SECONDS)
                if job.status in UNSETTLED:
                    advice = job.waiting or "Try again later."
                    raise click.UsageError(f"{row_id} is still {job.status}. {advice}")
                items = saving.of_job(client, job)
            case "certificate":
                items = saving.of_certificate(client, row_id)
            case _:
                items = saving.of_upload(client, _upload(client, row_id))
        paths = saving.save(list(items), out, row_id)
    click.echo("\n".join(f"Saved {path}" for path in paths))


@click.command()
@click.argument("row_id", metavar="ID")
@click.option("--force", is_flag=True, help="Even if it is in use, or is a job that has not ended.")
def delete(row_id: str, force: bool) -> None:
    """Delete an upload, or a job with its outputs. Certificates stay."""
    kind = references.kind_of_id(row_id)
    if kind in ("certificate", "fingerprint"):
        remedy = " Take it back with `certmark revoke`." if kind == "certificate" else ""
        raise click.UsageError(f"A {kind} is never deleted.{remedy}")
    with connect() as client:
        if kind == "job":
            client.delete_job(row_id, force=force)
        else:
            client.delete(_upload(client, row_id), force=force)


@click.command()
@click.argument("job")
def cancel(job: str) -> None:
    """Stop a job."""
    with connect() as client:
        click.echo(client.cancel(job).status)


@click.command("export-fingerprint")
@click.argument("fingerprint")
@click.option("--out", required=True, type=click.Path(dir_okay=False), help="A new file.")
def export_fingerprint(fingerprint: str, out: str) -> None:
    """Save a fingerprint's secret, for another installation. Whoever has it can remove the mark."""
    if Path(out).exists():
        raise click.UsageError(f"{out} exists, and was left as it is. Name a new file.")
    with connect() as client:
        exported = client.export_fingerprint(fingerprint)
    with open(out, "xb", opener=partial(os.open, mode=0o600)) as file:
        file.write(exported.model_dump_json().encode())


@click.command("import-fingerprint")
@click.argument("file", type=click.File("rb"))
def import_fingerprint(file: BinaryIO) -> None:
    """Take in an exported fingerprint, and print its id. The service must trust its signer."""
    try:
        exported = FingerprintFile.model_validate_json(file.read())
    except ValidationError:
        raise click.UsageError(
            f"{file.name} is damaged, or is not from `export-fingerprint`."
        ) from None
    with connect() as client:
        imported = client.import_fingerprint(exported)
    if imported.serial != read_unverified(exported.envelope.encode()).predicate["serial"]:
        warning = (
            f"Its serial number is {imported.serial} here, which raises its threshold a little."
        )
        click.echo(f"{warning} Certify its copy again.", err=True)
    click.echo(imported.id)


COMMANDS = (
    upload_model,
    upload_data,
    upload_property,
    list_,
    download,
    delete,
    cancel,
    export_fingerprint,
    import_fingerprint,
)
