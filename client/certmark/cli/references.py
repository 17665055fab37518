"""From what a user types for a model, a data set or a certificate to its id."""

import re
from collections.abc import Iterator
from pathlib import Path

import click

from certmark.client import Client
from certmark.errors import ServiceError
from certmark.local_files import model_files
from certmark_core.certificates.envelope import CheckError, read_unverified
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.files import file_sha256, joint_sha256
from certmark_core.schemas.models import NO_GRAPH, FeatureSource, ModelOptions
from certmark_core.schemas.spec import Referent
from certmark_core.schemas.views import UploadView

HELP = {
    "model": "A file, several joined by commas, an MLflow or Hugging Face folder, "
    "or an upload's id or name.",
    "dataset": "A file or folder, several files joined by commas, or an upload's id or name.",
    "property": "A VNN-LIB file, which may be gzipped, or an upload's id or name.",
    "certificate": "Its id, or its envelope file.",
    "fingerprint": "Its id, as `certmark list fingerprints` shows it.",
}


def kind_of_id(text: str) -> str | None:
    found = re.fullmatch("([a-z]+)_[0-9a-f]{28}", text)
    return found and found[1]


def local_paths(text: str) -> list[Path]:
    """The files that `text` names, if they all exist."""
    for candidates in ([text], text.split(",")):
        paths = [Path(candidate).expanduser() for candidate in candidates if candidate]
        if paths and all(path.exists() for path in paths):
            return paths
    return []


def for_trace(client: Client, text: str) -> str:
    """A trace takes its options from the fingerprints, so any reading of the files will do."""
    if not (paths := local_paths(text)):
        return resolve(client, "model", text, ModelOptions(), DatasetOptions())
    files = sorted((file.name, file_sha256(file.path)) for file in model_files(paths))
    for upload in client.models(sha256=joint_sha256([digest for _, digest in files])):
        if upload.status == "ready" and sorted((f.name, f.sha256) for f in upload.files) == files:
            return upload.id
    return client.upload_model(paths, ModelOptions(architecture=NO_GRAPH)).id


def with_features(
    client: Client, options: ModelOptions, source: FeatureSource, data: DatasetOptions
) -> ModelOptions:
    """`options`, with what `--features` gives: from files, or from an uploaded data set."""
    if source.features is None:
        return options
    found = local_paths(source.features) or client.dataset(
        resolve(client, "dataset", source.features, options, data)
    )
    return client.feature_options(found, options, take=source.take, data=data)


def resolve(
    client: Client,
    referent: Referent,
    text: str,
    model: ModelOptions,
    data: DatasetOptions,
    *,
    needs_graph: bool = True,
) -> str:
    """Files are uploaded. Reading options cannot change an upload that is already there."""
    if referent == "fingerprint":
        return text
    if paths := local_paths(text):
        if referent == "model":
            return (client.upload_model if needs_graph else client.upload_tensors)(paths, model).id
        if referent == "dataset":
            return client.upload_dataset(paths, data).id
        if referent == "property":
            return client.upload_property(Path(text).expanduser()).id
        return _certificate_in(client, paths[0])
    if referent == "model" and model.model_fields_set:
        raise click.UsageError(
            f"There is no file {text!r}. Options such as --architecture go with a file; an upload "
            "keeps the ones that it was read with."
        )
    if kind_of_id(text):
        return text
    if referent != "certificate" and text.isprintable() and 0 < len(text) < 256:
        lists = {"model": client.models, "dataset": client.datasets, "property": client.properties}
        uploads: Iterator[UploadView] = lists[referent](name=text)
        named = [upload.id for upload in uploads if upload.status != "rejected"]
        if len(named) > 1:
            raise click.UsageError(f"Several models are named {text!r}. Use one's id: {named}.")
        if named:
            return named[0]
    raise click.UsageError(f"{text!r} is neither a file nor the id or name of a {referent}.")


def _certificate_in(client: Client, path: Path) -> str:
    try:
        statement = read_unverified(path.read_bytes())
        job = statement.predicate["job"]
    except (CheckError, KeyError) as error:
        raise click.UsageError(f"{path} is not a certificate's envelope.") from error
    try:
        return client.job(job).certificate or job
    except ServiceError as error:
        if error.code == "not_found":  # A certificate outlasts its job.
            for each in client.certificate_summaries(sha256=statement.subject[0].digest["sha256"]):
                if each.job == job:
                    return each.id
        raise
