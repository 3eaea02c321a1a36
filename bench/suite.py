"""One benchmark run on this machine. It times the engine, then its server, and then the baselines."""

import gc
import sys
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from oneread.engine import BaselineModel, Engine, EngineCore, RequestError
from oneread.errors import StartupError
from oneread.server.serving import serving_in_background

from . import llama_cpp
from .client import Server
from .over_http import time_http
from .parts import baselines, in_process, profiling, serving
from .results import Conditions, Results, TableRate
from .run import Run, fitted
from .run_info import RunInfo
from .soak import soak
from .startup import STARTS, time_startup
from .timing import time_beside
from .under_load import ARRIVALS, LOADS, TWO_MODELS
from .workloads import SHORT, THROUGHPUT_WORKLOAD, WORKLOADS, Workload, as_body

LOAD_PARTS = tuple(load.name for load in LOADS)
CPU_PARTS = ("engine", "http", "beside", "repeated", "throughput", "soak", "projections", "transformers")
PROFILER_PARTS = ("host", "profile")
GPU_PARTS = (*CPU_PARTS, "head", "timeline", "requests", *LOAD_PARTS, *PROFILER_PARTS)
PARTS = (*GPU_PARTS, "table", "startup", "llama.cpp", TWO_MODELS.name)


def run_suite(
    start: Callable[[], Engine],
    chosen: Sequence[Workload],
    parts: Collection[str],
    soak_seconds: float,
    run_info: RunInfo,
    arrivals: int = ARRIVALS,
    starts: int = STARTS,
    time_table: Callable[[EngineCore], TableRate] | None = None,
    start_pair: Callable[[], Sequence[Engine]] | None = None,
) -> Results:
    """With no workload or no part chosen, it runs all that suit the model and the machine.

    `time_table` is the part `table`. The caller supplies it, because it runs the launcher's code.
    `start_pair` is for the part `load-two-models`. It starts the model again, with a small one beside it.
    """
    started = time.perf_counter()
    with start() as engine:
        seconds = time.perf_counter() - started
        engine.core.answer_cache.is_enabled = False  # Only the part `repeated` turns it on.
        _check_parts(engine, parts)
        parts = parts or (GPU_PARTS if engine.core.platform.is_gpu else CPU_PARTS)
        workloads = [fitted(engine, workload) for workload in chosen or _suitable(engine)]
        run = Run(engine, workloads, run_info.begin(Conditions(**engine.core.info.conditions.as_json())))
        run.describe(seconds)
        _time_engine(run, parts, soak_seconds, arrivals)
        if time_table:
            run.recorder.results.table = time_table(engine.core)
            run.recorder.save(f"table: {run.recorder.results.table}")
        if "transformers" not in parts:
            _use_profiler(run, parts)
    # The engine is closed by now, so that a baseline or another engine fits on the same GPU.
    if "startup" in parts:
        _time_startup(run, start, starts)
    if start_pair:
        serving.time_two_models(run, start_pair, arrivals)
    if "projections" in parts and engine.core.platform.is_gpu:
        baselines.time_projections_alone(run)
    if "llama.cpp" in parts:
        baselines.time_llama_cpp(run)
    if "transformers" in parts:
        baselines.time_transformers(run)
        # These are last, because the profiler stays attached and would slow transformers down.
        if any(part in parts for part in PROFILER_PARTS):
            gc.collect()
            with start() as again:
                again.core.answer_cache.is_enabled = False
                _use_profiler(Run(again, run.workloads, run.recorder), parts)
    return run.recorder.results


def _time_engine(run: Run, parts: Collection[str], soak_seconds: float, arrivals: int) -> None:
    by_turns = "projections" in parts and not run.engine.core.platform.is_gpu
    # Clients get a process of their own, so that they and the server do not wait for one interpreter lock.
    with serving_in_background(run.engine.core) as port, ProcessPoolExecutor(1, get_context("spawn")) as other:
        server = Server(f"http://127.0.0.1:{port}")
        for workload in run.workloads:
            if by_turns and workload in run.with_baselines():
                in_process.time_latency(run, workload, projections_process=other)
            elif "engine" in parts:
                (in_process.time_thoughts if workload.thoughts else in_process.time_latency)(run, workload)
            if "http" in parts and workload.state in ("text", "ticket"):
                timings = other.submit(time_http, server, workload).result()
                run.recorder.timed(workload.name, http=timings.timing, http_outside_engine=timings.outside_engine())
            if "beside" in parts and workload.is_long:
                beside = time_beside(run.ask, SHORT.requests(), workload.requests())
                run.recorder.timed(workload.name, short_beside=beside)
            if "head" in parts and workload.is_plain and BaselineModel(run.engine).has_decision_head:
                in_process.time_head(run, workload)
        if "repeated" in parts:
            serving.time_repeated(run, server, other)
        if "timeline" in parts:
            serving.trace_timeline(run, server, other)
        if "requests" in parts:
            serving.time_request_rate(run, THROUGHPUT_WORKLOAD, server, other)
            serving.time_request_rate(run, SHORT, server, other)
        for load in LOADS:
            if load.name in parts:
                serving.time_load(run, load, other, arrivals)
        if "throughput" in parts:
            serving.time_throughput(run, server, other)
        if soak_seconds:
            run.recorder.results.soak = soak(run.engine, server, other, soak_seconds)
            run.recorder.save(f"soak: {run.recorder.results.soak}")


def _use_profiler(run: Run, parts: Collection[str]) -> None:
    if "host" in parts:
        profiling.time_outside_device(run)
    if "profile" in parts:
        profiling.profile_workloads(run)


def _time_startup(run: Run, start: Callable[[], Engine], starts: int) -> None:
    for startup in time_startup(start, BaselineModel(run.engine).folder, starts):
        run.recorder.results.startup_from_disk = startup
        run.recorder.save(f"start-up from disk: {startup}")


def _check_parts(engine: Engine, parts: Collection[str]) -> None:
    if not engine.core.platform.is_gpu and (unfit := [part for part in PROFILER_PARTS if part in parts]):
        raise StartupError(f"the part {unfit[0]} profiles a GPU's kernels, and this engine runs on a CPU")
    if "head" in parts and not BaselineModel(engine).has_decision_head:
        raise StartupError("the part head times a decision head, such as Kev's or Clef's, and this model has none")
    if "llama.cpp" in parts:
        if engine.core.platform.is_gpu:
            raise StartupError("the part llama.cpp times a CPU, and this engine runs on a GPU. Pass --platform cpu.")
        if BaselineModel(engine).config.experts:
            raise StartupError("the part llama.cpp times only dense models, and this is a mixture of experts")
        llama_cpp.check_installed()
    if "startup" in parts and engine.core.info.conditions.dummy_weights:
        raise StartupError("the part startup reads the weights from disk, so it cannot take --load-format dummy")
    if "startup" in parts and sys.platform != "linux":
        raise StartupError("the part startup needs Linux, to drop the weights from the page cache")


def _suitable(engine: Engine) -> list[Workload]:
    """The workloads that this model can run here. A CPU gets only those with a short text for a state."""
    candidates = [workload for workload in WORKLOADS if engine.core.platform.is_gpu or workload.state == "text"]
    return [workload for workload in candidates if suits(engine, workload)]


def suits(engine: Engine, workload: Workload) -> bool:
    info = engine.core.info
    if workload.state == "clip":  # A clip is slow to make, and every model that tracks has room for this one.
        return "track" in info.question_types
    try:
        engine.core.prepare(as_body(next(workload.requests())), strict=True)
    except RequestError:  # The request is too long for this model or device, or the model cannot think or see.
        return False
    if workload.state == "conversation":
        return info.caches_states and info.attention_mode in ("causal", "prefix_causal")
    return workload.state != "cached" or info.caches_states
