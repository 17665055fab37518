"""The offline commands."""

import math
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from certmark import checking
from certmark.cli import decisions, summaries
from certmark.cli.output import say
from certmark.cli.references import local_paths
from certmark.policy import Policy
from certmark.systems import read_redirected
from certmark_core.certificates.envelope import CheckError
from certmark_core.claims.departures import basis_of
from certmark_core.claims.fingerprint.evidence import is_trace_evidence
from certmark_core.claims.fingerprint.evidence import sentence as trace_sentence
from certmark_core.claims.ownership.evidence import PRICE_CORRECTED, Evidence
from certmark_core.claims.ownership.evidence import sentence as ownership_sentence
from certmark_core.claims.registry import certificate_kind, sentence_of
from certmark_core.claims.scores.evidence import ScoresEvidence, is_scores_evidence, p_among_marks
from certmark_core.claims.scores.evidence import sentence as scores_sentence
from certmark_core.schemas import scores
from certmark_core.schemas.endpoints import Queried
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.statement import UploadRecord
from certmark_core.schemas.watermark import DEFAULT_SIGNIFICANCE

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

_public_keys = click.option(
    "--public-key",
    "keys",
    type=_FILE,
    multiple=True,
    required=True,
    callback=lambda _, __, paths: b"\n".join(map(read_redirected, paths)),
    help="The signer's PEM file, from `certmark public-key`. May be repeated.",
)

_revocations = click.option(
    "--revocations",
    type=_FILE,
    callback=lambda _, __, path: path and read_redirected(path),
    help="The signer's list, from `certmark revocations`. What it names is refused.",
)

_RECHECK = "ask its issuer to run `certmark recheck`"
_VERDICTS = {
    "pass": "pass",
    "fail": "FAIL. A valid signature is not a pass: the requirement was not proved",
    None: "none. The job had no requirement, so this is not a pass of anything",
}


def _model_paths(_: object, __: object, texts: tuple[str, ...]) -> tuple[Path, ...]:
    for text in texts:
        if not local_paths(text):
            raise click.BadParameter(f"{text!r} does not exist.")
    return tuple(path for text in texts for path in local_paths(text))


_model = click.option(
    "--model",
    multiple=True,
    callback=_model_paths,
    help="The model's file, several joined by commas, or its folder. May be repeated.",
)


def _say_reading(read_as: dict[str, Any], remedy: str | None) -> None:
    """Every option in full. `remedy` is for a missing second opinion, if the claim needs one."""
    fields = "format", "library", "run_in", *ModelOptions.model_fields
    options = (f"{k} {read_as[k]}" for k in fields if read_as.get(k))
    say(f"  read with    {', '.join(options)}")
    for location, name in read_as.get("external_data", {}).items():
        say(f"  weights      {name} must lie at {location}, from the graph's folder")
    for label, field in (("assumed", "assumptions"), ("repaired", "repairs")):
        for notice in read_as.get(field, ()):
            say(f"  {label:<12} {notice['message']}")
    if remedy is not None:
        compared = " and ".join(basis_of(read_as).compared_with) or f"NOTHING: {remedy}"
        say(f"  compared     with {compared}")


def _revocation_line(revocations: bytes | None) -> str:
    found = "NOT checked: give --revocations" if revocations is None else "checked: not listed"
    return f"  revocation   {found}"


def report_certificate(
    name: str,
    envelope: bytes,
    keys: bytes,
    model: tuple[Path, ...],
    revocations: bytes | None = None,
) -> bool:
    """Print what could be checked. False for a certificate that is not genuine, or is a fail."""
    try:
        checked = checking.check_certificate(envelope, keys, model, revocations=revocations)
    except CheckError as error:
        say(f"{name}: REFUSED. {error}", "bold red")
        return False
    predicate = checked.statement.predicate
    kind, settings = certificate_kind(checked.statement), predicate["settings"]
    require = [f"{k} {v:g}" for k, v in (settings.get("require") or {}).items() if v is not None]
    if not kind.takes_require:
        require = [kind.required(kind.spec.model_validate(settings))]
    say(f"{name}: genuine", "bold")
    signed = kind.read(predicate)
    summaries.requirement(kind, signed.settings, signed)
    say(f"  signature    checked; issued {predicate['issued_at']}")
    say(_revocation_line(revocations))
    matched = (
        "checked: its SHA-256 matches" if checked.model_checked else "NOT checked: give --model"
    )
    say(f"  model        {matched}")
    remedy = _RECHECK if kind.runs_model else None
    _say_reading(predicate["model"]["read_as"], remedy)
    for field, data in predicate["datasets"].items():
        say(f"  {field:<12} {data['name'] or data['id']}, SHA-256 {data['sha256']}")
    say(f"  figures      checked: {checked.figures}")
    say(f"  claim        {sentence_of(checked.statement)}")
    say(f"  requirement  {', '.join(require) or 'none'}")
    for warning in predicate["warnings"]:
        say(f"  warning      {warning['message']}")
    for limit in predicate["limits"]:
        say(f"  limit        {limit}", "dim")
    say(f"  verdict      {_VERDICTS[checked.verdict]}")
    return checked.verdict != "fail"


@click.command()
@click.argument("envelopes", nargs=-1, required=True, type=_FILE)
@_public_keys
@_revocations
@_model
@click.option("--policy", type=_FILE, help="Also decide, as `gate` did, whether they meet this.")
def check(
    envelopes: tuple[Path, ...],
    keys: bytes,
    revocations: bytes | None,
    model: tuple[Path, ...],
    policy: Path | None,
) -> int:
    """Check certificates offline: the signature, the model's digest and the figures.

    A `fail` is signed too, so a valid signature is not a pass. The exit status is 1 if any
    certificate is refused or has the verdict `fail`; with --policy, if any is refused or the
    policy is not met.
    """
    if policy is not None:
        given = {str(path): path.read_bytes() for path in envelopes}
        decision = Policy.load(policy).check(given, keys, model, revocations=revocations)
        decisions.show(decision)
        return int(not decision.passed)
    held = [
        report_certificate(str(path), path.read_bytes(), keys, model, revocations)
        for path in envelopes
    ]
    return int(not all(held))


def report_claim(
    path: Path,
    keys: bytes,
    significance: float = DEFAULT_SIGNIFICANCE,
    revocations: bytes | None = None,
) -> bool:
    """The claimant chose the significance in the evidence, so the checker's own must hold too."""
    try:
        evidence, commitment = checking.check_claim(path, keys, revocations=revocations)
    except CheckError as error:
        say(f"{path.name}: REFUSED. {error}", "bold red")
        return False
    if evidence.answers_from == "claimant":
        say(
            "THE ANSWERS ARE ONLY THE CLAIMANT'S WORD. The service never saw the suspect, and "
            "whoever knows the labels can type them in. Put the triggers to the suspect yourself.",
            "bold yellow",
        )
    say(f"{path.name}: genuine", "bold")
    say(_revocation_line(revocations))
    say(f"  commitment   opens; labels drawn at {_time(commitment.issued_at)}")
    say(f"  test         signed at {_time(evidence.issued_at)}")
    _say_suspect(evidence.model, evidence.queried)
    say("  p-value      follows from the answers and the signed counts")
    options = f"options by a factor of 10^{evidence.log10_reading_price:.1f}"
    say(
        f"  pays for     {evidence.noise_settings:,} noise settings, and for "
        f"{options if evidence.log10_reading_price else 'no option, since none was left to choose'}"
    )
    if order := evidence.class_order:
        say(f"               and for every order of the classes; ours are the suspect's {order}")
    if PRICE_CORRECTED in evidence.warnings:
        say(f"  corrected    {PRICE_CORRECTED.message}")
    return _conclude(evidence, ownership_sentence(evidence), evidence.p_value or 1, significance)


def report_scores(path: Path, keys: bytes, significance: float, revocations: bytes | None) -> bool:
    """As `report_claim`."""
    try:
        evidence, commitment = checking.check_scores(path, keys, revocations=revocations)
    except CheckError as error:
        say(f"{path.name}: REFUSED. {error}", "bold red")
        return False
    say(f"{path.name}: genuine", "bold")
    say(_revocation_line(revocations))
    say(f"  commitment   opens; key drawn at {_time(commitment.issued_at)}")
    say(f"  original     SHA-256 {commitment.model.sha256}")
    say(f"  test         signed at {_time(evidence.issued_at)}")
    _say_suspect(evidence.model, evidence.queried)
    say("  p-value      follows from the signed scores: every key was ranked again")
    p = p_among_marks(evidence)
    say(f"  pays for     being mark {evidence.mark_number:,} of its project, which makes p {p:.5g}")
    return _conclude(evidence, scores_sentence(evidence), p, significance)


def _time(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def _say_endpoint(asked: Queried) -> None:
    say(f"  suspect      {asked.url}, which the service queried itself")
    times = f"{_time(asked.first_at)} to {_time(asked.last_at)}"
    say(f"  queried      {asked.requests:,} time(s), {times}")
    say(f"  transcript   checked: SHA-256 {asked.transcript_sha256}")
    if sent := [f"{name} {value}" for name, value in asked.sent_as.items() if value]:
        say(f"  sent with    {', '.join(sent)}")


def _say_suspect(model: UploadRecord | None, asked: Queried | None) -> None:
    if asked is not None:
        return _say_endpoint(asked)
    if model is None:
        return say("  suspect      not seen by the service: the answers are the claimant's word")
    for file in model.files:
        say(f"  suspect      {file.name}, SHA-256 {file.sha256}")
    if len(model.files) > 1 and model.read_as["format"] == "onnx":
        say(
            "  The suspect must ship EVERY one of these files, under these names. Beside its "
            "weights, a graph that the claimant wrote can give any answers.",
            "bold yellow",
        )
    _say_reading(model.read_as, "ask its issuer to test the suspect again")
    for departure in basis_of(model.read_as).departures:
        say(f"  may differ   {departure.message}")


def _conclude(
    evidence: Evidence | ScoresEvidence, sentence: str, p: float, significance: float
) -> bool:
    for warning in (each for each in evidence.warnings if each.code == "settings_not_fixed"):
        say(f"  warning      {warning.message}", "bold")
    say(sentence)
    for limit in evidence.limits:
        say(limit, "dim")
    if evidence.decision == "detected" and p > significance * (1 + 1e-9):
        say(f"NOT ESTABLISHED at this check's significance, {significance:g}.", "bold red")
        return False
    return evidence.decision == "detected"


def report_trace(
    path: Path,
    keys: bytes,
    suspect: tuple[Path, ...],
    significance: float = DEFAULT_SIGNIFICANCE,
    revocations: bytes | None = None,
) -> bool:
    """As `report_claim`. Every recipient that it names must hold at the checker's significance."""
    try:
        evidence = checking.check_trace(path, keys, suspect, revocations=revocations)
    except CheckError as error:
        say(f"{path.name}: REFUSED. {error}", "bold red")
        return False
    say(f"{path.name}: genuine", "bold")
    say(_revocation_line(revocations))
    say(f"  test         signed at {_time(evidence.issued_at)}")
    say(f"  original     SHA-256 {evidence.datasets['original'].sha256}")
    for file in evidence.model.files if evidence.model else ():
        say(f"  suspect      {file.name}, SHA-256 {file.sha256}")
    if evidence.queried is not None:
        _say_endpoint(evidence.queried)
    for each in evidence.named:
        made = _time(each.commitment.issued_at)
        say(f"  commitment   opens for {each.recipient!r}, number {each.serial}, signed at {made}")
        is_shown = any(abs(each.scores.get(v, 0)) >= each.threshold for v in ("values", "signs"))
        if evidence.queried is not None:
            say("  scores       the service's word, from its fit to the transcript")
        elif not suspect:
            say("  scores       the service's word: give --model to work them out again")
        elif is_shown:
            say("  scores       `values` and `signs` worked out again, and enough by themselves")
        else:
            say(f"  scores       the service's word for `{each.view}`; the plain views fall short")
    for warning in evidence.warnings:
        say(f"  warning      {warning.message}")
    if evidence.named:
        summaries.matches(evidence.named)
    say(trace_sentence(evidence.named, evidence.tested, evidence.significance, evidence.traces))
    for limit in evidence.limits:
        say(limit, "dim")
    needed = math.log10(significance) if significance else -math.inf
    if doubtful := [each.recipient for each in evidence.named if each.log10_p > needed]:
        say(
            f"NOT ESTABLISHED at this check's significance, {significance:g}: {doubtful}",
            "bold red",
        )
    return bool(evidence.named) and not doubtful


@click.command("check-claim")
@click.argument("evidence", type=_FILE)
@_public_keys
@_revocations
@_model
@click.option(
    "--significance",
    type=click.FloatRange(0, 1),
    help=f"The largest p-value that you accept. [default: {DEFAULT_SIGNIFICANCE:g}, and "
    f"{scores.DEFAULT_SIGNIFICANCE:g} for a mark in the scores]",
)
def check_claim(
    evidence: Path,
    keys: bytes,
    revocations: bytes | None,
    model: tuple[Path, ...],
    significance: float | None,
) -> int:
    """Check an evidence.zip offline: the commitment opens, and the p-value follows.

    Evidence of `not_detected` is signed too. The exit status is 0 only for a detection.
    For a trace's evidence, --model takes the suspect, and works its scores out again.
    """
    is_of_scores = is_scores_evidence(evidence)
    if significance is None:
        significance = scores.DEFAULT_SIGNIFICANCE if is_of_scores else DEFAULT_SIGNIFICANCE
    if is_trace_evidence(evidence):
        return int(not report_trace(evidence, keys, model, significance, revocations))
    if model:
        raise click.UsageError("--model goes with the evidence of a `trace`.")
    report = report_scores if is_of_scores else report_claim
    return int(not report(evidence, keys, significance, revocations))


COMMANDS = (check, check_claim)
