"""One client's connection: uvicorn's HTTP/1.1 protocol, with limits on a request's head and no protocol upgrades.

The scope's `state` tells the app whether the body is all there, and when the client leaves. That spares each request
a timer and a task.

uvicorn's other protocol, h11, also ignores upgrades, but it parses in Python and has no deadline for a head either.
"""

import asyncio
from typing import cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEAD_SECONDS = 30  # A request has this long from its first byte to the end of its headers.
MAX_HEAD_BYTES = 2**16


class _OneWrite:
    """The transport for one reply. It sends the head together with the body, which uvicorn writes straight after it.

    That saves a system call here, and a packet and a wake-up at the client.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head = b""

    def write(self, data: bytes) -> None:
        if self._head:
            self._transport.writelines((self._head, data))
        elif data.startswith(b"HTTP/1.1 100 "):  # The client waits for this before it sends its body.
            self._transport.write(data)
        else:
            self._head = data

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    def close(self) -> None:
        self._transport.close()


class Connection(HttpToolsProtocol):
    _head_deadline: asyncio.TimerHandle | None = None
    _head_bytes = 0  # This counts the bytes received since the parser last produced a head or a piece of a body.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._disconnected: asyncio.Future[None] = self.loop.create_future()
        self.app_state = {"is_uploaded": False, "disconnected": self._disconnected}  # Each scope gets a copy.
        self._start_head_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_head_deadline()
        super().connection_lost(exc)
        self._disconnected.set_result(None)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._head_bytes += len(data)
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError:
            self.send_400_response("This is not a valid HTTP request.")
            return
        if self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response(f"The request's headers are over the limit of {MAX_HEAD_BYTES} bytes.")
        elif self.cycle is None or self.cycle.response_complete:
            # These bytes begin a head, or belong to a body that was refused. No handler is timing them.
            self._start_head_deadline()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        self._stop_head_deadline()
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            if self.scope["method"] == "POST":
                self.cycle.transport = cast(asyncio.Transport, _OneWrite(self.transport))

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()
            self.scope["state"]["is_uploaded"] = True
            if not self.pipeline:
                self.flow.resume_reading()  # A large body pauses reading, and a disconnect would then go unseen.

    def _parse(self, data: bytes) -> bytes:
        """Returns the bytes that are still to be parsed.

        httptools skips the body of a request that offers an upgrade, as Java's HttpClient and `curl --http2` do. Such a
        request is parsed a second time, without the offer.
        """
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as offer:
            method = self.parser.get_method()
            if method == b"CONNECT":
                raise httptools.HttpParserError from offer
            request_line = b"%s %s HTTP/%s\r\n" % (method, self.url, self.parser.get_http_version().encode())
            headers = [b"%s: %s\r\n" % (name, value) for name, value in self.headers if name != b"upgrade"]
            self.parser = httptools.HttpRequestParser(self)
            return b"".join([request_line, *headers, b"\r\n", data[offer.args[0] :]])
        return b""

    def _start_head_deadline(self) -> None:
        if self._head_deadline is None:
            self._head_deadline = self.loop.call_later(HEAD_SECONDS, self.transport.close)

    def _stop_head_deadline(self) -> None:
        if self._head_deadline is not None:
            self._head_deadline.cancel()
            self._head_deadline = None
