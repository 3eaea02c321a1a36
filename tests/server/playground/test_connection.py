"""The playground copes with servers that load, stop, ask for a key or have several models."""

from playwright.sync_api import expect

from oneread.server.local import LocalBackend
from oneread.server.service import Service
from oneread.server.serving import listening
from oneread.server.settings import Settings
from support.playground import OTHER_KEY, YES_OR_NO, ask, exchange, reload, wait_for_model
from support.serving import served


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
