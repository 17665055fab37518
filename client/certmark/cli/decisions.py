"""A policy's decision for people and for pipelines: a table, Markdown and JUnit XML."""

import re
from xml.etree import ElementTree

from certmark.cli.output import say, table
from certmark.gating.rules import Decision, Outcome
from certmark_core.claims.registry import CERTIFICATES, certificate_kind, sentence_of

_HEADINGS = ("check", "required", "proved", "verdict")
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~#!$@:]|(?<=www)\.")


def _plain(text: str) -> str:
    """One line with no control character, which terminals obey and XML forbids."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def _required(outcome: Outcome) -> str:
    return CERTIFICATES[outcome.check.spec.kind].required(outcome.check.spec)


def _proved(outcome: Outcome) -> str:
    if outcome.statement is None:
        return "no certificate counts"
    kind = certificate_kind(outcome.statement)
    return kind.proved(kind.read(outcome.statement.predicate))


def _row(outcome: Outcome) -> tuple[str, ...]:
    verdict = "pass" if outcome.passed else "FAIL"
    return outcome.check.name, _required(outcome), _proved(outcome), verdict


def _details(outcome: Outcome) -> list[str]:
    lines = []
    if (statement := outcome.statement) is not None:
        lines.append(sentence_of(statement))
        lines += [f"Warning: {each['message']}" for each in statement.predicate["warnings"]]
        draws = statement.predicate.get("samples")
        lines.append(f"Certificate: {outcome.certificate}" + f", from {draws} draws" * bool(draws))
    return [_plain(line) for line in (*outcome.objections, *lines, *outcome.notes)]


def _ending(decision: Decision) -> list[str]:
    lines = [f"REFUSED {refusal}" for refusal in decision.refused]
    if not decision.revocations_checked:
        lines.append("Revocations: NOT checked. Give --revocations.")
    if decision.sha256 is None:
        lines.append("Model: NOT checked. Give --model, or this says nothing about your file.")
    else:
        lines.append(f"Model: {decision.model}, SHA-256 {decision.sha256}")
    return [_plain(line) for line in (*lines, decision.registry_note) if line]


def show(decision: Decision) -> None:
    table(_HEADINGS, map(_row, decision.outcomes), right=False)
    for outcome in decision.outcomes:
        say(f"Check {outcome.check.name}", "bold")
        for line in _details(outcome):
            say(f"  {line}")
    for line in _ending(decision):
        say(line)
    say(f"Verdict: {decision.verdict}", "bold green" if decision else "bold red")


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", _plain(text))


def markdown(model: str, result: Decision | str) -> str:
    """`result` is the decision, or why there is none."""
    if isinstance(result, str):
        return f"## certmark: no verdict on {_escaped(model)}\n\nError: {_escaped(result)}\n"
    rows = [_HEADINGS, ["---"] * len(_HEADINGS), *map(_row, result.outcomes)]
    blocks = [
        f"## certmark: {'pass' if result else 'FAIL'} for {_escaped(model)}",
        "\n".join(f"| {' | '.join(map(_escaped, row))} |" for row in rows),
    ]
    for outcome in result.outcomes:
        blocks.append(f"### Check {_escaped(outcome.check.name)}")
        blocks += [_escaped(line) for line in _details(outcome)]
    return "\n\n".join([*blocks, "---", *map(_escaped, _ending(result))]) + "\n"


def junit(model: str, result: Decision | str) -> bytes:
    """One test case for each check. With no decision, one case that is an error."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="certmark")

    def case(name: str, problem: str | None, message: str, details: list[str]) -> None:
        element = ElementTree.SubElement(suite, "testcase", classname=_plain(model), name=name)
        child = ElementTree.SubElement(element, problem or "system-out")
        child.text = "\n".join([_plain(message), *details])
        if problem:
            child.set("message", _plain(message))

    if isinstance(result, str):
        case("gate", "error", result, [])
    else:
        for each in result.outcomes:
            message = f"Required: {_required(each)}. Proved: {_proved(each)}."
            case(
                _plain(each.check.name), None if each.passed else "failure", message, _details(each)
            )
        for refusal in result.refused:
            case("certificate", "failure", refusal, [])
    suite.set("tests", str(len(suite)))
    for problem in ("failure", "error"):
        suite.set(f"{problem}s", str(len(suite.findall(f"*/{problem}"))))
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document
