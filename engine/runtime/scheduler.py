"""One thread that shares the device among callers.

It never waits for company: a pass takes whatever is queued when the device falls free. Trees that fit one slab, less
any state that is cached, are batched. Larger ones run one at a time, and give way to the batches after each turn.
"""

import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, islice

from ..decisions.errors import RequestError
from ..model.decoder import Steps, finish
from .forest import Logits, Segment, Size, one_token
from .stepping import each_step_in

TURN_SECONDS = 0.1

RunForest = Callable[[Sequence[Segment]], Steps[Logits]]


@dataclass(eq=False)
class _Job:
    forest: Sequence[Segment]
    future: Future[Logits] = field(default_factory=Future)
    answered: dict[Segment, Logits] = field(default_factory=dict)

    def deliver(self, tree: Segment, logits: Logits) -> None:
        self.answered[tree] = logits
        if len(self.answered) == len(self.forest):
            with suppress(InvalidStateError):  # the caller has cancelled
                self.future.set_result(list(chain.from_iterable(self.answered[tree] for tree in self.forest)))

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


class Scheduler:
    def __init__(
        self, run: RunForest, work: Callable[[Segment], Size], capacity: Size, turn_seconds: float = TURN_SECONDS
    ) -> None:
        self._work, self._capacity, self._turn_seconds = work, capacity, turn_seconds
        self._waiting: deque[tuple[_Job, deque[Segment]]] = deque()
        self._large: deque[tuple[_Job, Segment]] = deque()
        self._in_progress: Steps[Logits] | None = None  # the pass of the first large tree
        self._last_served: _Job | None = None
        self._changed = threading.Condition()
        self._closed = False
        self._step_began: float | None = None
        self.device_lost = False  # a pass failed, and then so did a pass of one token
        # Only the thread holds `run`, so the model is freed when it ends.
        self._thread = threading.Thread(target=self._serve, args=(run,), name="oneread-scheduler", daemon=True)
        self._thread.start()

    def submit(self, forest: Sequence[Segment]) -> Future[Logits]:
        """Cancelling the future drops whatever part of the forest has not yet run."""
        job = _Job(forest)
        with self._changed:
            if self._closed:
                raise RuntimeError("the engine is closed")
            self._waiting.append((job, deque(forest)))
            self._changed.notify()
        if not forest:
            job.future.set_result([])
        return job.future

    @property
    def step_seconds(self) -> float:
        """How long the step now on the device has taken so far. It grows without end if a kernel hangs."""
        began = self._step_began
        return 0.0 if began is None else time.monotonic() - began

    def close(self) -> None:
        """Finish what is queued, then stop."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _serve(self, run: RunForest) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._large or self._closed)
                if not self._waiting and not self._large:
                    return
                batch = self._take_batch()
            if batch:
                self._run_batch(run, batch)
            del batch  # or an idle engine would keep the last request's pictures
            if self._large:
                self._take_turn(run)

    def _take_batch(self) -> list[tuple[_Job, Segment]]:
        """First come, first served; but a job that needs several passes goes to the back after each."""
        if self._waiting and self._waiting[0][0] is self._last_served:
            self._waiting.rotate(-1)
        batch: list[tuple[_Job, Segment]] = []
        size = Size()
        while self._waiting:
            job, trees = self._waiting[0]
            if not trees or job.future.done():
                self._waiting.popleft()
            elif not (work := self._work(trees[0])).fits(self._capacity):
                self._large.append((job, trees.popleft()))
            elif (size := size.plus(work)).fits(self._capacity):
                batch.append((job, trees.popleft()))
            else:
                break
        self._last_served = batch[-1][0] if batch and self._waiting else None
        return batch

    def _take_turn(self, run: RunForest) -> None:
        job, tree = self._large[0]
        self._in_progress = self._in_progress or each_step_in(self._watching, run([tree]))
        end_of_turn = time.monotonic() + self._turn_seconds
        try:
            while not job.future.done():
                next(self._in_progress)
                if time.monotonic() >= end_of_turn:
                    return
        except StopIteration as end:
            job.deliver(tree, end.value)
        except Exception as error:
            self._after_failure(run, error)
            job.fail(error)
        self._large.popleft()
        self._in_progress = None

    def _run_batch(self, run: RunForest, batch: list[tuple[_Job, Segment]]) -> None:
        try:
            logits = iter(finish(each_step_in(self._watching, run([tree for _, tree in batch]))))
        except Exception as error:
            self._after_failure(run, error)
            jobs = list(dict.fromkeys(job for job, _ in batch))
            if len(jobs) == 1:
                jobs[0].fail(error)
                return
            for job in jobs:  # alone, so that only the one at fault fails
                self._run_batch(run, [entry for entry in batch if entry[0] is job])
            return
        for job, tree in batch:
            job.deliver(tree, list(islice(logits, tree.size.reads)))

    @contextmanager
    def _watching(self) -> Iterator[None]:
        self._step_began = time.monotonic()
        try:
            yield
        finally:
            self._step_began = None

    def _after_failure(self, run: RunForest, error: Exception) -> None:
        traceback.clear_frames(error.__traceback__)  # its frames hold the failed pass's memory
        try:
            finish(each_step_in(self._watching, run([one_token()])))
        except Exception as second:
            self.device_lost = not isinstance(second, RequestError)
