"""The engine as the server, the commands and the benchmarks use it: one loaded model, and a request's path."""

import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from oneread.platforms import Platform

from .answer_cache import AnswerCache, AnswerCounts
from .batching.prefix_cache import CacheCounts
from .batching.segments import Logits, Segment, TokenHook
from .config import EngineConfig
from .decisions.caller import DEFAULT_PRIORITY, Caller, parse_priority
from .decisions.controls import refuse_unsupported_controls
from .decisions.request import Request
from .families.family import Limits, ThoughtLimits
from .futures import Stages, start, wait_for
from .info import ModelInfo, announce_runner
from .loading import Model
from .media.workers import MediaWorkers
from .parallel.worker_group import WorkerGroup
from .request_state import RequestState, Response, raise_first
from .runner.executor import Executor
from .runner.memory import MemoryBudget
from .runner.model_runner import ModelRunner
from .scheduler.fair_policy import FairPolicy
from .scheduler.loop import SchedulerLoop
from .scheduler.scheduler import Scheduler

# The scheduler's thread turns a small round's logits into answers itself. A helper thread takes a round that has more
# reads than this, or that its processor marks as slow.
INLINE_READS = 255


class HasMedia(Exception):
    """`prepare` was asked for `text_only`, and stopped before it read any of the request's files."""


class EngineStatus(NamedTuple):
    has_failed: bool  # The device, the scheduler or a rank is lost. Only a new engine mends that.
    step_seconds: float  # how long the device has been on its current step; it grows without end if a kernel hangs
    cache_counts: CacheCounts
    answer_counts: AnswerCounts


class EngineCore:
    def __init__(
        self,
        config: EngineConfig,
        model: Model,
        info: ModelInfo,
        platform: Platform,
        runner: ModelRunner,
        memory: MemoryBudget,
        loop: SchedulerLoop,
        workers: WorkerGroup | None,
    ) -> None:
        """`start_cores` loads the model, and calls this."""
        self.model = model
        self.info = info
        self.platform = platform
        self.memory = memory
        self.workers = workers
        # Only the scheduler owns the model, so that `close` frees it.
        self.executor: Executor = weakref.proxy(runner.executor)
        self.weight_bytes = runner.executor.weight_bytes
        self.batch_tokens = config.max_num_batched_tokens
        self.scheduler = Scheduler(runner, FairPolicy(runner.limits, memory.concurrent_rows), loop)
        self.answer_cache = AnswerCache(config.answer_cache_bytes)
        announce_runner(runner)
        thought_limits = None
        if self.info.max_thoughts:
            thought_tokens = min(self.memory.thought_tokens, self.memory.tree_tokens())
            thought_limits = ThoughtLimits(config.max_think_budget, thought_tokens)
            self.info.announce_thinking(thought_tokens)
        self._limits = Limits(self.info.max_request_tokens, thought_limits)

        self._media = MediaWorkers(config.media_workers)
        self._helpers = ThreadPoolExecutor(thread_name_prefix="oneread-helper")
        self._calls_in_flight = 0
        self._calls_changed = threading.Condition()
        self._is_closed = False

    def prepare(
        self,
        body: Mapping[str, Any],
        strict: bool = False,
        media_root: Path | None = None,
        cache_salt: bytes = b"",
        default_priority: int = DEFAULT_PRIORITY,
        text_only: bool = False,
        only: Collection[str] | None = None,
    ) -> RequestState:
        """Check and tokenise a request, in this thread. No media is decoded yet.

        With `strict`, a failed question raises, and does not come back in place of its answer. Media may be named by
        paths only if there is a `media_root`. Requests share cached work only if they have the same `cache_salt`.
        With `only`, the other questions are left out.
        """
        family = self.model.family
        request = Request.parse(body, self.info.max_questions, media_root, family.parser)
        if text_only and request.media:
            raise HasMedia
        if only is not None:
            request = request.with_only(only)
        caller = Caller(cache_salt, parse_priority(body, default_priority))
        request = request.limited_to(self.info.question_types)
        refuse_unsupported_controls(request.controls, self.info.why_no_thoughts, family.parser.has_none_option)
        if request.media and self.model.vision is None:
            raise request.media.unreadable_by(self.info.name)
        if strict:
            raise_first(request.failures)
        with family.tokenizer.salted(cache_salt):
            processor = family.start(request, self._limits)
            return RequestState(self.info.name, request, processor, self.memory.check, caller, strict)

    def submit(self, request: RequestState, on_token: TokenHook | None = None) -> Future[Response]:
        """Run a prepared request. Cancelling the future drops the work that has not yet run."""
        return start(self._answer(lambda: request, on_token=on_token))

    def prepare_and_submit(self, body: Mapping[str, Any], media_root: Path | None = None) -> Future[Response]:
        """Both steps, without blocking this thread."""
        return start(self._answer(partial(self.prepare, body, media_root=media_root), prepare_in_thread=True))

    def respond(self, body: Mapping[str, Any], strict: bool = False, media_root: Path | None = None) -> Response:
        """Both steps, blocking this thread until the response is there."""
        response = start(self._answer(partial(self.prepare, body, strict, media_root)))
        try:
            return response.result()
        finally:
            response.cancel()  # After a KeyboardInterrupt, nobody is waiting for the rest.

    def status(self) -> EngineStatus:
        has_failed = self.scheduler.has_failed or bool(self.workers and self.workers.fault)
        return EngineStatus(
            has_failed, self.scheduler.step_seconds, self.scheduler.cache.counts, self.answer_cache.counts
        )

    def close(self) -> None:
        """Answer the calls in flight, through all their rounds, then free the model's memory."""
        with self._calls_changed:
            self._is_closed = True
            self._calls_changed.wait_for(lambda: not self._calls_in_flight)
        self._helpers.shutdown()
        self._media.close()
        self.scheduler.close()
        if self.workers:
            self.workers.close()
        if self.platform.is_gpu:
            torch.cuda.empty_cache()

    def _answer(
        self, prepare: Callable[[], RequestState], prepare_in_thread: bool = False, on_token: TokenHook | None = None
    ) -> Stages[Response]:
        """Take one request from start to end: prepare it, decode its media, and run its rounds."""
        with self._in_flight():
            request = (yield from wait_for(self._helpers.submit(prepare))) if prepare_in_thread else prepare()
            if not request.media_jobs:
                return (yield from self._run_rounds(request, on_token))
            with self._media.decoding(request.media_jobs, request.caller) as decoded:
                try:
                    yield from wait_for(decoded)
                    response = yield from self._run_rounds(request, on_token)
                except Exception:  # A cancellation is left out, because the device may still be reading the pixels.
                    request.drop_pixels()
                    raise
                request.drop_pixels()
                return response

    def _run_rounds(self, request: RequestState, on_token: TokenHook | None) -> Stages[Response]:
        """Submit each round to the scheduler, and give its logits to the request, until there is a response."""
        response = None
        while response is None:
            trees = request.salted_trees()
            if on_token:
                trees = [tree.with_token_hook(on_token) for tree in trees]
            logits = yield from self._compute(request, trees)
            if len(logits) > INLINE_READS or request.round.is_slow_to_accept:
                response = yield from wait_for(self._helpers.submit(self._advance, request, logits))
            else:
                response = self._advance(request, logits)
        return response

    def _compute(self, request: RequestState, trees: list[Segment]) -> Stages[Logits]:
        """Get a round's logits. The device computes only those that the answer cache lacks."""
        if not self.answer_cache.is_enabled:
            return (yield from wait_for(self.scheduler.submit(trees, request.caller)))
        lookup = self.answer_cache.look_up(trees, request.caller.key)
        request.count_as_cached(request.round.tokens - sum(tree.size.rows for tree in lookup.trees))
        computed = (yield from wait_for(self.scheduler.submit(lookup.trees, request.caller))) if lookup.trees else []
        return self.answer_cache.complete(lookup, computed)

    def _advance(self, request: RequestState, logits: Logits) -> Response | None:
        with self.model.family.tokenizer.salted(request.caller.key):
            return request.advance(logits)

    @contextmanager
    def _in_flight(self) -> Iterator[None]:
        with self._calls_changed:
            if self._is_closed:
                raise RuntimeError("the engine is closed")
            self._calls_in_flight += 1
        try:
            yield
        finally:
            with self._calls_changed:
                self._calls_in_flight -= 1
                self._calls_changed.notify_all()
