"""The same requests through the server, on loopback, over one kept-alive connection."""

import json
import time
from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPConnection
from typing import Any

from .timing import Timing, summarise, time_calls


def time_http(port: int, requests: Iterator[dict[str, Any]]) -> dict[str, Timing]:
    """The round trip, from the body's bytes to the reply's; and the part of it spent outside the engine."""
    outside: list[float] = []

    def post(body: bytes) -> None:
        started = time.perf_counter()
        connection.request("POST", "/v1/systemone", body, {"Content-Type": "application/json"})
        reply = connection.getresponse()
        content = reply.read()
        elapsed = time.perf_counter() - started
        if reply.status != 200:
            raise RuntimeError(f"the server answered {reply.status}: {content.decode()}")
        phases = dict(each.split(";dur=") for each in reply.headers["Server-Timing"].split(", "))
        outside.append(elapsed - (float(phases["tokenize"]) + float(phases["forward"])) / 1e3)

    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        round_trip = time_calls(post, (json.dumps(request).encode() for request in requests))
    return {"http": round_trip, "http_outside_engine": summarise(outside[-round_trip["calls"] :])}
