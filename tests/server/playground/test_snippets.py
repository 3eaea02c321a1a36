"""The playground's curl and Python snippets send what the page sends."""

import json
import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from support.media import photo, saved
from support.playground import (
    KEY,
    NASTY,
    YES_OR_NO,
    ask,
    ask_and_hold,
    choose,
    clip_file,
    drop,
    hold_replies,
    picture_file,
    release_reply,
)


def run_snippets(page, folder, key=KEY):
    """Runs the curl and Python snippets that the page shows, and yields each finished process."""
    for button, interpreter in (("#curl", "bash"), ("#python", sys.executable)):
        page.click(button)
        command = [interpreter, "-c", page.text_content("#snippet")]
        yield subprocess.run(command, cwd=folder, env=os.environ | {"ONEREAD_API_KEY": key}, capture_output=True)


@pytest.mark.parametrize("with_image", [False, True])
def test_the_copied_snippets_give_the_pages_answer(page, tmp_path, with_image):
    if with_image:
        (image := tmp_path / "it's a.png").write_bytes(saved(photo(64, 48)))
        page.set_input_files("#file", image)
    page.fill("#state", f"{NASTY}\nand a second line")
    expected = ask(page, {NASTY: {"type": "choice", "criteria": {"2": None, "1": None}}})
    for run in run_snippets(page, tmp_path):
        assert json.loads(run.stdout) == expected, run.stderr


def test_a_repeated_key_is_refused_from_the_page_and_from_its_snippets(page, tmp_path):
    page.fill("#state", '{"a": 1, "a": 2}')
    ask(page, YES_OR_NO)
    expect(page.locator("#status")).to_contain_text("the key 'a' appears twice")
    curl, python = run_snippets(page, tmp_path)
    assert b"appears twice" in curl.stdout
    assert b"appears twice" in python.stderr


def test_copying_leaves_a_request_under_way_alone(page):
    hold_replies(page)
    ask_and_hold(page, YES_OR_NO)
    for button in ("#curl", "#python"):
        page.click(button)
        expect(page.locator("main")).to_contain_text("Copied.")
        assert page.is_disabled("#ask")
        assert page.text_content("#status") == "Asking…"
    release_reply(page, 0)
    expect(page.locator("article")).to_have_count(1)


def test_the_snippet_follows_every_edit(page):
    snippet = page.locator("#snippet")
    page.click("#python")
    expect(page.locator("main")).to_contain_text("Copied.")
    page.fill("#state", "another state")
    expect(snippet).to_contain_text("another state")
    expect(page.locator("#request")).to_contain_text("changed since you copied it")
    page.fill("#questions", "{")
    expect(snippet).to_be_hidden()
    expect(page.locator("#request")).to_contain_text("The questions are not valid JSON")
    page.fill("#questions", json.dumps(YES_OR_NO))
    expect(snippet).to_contain_text("Is it late?")
    drop(page, clip_file())
    expect(snippet).to_contain_text("first.webm")
    page.click("#remove")
    expect(snippet).not_to_contain_text("first.webm")


def test_a_snippet_says_what_it_lacks(page, tmp_path):
    file = picture_file("it's $HOME.png")
    choose(page, file)
    for need, key in ((f"Run this in the folder that holds {file['name']}.", KEY), ("Set ONEREAD_API_KEY", "")):
        for run in run_snippets(page, tmp_path, key):
            assert (run.returncode != 0, run.stdout) == (True, b"")
            assert need in run.stderr.decode()
            assert need in page.text_content("#snippet-note")
        (tmp_path / file["name"]).write_bytes(file["buffer"])
