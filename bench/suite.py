"""One benchmark run: the engine, the server, then the baselines, all in one process."""

import logging
import time
from collections.abc import Callable
from dataclasses import asdict
from datetime import date
from typing import Any

import torch

from ..engine.engine import Engine
from ..server.serving import serving_in_background
from .baseline import Baseline
from .ceiling import time_projections
from .over_http import time_http
from .timing import time_calls
from .workloads import Workload, text_workloads

FORMAT = "oneread-bench"
FORMAT_VERSION = 1

log = logging.getLogger(__name__)


def run_suite(start: Callable[[], Engine], question_counts: list[int] | None, baselines: bool) -> dict[str, Any]:
    started, workloads = time.perf_counter(), text_workloads(question_counts)
    with start() as engine, serving_in_background(engine) as port:
        results = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "date": date.today().isoformat(),
            "conditions": asdict(engine.card.conditions),
            "startup_s": round(time.perf_counter() - started, 1),
        }
        rows = [_time_engine(engine, port, workload) for workload in workloads]
        if engine.platform.is_gpu:
            results["peak_memory_gib"] = round(torch.cuda.max_memory_reserved() / 2**30, 2)
    if baselines:  # the engine is closed by now, so that both fit on one GPU
        results["baseline_versions"] = Baseline.versions()
        _time_baselines(engine, workloads, rows)
    return results | {"workloads": rows}


def _time_engine(engine: Engine, port: int, workload: Workload) -> dict[str, Any]:
    log.info("Timing oneread: %s", workload.name)
    tokens = engine.respond(next(workload.requests(seed=0)), strict=True)["usage"]["input_tokens"]
    timings = {"engine": time_calls(lambda request: engine.system_one(**request), workload.requests(seed=1))}
    return {"name": workload.name, "tokens": tokens, "timings": timings | time_http(port, workload.requests(seed=2))}


def _time_baselines(engine: Engine, workloads: list[Workload], rows: list[dict[str, Any]]) -> None:
    log.info("Timing the projections alone")
    for row in rows:
        row["timings"]["projections"] = time_projections(engine.config, engine.platform, row["tokens"])
    if engine.platform.is_gpu and engine.config.is_qwen and Baseline.versions()["fla-core"] is None:
        log.warning(
            "fla-core is not installed, so transformers will be slower than it can be. Install the bench extra."
        )
    baseline = Baseline(engine)
    for workload, row in zip(workloads, rows, strict=True):
        log.info("Timing transformers: %s", workload.name)
        row["timings"]["transformers"] = time_calls(baseline.respond, workload.requests(seed=1))
