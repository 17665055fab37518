"""The `gate` command."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import click

from certmark.cli import decisions, references
from certmark.cli.output import progress_bar
from certmark.gating.rules import Decision
from certmark.gating.schema import Promotion
from certmark.policy import REGISTRY_SCHEME, Policy, connect_with_lasting_key

_REPORT = click.Path(dir_okay=False, path_type=Path)
_SAVED = re.compile(r"check-[0-9]+\.(json|report\.html)")


@contextmanager
def _reporting(
    model: str, junit: Path | None, markdown: Path | None
) -> Iterator[Callable[[Decision], None]]:
    """However the gate ends, even if it is killed, no earlier run's pass is left in the reports."""

    def write(result: Decision | str) -> None:
        name = result.model if isinstance(result, Decision) else model
        texts = decisions.junit(name, result), decisions.markdown(name, result).encode()
        for path, text in zip((junit, markdown), texts, strict=True):
            if path is not None:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(text)

    write("The gate did not finish.")
    try:
        yield write
    except Exception as error:
        write(str(error))
        raise


def _load(path: Path, model: str, alias: str | None) -> Policy:
    policy = Policy.load(path)
    if alias is None:
        return policy
    if not model.startswith(REGISTRY_SCHEME):
        raise click.UsageError("--alias goes with a registered model: models:/NAME/VERSION.")
    return replace(policy, mlflow=Promotion(alias=alias))


@click.command()
@click.argument("policy_file", metavar="POLICY", type=click.Path(path_type=Path))
@click.argument("model")
@click.option("--alias", help="The MLflow alias to move on a pass, in place of the policy's.")
@click.option(
    "--out",
    default="certificates",
    show_default=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder for check-1.json, check-1.report.html, …, which replace an earlier run's.",
)
@click.option("--junit", type=_REPORT, help="Write JUnit XML to this file.")
@click.option("--markdown", type=_REPORT, help="Write a Markdown summary to this file.")
def gate(
    policy_file: Path,
    model: str,
    alias: str | None,
    out: Path,
    junit: Path | None,
    markdown: Path | None,
) -> int:
    """Run every check of a policy on a model, and save the certificates and their reports.

    MODEL is a file, several joined by commas, an MLflow model's folder, or models:/NAME/VERSION in
    the registry at MLFLOW_TRACKING_URI or MLFLOW_REGISTRY_URI. The exit status is 0 for a pass,
    1 for a fail, and 2 if there is no verdict.
    """
    with _reporting(model, junit, markdown) as report:
        for earlier in out.glob("check-*"):
            if _SAVED.fullmatch(earlier.name):
                earlier.unlink()
        policy = _load(policy_file, model, alias)
        target = model if model.startswith(REGISTRY_SCHEME) else references.local_paths(model)
        if not target:
            raise click.UsageError(f"{model!r} is neither a file nor models:/NAME/VERSION.")
        out.mkdir(parents=True, exist_ok=True)
        with connect_with_lasting_key() as client, progress_bar(client):
            decision = policy.gate(target, client)
            pages = [client.report(str(outcome.certificate)) for outcome in decision.outcomes]
        for number, (outcome, page) in enumerate(zip(decision.outcomes, pages, strict=True), 1):
            assert outcome.envelope is not None
            (out / f"check-{number}.json").write_bytes(outcome.envelope)
            (out / f"check-{number}.report.html").write_bytes(page)
        report(decision)
    click.echo(f"Saved the certificates and their reports in {out}", err=True)
    decisions.show(decision)
    return int(not decision.passed)
