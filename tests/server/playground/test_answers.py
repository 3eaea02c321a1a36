"""How the playground takes a request and shows its answers."""

import json

from playwright.sync_api import expect

from support.playground import (
    BOX,
    NASTY,
    YES_OR_NO,
    ask,
    choose,
    clip_file,
    exchange,
    picture_file,
)


def bar_labels(page):
    return page.locator(".bar > :first-child").all_text_contents()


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
