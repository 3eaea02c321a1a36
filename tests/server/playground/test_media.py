"""The playground draws boxes and tracks on the right picture, at the right moment."""

import json

import pytest
from playwright.sync_api import expect

from support.media import clip, data_url, photo, saved
from support.playground import (
    BOX,
    KEY,
    ask,
    choose,
    clip_file,
    drop,
    picture_file,
    sent_media,
)


def drawn_box(page):
    stage, box = (page.locator(selector).bounding_box() for selector in ("#stage > :is(img, video)", ".box"))
    top = (box["y"] - stage["y"]) / stage["height"]
    left = (box["x"] - stage["x"]) / stage["width"]
    bottom = top + box["height"] / stage["height"]
    right = left + box["width"] / stage["width"]
    return pytest.approx({"top": top, "bottom": bottom, "left": left, "right": right}, abs=0.002)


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


def test_a_box_in_the_states_own_picture_is_not_drawn_on_the_clip(page):
    part = {"type": "image_url", "image_url": {"url": data_url(picture_file()["buffer"])}}
    page.fill("#state", json.dumps([{"role": "user", "content": [part]}]))
    choose(page, clip_file())
    answers = ask(page, BOX | {"van": BOX["fan"] | {"at": 0}})["answers"]
    assert page.locator(".box").all_text_contents() == [f"van {answers['van']['confidence']:.2f}"]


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
