"""The ASGI app. It gives a request an id, checks access, paces bursts, calls the route, and turns a crash into a 500.

It uses no web framework, because a framework's layers take as long as all the rest of the HTTP path.
"""

import asyncio
import logging
import random
import re
import time
from collections.abc import Mapping

from uvicorn._types import ASGIReceiveCallable, ASGISendCallable, HTTPScope

from oneread.engine.decisions.caller import Caller
from oneread.engine.decisions.errors import RequestError
from oneread.errors import describe_fault

from . import playground_files
from .access import Access
from .access_log import AccessLine, AccessLog
from .cors import is_preflight
from .errors import HttpError
from .exchange import HttpReply, HttpRequest
from .metrics import Metrics
from .replies import refusal
from .routes import Route, not_found
from .turns import Ticket, Turns

# These need no key, and never wait behind a burst. The playground needs its scripts in order to ask for a key.
OPEN_PATHS = frozenset(("/health", "/health/live", "/ready", *playground_files.SCRIPTS_AND_STYLES))
# At most this many requests start in one iteration of the event loop, so a health check waits for only that many.
STARTS_PER_ITERATION = 4
# A caller's id goes into the log, so it must be short, and hold no space, quote or control character.
REQUEST_ID = re.compile(r"[A-Za-z0-9._:=+/@-]{1,128}")

log = logging.getLogger(__name__)


class App:
    def __init__(self, routes: Mapping[str, Route], access: Access, metrics: Metrics) -> None:
        self.access_log = AccessLog()
        self._routes = routes
        self._access = access
        self._metrics = metrics
        self._starts = Turns(STARTS_PER_ITERATION)
        self._ids = random.Random()  # An id is no secret, so it need not cost a system call.

    async def __call__(self, scope: HTTPScope, receive: ASGIReceiveCallable, send: ASGISendCallable) -> None:
        started = time.perf_counter()
        request = _request(scope, receive)
        request_id = self._id_of(request)
        try:
            reply = await self._answer(request)
        except RequestError as error:
            reply = _refusal(error, request.path)
        except asyncio.CancelledError:  # uvicorn cancels the requests that outlast the shutdown's grace period.
            problem = "the server stopped before it could answer; send the request again"
            reply = refusal(HttpError(problem, code="not_ready"))
        except Exception as error:
            log.error("%s failed with %s", request_id, describe_fault(error))
            reply = refusal(HttpError(f"the server failed; its log has more under {request_id}", code="internal_error"))
        await _send(reply, request_id, self._access.cors.reply_headers(request), send)

        # The caller has its reply by now, and waits for none of the rest.
        milliseconds = 1e3 * (time.perf_counter() - started)
        if reply.once_sent:
            reply.once_sent()
        # A caller's own path could hold anything, and would let callers create any number of series.
        route = request.path if request.path in self._routes else "other"
        self._metrics.requests(route, reply.status_code).inc()
        client, _ = scope.get("client") or ("-", 0)
        self.access_log.add(AccessLine(request_id, client, scope["method"], route, reply.status_code, milliseconds))

    def _id_of(self, request: HttpRequest) -> str:
        sent = request.headers.get("x-request-id")
        if sent and REQUEST_ID.fullmatch(sent := sent.strip(" \t")):
            return sent
        return f"req_{self._ids.getrandbits(96):024x}"

    async def _answer(self, request: HttpRequest) -> HttpReply:
        if is_preflight(request):  # A browser never sends the key with it.
            await self._wait_to_start(request)
            return self._access.cors.preflight(request)
        if request.path not in OPEN_PATHS:
            try:
                request.cache_salt = self._access.admit(request.method, request.headers)
            finally:  # Denials are paced too.
                await self._wait_to_start(request)
        route = self._routes.get(request.path)
        if route is None:
            raise not_found(request.path, self._routes)
        return await route.answer(request) if request.method == route.method else _wrong_method(route)

    async def _wait_to_start(self, request: HttpRequest) -> None:
        size = int(request.headers.get("content-length", 0))
        await self._starts.take(Ticket.issue(Caller(request.cache_salt), size))
        self._starts.end()


def _request(scope: HTTPScope, receive: ASGIReceiveCallable) -> HttpRequest:
    """uvicorn still sees HEAD in the scope, and so drops the reply's body. Of a repeated header, the first counts."""
    method = "GET" if scope["method"] == "HEAD" else scope["method"]
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in list(scope["headers"])[::-1]}
    state = scope["state"]  # `Connection` fills it.
    path = scope["path"].rstrip("/") or "/"
    return HttpRequest(method, path, headers, receive, state["is_uploaded"], state["disconnected"])


def _wrong_method(route: Route) -> HttpReply:
    allowed = "GET, HEAD" if route.method == "GET" else route.method
    reply = refusal(HttpError(f"this route takes {allowed}", code="method_not_allowed"))
    reply.headers["Allow"] = allowed
    return reply


def _refusal(error: RequestError, path: str) -> HttpReply:
    """Outside /v1/, the challenge is Basic, which makes a browser ask for the key on behalf of the playground."""
    reply = refusal(error, invalid_status=400 if path == "/v1/decisions" else 422)
    if error.code == "authentication_error":
        if path == "/":  # A browser shows this if its prompt is dismissed, and the page then asks for the key itself.
            reply = playground_files.file_reply(path, reply.status_code)
        reply.headers["WWW-Authenticate"] = "Bearer" if path.startswith("/v1/") else 'Basic realm="oneread"'
    return reply


async def _send(reply: HttpReply, request_id: str, cors_headers: Mapping[str, str], send: ASGISendCallable) -> None:
    headers = [(name.encode(), value.encode()) for name, value in {**reply.headers, **cors_headers}.items()]
    headers += [
        (b"content-length", b"%d" % len(reply.body)),
        (b"x-typesafe-request-id", request_id.encode()),
        (b"x-request-id", request_id.encode()),
        (b"x-content-type-options", b"nosniff"),
    ]
    await send({"type": "http.response.start", "status": reply.status_code, "headers": headers})
    await send({"type": "http.response.body", "body": reply.body})
