"""One benchmark run on this machine. It times the engine, then its server, and then the baselines."""

import gc
import logging
import sys
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from multiprocessing import get_context
from operator import truediv
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from oneread.engine import BaselineModel, Engine, EngineCore, RequestError, RequestState, Segment, experts_used
from oneread.errors import StartupError
from oneread.server.serving import serving_in_background

from . import decoding, llama_cpp, request_rate, throughput
from .baseline import Baseline
from .client import Server
from .device_time import attribute_time, busy_seconds, trace
from .over_http import time_http
from .projections import Projections, project_once, time_projections
from .report import timeline_table
from .results import Conditions, Recorder, Results, Row, TableRate, Timing
from .run_info import RunInfo, peak_resident_bytes
from .soak import soak
from .startup import STARTS, time_startup
from .timeline import Tracer, steps_of
from .timing import summarise, time_beside, time_by_turns, time_calls
from .under_load import ARRIVALS, LOADS, TWO_MODELS, Load, time_under_load
from .workloads import NO_THOUGHT, SHORT, THROUGHPUT_WORKLOAD, TOKENS_256, WORKLOADS, Workload, as_body
from .yardsticks import time_yardstick

LOAD_PARTS = tuple(load.name for load in LOADS)
CPU_PARTS = ("engine", "http", "beside", "repeated", "throughput", "soak", "projections", "transformers")
PROFILER_PARTS = ("host", "profile")
GPU_PARTS = (*CPU_PARTS, "head", "timeline", "requests", *LOAD_PARTS, *PROFILER_PARTS)
PARTS = (*GPU_PARTS, "table", "startup", "llama.cpp", TWO_MODELS.name)

log = logging.getLogger(__name__)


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
        workloads = [_fitted(engine, workload) for workload in chosen or _suitable(engine)]
        run = _Run(engine, workloads, run_info.begin(Conditions(**engine.core.info.conditions.as_json())))
        run.describe(seconds)
        run.time_engine(parts, soak_seconds, arrivals)
        if time_table:
            run.recorder.results.table = time_table(engine.core)
            run.recorder.save(f"table: {run.recorder.results.table}")
        if "transformers" not in parts:
            run.use_profiler(parts)
    # The engine is closed by now, so that a baseline or another engine fits on the same GPU.
    if "startup" in parts:
        run.time_startup(start, starts)
    if start_pair:
        run.time_two_models(start_pair, arrivals)
    if "projections" in parts and engine.core.platform.is_gpu:
        run.time_projections()
    if "llama.cpp" in parts:
        run.time_llama_cpp()
    if "transformers" in parts:
        run.time_transformers()
        # These are last, because the profiler stays attached and would slow transformers down.
        if any(part in parts for part in PROFILER_PARTS):
            gc.collect()
            with start() as again:
                again.core.answer_cache.is_enabled = False
                _Run(again, run.workloads, run.recorder).use_profiler(parts)
    return run.recorder.results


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


def _fitted(engine: Engine, workload: Workload) -> Workload:
    """The workload, resized so that it has the number of tokens that its name gives in this model's prompt."""
    if workload.thoughts:
        return decoding.fitted(engine, workload)
    if workload.state == "log":
        return workload.fitted(lambda request: _prepared(engine, request).prefill_tokens)
    return workload


def _prepared(engine: Engine, request: dict[str, Any]) -> RequestState:
    return engine.core.prepare(as_body(NO_THOUGHT | request), strict=True)


@dataclass(frozen=True)
class _Run:
    engine: Engine
    workloads: Sequence[Workload]
    recorder: Recorder

    def describe(self, startup_seconds: float) -> None:
        results = self.recorder.results
        results.startup_s = round(startup_seconds, 1)
        core = self.engine.core
        results.weights_gib = _gib(core.weight_bytes or core.model.loaded_bytes(core.platform))
        if self.engine.core.platform.is_gpu:
            gpu = torch.cuda.get_device_properties(self.engine.core.platform.device.torch_device)
            results.host |= {"gpu_memory_gib": _gib(gpu.total_memory), "gpu_processors": gpu.multi_processor_count}
        self.recorder.save(f"start-up: seconds={results.startup_s} weights_gib={results.weights_gib}")

    def time_engine(self, parts: Collection[str], soak_seconds: float, arrivals: int) -> None:
        by_turns = "projections" in parts and not self.engine.core.platform.is_gpu
        # Clients get a process of their own, so that they and the server do not wait for one interpreter lock.
        with serving_in_background(self.engine.core) as port, ProcessPoolExecutor(1, get_context("spawn")) as other:
            server = Server(f"http://127.0.0.1:{port}")
            for workload in self.workloads:
                if by_turns and workload in self._with_baselines():
                    self._time_latency(workload, projections_process=other)
                elif "engine" in parts:
                    (self._time_decoding if workload.thoughts else self._time_latency)(workload)
                if "http" in parts and workload.state in ("text", "ticket"):
                    timings = other.submit(time_http, server, workload).result()
                    self.recorder.timed(
                        workload.name, http=timings.timing, http_outside_engine=timings.outside_engine()
                    )
                if "beside" in parts and workload.is_long:
                    beside = time_beside(self._ask, SHORT.requests(), workload.requests())
                    self.recorder.timed(workload.name, short_beside=beside)
                if "head" in parts and workload.is_plain and BaselineModel(self.engine).has_decision_head:
                    self._time_head(workload)
            if "repeated" in parts:
                self._time_repeated(server, other)
            if "timeline" in parts:
                self._trace_timeline(server, other)
            if "requests" in parts:
                self._time_request_rate(THROUGHPUT_WORKLOAD, server, other)
                self._time_request_rate(SHORT, server, other)
            for load in LOADS:
                if load.name in parts:
                    self._time_under_load(load, other, arrivals)
            if "throughput" in parts:
                self._time_throughput(server, other)
            if soak_seconds:
                self.recorder.results.soak = soak(self.engine, server, other, soak_seconds)
                self.recorder.save(f"soak: {self.recorder.results.soak}")

    def use_profiler(self, parts: Collection[str]) -> None:
        if "host" in parts:
            self._time_outside_device()
        if "profile" in parts:
            self._profile()

    def time_startup(self, start: Callable[[], Engine], starts: int) -> None:
        startup = time_startup(start, BaselineModel(self.engine).folder, starts)
        self.recorder.results.startup_from_disk = startup
        self.recorder.save(f"start-up from disk: {startup}")

    def time_two_models(self, start_pair: Callable[[], Sequence[Engine]], arrivals: int) -> None:
        gc.collect()
        large, small = start_pair()
        with large, small, ProcessPoolExecutor(1, get_context("spawn")) as other:
            large.core.answer_cache.is_enabled = False
            small.core.answer_cache.is_enabled = False
            replace(self, engine=large)._time_under_load(TWO_MODELS, other, arrivals, small)

    def _profile(self) -> None:
        for workload in self.workloads:
            if workload.thoughts:
                launches = decoding.trace_step(self.engine, workload)
                tokens = workload.thoughts
            elif workload.is_plain or workload.state == "photo":
                requests = workload.requests()
                counts: list[_Count] = []
                self._ask(next(requests))
                launches = trace(partial(self._count, counts, next(requests)))
                tokens = self._counted(counts[0])[1]
            else:
                continue
            if launches is None:
                log.warning("%s has no profile: its thoughts were not all decoding together.", workload.name)
                continue
            profile = attribute_time(launches, tokens)
            self.recorder.row(workload.name).profile = profile
            self.recorder.save(f"{workload.name}, profile: {profile.model_dump(exclude={'kernels'})}")

    def time_projections(self) -> None:
        int8 = self.recorder.results.conditions.quantization == "int8"
        for workload in self._with_baselines():
            timing = time_projections(BaselineModel(self.engine), self._tokens(workload), int8)
            self.recorder.timed(workload.name, projections=timing)

    def time_llama_cpp(self) -> None:
        """Each of a request's trees is one prompt. llama.cpp gets Q8_0 beside int8, and BF16 beside the rest."""
        results = self.recorder.results
        precision: llama_cpp.Precision = "Q8_0" if results.conditions.quantization else "BF16"
        results.baseline_precisions["llama.cpp"] = precision
        with TemporaryDirectory() as folder:
            path = Path(folder, "model.gguf")
            llama_cpp.write_gguf(BaselineModel(self.engine), precision, path)
            for workload in self._with_baselines():
                timing, build = llama_cpp.time_prompts(path, self._computed_lengths(workload))
                results.baseline_versions = {**results.baseline_versions, "llama.cpp": build}
                self.recorder.timed(workload.name, **{"llama.cpp": timing})

    def time_transformers(self) -> None:
        workloads = self._with_baselines()
        if not workloads:
            return
        if not BaselineModel(self.engine).reads_last_tokens:
            log.warning("There is no figure for transformers, whose baseline reads only the last token of a prompt.")
            return
        versions = Baseline.versions()
        results = self.recorder.results
        results.baseline_versions = {**results.baseline_versions, **versions}
        has_delta_net = BaselineModel(self.engine).has_delta_net
        if self.engine.core.platform.is_gpu and has_delta_net and versions["fla-core"] is None:
            log.warning("fla-core is not installed, so transformers will be slower than it can be.")
        if self.engine.core.platform.is_gpu:
            baseline = Baseline(self.engine)
        else:
            baseline = Baseline.in_faster_dtype(self.engine, next(SHORT.requests()))
        results.baseline_precisions["transformers"] = str(baseline.dtype).removeprefix("torch.")
        for workload in workloads:
            self.recorder.timed(workload.name, transformers=time_calls(baseline.respond, workload.requests()))

    def _time_latency(self, workload: Workload, projections_process: Executor | None = None) -> None:
        row = self.recorder.row(workload.name)
        counts: list[_Count] = []
        ask = partial(self._count, counts)
        if projections_process:
            timing = self._time_beside_projections(workload, ask, projections_process)
        else:
            timing = time_calls(ask, workload.requests())
        counted = [self._counted(count) for count in counts[-timing.calls :]]
        row.tokens = round(fmean(tokens for tokens, _ in counted))
        row.computed_tokens = round(fmean(computed for _, computed in counted))
        # A pinned system prefix is always cached, so it does not make a workload warm.
        prefix = sum(len(tree.tokens) for tree in _prepared(self.engine, counts[-1].request).trees if tree.pinned)
        row.warm = row.computed_tokens < row.tokens - prefix
        self._note_memory(row)
        if workload.is_plain and not workload.repeats_state:
            shares = experts_used(self.engine, _prepared(self.engine, counts[-1].request).trees)
            row.experts_used = [round(share, 3) for share in shares] or None
        self.recorder.timed(workload.name, engine=timing)
        if workload.yardstick:
            timing = time_yardstick(workload, self._ask, lambda one: _prepared(self.engine, one).longest_prompt_tokens)
            self.recorder.timed(workload.name, **{str(workload.yardstick): timing})

    def _time_beside_projections(
        self, workload: Workload, ask: Callable[[dict[str, Any]], None], other: Executor
    ) -> Timing:
        """A shared CPU's speed changes from one second to the next, so each request is compared with its neighbour.

        The projections run in the other process, so that they share no memory or threads with the engine.
        """
        int8 = self.recorder.results.conditions.quantization == "int8"
        projections = Projections.of(BaselineModel(self.engine), sum(self._computed_lengths(workload)), int8)
        threads = torch.get_num_threads()
        engine, alone = time_by_turns(
            [ask, lambda _: other.submit(project_once, projections, threads).result()], workload.requests()
        )
        self.recorder.row(workload.name).projections_ratio = round(median(map(truediv, engine, alone)), 3)
        self.recorder.timed(workload.name, projections=summarise(alone))
        return summarise(engine)

    def _time_head(self, workload: Workload) -> None:
        """Time prefills as they are, and with nothing to read out, so that the runner leaves the head out."""

        def prefill(trees: Sequence[Segment]) -> object:
            return self.engine.core.scheduler.submit(trees).result()

        rounds = (_prepared(self.engine, request).trees for request in workload.requests())
        with_head = time_calls(prefill, rounds)
        without_head = time_calls(prefill, ([_without_reads(tree) for tree in trees] for trees in rounds))
        self.recorder.timed(workload.name, with_head=with_head, without_head=without_head)

    def _time_decoding(self, workload: Workload) -> None:
        row = self.recorder.row(workload.name)
        row.decoding = decoding.time_decoding(self.engine, workload)
        self._note_memory(row)
        self.recorder.save(f"{workload.name}: {row.decoding}")

    def _time_repeated(self, server: Server, other: Executor) -> None:
        core = self.engine.core
        hits = core.status().answer_counts.hits
        core.answer_cache.is_enabled = True
        timings = other.submit(time_http, server, THROUGHPUT_WORKLOAD, repeat=True).result()
        core.answer_cache.is_enabled = False
        if core.status().answer_counts.hits == hits:
            log.warning("There is no figure for a repeated request, because this engine has no answer cache.")
        else:
            self.recorder.timed(THROUGHPUT_WORKLOAD.name, http_repeated=timings.timing)

    def _trace_timeline(self, server: Server, other: Executor) -> None:
        core = self.engine.core
        workload = _fitted(self.engine, TOKENS_256)
        untraced = other.submit(time_http, server, workload).result()
        tracer = Tracer()
        # The server is a new one, so that Python 3.11 follows its thread too.
        with ExitStack() as serving, tracer.tracing():
            port = serving.enter_context(serving_in_background(core))
            answer = core.submit(_prepared(self.engine, next(workload.requests())))
            answer.add_done_callback(lambda _: tracer.follow_this_thread())  # This runs on the scheduler's thread.
            answer.result()
            traced = other.submit(time_http, Server(f"http://127.0.0.1:{port}"), workload).result()
        steps = steps_of(tracer.events(), traced.calls)
        self.recorder.row(workload.name).timeline = steps
        self.recorder.timed(workload.name, http_untraced=untraced.timing, http_traced=traced.timing)
        self.recorder.save(f"{workload.name}, timeline:\n{timeline_table(steps)}")

    def _time_request_rate(self, workload: Workload, server: Server, other: Executor) -> None:
        requests = workload.requests()
        clients = [self._ask] * request_rate.CLIENTS
        warm_up = request_rate.drive(clients, list(islice(requests, len(clients))))
        count = max(len(clients), round(request_rate.per_second(warm_up) * request_rate.SECONDS))
        in_process = request_rate.drive(clients, list(islice(requests, count)))
        bodies = list(map(server.encode, islice(requests, count)))
        over_http = other.submit(request_rate.drive_http, server, len(clients), bodies, workload.questions).result()
        rates = [request_rate.rate_of("engine", in_process), request_rate.rate_of("http", over_http)]
        self.recorder.row(workload.name).request_rates = rates
        for rate in rates:
            self.recorder.save(f"{workload.name}, requests: {rate}")

    def _time_under_load(self, load: Load, other: Executor, arrivals: int, small: Engine | None = None) -> None:
        load = replace(load, workload=_fitted(self.engine, load.workload))
        try:
            _prepared(self.engine, next(load.workload.requests()))
        except RequestError as error:
            log.warning("%s is left out: %s", load.name, error)
            return
        short = _fitted(small or self.engine, TOKENS_256)
        figures = time_under_load(self.engine.core, other, load, short, arrivals, small.core if small else None)
        self.recorder.results.under_load.append(figures)
        self.recorder.save(f"under load: {figures}")

    def _time_outside_device(self) -> None:
        """The calls are timed before the profiler starts, because it slows the host. It leaves kernels' times alone."""
        workload = _fitted(self.engine, TOKENS_256)
        requests = workload.requests()
        whole = time_calls(self._ask, requests)
        profiled = list(islice(requests, whole.calls))
        busy_ms = busy_seconds(trace(lambda: list(map(self._ask, profiled)))) / len(profiled) * 1e3
        p50, p90, longest = (round(ms - busy_ms, 3) for ms in (whole.p50_ms, whole.p90_ms, whole.max_ms))
        outside = Timing(calls=whole.calls, p50_ms=p50, p90_ms=p90, max_ms=longest)
        self.recorder.timed(workload.name, outside_device=outside)

    def _note_memory(self, row: Row) -> None:
        """This is the peak of the whole run so far, not of this workload alone."""
        is_gpu = self.engine.core.platform.is_gpu
        row.peak_memory_gib = _gib(torch.cuda.max_memory_reserved() if is_gpu else peak_resident_bytes())

    def _time_throughput(self, server: Server, other: Executor) -> None:
        tokens = self._tokens(THROUGHPUT_WORKLOAD)
        for clients in throughput.LEVELS:
            cached_tokens = self._cached_tokens()
            served = throughput.drive(lambda: nullcontext(self._ask), clients, throughput.SECONDS)
            self.recorder.level(
                served.level("engine", served.requests * tokens - (self._cached_tokens() - cached_tokens))
            )
        cached_tokens = self._cached_tokens()
        served = other.submit(throughput.drive_http, server, throughput.LEVELS[-1], throughput.SECONDS).result()
        self.recorder.level(served.level("http", served.requests * tokens - (self._cached_tokens() - cached_tokens)))

    def _ask(self, request: dict[str, Any]) -> object:
        response = self.engine.system_one(**NO_THOUGHT | request)
        for answer in response["answers"].values():
            if "error" in answer:  # A quick failure must not be timed as a quick answer.
                raise RequestError(answer["message"])
        return response

    def _count(self, counts: list["_Count"], request: dict[str, Any]) -> None:
        """Answer the request, and add to `counts` how many of its tokens came from the prefix cache."""
        cached_tokens = self._cached_tokens()
        self._ask(request)
        counts.append(_Count(request, self._cached_tokens() - cached_tokens))

    def _counted(self, count: "_Count") -> tuple[int, int]:
        """A request's tokens, and how many of them were computed. Its `usage` may count a shared state many times."""
        tokens = _prepared(self.engine, count.request).prefill_tokens
        return tokens, tokens - count.cached_tokens

    def _cached_tokens(self) -> int:
        return self.engine.core.status().cache_counts.tokens_saved

    def _tokens(self, workload: Workload) -> int:
        return self._counted(_Count(next(workload.requests()), cached_tokens=0))[0]

    def _computed_lengths(self, workload: Workload) -> list[int]:
        """Each tree's tokens. A pinned system prefix is always in oneread's cache, so a baseline is spared it too."""
        trees = _prepared(self.engine, next(workload.requests())).trees
        return [tree.size.rows - (len(tree.tokens) if tree.pinned else 0) for tree in trees]

    def _with_baselines(self) -> list[Workload]:
        return [workload for workload in self.workloads if workload.is_plain and not workload.repeats_state]


class _Count(NamedTuple):
    request: dict[str, Any]
    cached_tokens: int  # the tokens that came from the prefix cache


def _without_reads(tree: Segment) -> Segment:
    return replace(tree, reads=(), children=tuple(map(_without_reads, tree.children)))


def _gib(size: int | None) -> float | None:
    return size and round(size / 2**30, 2)
