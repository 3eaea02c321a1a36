"""The playground, in headless Chromium."""

import json
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from support.media import clip, photo, saved
from support.serving import served

KEY = "secret"
NASTY = "<img src=x onerror=alert(1)> '\" $(exit 1) \\ é"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        arguments = [*QUIET, "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=chromium, args=arguments)


@pytest.fixture
def page(browser, engine):
    with served(engine, api_keys=[KEY]) as client:
        context = browser.new_context(http_credentials={"username": "", "password": KEY})
        page, faults, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
        page.goto(str(client.base_url))
        expect(page.locator("#model")).to_contain_text("tiny")
        yield page
        context.close()
    assert faults == []
    assert all(url.startswith((str(client.base_url), "data:")) for url in urls)


def ask(page, questions=None):
    if questions:
        page.fill("#questions", json.dumps(questions))
    with page.expect_response("**/v1/systemone") as reply:
        page.click("#ask")
    expect(page.locator("#ask")).to_be_enabled()
    return reply.value.json()


def drawn_box(page):
    stage, box = (page.locator(each).bounding_box() for each in ("#stage > :is(img, video)", ".box"))
    top, left = (box["y"] - stage["y"]) / stage["height"], (box["x"] - stage["x"]) / stage["width"]
    bottom, right = top + box["height"] / stage["height"], left + box["width"] / stage["width"]
    return pytest.approx({"top": top, "bottom": bottom, "left": left, "right": right}, abs=0.002)


def test_the_bars_are_the_probabilities(page):
    answers = ask(page)["answers"]
    bars = page.locator("article").first.locator("progress").evaluate_all("bars => bars.map(bar => bar.value)")
    assert bars == sorted(answers["team"]["probabilities"].values(), reverse=True)
    expect(page.locator("article")).to_have_count(3)


def test_a_callers_text_stays_text_in_answers_and_errors(page):
    ask(page, {NASTY: {"type": "choice", "criteria": {NASTY: None}}})
    expect(page.locator("h2")).to_have_text(NASTY * 2)
    ask(page, {NASTY: {"type": "rank"}})
    expect(page.locator("#status")).to_contain_text(f"{NASTY}: unsupported question type")
    expect(page.locator("img, article")).to_have_count(0)


def test_a_box_is_drawn_on_a_dropped_image(page):
    make = (
        "bytes => { const t = new DataTransfer(); t.items.add(new File([new Uint8Array(bytes)], 'a.png')); return t }"
    )
    page.dispatch_event("body", "drop", {"dataTransfer": page.evaluate_handle(make, list(saved(photo(400, 300))))})
    assert ask(page, {"fan": {"type": "box"}})["answers"]["fan"]["box"] == drawn_box(page)


def test_the_track_follows_the_video(page):
    video = clip(60, rate=10, container="webm", size=(192, 128))
    page.set_input_files("#file", {"name": "a.webm", "mimeType": "video/webm", "buffer": video})
    track = [{"time": i + 0.25, "box": {"top": i / 9, "bottom": 0.9, "left": 0.2, "right": 0.4}} for i in range(6)]

    def with_a_plain_track(route):  # random weights give boxes too alike to tell apart
        response = route.fetch(headers={"Authorization": f"Bearer {KEY}"}).json()
        for moment, plain in zip(response["answers"]["van"]["track"], track, strict=True):
            moment |= plain | {"visible": float(plain["time"] < 5)}
        route.fulfill(json=response)

    page.route("**/v1/systemone", with_a_plain_track)
    ask(page, {"van": {"type": "track"}})
    seek = "(video, time) => new Promise(done => { video.addEventListener('seeked', done); video.currentTime = time })"
    for moment in track[1:5]:
        page.locator("video").evaluate(seek, moment["time"] + 0.2)
        assert moment["box"] == drawn_box(page)
    page.locator("video").evaluate(seek, 5.4)
    expect(page.locator(".box")).to_have_count(0)


@pytest.mark.parametrize("with_image", [False, True])
def test_the_copied_snippets_give_the_pages_answer(page, tmp_path, monkeypatch, with_image):
    monkeypatch.setenv("ONEREAD_API_KEY", KEY)
    if with_image:
        (image := tmp_path / "it's a.png").write_bytes(saved(photo(64, 48)))
        page.set_input_files("#file", image)
    page.fill("#state", f"{NASTY}\nand a second line")
    expected = ask(page, {NASTY: {"type": "choice", "criteria": {"2": None, "1": None}}})
    for button, interpreter in (("#curl", "bash"), ("#python", sys.executable)):
        page.click(button)
        run = subprocess.run([interpreter, "-c", page.text_content("#snippet")], cwd=tmp_path, capture_output=True)
        assert json.loads(run.stdout) == expected, run.stderr
