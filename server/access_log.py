"""The log's line for each reply. Of all that a caller wrote, it holds only a well-formed request id."""

import asyncio
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

PROBES = ("/health", "/health/live", "/ready", "/metrics")
# A lone log record takes a quarter as long as the whole HTTP path, and would delay the same client's next request.
# Records that are made together cost much less each, and seldom fall in a request's way.
DELAY_SECONDS = 0.1

log = logging.getLogger(__name__)


class AccessLine(NamedTuple):
    """Its fields are also those of the line's JSON form."""

    request_id: str
    client: str
    method: str
    route: str
    status: int
    duration_ms: float


class AccessLog:
    def __init__(self) -> None:
        self._waiting: list[tuple[float, int, AccessLine]] = []  # each with its time and its level

    def add(self, line: AccessLine) -> None:
        """Probes come every few seconds, so their lines are at the debug level, unless they are refused."""
        level = logging.DEBUG if line.route in PROBES and line.status in (200, 503) else logging.INFO
        if log.isEnabledFor(level):
            if not self._waiting:
                asyncio.get_running_loop().call_later(DELAY_SECONDS, self.flush)
            self._waiting.append((time.time(), level, line))

    def flush(self) -> None:
        """Log the lines that are waiting. Call it on the event loop, or once that has stopped."""
        waiting, self._waiting = self._waiting, []
        for sent_at, level, line in waiting:
            milliseconds = round(line.duration_ms, 1)
            message = f"{line.client} {line.method} {line.route} {line.status} {milliseconds} ms {line.request_id}"
            record = logging.LogRecord(log.name, level, __file__, 0, message, None, None)
            record.created = sent_at
            record.fields = line._asdict() | {"duration_ms": milliseconds}
            log.handle(record)


@contextmanager
def discarding_lines() -> Iterator[None]:
    """During the block, the lines cost as much to make as ever, but go nowhere."""
    with open(os.devnull, "w", encoding="utf-8") as nowhere:
        handler = logging.StreamHandler(nowhere)
        log.addHandler(handler)
        log.propagate = False
        try:
            yield
        finally:
            log.propagate = True
            log.removeHandler(handler)
