"""The playground never shows an answer as if it were for other text or another file."""

import json

import pytest
from playwright.sync_api import expect

from support.playground import (
    BOX,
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


@pytest.mark.parametrize(
    ("make_file", "question", "change"),
    [
        (picture_file, {}, lambda page: choose(page, picture_file("second.png", seed=1))),
        (picture_file, {}, lambda page: drop(page, picture_file(seed=1))),
        (picture_file, {}, lambda page: page.click("#remove")),
        (picture_file, {}, lambda page: page.fill("#state", "another state")),
        (picture_file, {}, lambda page: page.fill("#questions", json.dumps(YES_OR_NO))),
        (clip_file, {"at": 0}, lambda page: drop(page, clip_file("second.webm", frames=5))),
    ],
    ids=["chosen", "dropped under the same name", "removed", "state", "questions", "clip"],
)
def test_an_answer_that_comes_after_a_change_is_not_shown(page, make_file, question, change):
    choose(page, make_file())
    hold_replies(page)
    ask_and_hold(page, {"fan": BOX["fan"] | question})
    change(page)
    release_reply(page, 0)
    assert page.locator("article, .box").count() == 0
    expect(page.locator("#status")).to_contain_text("changed before its answer came")
    expect(page.locator("#ask")).to_be_enabled()


def test_late_replies_do_not_replace_the_newest(page):
    hold_replies(page)
    for questions in ({"refused": {"type": "rank"}}, {"older": YES_OR_NO["late"]}, {"newest": YES_OR_NO["late"]}):
        page.click("#curl")  # A copy between requests must not change which of them counts.
        ask_and_hold(page, questions)
    release_reply(page, 0)
    assert page.is_disabled("#ask")
    release_reply(page, 2)
    release_reply(page, 1)
    assert page.locator("h2 > :first-child").all_text_contents() == ["newest"]
    expect(page.locator("#status")).to_contain_text("tokens in")


def test_an_edit_marks_the_answers_as_old_until_it_is_undone(page):
    choose(page, picture_file())
    ask(page, BOX)
    status = page.text_content("#status")
    for field in ("#state", "#questions"):
        text = page.input_value(field)
        page.fill(field, f"{text} more")
        expect(page.locator("#status")).to_contain_text("Out of date")
        expect(page.locator("#answers")).to_have_css("opacity", "0.5")
        expect(page.locator(".box")).to_have_count(0)
        page.fill(field, text)
        expect(page.locator("#status")).to_have_text(status)
        expect(page.locator(".box")).to_have_count(1)
    drop(page, picture_file(seed=1))
    expect(page.locator("article, .box")).to_have_count(0)
    expect(page.locator("#status")).not_to_contain_text("tokens")
