"""The manual against the files and the flags that it names."""

import re
from pathlib import Path

import pytest
import typer

from oneread.launcher.cli import app

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", page.read_text("utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"](docs/{page.name}) |" not in readme] == []


@pytest.mark.parametrize("command", ["ask", "serve"])
def test_every_flag_is_in_the_manual(command):
    named = {word for page in PAGES for word in re.findall(r"(?<![\w-])--?[a-z][\w-]*", page.read_text("utf-8"))}
    spellings = [{*each.opts, *each.secondary_opts} for each in typer.main.get_command(app).commands[command].params]
    flags = [each for each in spellings if min(each).startswith("-")]
    assert flags
    assert [each for each in flags if not each & named] == []
