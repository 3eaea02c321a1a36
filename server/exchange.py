"""One HTTP exchange, as a route sees it: the request, and the reply that the route gives."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from .errors import HttpError

MAX_UNREAD_BYTES = 2**16  # An upload waits while this much of it lies unread.


class Upload:
    """A request's body as it arrives. The connection adds to it, and the route reads it."""

    def __init__(self, ask_for_more: Callable[[], None]) -> None:
        self.is_complete = False
        self._ask_for_more = ask_for_more
        self._unread = bytearray()
        self._is_broken = False
        self._changed: asyncio.Future[None] | None = None

    @property
    def is_full(self) -> bool:
        return len(self._unread) > MAX_UNREAD_BYTES and not self.is_complete

    async def read(self) -> bytes:
        """Return the bytes that have come since the last call. If there are none yet, wait for some or for the end."""
        if not (self._unread or self.is_complete or self._is_broken):
            self._changed = asyncio.get_running_loop().create_future()
            self._ask_for_more()
            await self._changed
        if self._is_broken:
            raise HttpError("the client left", code="client_left")
        piece = bytes(self._unread)
        self._unread.clear()
        return piece

    def add(self, piece: bytes) -> None:
        self._unread += piece
        self._wake_reader()

    def complete(self) -> None:
        self.is_complete = True
        self._wake_reader()

    def break_off(self) -> None:
        self._is_broken = True
        self._wake_reader()

    def _wake_reader(self) -> None:
        if self._changed and not self._changed.done():
            self._changed.set_result(None)


@dataclass(slots=True)
class HttpRequest:
    method: str
    path: str  # It has no trailing slash.
    headers: dict[str, str]  # Names are in lower case.
    upload: Upload
    client: str  # its address
    disconnected: asyncio.Future[None]
    cache_salt: bytes = b""  # It stands for the API key, once that has been checked.


@dataclass(slots=True)
class HttpReply:
    body: bytes
    status_code: int
    headers: dict[str, str]
    once_sent: Callable[[], None] | None = None  # work that the caller should not wait for


Send = Callable[[int, dict[str, str], bytes], None]  # It takes a reply's status, headers and body.
