"""The playground keeps its text and its file, or says that it cannot."""

import base64

import pytest
from playwright.sync_api import expect

from support.media import photo, saved
from support.playground import (
    KEY,
    NASTY,
    YES_OR_NO,
    ask,
    choose,
    clip_file,
    drop,
    picture_file,
    reload,
    sent_media,
    wait_for_model,
)
from support.serving import until


def leave_and_go_back(page):
    page.goto(f"{page.url}health")
    page.go_back()
    wait_for_model(page)


def named_files(page):
    return page.locator("#file").evaluate("control => [...control.files].map(file => file.name)")


def wait_until_stored(page, file):
    is_stored = "data => Object.values(sessionStorage).some(value => value.endsWith(data))"
    until(lambda: page.evaluate(is_stored, base64.b64encode(file["buffer"]).decode()))


def fill_storage(page, spare):
    """Fills the tab's session storage, leaving space for `spare` more characters."""
    fill = """spare => {
        sessionStorage.spare = "x".repeat(spare);
        for (let length = 2 ** 22; length >= 1; length /= 2) {
            try {
                sessionStorage[length] = "x".repeat(length);
            } catch {}
        }
        delete sessionStorage.spare;
    }"""
    page.evaluate(fill, spare)


@pytest.mark.parametrize("come_back", [reload, leave_and_go_back])
def test_the_text_and_the_file_are_kept_and_sent(page, come_back):
    for attach, file, field in ((choose, picture_file(), "images"), (drop, clip_file(), "videos")):
        page.fill("#state", "" if field == "videos" else NASTY)
        page.fill("#questions", f'{{"unfinished {field}": ')
        attach(page, file)
        assert named_files(page) == [file["name"]]
        wait_until_stored(page, file)
        come_back(page)
        assert page.input_value("#state") == ("" if field == "videos" else NASTY)
        assert page.input_value("#questions") == f'{{"unfinished {field}": '
        assert named_files(page) == [file["name"]]
        expect(page.locator("#stage > :is(img, video)")).to_be_visible()
        assert sent_media(page) == {field: [file["buffer"]]}
    page.click("#remove")
    come_back(page)
    assert named_files(page) == []
    assert sent_media(page) == {}
    assert "base64" not in page.evaluate("JSON.stringify(sessionStorage)")


def test_the_work_stays_in_its_tab_and_the_key_is_not_stored(page, context, address):
    page.fill("#state", "my draft")
    page.click("#curl")
    ask(page, YES_OR_NO)
    stored = page.evaluate("JSON.stringify(sessionStorage)")
    assert "my draft" in stored
    assert KEY not in stored
    assert base64.b64encode(f":{KEY}".encode()).decode() not in stored
    assert context.storage_state(indexed_db=True) == {"cookies": [], "origins": []}
    with context.new_page() as other:
        other.goto(address)
        wait_for_model(other)
        assert other.input_value("#state").startswith("My card")


@pytest.mark.parametrize("cause", ["a large file", "little room", "room that the text needs"])
def test_a_file_that_cannot_be_kept_is_asked_for_by_name(page, cause):
    file = picture_file()
    if cause == "a large file":
        file["buffer"] += bytes(2 * 2**20)
    elif cause == "little room":
        fill_storage(page, spare=2000)
    choose(page, file)
    if cause == "room that the text needs":
        wait_until_stored(page, file)
        fill_storage(page, spare=0)
    page.fill("#state", "my draft " * 50)
    expect(page.locator("#request")).to_contain_text("first.png is too large to keep")
    reload(page)
    assert page.input_value("#state") == "my draft " * 50
    assert named_files(page) == []
    expect(page.locator("#request")).to_contain_text("first.png could not be kept")
    page.click("#ask")
    expect(page.locator("#status")).to_contain_text("Choose first.png again")
    choose(page, file)
    expect(page.locator("#request")).not_to_contain_text("could not be kept")
    assert sent_media(page) == {"images": [file["buffer"]]}


def test_text_that_cannot_be_kept_is_reported_and_guards_the_page(page):
    fill_storage(page, spare=2000)
    page.fill("#state", "long " * 500)
    expect(page.locator("#request")).to_contain_text("could not be saved")
    page.click("#state")  # Browsers ask before leaving only on a page that the user has touched.
    with page.expect_event("dialog") as prompt:
        page.evaluate("setTimeout(() => location.reload())")
    assert prompt.value.type == "beforeunload"
    prompt.value.dismiss()
    page.fill("#state", "short")
    expect(page.locator("#request")).not_to_contain_text("could not be saved")


def test_the_page_works_and_says_so_when_storage_is_blocked(page):
    page.add_init_script("Object.defineProperty(window, 'sessionStorage', {get() { throw new Error('denied') }})")
    reload(page)
    expect(page.locator("#request")).to_contain_text("storage cannot be read, so no earlier work is shown: denied")
    assert list(ask(page, YES_OR_NO)["answers"]) == ["late"]
    expect(page.locator("#request")).to_contain_text("a reload would lose them: denied")


def test_the_control_names_the_file_that_is_sent(page):
    dropped = picture_file("second.png", seed=1)
    choose(page, picture_file())
    drop(page, dropped)
    assert named_files(page) == ["second.png"]
    choose(page, [])  # This is what Chromium does when its dialog is dismissed.
    assert named_files(page) == ["second.png"]
    drop(page, picture_file(), clip_file())
    expect(page.locator("#request")).to_contain_text("Drop one file at a time")
    assert named_files(page) == ["second.png"]
    assert sent_media(page) == {"images": [dropped["buffer"]]}


def test_a_rewritten_file_can_be_chosen_again(page, tmp_path):
    path = tmp_path / "plot.png"
    for seed in (0, 1):
        path.write_bytes(saved(photo(64, 48, seed)))
        choose(page, path)
        assert sent_media(page) == {"images": [path.read_bytes()]}
