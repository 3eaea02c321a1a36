"""The engine as the routes see it: admitted, timed, watched, and let go of when the client leaves."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from typing import Any, TypeVar

from fastapi import Request, Response

from ..engine.decisions.errors import RequestError, too_much_work
from ..engine.engine import Engine
from ..engine.work import Work, raise_first
from .admission import Quota
from .bodies import Body, read_body
from .dialects.call import Call, inside
from .metrics import Metrics
from .models import served_names
from .replies import json_reply
from .settings import Settings

LONG_CONTEXT_HEADER = "TypeSafe-Danger-Zone-Long-Context"

Dialect = Callable[[Body], Call]
Result = TypeVar("Result")


class _Clock:
    def __init__(self) -> None:
        self._latest, self._phases = time.perf_counter(), dict[str, float]()

    def mark(self, phase: str) -> None:
        now = time.perf_counter()
        self._phases[phase], self._latest = now - self._latest, now

    def milliseconds(self) -> dict[str, float]:
        phases = self._phases | {"total": sum(self._phases.values())}
        return {phase: round(1e3 * seconds, 3) for phase, seconds in phases.items()}


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.metrics, self.started = settings, Metrics(), date.today()
        self._engine: Engine | None = None
        self.draining = False
        # Small requests are all Python. More threads would be no faster, and would starve the event loop in a burst.
        self._preparer = ThreadPoolExecutor(1, "oneread-prepare")
        self.requests, self.tokens = Quota("requests", settings.max_queue), Quota("tokens", settings.max_queued_tokens)
        self.metrics.queued.labels("requests").set_function(lambda: self.requests.held)
        self.metrics.queued.labels("tokens").set_function(lambda: self.tokens.held)
        self.metrics.ready.set_function(lambda: self.status == "ready")

    def attach(self, engine: Engine) -> None:
        self.metrics.model.labels(engine.card.name, engine.card.conditions.fingerprint).set(1)
        self._engine = engine

    @property
    def status(self) -> str:
        if self._engine is None:
            return "loading"
        if self._engine.scheduler.device_lost:
            return "failed"
        if self._engine.scheduler.step_seconds > self.settings.forward_timeout_seconds:
            return "stalled"
        return "draining" if self.draining else "ready"

    @property
    def engine(self) -> Engine:
        if self._engine is None or self.status in ("failed", "stalled"):
            raise RequestError(f"the server cannot answer now: its status is {self.status}", code="not_ready")
        return self._engine

    async def answer(self, request: Request, dialect: Dialect, count_only: bool = False) -> Response:
        engine, clock = self.engine, _Clock()
        with self.requests.hold(1):
            body = await read_body(request, self.settings.max_request_bytes)
            self._check_model(engine, body.fields.get("model"))
            options = body.fields["options"] = _options(body.fields, request)
            clock.mark("parse")
            work = self._count(engine, body, dialect) if count_only else self._run(engine, body, dialect, clock)
            content = await _while_wanted(work, request.receive, options.get("deadline_ms"))
        if options.get("return_meta"):
            content["meta"] = vars(engine.card.conditions) | {"timings_ms": clock.milliseconds()}
        reply = json_reply(content)
        if not count_only:
            clock.mark("serialize")
            phases = clock.milliseconds()
            reply.headers["Server-Timing"] = ", ".join(f"{phase};dur={taken}" for phase, taken in phases.items())
            for phase, taken in phases.items():
                self.metrics.seconds.labels(phase).observe(taken / 1e3)
        return reply

    def names(self, engine: Engine) -> list[str]:
        return served_names(engine.card, self.settings.served_model_name)

    async def _run(self, engine: Engine, body: Body, dialect: Dialect, clock: _Clock) -> dict[str, Any]:
        call, works = await self._prepared(engine, body, dialect)
        clock.mark("tokenize")
        tokens, named = sum(work.prepared.tokens for work in works), {"model": self.names(engine)[0]}
        with self.tokens.hold(tokens):
            running, responses = [asyncio.ensure_future(engine.run(work)) for work in works], []
            try:
                for location, task in zip(call.bodies, running, strict=True):
                    with inside(location):
                        responses.append(await task | named)
            finally:
                for task in running:
                    task.cancel()
        clock.mark("forward")
        self.metrics.tokens.inc(tokens)
        self.metrics.questions.inc(sum(len(work.prepared.leaves) for work in works))
        return call.reply(responses)

    async def _count(self, engine: Engine, body: Body, dialect: Dialect) -> dict[str, Any]:
        _, works = await self._prepared(engine, body, dialect)
        return {
            "model": self.names(engine)[0],
            "input_tokens": sum(work.prepared.tokens for work in works),
            "longest_prompt_tokens": max(work.prepared.longest_prompt for work in works),
        }

    async def _prepared(self, engine: Engine, body: Body, dialect: Dialect) -> tuple[Call, list[Work]]:
        threads = self._preparer if body.is_small else None  # a large body must not hold up the small ones
        return await asyncio.get_running_loop().run_in_executor(threads, _prepare, engine, body, dialect)

    def _check_model(self, engine: Engine, name: Any) -> None:
        if name is not None and not isinstance(name, str):
            raise RequestError("model must be a string", ("model",))
        if name is not None and name not in (names := self.names(engine)):
            raise RequestError(f"this server has {names[0]}, not {name!r:.80}", ("model",), "model_not_found")


def _options(fields: dict[str, Any], request: Request) -> dict[str, Any]:
    options = {} if fields.get("options") is None else fields["options"]
    if not isinstance(options, dict):
        raise RequestError("options must be an object", ("options",))
    deadline = options.get("deadline_ms")
    if deadline is not None and (type(deadline) not in (int, float) or not 0 < deadline < 2**31):
        raise RequestError("deadline_ms must be a number of milliseconds, above 0 and below 2^31", ("options",))
    header = request.headers.get(LONG_CONTEXT_HEADER)
    if header is not None and header.strip().lower() != "true":
        raise RequestError(f"{LONG_CONTEXT_HEADER} must be true, or left out", code="invalid_header")
    return options if header is None else options | {"long_context": True}


def _prepare(engine: Engine, body: Body, dialect: Dialect) -> tuple[Call, list[Work]]:
    call, works, tokens = dialect(body), [], 0
    for location, fields in call.bodies.items():
        with inside(location):
            works.append(engine.prepare(fields, call.strict))
        if (tokens := tokens + works[-1].prepared.tokens) > engine.card.max_request_tokens:
            raise too_much_work(tokens, engine.card.max_request_tokens, exact=False)
    if not tokens:  # no question is valid
        with inside(next(iter(call.bodies))):
            raise_first(works[0].failures)
    return call, works


async def _while_wanted(
    work: Coroutine[Any, Any, Result], receive: Callable[[], Awaitable[Any]], deadline_ms: float | None
) -> Result:
    """Once the body is read, the only message left to receive is that the client has gone."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        timeout = deadline_ms and deadline_ms / 1e3
        await asyncio.wait([working, leaving], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        if leaving.done():
            raise RequestError("the client left", code="client_left")
        raise RequestError(f"the deadline of {deadline_ms} ms passed", code="deadline_exceeded")
    finally:
        working.cancel()
        leaving.cancel()
