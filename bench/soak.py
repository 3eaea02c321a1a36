"""The server under a crowd: does every answer keep its bits, does memory stay flat, and what does HTTP cost?"""

import json
import logging
from concurrent.futures import ProcessPoolExecutor, wait
from itertools import islice
from multiprocessing import get_context
from typing import Any

import psutil
import torch

from ..engine.engine import Engine
from .crowd import MISCHIEF, Case, drive, drive_http, verdict
from .workloads import Workload

# How many distinct requests of each kind the clients draw from.
MIX = (
    (Workload("1", 1), 32),
    (Workload("4", 4), 16),
    (Workload("16", 16), 8),
    (Workload("100", 100), 1),
    (Workload("photo", 1, "photo"), 2),
)
MEMORY_SAMPLES = 8

log = logging.getLogger(__name__)


def soak(engine: Engine, port: int, seconds: float) -> dict[str, Any]:
    """A quarter of the time each for clean throughput in process and over HTTP, then the whole time with mischief."""
    log.info("Soaking the server")
    mix = [
        (workload, count) for workload, count in MIX if workload.state == "text" or "image" in engine.card.modalities
    ]
    requests = [request for workload, count in mix for request in islice(workload.requests(count), count)]
    cases = [Case(json.dumps(request).encode(), engine.system_one(**request)) for request in requests]
    parsed = {case.body: request for case, request in zip(cases, requests, strict=True)}

    in_process = drive(
        lambda: lambda case, _: verdict(case, engine.system_one(**parsed[case.body])), cases, seconds / 4
    )
    with ProcessPoolExecutor(1, get_context("spawn")) as other:
        http = other.submit(drive_http, port, cases, seconds / 4, 0.0).result()
        running, memory = other.submit(drive_http, port, cases, seconds, MISCHIEF), [_memory(engine)]
        while not running.done():
            wait([running], seconds / MEMORY_SAMPLES)
            memory.append(_memory(engine))
    return {"seconds": seconds, "in_process": in_process, "http": http, "mischief": running.result(), "memory": memory}


def _memory(engine: Engine) -> dict[str, int]:
    device = {"device_mib": torch.cuda.memory_reserved() >> 20} if engine.platform.is_gpu else {}
    return {"host_mib": psutil.Process().memory_info().rss >> 20} | device
