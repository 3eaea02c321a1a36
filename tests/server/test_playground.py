"""The playground page, driven in headless Chromium."""

import base64
import json
import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from oneread.server.local import LocalBackend
from oneread.server.service import Service
from oneread.server.serving import listening
from oneread.server.settings import Settings
from support.browser import chromium
from support.media import clip, data_url, photo, saved
from support.serving import served, until

KEY = "secret"
OTHER_KEY = "sécond"
NASTY = "<img src=x onerror=alert(1)> '\" $(exit 1) \\ é"
YES_OR_NO = {"late": {"type": "noul", "instructions": "Is it late?"}}
BOX = {"fan": {"type": "box", "instructions": "The fan"}}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def address(engine):
    with served(engine, api_keys=[KEY, OTHER_KEY]) as client:
        yield str(client.base_url)


@pytest.fixture(scope="module")
def context(browser):
    credentials = {"username": "", "password": KEY}
    with browser.new_context(http_credentials=credentials, permissions=["clipboard-write"]) as context:
        yield context


@pytest.fixture
def page(context, address):
    """Yields a new tab, which starts with empty storage."""
    with context.new_page() as page:
        faults = []
        urls = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
        page.goto(address)
        wait_for_model(page)
        yield page
    assert faults == []
    assert all(url.startswith((address, "data:")) for url in urls)


def wait_for_model(page):
    expect(page.locator("#model")).to_contain_text("tiny")


def reload(page):
    page.reload()
    wait_for_model(page)


def leave_and_go_back(page):
    page.goto(f"{page.url}health")
    page.go_back()
    wait_for_model(page)


def exchange(page, questions=None):
    """Presses Ask, and returns the browser's record of the reply. `questions` may be JSON text."""
    if questions:
        page.fill("#questions", questions if isinstance(questions, str) else json.dumps(questions))
    with page.expect_response("**/v1/systemone") as reply:
        page.click("#ask")
    expect(page.locator("#ask")).to_be_enabled()
    return reply.value


def ask(page, questions=None):
    return exchange(page, questions).json()


def sent_media(page):
    """Asks, and returns the bytes that were sent under `images` and `videos`."""
    body = exchange(page, YES_OR_NO).request.post_data_json
    fields = body.keys() & {"images", "videos"}
    return {field: [base64.b64decode(url.partition(",")[2]) for url in body[field]] for field in fields}


def picture_file(name="first.png", seed=0):
    return {"name": name, "mimeType": "image/png", "buffer": saved(photo(64, 48, seed))}


def clip_file(name="first.webm", frames=4):
    return {"name": name, "mimeType": "video/webm", "buffer": clip(frames, rate=4, container="webm")}


def choose(page, file):
    page.set_input_files("#file", file)


def drop(page, *files):
    make = """files => {
        const transfer = new DataTransfer();
        for (const [name, type, data] of files) {
            transfer.items.add(new File([Uint8Array.from(atob(data), byte => byte.charCodeAt(0))], name, {type}));
        }
        return transfer;
    }"""
    described = [[file["name"], file["mimeType"], base64.b64encode(file["buffer"]).decode()] for file in files]
    page.dispatch_event("body", "drop", {"dataTransfer": page.evaluate_handle(make, described)})


def named_files(page):
    return page.locator("#file").evaluate("control => [...control.files].map(file => file.name)")


def wait_until_stored(page, file):
    is_stored = "data => Object.values(sessionStorage).some(value => value.endsWith(data))"
    until(lambda: page.evaluate(is_stored, base64.b64encode(file["buffer"]).decode()))


def hold_replies(page):
    """Makes each reply wait until `release_reply` hands it to the page.

    By then it is complete, so it cannot be aborted.
    """
    page.evaluate("""() => {
        const realFetch = fetch;
        window.held = [];
        window.fetch = async (...options) => {
            const reply = await realFetch(...options);
            const text = await reply.text();
            await new Promise(release => held.push(release));
            return {ok: reply.ok, text: async () => text, json: async () => JSON.parse(text)};
        };
    }""")


def ask_and_hold(page, questions):
    count = page.evaluate("held.length")
    page.fill("#questions", json.dumps(questions))
    page.click("#ask")
    until(lambda: page.evaluate("held.length") > count)


def release_reply(page, index):
    page.evaluate("index => { held[index](); return new Promise(handled => setTimeout(handled)) }", index)


def bar_labels(page):
    return page.locator(".bar > :first-child").all_text_contents()


def run_snippets(page, folder, key=KEY):
    """Runs the curl and Python snippets that the page shows, and yields each finished process."""
    for button, interpreter in (("#curl", "bash"), ("#python", sys.executable)):
        page.click(button)
        command = [interpreter, "-c", page.text_content("#snippet")]
        yield subprocess.run(command, cwd=folder, env=os.environ | {"ONEREAD_API_KEY": key}, capture_output=True)


def drawn_box(page):
    stage, box = (page.locator(selector).bounding_box() for selector in ("#stage > :is(img, video)", ".box"))
    top = (box["y"] - stage["y"]) / stage["height"]
    left = (box["x"] - stage["x"]) / stage["width"]
    bottom = top + box["height"] / stage["height"]
    right = left + box["width"] / stage["width"]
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
    expect(page.locator("img")).to_have_count(0)


def test_a_box_is_drawn_on_a_dropped_image(page):
    drop(page, {"name": "a.png", "mimeType": "", "buffer": saved(photo(400, 300))})
    assert ask(page, {"fan": {"type": "box"}})["answers"]["fan"]["box"] == drawn_box(page)


def test_the_track_follows_the_video(page):
    video = clip(60, rate=10, container="webm", size=(192, 128))
    page.set_input_files("#file", {"name": "a.webm", "mimeType": "video/webm", "buffer": video})
    track = [{"time": i + 0.25, "box": {"top": i / 9, "bottom": 0.9, "left": 0.2, "right": 0.4}} for i in range(6)]

    def with_a_plain_track(route):  # Random weights give boxes that are too alike to tell apart.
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
def test_the_copied_snippets_give_the_pages_answer(page, tmp_path, with_image):
    if with_image:
        (image := tmp_path / "it's a.png").write_bytes(saved(photo(64, 48)))
        page.set_input_files("#file", image)
    page.fill("#state", f"{NASTY}\nand a second line")
    expected = ask(page, {NASTY: {"type": "choice", "criteria": {"2": None, "1": None}}})
    for run in run_snippets(page, tmp_path):
        assert json.loads(run.stdout) == expected, run.stderr


# Keeping the work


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


# Sending what is shown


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


def test_the_page_says_whether_the_state_is_sent_as_text_or_json(page):
    for state, notice, sent in (
        ('{"a":1,}', "Sent as text, because it is not valid JSON", '{"a":1,}'),
        ("\n [1, 2", "Sent as text, because it is not valid JSON", "\n [1, 2"),
        (' {"2": 12345678901234567891, "1": 1.0}', "Sent as JSON", {"2": 12345678901234567891, "1": 1.0}),
        ("[]", "Sent as JSON", []),
        ("42", "Sent as text", "42"),
        ('"quoted"', "Sent as text", '"quoted"'),
    ):
        page.fill("#state", state)
        expect(page.locator("#request")).to_contain_text(notice)
        assert repr(exchange(page, YES_OR_NO).request.post_data_json["state"]) == repr(sent)


def test_a_repeated_key_is_refused_from_the_page_and_from_its_snippets(page, tmp_path):
    page.fill("#state", '{"a": 1, "a": 2}')
    ask(page, YES_OR_NO)
    expect(page.locator("#status")).to_contain_text("the key 'a' appears twice")
    curl, python = run_snippets(page, tmp_path)
    assert b"appears twice" in curl.stdout
    assert b"appears twice" in python.stderr


# Showing an answer only with its own input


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


def test_a_box_in_the_states_own_picture_is_not_drawn_on_the_clip(page):
    part = {"type": "image_url", "image_url": {"url": data_url(picture_file()["buffer"])}}
    page.fill("#state", json.dumps([{"role": "user", "content": [part]}]))
    choose(page, clip_file())
    answers = ask(page, BOX | {"van": BOX["fan"] | {"at": 0}})["answers"]
    assert page.locator(".box").all_text_contents() == [f"van {answers['van']['confidence']:.2f}"]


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


# Showing the whole answer as it came


def test_every_option_and_level_is_shown(page):
    options = [f"option {number}" for number in range(40)]
    levels = [f"level {number}" for number in range(10)]
    choice = {"type": "choice", "instructions": "Which?", "criteria": dict.fromkeys(options)}
    score = {"type": "score", "instructions": "How much?", "criteria": levels}
    probabilities = ask(page, {"choice": choice, "score": score})["answers"]["choice"]["probabilities"]
    assert bar_labels(page) == sorted(options, key=probabilities.get, reverse=True) + levels


def test_answers_keep_the_order_of_their_ids(page):
    ids = ["10", "b", "2", '"},{\\', "__proto__", "1"]
    ask(page, dict.fromkeys(ids, YES_OR_NO["late"]))
    assert page.locator("h2 > :first-child").all_text_contents() == ids


def test_tied_options_keep_their_order(page):
    probabilities = {"30": 0.3, "x": 0.1, "20": 0.3, "10": 0.3}
    answer = {"type": "choice", "choice": "30", "probabilities": probabilities}
    response = {"answers": {"size": answer}, "usage": {"input_tokens": 1}}
    page.route("**/v1/systemone", lambda route: route.fulfill(json=response))
    ask(page)
    assert bar_labels(page) == ["30", "20", "10", "x"]


def test_levels_that_are_json_are_shown_unchanged(page):
    levels = ["9007199254740992", "9007199254740993", "1.0", '{"2":"b","1":["a",{}]}']
    ask(page, f'{{"size": {{"type": "score", "instructions": "How big?", "criteria": [{", ".join(levels)}]}}}}')
    assert bar_labels(page) == levels


def test_a_labelled_level_is_shown_by_its_label(page):
    levels = [{"label": "Low", "description": "It can wait"}, {"name": "High"}]
    ask(page, {"size": {"type": "score", "instructions": "How big?", "criteria": levels}})
    assert bar_labels(page) == ["Low", "High"]


# When the server cannot answer


def test_the_page_catches_up_with_a_server_that_loads_and_says_when_it_stops(context, engine):
    service = Service(Settings())
    with context.new_page() as page:
        with listening(service, "127.0.0.1", 0) as (host, port):
            page.goto(f"http://{host}:{port}")
            page.click("#ask")
            expect(page.locator("#status")).to_contain_text("still loading")
            expect(page.locator("#file")).to_be_hidden()
            service.attach(LocalBackend([engine.core], service.settings))
            expect(page.locator("#file")).to_be_visible()
            expect(page.locator("#status")).to_have_text("The server is ready now. Ask again.")
            ask(page, YES_OR_NO)
        page.click("#ask")
        for place in ("#status", "#model"):
            expect(page.locator(place)).to_contain_text("Check that oneread serve is running")
        expect(page.locator("article")).to_have_count(1)


def test_a_proxys_reply_is_explained_and_a_hung_request_can_be_cancelled(page):
    ask(page, YES_OR_NO)
    for status, remedy in ((502, "the proxy can reach it"), (413, "a smaller file"), (200, "sign in")):
        page.route("**/v1/systemone", lambda route, _, status=status: route.fulfill(status=status, body="<p>"), times=1)
        exchange(page)
        expect(page.locator("#status")).to_contain_text(f"with status {status}")
        expect(page.locator("#status")).to_contain_text(remedy)
    page.route("**/v1/systemone", lambda route: None, times=1)
    with page.expect_request("**/v1/systemone"):
        page.click("#ask")
    with page.expect_event("requestfailed"):
        page.click("#cancel")
    expect(page.locator("#status")).to_have_text("Cancelled.")
    expect(page.locator("#cancel")).to_be_hidden()
    expect(page.locator("article")).to_have_count(1)
    expect(page.locator("#earlier")).to_be_visible()
    assert list(ask(page)["answers"]) == ["late"]
    expect(page.locator("#earlier")).to_be_hidden()


def test_after_a_wrong_password_the_page_takes_the_key_itself(browser, address):
    with browser.new_context(http_credentials={"username": "", "password": "wrong"}) as context:
        page = context.new_page()
        assert page.goto(address).status == 401
        expect(page.locator("#model")).to_contain_text("needs an API key")
        for key, outcome in (("also wrong", "refused that API key"), (f" {OTHER_KEY} ", "tiny")):
            page.fill("#key", key)
            page.press("#key", "Enter")
            expect(page.locator("#model")).to_contain_text(outcome)
        expect(page.locator("#key")).to_be_hidden()
        assert list(ask(page, YES_OR_NO)["answers"]) == ["late"]
        page.click("#python")
        assert OTHER_KEY not in page.evaluate("JSON.stringify(sessionStorage) + location + document.body.innerText")


def test_a_restart_with_a_key_needs_no_reload(context, engine):
    keyed = Service(Settings(api_keys=[OTHER_KEY]))
    keyed.attach(LocalBackend([engine.core], keyed.settings))
    with context.new_page() as page:
        with served(engine) as client:
            page.goto(str(client.base_url))
            wait_for_model(page)
        with listening(keyed, "127.0.0.1", client.base_url.port):
            page.click("#ask")
            expect(page.locator("#status")).to_contain_text("API key field")
            expect(page.locator("#key")).to_be_focused()
            page.fill("#key", OTHER_KEY)
            page.press("#key", "Enter")
            expect(page.locator("#status")).to_contain_text("ready now")
            assert list(ask(page, YES_OR_NO)["answers"]) == ["late"]


def test_a_snippet_says_what_it_lacks(page, tmp_path):
    file = picture_file("it's $HOME.png")
    choose(page, file)
    for need, key in ((f"Run this in the folder that holds {file['name']}.", KEY), ("Set ONEREAD_API_KEY", "")):
        for run in run_snippets(page, tmp_path, key):
            assert (run.returncode != 0, run.stdout) == (True, b"")
            assert need in run.stderr.decode()
            assert need in page.text_content("#snippet-note")
        (tmp_path / file["name"]).write_bytes(file["buffer"])


# Pictures and clips


def test_a_file_that_the_browser_cannot_show_gets_a_note_and_is_still_answered(page):
    for name, content, field in (
        ("old.mp4", clip(4, rate=4, codec="mpeg2video"), "videos"),
        ("camera.ts", clip(4, rate=25, container="mpegts", codec="mpeg2video"), "videos"),
        ("scan.tiff", saved(photo(64, 48), "TIFF"), "images"),
    ):
        drop(page, {"name": name, "mimeType": "", "buffer": content})
        expect(page.locator("#stage-note")).to_contain_text(f"This browser cannot show {name}")
        expect(page.locator("#stage")).to_be_hidden()
        assert sent_media(page) == {field: [content]}
        expect(page.locator("article")).to_have_count(1)
    drop(page, picture_file())
    expect(page.locator("#stage")).to_be_visible()
    expect(page.locator("#stage-note")).to_be_empty()


def test_the_clip_moves_to_a_boxs_moment(page):
    choose(page, clip_file(frames=16))
    answers = ask(page, {"late": BOX["fan"] | {"at": 3}, "early": BOX["fan"] | {"at": 0}})["answers"]
    expect(page.locator(".box")).to_have_text([f"late {answers['late']['confidence']:.2f}"])
    assert page.locator("video").evaluate("video => video.currentTime") == pytest.approx(answers["late"]["time"])
    page.locator(".seek").last.click()
    expect(page.locator(".box")).to_have_text([f"early {answers['early']['confidence']:.2f}"])


# Writing a request


def test_an_example_of_each_type_joins_the_questions_and_is_answered(page):
    choose(page, clip_file())
    expect(page.locator("#file-note")).to_contain_text("Track")
    page.fill("#questions", "{")
    page.click("#examples [value=box]")
    expect(page.locator("#questions-format")).to_contain_text("Nothing was added")
    page.fill("#questions", "")
    types = ["choice", "noul", "score", "box", "track", "box"]
    for kind in types:
        page.click(f"#examples [value={kind}]")
    page.keyboard.type("The van")  # The newest example's instructions are selected.
    assert json.loads(page.input_value("#questions"))["where_2"] == {"type": "box", "instructions": "The van", "at": 0}
    answers = ask(page)["answers"]
    assert [answer["type"] for answer in answers.values()] == types
    expect(page.locator("#status")).to_contain_text("4 frames sampled from 1.0 s of video")
    for edge, place in answers["where_2"]["box"].items():
        expect(page.locator(".edges").last).to_contain_text(f"{edge} {place:.3f}")


def test_a_whole_request_in_the_questions_is_sent_whole(page):
    whole = {"state": "Pasted.", "questions": YES_OR_NO, "options": {"long_context": True}}
    assert exchange(page, whole).request.post_data_json == whole
    expect(page.locator("#state")).to_be_disabled()
    page.click("#examples [value=noul]")
    assert list(ask(page)["answers"]) == ["late", "needs_person"]

    state = page.input_value("#state")
    assert exchange(page, {"questions": YES_OR_NO}).request.post_data_json == {"state": state, "questions": YES_OR_NO}
    assert list(ask(page, {"questions": YES_OR_NO["late"]})["answers"]) == ["questions"]

    choose(page, picture_file())
    assert exchange(page, whole).request.post_data_json.keys() == {*whole, "images"}
    page.fill("#questions", json.dumps(whole | {"images": []}))
    page.click("#ask")
    expect(page.locator("#status")).to_contain_text("Delete that field, or remove first.png")


def test_on_a_phone_the_answers_come_into_view_and_everything_fits_and_can_be_tapped(page):
    page.set_viewport_size({"width": 360, "height": 640})
    choose(page, picture_file())
    ask(page, {"a_very_long_id_" * 8: BOX["fan"]})
    expect(page.locator("article")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    heights = page.locator("button:visible, #file").evaluate_all("all => all.map(control => control.offsetHeight)")
    assert min(heights) >= 44


def test_with_several_models_one_is_chosen_and_may_escalate_to_another(browser, pair):
    with served(*pair) as client, browser.new_page() as page:
        page.goto(str(client.base_url))
        wait_for_model(page)
        page.select_option("#second", "large")
        page.fill("#below", "1")
        assert ask(page, YES_OR_NO)["answers"]["late"]["model"] == "large"
        expect(page.locator("#answers")).to_contain_text("Answered by large")
        reload(page)
        expect(page.locator("#second")).to_have_value("large")
        expect(page.locator("#below")).to_have_value("1")
        ask(page)

        page.select_option("#first", "large")
        expect(page.locator("#status")).to_contain_text("Out of date")
        expect(page.locator("#model")).to_contain_text("large")
        expect(page.locator("#examples [value=track]")).to_be_hidden()
        reply = exchange(page)
        assert (reply.json()["model"], "options" in reply.request.post_data_json) == ("large", False)
        assert ask(page, {"model": "tiny", "questions": YES_OR_NO})["model"] == "tiny"
        expect(page.locator("#questions-format")).to_have_text("Sent to its own model")
