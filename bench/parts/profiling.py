"""The parts that use torch's profiler, which needs a GPU and slows whatever runs after it."""

import logging
from functools import partial
from itertools import islice

from oneread.bench import decoding
from oneread.bench.device_time import attribute_time, busy_seconds, trace
from oneread.bench.results import Timing
from oneread.bench.run import Count, Run, fitted
from oneread.bench.timing import time_calls
from oneread.bench.workloads import TOKENS_256

log = logging.getLogger(__name__)


def time_outside_device(run: Run) -> None:
    """The calls are timed before the profiler starts, because it slows the host. It leaves kernels' times alone."""
    workload = fitted(run.engine, TOKENS_256)
    requests = workload.requests()
    whole = time_calls(run.ask, requests)
    profiled = list(islice(requests, whole.calls))
    busy_ms = busy_seconds(trace(lambda: list(map(run.ask, profiled)))) / len(profiled) * 1e3
    p50, p90, longest = (round(ms - busy_ms, 3) for ms in (whole.p50_ms, whole.p90_ms, whole.max_ms))
    outside = Timing(calls=whole.calls, p50_ms=p50, p90_ms=p90, max_ms=longest)
    run.recorder.timed(workload.name, outside_device=outside)


def profile_workloads(run: Run) -> None:
    for workload in run.workloads:
        if workload.thoughts:
            launches = decoding.trace_step(run.engine, workload)
            tokens = workload.thoughts
        elif workload.is_plain or workload.state == "photo":
            requests = workload.requests()
            counts: list[Count] = []
            run.ask(next(requests))
            launches = trace(partial(run.count, counts, next(requests)))
            tokens = run.counted(counts[0])[1]
        else:
            continue
        if launches is None:
            log.warning("%s has no profile: its thoughts were not all decoding together.", workload.name)
            continue
        profile = attribute_time(launches, tokens)
        run.recorder.row(workload.name).profile = profile
        run.recorder.save(f"{workload.name}, profile: {profile.model_dump(exclude={'kernels'})}")
