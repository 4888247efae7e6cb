"""What the manual names exists: pages, headings, commands, options and dependencies."""

import re
import tomllib
from itertools import pairwise

import pytest
import typer
from manual import PAGES, ROOT, inline, tokens
from packaging.requirements import Requirement

from tuneloft.cli.program import app

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    titles = (title.content for start, title in pairwise(tokens(page)) if start.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    addresses = (link.attrs.get("href") or link.attrs["src"] for link in inline(page, "link_open", "image"))
    for file, _, anchor in (address.partition("#") for address in addresses if "://" not in address):
        yield (page.parent / file if file else page).resolve(), anchor


@each_page
def test_links_lead_to_files_and_headings(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) - {file for file, _ in links(PAGES[0])} == set()


def unknown_words(line):
    command, words = typer.main.get_command(app), line.split()[1:]
    while words and words[0] in getattr(command, "commands", ()):
        command = command.commands[words.pop(0)]
    if words and hasattr(command, "commands") and words[0].isalpha() and words[0].islower():
        return words[:1]
    known = {"--help", *(name for option in command.params for name in option.opts)}
    return [option for option in re.findall(r"--[\w-]+", line) if option not in known]


def test_a_wrong_command_or_option_would_be_noticed():
    assert unknown_words("tuneloft trian a.yaml") == ["trian"]
    assert unknown_words("tuneloft data show FILE [--json] [--loud]") == ["--loud"]


@each_page
def test_commands_and_options_in_prose_exist(page):
    lines = [code.content for code in inline(page, "code_inline") if code.content.startswith("tuneloft ")]
    assert {line: words for line in lines if (words := unknown_words(line))} == {}


def test_every_command_is_in_the_reference():
    reference = (ROOT / "docs/command-line.md").read_text(encoding="utf-8")
    assert [
        name for name in typer.main.get_command(app).commands if f"`tuneloft {name}" not in reference
    ] == []


def test_every_dependency_has_its_licence_stated():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    named = {code.content for code in inline(ROOT / "docs/licences.md", "code_inline")}
    assert {Requirement(line).name for line in needed} - named == set()
