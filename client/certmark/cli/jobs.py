"""One command for each job kind, made from the job's schema."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import click

from certmark.cli import references, saving, summaries
from certmark.cli.flags import flag_name, flags, given
from certmark.cli.output import notices, progress_bar, say
from certmark.client import Client, Done
from certmark.connecting import connect
from certmark_core.claims.registry import CERTIFICATES, AnyCertificate
from certmark_core.schemas.attack import Attack, AttackResult
from certmark_core.schemas.base import Schema
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.embed import Embed, EmbedResult
from certmark_core.schemas.fingerprint import Fingerprint, FingerprintResult, Trace, TraceResult
from certmark_core.schemas.inspection import Inspect, InspectionResult
from certmark_core.schemas.models import FeatureSource, ModelOptions
from certmark_core.schemas.ownership import OwnershipResult, VerifyOwnership
from certmark_core.schemas.scores import MarkScores, MarkScoresResult, ScoresResult, VerifyScores
from certmark_core.schemas.spec import JobSpec
from certmark_core.schemas.train_robust import TrainRobust, TrainRobustResult
from certmark_core.schemas.training import TrainingSpec
from certmark_core.schemas.triggers import MakeTriggers, TriggersResult

# What a model that a job builds can take from `--features`.
_OF_NEW_MODEL = ("mean", "std", "input_range")

_PREDICTIONS = click.Option(
    ["--predictions"],
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="In place of MODEL: the suspect's answers, as a table of `id` and `label` or as JSON.",
)


def parameters(
    spec: type[JobSpec], arguments: Sequence[str], skip: Collection[str] = ()
) -> list[click.Parameter]:
    fields = spec.model_fields
    found: list[click.Parameter] = [
        click.Argument([name], required=fields[name].is_required()) for name in arguments
    ]
    for name, referent in spec.refers.items():
        if name not in arguments:
            text = f"{fields[name].description or ''} {references.HELP[referent]}"
            required = fields[name].is_required()
            found.append(click.Option([flag_name(name)], required=required, help=text))
    return [
        *found,
        *([_PREDICTIONS] if "predictions" in fields else []),
        *flags(spec, skip={"kind", "predictions", *skip, *spec.refers, *ModelOptions.model_fields}),
        *flags(ModelOptions),
        *flags(FeatureSource),
        *flags(DatasetOptions),
    ]


def typed_request(spec: type[JobSpec], values: dict[str, Any]) -> JobSpec:
    """With files and names as they were typed. It is checked now, so a mistake costs no upload."""
    fields = given(spec, values)
    if "model" in fields or "predictions" in fields:
        # Then they say how to read its file, and not how to build a new one.
        fields = {name: v for name, v in fields.items() if name not in ModelOptions.model_fields}
    if "predictions" in fields:
        from certmark.predictions import read_predictions

        fields["predictions"] = read_predictions(fields["predictions"])
    typed = {field: fields[field] for field in spec.refers if field in fields}
    return spec(**fields | dict.fromkeys(typed, "-")).model_copy(update=typed)


def with_ids(client: Client, spec: JobSpec, model: ModelOptions, data: DatasetOptions) -> JobSpec:
    typed = spec.references()
    if isinstance(spec, Trace):
        ids = {field: references.for_trace(client, text) for field, (_, text) in typed.items()}
        return spec.model_copy(update=ids)
    # Beside ordinary data, reading options are meant for that and not for the triggers.
    data_sets = sum(referent == "dataset" for referent, _ in typed.values())
    return spec.model_copy(
        update={
            field: references.resolve(
                client,
                referent,
                text,
                model,
                DatasetOptions()
                if field == "mark" or (field == "triggers" and data_sets > 1)
                else data,
                needs_graph=spec.needs_graph,
            )
            for field, (referent, text) in typed.items()
        }
    )


def _has_verdict(settings: dict[str, Any]) -> bool:
    kind = CERTIFICATES.get(settings["kind"])
    return settings.get("require") is not None or not (kind is None or kind.takes_require)


def _exit_status(spec: JobSpec, result: Schema) -> int:
    """A requirement is met only by a pass, and a claim stands only on a detection."""
    if _has_verdict(dict(spec)):
        return int(dict(result)["verdict"] != "pass")
    return int(dict(result).get("decision", "detected") != "detected")


def _report(job: Done[Any], request: JobSpec, summary: Callable[[Any], None] | None) -> None:
    if kind := CERTIFICATES.get(job.kind):
        summaries.certified(kind, job.result, request)
    elif summary is not None:
        summary(job.result)
    notices("Warning", job.result.warnings)
    if job.certificate is not None:
        say(f"Certificate: {job.certificate}")
    if _has_verdict(job.settings):
        verdict = job.result.verdict
        say(f"Verdict: {verdict or 'none'}", "bold green" if verdict == "pass" else "bold red")


def _command(
    name: str,
    arguments: Sequence[str],
    spec: type[JobSpec],
    result: type[Schema],
    summary: Callable[[Any], None] | None = None,
) -> click.Command:
    def run(out: str | None, as_json: bool, **values: Any) -> int:
        request = typed_request(spec, values)
        model = ModelOptions(**given(ModelOptions, values))
        data = DatasetOptions(**given(DatasetOptions, values))
        features = FeatureSource(**given(FeatureSource, values))
        with connect() as client:
            model = references.with_features(client, model, features, data)
            if features.features and isinstance(request, TrainingSpec) and request.model is None:
                request = request.model_copy(update={f: getattr(model, f) for f in _OF_NEW_MODEL})
            with progress_bar(client):
                job = client.run(with_ids(client, request, model, data), result)
            if as_json:
                click.echo(job.model_dump_json(indent=2))
            else:
                _report(job, request, summary)
                summaries.name_of_made(client, job.result)
            items = list(saving.of_job(client, job))
            if out is not None:
                for path in saving.save(items, out, job.id):
                    click.echo(f"Saved {path}", err=True)
            elif items and not as_json:
                say(f"Save it with: certmark download {job.id} --out FOLDER")
        return _exit_status(request, job.result)

    about = [f"{field.upper()}: {references.HELP[spec.refers[field]]}" for field in arguments]
    text = "\n\n".join([spec.__doc__ or "", *about])
    taken = [
        *parameters(spec, arguments),
        click.Option(["--out"], type=click.Path(), help=saving.OUT_HELP),
        click.Option(["--json", "as_json"], is_flag=True, help="Print the job as JSON."),
    ]
    return click.Command(name, callback=run, params=taken, help=text)


def _certifying(kind: AnyCertificate) -> click.Command:
    needed = [field for field in kind.spec.refers if kind.spec.model_fields[field].is_required()]
    return _command(kind.command, needed, kind.spec, kind.result)


COMMANDS = (
    _command("fingerprint", ("model",), Fingerprint, FingerprintResult, summaries.fingerprint),
    _command("trace", ("model",), Trace, TraceResult, summaries.trace),
    _command("inspect", ("model", "dataset"), Inspect, InspectionResult, summaries.inspection),
    *map(_certifying, CERTIFICATES.values()),
    _command("make-triggers", (), MakeTriggers, TriggersResult, summaries.triggers),
    _command("embed", ("model",), Embed, EmbedResult, summaries.embedding),
    _command("attack", ("model", "triggers"), Attack, AttackResult, summaries.attack),
    _command("verify-ownership", ("model",), VerifyOwnership, OwnershipResult, summaries.ownership),
    _command("mark-scores", ("model",), MarkScores, MarkScoresResult, summaries.score_mark),
    _command("verify-scores", ("model",), VerifyScores, ScoresResult, summaries.extraction),
    _command("train-robust", ("model",), TrainRobust, TrainRobustResult, summaries.robust_training),
)
