"""Many clients at once. Over HTTP they run in a process of their own, so that they take no time from the server's."""

import json
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import Any, NamedTuple

from .timing import summarise

CLIENTS = 64
BAD_BODIES = (b"", b"{", b'{"state": NaN}', b'{"state": "", "questions": {"q": {"type": "rank"}}}')
MISCHIEF = 0.1  # the share of requests that are bad, and the share that are abandoned
PATIENCE = 600  # seconds
HEALTH_INTERVAL = 0.05


class Case(NamedTuple):
    body: bytes
    response: dict[str, Any]  # what it got when it ran alone


Client = Callable[[Case, random.Random], str]  # makes one call, and names the outcome


def drive(new_client: Callable[[], Client], cases: Sequence[Case], seconds: float) -> dict[str, Any]:
    """Each client calls, one request after another, until the time is up."""

    def run(seed: int) -> Counter[str]:
        client, generator, counts = new_client(), random.Random(seed), Counter[str]()
        while time.perf_counter() < started + seconds:
            case = generator.choice(cases)
            counts[outcome := client(case, generator)] += 1
            counts["tokens"] += case.response["usage"]["input_tokens"] * (outcome == "same bits")
        return counts

    started = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        counts = sum(pool.map(run, range(CLIENTS)), Counter[str]())
    return {"tokens_per_s": round(counts.pop("tokens", 0) / (time.perf_counter() - started)), "outcomes": dict(counts)}


def verdict(case: Case, response: Any) -> str:
    return "same bits" if response == case.response else "WRONG"


def drive_http(port: int, cases: Sequence[Case], seconds: float, mischief: float) -> dict[str, Any]:
    def new_client() -> Client:
        connection = HTTPConnection("127.0.0.1", port, timeout=PATIENCE)

        def call(case: Case, generator: random.Random) -> str:
            roll = generator.random()
            try:
                connection.request(
                    "POST", "/v1/systemone", generator.choice(BAD_BODIES) if roll < mischief else case.body
                )
                if roll > 1 - mischief:
                    time.sleep(generator.random() / 10)
                    connection.close()
                    return "abandoned"
                reply = connection.getresponse()
                content = json.loads(reply.read())
            except (OSError, HTTPException):
                connection.close()
                return "LOST"
            if roll < mischief:
                return "refused" if reply.status == 422 else f"STATUS {reply.status}"
            return verdict(case, content) if reply.status == 200 else f"STATUS {reply.status}"

        return call

    with ThreadPoolExecutor(1) as watcher:
        over = threading.Event()
        health = watcher.submit(_time_health, port, over)
        try:
            results = drive(new_client, cases, seconds)
        finally:
            over.set()
        return results | {"health": summarise(health.result())}


def _time_health(port: int, over: threading.Event) -> list[float]:
    seconds: list[float] = []
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        while not over.wait(HEALTH_INTERVAL) or not seconds:
            started = time.perf_counter()
            connection.request("GET", "/health")
            if (status := json.loads(connection.getresponse().read())["status"]) != "ready":
                raise RuntimeError(f"the server's status is {status}")
            seconds.append(time.perf_counter() - started)
    return seconds
