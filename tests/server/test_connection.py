"""A connection's own duties, with an app that needs no model: keeping alive, closing, pacing and shutting down."""

import asyncio
import http.client
import select
import socket
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from types import SimpleNamespace

import pytest

from oneread.server import connection, serving
from support.serving import TIMEOUT, until

GET = b"GET %s HTTP/1.1\r\n\r\n"
LARGE = 2**24  # bytes, which is more than a socket's buffers hold


@contextmanager
def server(grace_seconds=TIMEOUT):
    """A request to /held waits for `release`. Every reply gives the path, or else LARGE bytes."""
    started = []
    release = Future()
    stop = Future()

    async def serve(request, send):
        started.append(request.path)
        body = bytes(LARGE) if request.path == "/large" else request.path.encode()
        try:
            if request.path == "/held":
                await asyncio.wrap_future(release)
            size = 0
            while request.method == "POST" and size < int(request.headers["content-length"]):
                size += len(await request.upload.read())
            send(200, {"X-Size": str(size)}, body)
        except asyncio.CancelledError:
            send(503, {}, b"")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = serving._serve_until(stop, SimpleNamespace(serve=serve), [listener], grace_seconds)
        thread = threading.Thread(target=serving.run, args=(running,), daemon=True)
        with socket.create_connection(listener.getsockname(), TIMEOUT) as raw:
            thread.start()
            yield SimpleNamespace(raw=raw, started=started, release=release, stop=stop, thread=thread)
        if not stop.done():
            stop.set_result(None)
        thread.join(TIMEOUT)
        assert not thread.is_alive()


def reply_on(raw):
    reply = http.client.HTTPResponse(raw)
    reply.begin()
    reply.content = reply.read()
    return reply


def test_a_connection_is_kept_until_it_has_been_idle_for_too_long(monkeypatch):
    monkeypatch.setattr(connection, "HEAD_SECONDS", 0.05)
    with server() as live:
        live.raw.sendall(GET % b"/held")
        assert not select.select([live.raw], [], [], 0.1)[0]  # The deadline for a head does not apply to its answer.
        live.release.set_result(None)
        first = reply_on(live.raw)
        assert (first.status, first.will_close) == (200, False)
        assert parsedate_to_datetime(first.headers["date"]).tzinfo
        monkeypatch.setattr(connection, "KEEP_ALIVE_SECONDS", 0.01)
        live.raw.sendall(GET % b"http://localhost/a%20b/?query")
        assert reply_on(live.raw).content == b"/a b"
        assert live.raw.recv(1) == b""


@pytest.mark.parametrize("ending", [b"HTTP/1.0", b"HTTP/1.1\r\nConnection: close"])
def test_the_last_reply_says_so_and_what_follows_its_request_is_ignored(ending):
    with server() as live:
        live.raw.sendall(b"GET /large %s\r\n\r\n" % ending + GET % b"/ignored")
        reply = reply_on(live.raw)
        assert (reply.headers["connection"], len(reply.content), live.raw.recv(1)) == ("close", LARGE, b"")
        assert live.started == ["/large"]


def test_an_upload_waits_until_its_route_reads_it():
    with server() as live:
        live.raw.sendall(b"POST /held HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (4 * LARGE))
        unsent = memoryview(bytes(4 * LARGE))
        while unsent and select.select([], [live.raw], [], 0.1)[1]:
            unsent = unsent[live.raw.send(unsent) :]
        assert len(unsent) > 2 * LARGE
        live.release.set_result(None)
        live.raw.sendall(unsent)
        assert reply_on(live.raw).headers["x-size"] == str(4 * LARGE)


def test_the_next_request_waits_until_the_client_reads_the_last_reply():
    with server() as live:
        live.raw.sendall(GET % b"/large" + b"GET /next HTTP/1.0\r\n\r\n")
        until(lambda: live.started)
        threading.Event().wait(0.05)
        assert live.started == ["/large"]
        with live.raw.makefile("rb") as replies:
            assert replies.read().endswith(b"\r\n\r\n/next")


def test_a_shutdown_closes_an_idle_connection():
    with server() as live:
        live.raw.sendall(GET % b"/")
        reply_on(live.raw)
        live.stop.set_result(None)
        assert live.raw.recv(1) == b""


def test_a_request_that_outlasts_the_shutdowns_grace_still_gets_a_reply(caplog):
    with server(grace_seconds=0) as live:
        live.raw.sendall(GET % b"/held")
        until(lambda: live.started)
        live.stop.set_result(None)
        reply = reply_on(live.raw)
        assert (reply.status, reply.will_close) == (503, True)
    assert "1 request(s) did not finish" in caplog.text


def test_a_client_that_reads_nothing_does_not_hold_up_a_shutdown():
    with server(grace_seconds=0) as live:
        live.raw.sendall(GET % b"/large")
        until(lambda: live.started)
        live.stop.set_result(None)
        live.thread.join(TIMEOUT)
        assert not live.thread.is_alive()
