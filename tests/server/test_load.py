"""How much memory and time large bodies, slow uploads, abandoned videos and a shutdown may hold."""

import gc
import json
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import zstandard

from oneread.engine.media import videos
from oneread.engine.media.picture import Picture
from oneread.server import admission, uploads
from oneread.server.local import LocalBackend
from oneread.server.service import Service
from oneread.server.serving import listening
from oneread.server.settings import Settings
from support.media import clip, data_url, photo, saved
from support.requests import TICKET
from support.serving import TIMEOUT, client_of, held_device, metric, served, until

ROUTE = "/v1/systemone"
MIB = 2**20
BYTES = 'oneread_queued{unit="bytes"}'
PICTURE = TICKET | {"images": [data_url(saved(photo(64, 64)))]}


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def begin_upload(client, length, sent):
    raw = socket.create_connection(("127.0.0.1", client.base_url.port), TIMEOUT)
    raw.sendall(b"POST /v1/systemone HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (length, sent))
    return raw


@pytest.mark.parametrize(
    "ignored", ["x" * 12 * MIB, "😀" + "x" * 5 * MIB, [{"a": []}] * 100_000], ids=["text", "wide text", "objects"]
)
def test_bodies_count_at_their_size_once_inflated_and_parsed(engine, pool, ignored):
    body = zstandard.compress(json.dumps(TICKET | {"ignored": ignored}).encode())
    with served(engine, max_queued_bytes=32 * MIB) as client:

        def send():
            return client.post(ROUTE, content=body, headers={"Content-Encoding": "zstd"})

        with held_device() as prefills:
            first = pool.submit(send)
            until(lambda: prefills)
            refused = send()
            small = pool.submit(client.post, ROUTE, json=PICTURE)
            until(lambda: metric(client, 'oneread_queued{unit="requests"}') == 2)
        assert (refused.status_code, refused.json()["limit"]) == (529, 32 * MIB)
        assert [first.result().status_code, small.result().status_code, send().status_code] == [200] * 3
        assert metric(client, BYTES) == 0


def test_unfinished_uploads_hold_no_place_in_the_queue(engine):
    with served(engine, max_queue=2) as client, ExitStack() as sockets:
        for _ in range(8):
            sockets.enter_context(begin_upload(client, 999, b"{"))
        until(lambda: metric(client, BYTES) == 8)
        assert client.post(ROUTE, json=PICTURE).status_code == 200


def test_a_stalled_upload_gives_up_its_memory_to_a_request_that_needs_it(engine, monkeypatch):
    with served(engine, max_queued_bytes=MIB) as client, begin_upload(client, 2 * MIB, b" " * MIB) as stalled:
        monkeypatch.setattr(admission, "STALL_SECONDS", TIMEOUT)
        until(lambda: metric(client, BYTES) == MIB)
        assert client.post(ROUTE, json=TICKET).status_code == 529
        monkeypatch.setattr(admission, "STALL_SECONDS", 0)
        assert client.post(ROUTE, json=TICKET).status_code == 200
        assert stalled.recv(99).startswith(b"HTTP/1.1 529")
        assert metric(client, BYTES) == 0


def test_a_body_that_trickles_has_an_overall_deadline(client, monkeypatch):
    monkeypatch.setattr(uploads, "SILENCE_SECONDS", 0.5)
    with begin_upload(client, 9999, b"{") as raw:
        raw.settimeout(0.01)
        for _ in range(1000):
            raw.sendall(b" ")
            try:
                assert raw.recv(99).startswith(b"HTTP/1.1 408")
                return
            except TimeoutError:
                pass
    pytest.fail("the upload is still open")


def test_clips_leave_a_worker_free_and_stop_with_their_request(client, monkeypatch):
    """Media decoding never finishes for these clips, so only a check for cancellation can end it."""
    decoding = set()
    decoded = videos.VideoFile._decoded

    def endless(video, stream, wanted, check_cancelled, threads):
        if len(wanted) > 1:
            decoding.add(video)
            try:
                while not threading.Event().wait(0.001):
                    check_cancelled()
            finally:
                decoding.remove(video)
        yield from decoded(video, stream, wanted, check_cancelled, threads)

    monkeypatch.setattr(videos.VideoFile, "_decoded", endless)
    monkeypatch.setattr("oneread.engine.media.workers.SMALL_JOB_PIXELS", 64 * 64)
    body = json.dumps(TICKET | {"videos": [data_url(clip(8))] * 4}).encode()
    with begin_upload(client, len(body), body), begin_upload(client, len(body), body):
        until(lambda: len(decoding) == 3)
        assert client.post(ROUTE, json=PICTURE).status_code == 200
    until(lambda: not decoding)


@pytest.mark.parametrize("ending", ["answer", "deadline", "damaged file"])
def test_a_requests_pixels_are_freed_with_no_garbage_collection(client, monkeypatch, pool, ending):
    frames = []
    fill = Picture.fill
    monkeypatch.setattr(
        Picture, "fill", lambda picture, *given: (fill(picture, *given), frames.append(weakref.ref(picture.frames)))
    )
    request = PICTURE | {"questions": TICKET["questions"] | {"bad": {"type": "box", "instructions": "It", "at": 1}}}
    gc.disable()
    try:
        if ending == "deadline":
            with held_device() as prefills:
                pool.submit(client.post, ROUTE, json=TICKET)
                until(lambda: prefills)
                assert client.post("/v1/decisions", json=request | {"options": {"deadline_ms": 500}}).status_code == 504
        elif ending == "answer":
            assert client.post("/v1/decisions", json=request).status_code == 200
        else:
            damaged = request | {"images": [*request["images"], data_url(saved(photo(64, 64))[:-99])]}
            assert client.post("/v1/decisions", json=damaged).status_code == 400
        assert frames
        until(lambda: all(reference() is None for reference in frames), seconds=10)
    finally:
        gc.enable()


def test_a_request_that_outlasts_the_grace_period_gets_the_usual_503(engine, pool):
    service = Service(Settings(shutdown_grace_seconds=0))
    service.attach(LocalBackend([engine.core], service.settings))
    with ExitStack() as server, held_device() as prefills:
        _, port = server.enter_context(listening(service, "127.0.0.1", 0))
        with client_of(port) as client:
            pending = pool.submit(client.post, ROUTE, json=TICKET)
            until(lambda: prefills)
            server.close()
            reply = pending.result()
    assert (reply.status_code, reply.json()["code"], reply.headers["Retry-After"]) == (503, "not_ready", "5")
