"""The engine as the routes see it: admitted, timed, watched, and let go of when the client leaves."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import date
from typing import Any

from fastapi import Request, Response
from starlette.background import BackgroundTask

from ..engine.decisions.errors import RequestError
from ..engine.engine import Engine
from ..engine.work import Work
from .admission import Quota
from .bodies import read_body
from .dialects.call import Call, inside
from .metrics import Metrics
from .models import served_names
from .preparing import Dialect, Preparer
from .replies import json_reply
from .settings import Settings

LONG_CONTEXT_HEADER = "TypeSafe-Danger-Zone-Long-Context"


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
        self._preparer = Preparer()
        self.requests, self.tokens = Quota("requests", settings.max_queue), Quota("tokens", settings.max_queued_tokens)
        self.metrics.queued.labels("requests").set_function(lambda: self.requests.held)
        self.metrics.queued.labels("tokens").set_function(lambda: self.tokens.held)
        self.metrics.ready.set_function(lambda: self.status == "ready")

    def attach(self, engine: Engine) -> None:
        self.metrics.watch(engine)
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
            async with _while_wanted(request.receive, options.get("deadline_ms")):
                call, works = await self._preparer.prepare(engine, body, dialect)
                clock.mark("tokenize")
                content = self._count(engine, works) if count_only else await self._run(engine, call, works, clock)
        if options.get("return_meta"):
            content["meta"] = vars(engine.card.conditions) | {"timings_ms": clock.milliseconds()}
        reply = json_reply(content)
        if not count_only:
            clock.mark("serialize")
            phases = clock.milliseconds()
            reply.headers["Server-Timing"] = ", ".join(f"{phase};dur={taken}" for phase, taken in phases.items())
            reply.background = BackgroundTask(self._once_sent, phases, works, body, call, content)
        return reply

    def names(self, engine: Engine) -> list[str]:
        return served_names(engine.card, self.settings.served_model_name)

    async def _once_sent(self, phases: dict[str, float], works: list[Work], *_spent: object) -> None:
        """The caller waits neither for the metrics, nor while its request's thousands of objects are freed."""
        for phase, taken in phases.items():
            self.metrics.seconds.labels(phase).observe(taken / 1e3)
        self.metrics.tokens.inc(_tokens(works))
        self.metrics.questions.inc(sum(len(work.prepared.leaves) for work in works))

    async def _run(self, engine: Engine, call: Call, works: list[Work], clock: _Clock) -> dict[str, Any]:
        named, responses = {"model": self.names(engine)[0]}, []
        with self.tokens.hold(_tokens(works)):
            others = [asyncio.ensure_future(engine.run(work)) for work in works[1:]]
            try:
                for location, running in zip(call.bodies, [engine.run(works[0]), *others], strict=True):
                    with inside(location):
                        responses.append(await running | named)
            finally:
                for task in others:
                    task.cancel()
        clock.mark("forward")
        return call.reply(responses)

    def _count(self, engine: Engine, works: list[Work]) -> dict[str, Any]:
        longest = max(work.prepared.longest_prompt for work in works)
        return {"model": self.names(engine)[0], "input_tokens": _tokens(works), "longest_prompt_tokens": longest}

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


def _tokens(works: list[Work]) -> int:
    return sum(work.prepared.tokens for work in works)


@asynccontextmanager
async def _while_wanted(receive: Callable[[], Awaitable[Any]], deadline_ms: float | None) -> AsyncIterator[None]:
    async def watch() -> None:
        await receive()  # once the body is read, the only message left is that the client has gone
        if not deadline.expired():
            deadline.reschedule(0)

    deadline, leaving = asyncio.timeout(deadline_ms and deadline_ms / 1e3), asyncio.ensure_future(watch())
    try:
        async with deadline:
            yield
    except TimeoutError as error:
        if not deadline.expired():
            raise
        if leaving.done():
            raise RequestError("the client left", code="client_left") from error
        raise RequestError(f"the deadline of {deadline_ms} ms passed", code="deadline_exceeded") from error
    finally:
        leaving.cancel()
