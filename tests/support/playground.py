"""What a person does on the playground page, for the tests that drive it in a browser."""

import base64
import json

from playwright.sync_api import expect

from support.media import clip, photo, saved
from support.serving import until

KEY = "secret"
OTHER_KEY = "sécond"
NASTY = "<img src=x onerror=alert(1)> '\" $(exit 1) \\ é"
YES_OR_NO = {"late": {"type": "noul", "instructions": "Is it late?"}}
BOX = {"fan": {"type": "box", "instructions": "The fan"}}


def wait_for_model(page):
    expect(page.locator("#model")).to_contain_text("tiny")


def reload(page):
    page.reload()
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
