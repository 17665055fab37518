"""The `audit` command: one table in the terminal, and the same as a page."""

import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import click

from certmark import auditing
from certmark.auditing import AFFORDABLE_LOSS, Audit, AuditRequest, AuditRow
from certmark.cli import jobs, references
from certmark.cli.flags import given
from certmark.cli.output import progress_bar, say, table
from certmark.connecting import connect
from certmark_core.certificates.formatting import percent, visible
from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.models import FeatureSource, ModelOptions

REPORT_FILE = "audit.html"

_WORDS = {True: "detected", False: "LOST", None: "not tested"}
_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 68rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
div { overflow-x: auto }
table { border-collapse: collapse; width: 100%; overflow-wrap: normal; font-size: 15px }
th, td { text-align: left; padding: .35rem .7rem; border-bottom: 1px solid #8886 }
@page { @bottom-right { content: "Page " counter(page) " of " counter(pages); font-size: 9px } }
.lost { font-weight: 700; background: #d334 }
"""


def headings(found: Audit) -> list[str]:
    return ["attack", "setting", "accuracy", "l2 moved", "certified for", *found.marks]


def cells(found: Audit, row: AuditRow) -> list[str]:
    start = [row.attack or "none", row.setting]
    if row.obstacle is not None:
        return [*start, "not run", *[""] * (2 + len(found.marks))]
    findings = (
        _WORDS[each.detected] + f", {each.detail}" * (each.detected is not None)
        for each in row.findings.values()
    )
    moved = "" if row.distance is None else f"{row.distance:.3g}"
    return [*start, percent(row.accuracy), moved, ", ".join(row.covered_by), *findings]


def _conclusions(found: Audit) -> Iterator[str]:
    """For each mark, the attacks that remove it and leave the thief a useful model."""
    least = (found.rows[0].accuracy or 0) - AFFORDABLE_LOSS
    useful = [row for row in found.rows if row.findings and (row.accuracy or 0) >= least]
    within = f"within {100 * AFFORDABLE_LOSS:g} points of the model's accuracy"
    for mark in found.marks:
        lost = [_named(row) for row in useful if row.findings[mark].detected is False]
        yield (
            f"{mark.capitalize()}: lost, {within}, to {'; '.join(lost)}."
            if lost
            else f"{mark.capitalize()}: not lost to any attack that stayed {within}."
        )


def _named(row: AuditRow) -> str:
    return f"{row.attack} ({row.setting})" if row.setting else str(row.attack)


def _notes(found: Audit) -> Iterator[str]:
    for row in found.rows:
        if row.obstacle is not None:
            yield f"Not run: {_named(row)}. {row.obstacle}"
        for mark, finding in row.findings.items():
            if finding.detected is None:
                yield f"Not tested for {mark}: {_named(row)}. {finding.detail}"
    if found.request.test_dataset is None:
        yield "Accuracy is on the thief's own data. Give a test data set for a fair figure."
    yield (
        "An attack that fails proves nothing: a thief may try harder. Only a change that is "
        "certified for a mark is proved to leave that mark."
    )


def _page(found: Audit) -> bytes:
    """Built as a tree, so that every name stays text."""

    def add(parent: Element, tag: str, texts: Sequence[str]) -> None:
        for text in texts:
            is_lost = tag == "td" and text.startswith(_WORDS[False])
            SubElement(parent, tag, {"class": "lost"} if is_lost else {}).text = visible(text)

    page = Element("html", lang="en")
    head, body = SubElement(page, "head"), SubElement(page, "body")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    SubElement(head, "style").text = _STYLE
    for parent, tag in ((head, "title"), (body, "h1")):
        add(parent, tag, [f"Audit of {found.model_name}"])
    add(SubElement(body, "ul"), "li", list(_conclusions(found)))
    grid = SubElement(SubElement(body, "div"), "table")
    add(SubElement(grid, "tr"), "th", [each.capitalize() for each in headings(found)])
    for row in found.rows:
        add(SubElement(grid, "tr"), "td", cells(found, row))
    add(body, "p", [*_notes(found), f"The model's SHA-256 is {found.model_sha256}."])
    add(body, "p", ["This page is not signed."])
    return b"<!doctype html>\n" + tostring(page, "unicode", method="html").encode()


def _run(out: Path | None, as_json: bool, **values: Any) -> int:
    request = jobs.typed_request(AuditRequest, values)
    model = ModelOptions(**given(ModelOptions, values))
    data = DatasetOptions(**given(DatasetOptions, values))
    if out is not None and (out.is_dir() or not out.suffix):
        out /= REPORT_FILE
    if out is not None and out.suffix.lower() != ".html":
        raise click.UsageError(f"The report is a page, so give a folder or an .html file: {out}")
    with connect() as client, progress_bar(client):
        features = FeatureSource(**given(FeatureSource, values))
        model = references.with_features(client, model, features, data)
        fields = dict(
            jobs.with_ids(client, request.model_copy(update={"original": None}), model, data)
        )
        if original := dict(request)["original"]:
            fields["original"] = references.for_trace(client, original)
        found = auditing.audit(client, **fields)
    if as_json:
        click.echo(found.model_dump_json(indent=2))
    else:
        table(headings(found), (cells(found, row) for row in found.rows), right=False)
        for line in _conclusions(found):
            say(line, "bold")
        for line in _notes(found):
            say(line)
    if out is not None:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_bytes(_page(found))
        click.echo(f"Saved {out}", err=True)
    return 0


audit = click.Command(
    "audit",
    callback=_run,
    params=[
        *jobs.parameters(AuditRequest, ("model",), skip={"callback_url"}),
        click.Option(["--out"], type=click.Path(path_type=Path), help="Save the report here."),
        click.Option(["--json", "as_json"], is_flag=True, help="Print the rows as JSON."),
    ],
    help=f"{inspect.cleandoc(AuditRequest.__doc__ or '')}\n\nMODEL: {references.HELP['model']}",
)
