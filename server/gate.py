"""What every HTTP exchange goes through: a request id, its turn, the key check, and a last catch for faults."""

import asyncio
import base64
import hashlib
import hmac
import logging
import secrets
import time
import traceback
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..engine.decisions.errors import RequestError
from .metrics import Metrics
from .replies import refusal

OPEN_PATHS = ("/health", "/health/live", "/ready")
STARTS_A_TURN = 4  # of the event loop; a health check then waits for no more of a burst than that
ID_HEADERS = (b"x-typesafe-request-id", b"x-request-id")

log = logging.getLogger(__name__)


class Gate:
    def __init__(self, app: ASGIApp, keys: Sequence[str], metrics: Metrics) -> None:
        self.app, self.metrics = app, metrics
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]  # equal lengths hide a key's own
        self._starts = asyncio.Semaphore(STARTS_A_TURN)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id, started, status = f"req_{secrets.token_hex(12)}", time.perf_counter(), 0

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, ids = message["status"], [(name, request_id.encode()) for name in ID_HEADERS]
                message["headers"] = [*message["headers"], *ids, (b"x-content-type-options", b"nosniff")]
            await send(message)

        if scope["path"] not in OPEN_PATHS:
            await self._starts.acquire()
            asyncio.get_running_loop().call_soon(self._starts.release)
        try:
            await (self.app if self._admits(scope) else _challenge(scope))(scope, receive, send_with_id)
        except Exception as error:
            log.error("%s failed with %s", request_id, describe_fault(error))
            if not status:
                fault = RequestError(f"the server failed; its log has more under {request_id}", code="internal_error")
                await refusal(fault)(scope, receive, send_with_id)
        route = getattr(scope.get("route"), "path", "other")  # never the caller's own path
        self.metrics.requests.labels(route, status).inc()
        log.debug("%s %s %d %.1f ms", request_id, route, status, 1e3 * (time.perf_counter() - started))

    def _admits(self, scope: Scope) -> bool:
        if not self._digests or scope["path"] in OPEN_PATHS:
            return True
        offered = hashlib.sha256(_offered_key(Headers(scope=scope).get("authorization", ""))).digest()
        return sum(hmac.compare_digest(offered, digest) for digest in self._digests) > 0


def describe_fault(error: Exception) -> str:
    """Its type and place. Its message might quote a caller's text."""
    return "\n".join([type(error).__name__, "".join(traceback.format_tb(error.__traceback__))])


def _offered_key(authorization: str) -> bytes:
    """A bearer token, or the password that a browser asks for on behalf of the playground."""
    scheme, _, credentials = authorization.encode("latin-1").partition(b" ")
    if scheme.lower() == b"basic":
        try:
            return base64.b64decode(credentials).partition(b":")[2]
        except ValueError:
            return b""
    return credentials.strip() if scheme.lower() == b"bearer" else b""


def _challenge(scope: Scope) -> ASGIApp:
    reply = refusal(RequestError("the API key is missing or wrong", code="authentication_error"))
    reply.headers["WWW-Authenticate"] = "Bearer" if scope["path"].startswith("/v1/") else 'Basic realm="oneread"'
    return reply
