"""The parts that time the server, or many clients at once. `other` is the process that HTTP's clients run in."""

import gc
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from itertools import islice
from multiprocessing import get_context

from oneread.bench import request_rate, throughput
from oneread.bench.client import Server
from oneread.bench.over_http import time_http
from oneread.bench.report import timeline_table
from oneread.bench.run import Run, fitted, prepared
from oneread.bench.timeline import Tracer, steps_of
from oneread.bench.under_load import TWO_MODELS, Load, time_under_load
from oneread.bench.workloads import THROUGHPUT_WORKLOAD, TOKENS_256, Workload
from oneread.engine import Engine, RequestError
from oneread.server.serving import serving_in_background

log = logging.getLogger(__name__)


def time_repeated(run: Run, server: Server, other: Executor) -> None:
    core = run.engine.core
    hits = core.status().answer_counts.hits
    core.answer_cache.is_enabled = True
    timings = other.submit(time_http, server, THROUGHPUT_WORKLOAD, repeat=True).result()
    core.answer_cache.is_enabled = False
    if core.status().answer_counts.hits == hits:
        log.warning("There is no figure for a repeated request, because this engine has no answer cache.")
    else:
        run.recorder.timed(THROUGHPUT_WORKLOAD.name, http_repeated=timings.timing)


def trace_timeline(run: Run, server: Server, other: Executor) -> None:
    core = run.engine.core
    workload = fitted(run.engine, TOKENS_256)
    untraced = other.submit(time_http, server, workload).result()
    tracer = Tracer()
    # The server is a new one, so that Python 3.11 follows its thread too.
    with ExitStack() as serving, tracer.tracing():
        port = serving.enter_context(serving_in_background(core))
        answer = core.submit(prepared(run.engine, next(workload.requests())))
        answer.add_done_callback(lambda _: tracer.follow_this_thread())  # This runs on the scheduler's thread.
        answer.result()
        traced = other.submit(time_http, Server(f"http://127.0.0.1:{port}"), workload).result()
    steps = steps_of(tracer.events(), traced.calls)
    run.recorder.row(workload.name).timeline = steps
    run.recorder.timed(workload.name, http_untraced=untraced.timing, http_traced=traced.timing)
    run.recorder.save(f"{workload.name}, timeline:\n{timeline_table(steps)}")


def time_request_rate(run: Run, workload: Workload, server: Server, other: Executor) -> None:
    requests = workload.requests()
    clients = [run.ask] * request_rate.CLIENTS
    warm_up = request_rate.drive(clients, list(islice(requests, len(clients))))
    count = max(len(clients), round(request_rate.per_second(warm_up) * request_rate.SECONDS))
    in_process = request_rate.drive(clients, list(islice(requests, count)))
    bodies = list(map(server.encode, islice(requests, count)))
    over_http = other.submit(request_rate.drive_http, server, len(clients), bodies, workload.questions).result()
    rates = [request_rate.rate_of("engine", in_process), request_rate.rate_of("http", over_http)]
    run.recorder.row(workload.name).request_rates = rates
    for rate in rates:
        run.recorder.save(f"{workload.name}, requests: {rate}")


def time_load(run: Run, load: Load, other: Executor, arrivals: int, small: Engine | None = None) -> None:
    load = replace(load, workload=fitted(run.engine, load.workload))
    try:
        prepared(run.engine, next(load.workload.requests()))
    except RequestError as error:
        log.warning("%s is left out: %s", load.name, error)
        return
    short = fitted(small or run.engine, TOKENS_256)
    figures = time_under_load(run.engine.core, other, load, short, arrivals, small.core if small else None)
    run.recorder.results.under_load.append(figures)
    run.recorder.save(f"under load: {figures}")


def time_two_models(run: Run, start_pair: Callable[[], Sequence[Engine]], arrivals: int) -> None:
    gc.collect()
    large, small = start_pair()
    with large, small, ProcessPoolExecutor(1, get_context("spawn")) as other:
        large.core.answer_cache.is_enabled = False
        small.core.answer_cache.is_enabled = False
        time_load(replace(run, engine=large), TWO_MODELS, other, arrivals, small)


def time_throughput(run: Run, server: Server, other: Executor) -> None:
    tokens = run.tokens(THROUGHPUT_WORKLOAD)
    for clients in throughput.LEVELS:
        cached_tokens = run.cached_tokens()
        served = throughput.drive(lambda: nullcontext(run.ask), clients, throughput.SECONDS)
        run.recorder.level(served.level("engine", served.requests * tokens - (run.cached_tokens() - cached_tokens)))
    cached_tokens = run.cached_tokens()
    served = other.submit(throughput.drive_http, server, throughput.LEVELS[-1], throughput.SECONDS).result()
    run.recorder.level(served.level("http", served.requests * tokens - (run.cached_tokens() - cached_tokens)))
