"""One benchmark run: the engine, the server, then the baselines, all in one process."""

import logging
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict
from datetime import date
from typing import Any

import torch

from ..engine.engine import Engine
from ..server.serving import serving_in_background
from .baseline import Baseline
from .ceiling import time_projections
from .over_http import time_http
from .soak import soak
from .timing import time_beside, time_calls
from .workloads import WORKLOADS, Workload, as_body

FORMAT = "oneread-bench"
FORMAT_VERSION = 1

log = logging.getLogger(__name__)


def run_suite(
    start: Callable[[], Engine], chosen: Sequence[Workload], baselines: bool, soak_seconds: float = 0
) -> dict[str, Any]:
    """With no workload chosen, it runs all that suit the model and the machine."""
    started = time.perf_counter()
    with start() as engine, serving_in_background(engine) as port:
        results = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "date": date.today().isoformat(),
            "conditions": asdict(engine.card.conditions),
            "startup_s": round(time.perf_counter() - started, 1),
        }
        workloads = chosen or [workload for workload in WORKLOADS if _suits(workload, engine)]
        rows = [_time_engine(engine, port, workload) for workload in workloads]
        if soak_seconds:
            results["soak"] = soak(engine, port, soak_seconds)
    if baselines:  # the engine is closed by now, so that both fit on one GPU
        results["baseline_versions"] = Baseline.versions()
        _time_baselines(engine, workloads, rows)
    return results | {"workloads": rows}


def _suits(workload: Workload, engine: Engine) -> bool:
    card = engine.card
    return workload.state == "text" or (
        engine.platform.is_gpu
        and {
            "photo": "image" in card.modalities,
            "clip": "track" in card.question_types,
            "log": workload.log_tokens <= min(card.max_long_context_tokens, engine.room.tree_tokens()),
        }[workload.state]
    )


def _time_engine(engine: Engine, port: int, workload: Workload) -> dict[str, Any]:
    def ask(request: dict[str, Any]) -> None:
        engine.system_one(**request)

    log.info("Timing oneread: %s", workload.name)
    tokens = engine.prepare(as_body(next(workload.requests(seed=0))), strict=True).prepared.tokens
    # Workloads share no seed, so that none finds another's pictures in the cache.
    requests = workload.requests(seed=zlib.crc32(workload.name.encode()))
    timings = {"engine": time_calls(ask, requests)}
    if workload.state == "text":
        timings |= time_http(port, requests)
    if workload.is_long:
        timings["short_beside"] = time_beside(ask, WORKLOADS[0].requests(seed=2), requests)
    row = {"name": workload.name, "tokens": tokens, "timings": timings}
    if engine.platform.is_gpu:  # the most so far
        row["peak_memory_gib"] = round(torch.cuda.max_memory_reserved() / 2**30, 2)
    log.info("  %s", row)  # so that a later failure loses no figures
    return row


def _time_baselines(engine: Engine, workloads: Sequence[Workload], rows: list[dict[str, Any]]) -> None:
    text = [(workload, row) for workload, row in zip(workloads, rows, strict=True) if workload.state == "text"]
    if not text:
        return
    log.info("Timing the projections alone")
    for _, row in text:
        row["timings"]["projections"] = time_projections(engine.model.config, engine.platform, row["tokens"])
    if engine.platform.is_gpu and engine.model.config.is_qwen and Baseline.versions()["fla-core"] is None:
        log.warning(
            "fla-core is not installed, so transformers will be slower than it can be. Install the bench extra."
        )
    baseline = Baseline(engine)
    for workload, row in text:
        log.info("Timing transformers: %s", workload.name)
        row["timings"]["transformers"] = time_calls(baseline.respond, workload.requests(seed=1))
