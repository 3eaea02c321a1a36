"""One client's HTTP/1.1 connection. httptools parses the requests, and the app answers them one after another.

There is no ASGI server in between, because its layers take a quarter of the time that HTTP adds to a call.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from email.utils import formatdate
from functools import lru_cache
from http.client import responses
from typing import cast
from urllib.parse import unquote

import httptools

from .exchange import HttpRequest, Send, Upload

KEEP_ALIVE_SECONDS = 75  # This is longer than the 30 s for which the SDKs keep an idle connection.
HEAD_SECONDS = 30  # A request has this long from its first byte to the end of its headers.
MAX_HEAD_BYTES = 2**16

Serve = Callable[[HttpRequest, Send], Awaitable[None]]  # It must send exactly one reply.


class Connection(asyncio.Protocol):
    def __init__(self, serve: Serve, connections: set["Connection"]) -> None:
        """It is in `connections` from when it is made until it has closed, and has no request left."""
        self._serve = serve
        self._connections = connections
        self._loop = asyncio.get_running_loop()
        self._disconnected: asyncio.Future[None] = self._loop.create_future()
        self._has_request = asyncio.Event()  # This is also set when the client leaves.
        self._is_writable = asyncio.Event()
        self._is_writable.set()
        self._parser = self._new_parser()
        self._url = b""
        self._headers: list[tuple[str, str]] = []
        self._head_bytes = 0  # This counts the bytes received since the parser last produced a head or a piece of body.
        self._requests = deque[HttpRequest]()  # The first is being answered. Any others were sent without waiting.
        self._last: HttpRequest | None = None  # The connection closes after the reply to this one.
        self._continued: HttpRequest | None = None  # This one has been told to go on and send its body.
        self._is_idle = False  # Nothing has come since the last reply.

    def close_after_reply(self) -> None:
        if self._requests:
            self._last = self._requests[0]
        else:
            self._transport.close()

    # The event loop calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        peer = transport.get_extra_info("peername")
        self._client: str = peer[0] if peer else "-"
        self.task = self._loop.create_task(self._answer_requests())
        self._connections.add(self)
        self._deadline = self._loop.call_later(HEAD_SECONDS, self._close_if_idle)

    def connection_lost(self, exc: Exception | None) -> None:
        self._disconnected.set_result(None)
        self._has_request.set()
        self._is_writable.set()
        del self._parser  # It refers back to this object.
        if self._requests:
            self._requests[0].upload.break_off()

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError:
            self._refuse("This is not a valid HTTP request.")
            return
        if self._head_bytes > MAX_HEAD_BYTES:
            self._refuse(f"The request's headers are over the limit of {MAX_HEAD_BYTES} bytes.")
        elif self._requests:
            self._pace_reading()
        elif self._is_idle:
            # These bytes begin a head, or belong to a body that was refused. No route is timing them.
            self._is_idle = False
            self._expect_request_within(HEAD_SECONDS)

    def pause_writing(self) -> None:
        self._is_writable.clear()

    def resume_writing(self) -> None:
        self._is_writable.set()

    # The parser calls these.

    def on_message_begin(self) -> None:
        self._url = b""
        self._headers = []

    def on_url(self, piece: bytes) -> None:
        self._url += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.decode("latin-1").lower(), value.decode("latin-1").rstrip(" \t")))

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        parser = self._parser
        if parser.should_upgrade():
            return
        path = unquote(httptools.parse_url(self._url).path.decode("ascii")).rstrip("/") or "/"
        headers = dict(reversed(self._headers))  # Of a repeated header, the first counts.
        upload = Upload(self._ask_for_body)
        request = HttpRequest(parser.get_method().decode(), path, headers, upload, self._client, self._disconnected)
        if not parser.should_keep_alive() or parser.get_http_version() == "1.0":
            self._last = self._last or request
        self._requests.append(request)
        self._has_request.set()

    def on_body(self, piece: bytes) -> None:
        self._head_bytes = 0
        if self._requests:  # Otherwise its request has been refused already.
            self._requests[-1].upload.add(piece)

    def on_message_complete(self) -> None:
        if self._requests and not self._parser.should_upgrade():
            self._requests[-1].upload.complete()

    def _new_parser(self) -> httptools.HttpRequestParser:
        parser = httptools.HttpRequestParser(self)
        parser.set_dangerous_leniencies(lenient_data_after_close=True)  # What follows the last request is ignored.
        return parser

    def _parse(self, data: bytes) -> bytes:
        """Returns the bytes that are still to be parsed.

        httptools skips the body of a request that offers an upgrade, as Java's HttpClient and `curl --http2` do. Such a
        request is parsed a second time, without the offer.
        """
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            method = self._parser.get_method()
            if method == b"CONNECT":
                raise httptools.HttpParserError from offer
            request_line = b"%s %s HTTP/%s\r\n" % (method, self._url, self._parser.get_http_version().encode())
            headers = "".join(f"{name}: {value}\r\n" for name, value in self._headers if name != "upgrade")
            self._parser = self._new_parser()
            return b"".join([request_line, headers.encode("latin-1"), b"\r\n", data[offer.args[0] :]])
        return b""

    async def _answer_requests(self) -> None:
        try:
            while await self._has_request.wait() and not self._transport.is_closing():
                await self._serve(self._requests[0], self._send)
                self._requests.popleft()
                self._is_idle = True
                self._expect_request_within(KEEP_ALIVE_SECONDS)
                self._pace_reading()
                await self._is_writable.wait()  # Replies must not pile up for a client that does not read them.
                if self._requests:
                    await asyncio.sleep(0)  # Other connections get a turn.
                elif not self._transport.is_closing():
                    self._has_request.clear()
            await asyncio.shield(self._disconnected)  # The last reply may still be on its way.
        finally:
            self._transport.abort()
            self._deadline.cancel()
            self._connections.remove(self)

    def _ask_for_body(self) -> None:
        request = self._requests[0]
        if request is not self._continued and request.headers.get("expect", "").lower() == "100-continue":
            self._continued = request
            self._write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._pace_reading()

    def _pace_reading(self) -> None:
        """Read only what can soon be used. But do read while a request is answered, to see if the client leaves."""
        if len(self._requests) > 1 or (self._requests and self._requests[0].upload.is_full):
            self._transport.pause_reading()
        else:
            self._transport.resume_reading()

    def _send(self, status: int, headers: dict[str, str], body: bytes) -> None:
        request = self._requests[0]
        head = _head(status, headers, len(body), is_last=request is self._last)
        self._write(head, b"" if request.method == "HEAD" else body)
        if request is self._last:
            self._transport.close()

    def _refuse(self, problem: str) -> None:
        headers = {"Content-Type": "text/plain; charset=utf-8"}
        self._write(_head(400, headers, len(problem), is_last=True), problem.encode())
        self._transport.close()

    def _write(self, *pieces: bytes) -> None:
        """The pieces take one system call, and wake the client once."""
        if not self._transport.is_closing():
            self._transport.write(b"".join(pieces))

    def _expect_request_within(self, seconds: float) -> None:
        self._deadline.cancel()
        self._deadline = self._loop.call_later(seconds, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if not self._requests:
            self._transport.close()


def _head(status: int, headers: dict[str, str], body_bytes: int, is_last: bool) -> bytes:
    lines = [f"HTTP/1.1 {status} {responses.get(status, '')}", _date_line(int(time.time()))]
    lines += [f"{name.lower()}: {value}" for name, value in headers.items()]
    lines.append(f"content-length: {body_bytes}")
    if is_last:
        lines.append("connection: close")
    return "\r\n".join([*lines, "", ""]).encode()


@lru_cache(maxsize=1)
def _date_line(second: int) -> str:
    return f"date: {formatdate(second, usegmt=True)}"
