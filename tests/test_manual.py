"""The manual names only commands, flags, pages and headings that exist."""

import re
import shlex

import click
import pytest

from certmark.cli.main import certmark
from support import manual, servers

PAGES = ["../README.md"]
PAGES += sorted(str(page.relative_to(manual.DOCS)) for page in manual.DOCS.rglob("*.md"))


def typed_commands(page):
    """The arguments of each `certmark` command, in the page's listings and in its sentences."""
    listings = "".join(manual.blocks(page)).replace("\\\n", " ")
    yield from re.findall(r"^certmark (.*)", listings, re.MULTILINE)
    yield from re.findall(r"`certmark ([^`]+)`", (manual.DOCS / page).read_text())


def unknown_words(line):
    command, words = certmark, shlex.split(line, comments=True)
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        if (command := command.commands.get(name := words.pop(0))) is None:
            return [name]
    known = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    return [word for word in words if word.startswith("--") and word not in {*known, "--help"}]


@pytest.mark.parametrize("page", PAGES)
def test_every_command_and_flag_exists(page):
    assert {line: found for line in typed_commands(page) if (found := unknown_words(line))} == {}


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(source, link):
    name, _, anchor = link.partition("#")
    target = source.parent / name if name else source
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    source = manual.DOCS / page
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", source.read_text())
    assert [link for link in links if not leads_somewhere(source, link)] == []


def test_the_help_lists_every_command_under_a_task_and_cuts_no_summary():
    text = servers.command("--help").stdout
    assert set(re.findall(r"^  ([a-z-]+)  ", text, re.MULTILINE)) >= certmark.commands.keys()
    assert ("Other:" in text, "..." in text.partition("Start:")[2]) == (False, False)
