"""One HTTP exchange, as a route sees it: the request, and the reply that the route gives."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from uvicorn._types import ASGIReceiveCallable


@dataclass(slots=True)
class HttpRequest:
    method: str  # HEAD is given as GET.
    path: str  # It has no trailing slash.
    headers: dict[str, str]  # Names are in lower case.
    receive: ASGIReceiveCallable  # It gives the next piece of the body.
    is_uploaded: bool  # The whole body came with the head, so `receive` will not wait.
    disconnected: asyncio.Future[None]
    cache_salt: bytes = b""  # It stands for the API key, once that has been checked.


@dataclass(slots=True)
class HttpReply:
    body: bytes
    status_code: int
    headers: dict[str, str]
    once_sent: Callable[[], None] | None = None  # work that the caller should not wait for
